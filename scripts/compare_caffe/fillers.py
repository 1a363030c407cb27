"""Checks Caffe's fillers by their statistics, since the two sides draw different random numbers."""

import itertools

import jax
import numpy as np

from compare_caffe.nets import IN_CAFFE, Case, difference
from compare_caffe.prototxt import declared, layer
from compare_caffe.real import run_in_caffe
from singax.importers.caffe.weights import read_caffemodel

SAMPLING_ERROR = 0.03
LAYERS = {
    "conv": ("Convolution", "convolution_param", {"kernel_size": 3, "group": 2}),
    "deconv": ("Deconvolution", "convolution_param", {"kernel_size": 3, "group": 2}),
    "dense": ("InnerProduct", "inner_product_param", {}),
    "transposed": ("InnerProduct", "inner_product_param", {"transpose": True}),
}
RANDOM = [
    {"type": '"uniform"', "max": 3},
    {"type": '"gaussian"', "mean": 1, "std": 0.5, "sparse": 40},
    *(
        {"type": kind, "variance_norm": fan}
        for kind in ('"xavier"', '"msra"')
        for fan in ("FAN_IN", "FAN_OUT", "AVERAGE")
    ),
]


def cases():
    inputs = {"data": np.zeros((1, 64, 3, 3))}
    chosen = [(name, filler, {}) for name, filler in itertools.product(LAYERS, RANDOM)]
    chosen += [(name, {"type": '"positive_unitball"'}, {}) for name in ("conv", "dense")]
    chosen += [("deconv", {"type": '"bilinear"'}, {"kernel_size": k}) for k in range(1, 9)]
    for name, filler, changes in chosen:
        kind, block, options = LAYERS[name]
        options = options | changes | {"num_output": 200, "weight_filler": filler}
        words = [name, *filler.values(), *changes.values()]
        text = declared(inputs) + layer(kind, "tested", "data", **{block: options})
        yield Case(" ".join(map(str, words)).replace('"', ""), text, inputs)


def compare(parent):
    """Yield each filler's name and error. For a random one, sampling error is subtracted."""
    folders = [(case, case.write(parent)) for case in cases()]
    run_in_caffe(IN_CAFFE, "fill", *(folder for _, folder in folders))
    for case, folder in folders:
        net, origin = case.translated(folder)
        ours = np.asarray(net.init(jax.random.key(0))[0]["tested.weight"])
        theirs = read_caffemodel(folder / "filled.caffemodel", net, origin).arrays["tested.weight"]
        if "bilinear" in case.name:
            yield case.name, difference(ours, theirs)
            continue
        size = np.sqrt(np.mean(theirs**2))
        moments = (np.array([w.mean(), w.std(), np.abs(w).mean()]) / size for w in (ours, theirs))
        yield case.name, max(difference(*moments) - SAMPLING_ERROR, 0)

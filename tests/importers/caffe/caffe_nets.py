"""Small prototxts, and the means to run them with weights in Caffe's own layout."""

import jax
import numpy as np
from small_jobs import write

import singax
from singax.importers.caffe.schema import SCHEMA
from singax.importers.caffe.weights import read_caffemodel
from singax.kernels import Kernels


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype(np.float32)


def layer(kind, name, bottoms, tops=None, more=""):
    """One line. ``bottoms`` and ``tops`` are names between spaces; the top is by default the name."""
    links = [f'bottom: "{blob}"' for blob in bottoms.split()]
    links += [f'top: "{blob}"' for blob in (name if tops is None else tops).split()]
    return f'layer {{ name: "{name}" type: "{kind}" {" ".join(links)} {more} }}\n'


def dense(name, bottom, units, more="", options=""):
    block = f"inner_product_param {{ num_output: {units} {options} }}"
    return layer("InnerProduct", name, bottom, more=f"{more} {block}")


def prototxt(text, **shapes):
    """A file whose first line declares the inputs, by default ``data`` of 2x3x4x5."""
    declared = (
        f'input: "{name}" input_shape {{ dim: {list(shape)} }}'
        for name, shape in (shapes or {"data": (2, 3, 4, 5)}).items()
    )
    return write("net.prototxt", " ".join(declared) + "\n" + text)


def caffemodel(blobs, path="net.caffemodel", old=False):
    """``old`` is the first generation: ``layers``, and four sizes for every blob."""
    model = SCHEMA.message_class("NetParameter")()
    for name, arrays in blobs.items():
        stored = (model.layers if old else model.layer).add(name=name)
        for array in map(np.asarray, arrays):
            sizes = zip(
                ("width", "height", "channels", "num"), (*array.shape[::-1], 1, 1, 1), strict=False
            )
            stored.blobs.add(
                data=array.ravel(), **dict(sizes) if old else {"shape": {"dim": array.shape}}
            )
    path = write(path, "")
    path.write_bytes(model.SerializeToString())
    return path


class Imported:
    """A prototxt's job and net, with ``blobs`` by layer name as its weights."""

    def __init__(self, text, blobs=None, kernels="reference", options=None, **inputs):
        self.inputs = {name: np.asarray(array, np.float32) for name, array in inputs.items()}
        shapes = {name: array.shape for name, array in self.inputs.items()}
        self.job = singax.load_job(prototxt(text, **shapes), **options or {})
        fields = {name: jax.ShapeDtypeStruct(shape, "float32") for name, shape in shapes.items()}
        self.net = singax.Net(self.job.net, fields, Kernels(kernels))
        found = (
            read_caffemodel(caffemodel(blobs), self.net, self.job.origin).arrays if blobs else {}
        )
        self.params = {name: found[name] for name in self.net.parameters}
        self.state = {name: found[name] for name, s in self.net.state.items() if not s.carry}

    def outputs(self, *names, phase="test"):
        run = jax.jit(
            lambda x: self.net.apply(self.params, self.state, x, phase=phase, layers=names)
        )
        outputs = jax.device_get(run(self.inputs)[0])
        return outputs[names[0]] if len(names) == 1 else [outputs[name] for name in names]

    def training(self):
        """The objective, its gradients for the inputs, and the new statistics."""
        run = jax.value_and_grad(lambda x: self.net.loss(self.params, self.state, x), has_aux=True)
        (value, (state, _)), gradients = jax.device_get(jax.jit(run)(self.inputs))
        return value, gradients, state


def close(ours, expected):
    assert np.shape(ours) == np.shape(expected)
    np.testing.assert_allclose(ours, expected, rtol=1e-4, atol=1e-5)

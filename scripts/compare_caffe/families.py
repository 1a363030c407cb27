"""Test cases of whole nets: the sample prototxts, and small nets like well-known architectures."""

from pathlib import Path

import numpy as np

from compare_caffe.nets import Case
from compare_caffe.prototxt import declared, layer

SAMPLES = Path(__file__).parents[3] / "shared/corpus/caffe"
DIGITS, PHOTOS = (4, 1, 28, 28), (4, 3, 32, 32)
SAMPLE_INPUTS = {
    "alexnet_deploy": {"data": (10, 3, 227, 227)},
    "cifar10_quick_train_test": {"data": PHOTOS, "label": (4,)},
    "depthwise_convolution": {"data": (1, 3, 4, 8)},
    "lenet_deploy": {"data": (64, 1, 28, 28)},
    "lenet_train_test": {"data": DIGITS, "label": (4,)},
    "mnist_autoencoder": {"data": DIGITS},
    "mnist_siamese_train_test": {"pair_data": (4, 2, 28, 28), "sim": (4,)},
    "residual_bn_scale_eltwise": {"data": (1, 3, 31, 31)},
}


def cases():
    rng = np.random.default_rng(0)

    def drawn(shapes):
        whole = {name: rng.permutation(np.arange(np.prod(s)) % 2) for name, s in shapes.items()}
        return {
            name: rng.uniform(size=shape) if "data" in name else whole[name].reshape(shape)
            for name, shape in shapes.items()
        }

    if not SAMPLES.is_dir():
        print(f"the sample nets are left out, since {SAMPLES} does not exist")
    for name, shapes in SAMPLE_INPUTS.items() if SAMPLES.is_dir() else ():
        text = (SAMPLES / f"{name}.prototxt").read_text()
        for phase in ("TRAIN", "TEST") if "Loss" in text or "LOSS" in text else ("TEST",):
            yield Case(f"{name} {phase}", text, drawn(shapes), phase, ("test-on-test",))
    for family in (resnet, inception, squeezenet, mobilenet, fcn, tied):
        inputs = drawn({"data": (4, 3, 19, 22), "label": (4, 1, 19, 22) if family is fcn else (4,)})
        for phase in ("TRAIN", "TEST"):
            yield Case(f"{family.__name__} {phase}", declared(inputs) + family(), inputs, phase)


def conv(name, bottom, filters, kernel, kind="Convolution", param=None, **options):
    options = {"num_output": filters, "kernel_size": kernel, "pad": kernel // 2} | options
    return layer(kind, name, bottom, param=param, convolution_param=options)


def relu(blob):
    return layer("ReLU", f"{blob}/relu", blob, blob)


def normed(name, bottom, *sizes, **options):
    text = conv(name, bottom, *sizes, bias_term=False, **options)
    text += layer("BatchNorm", f"{name}/bn", name, name, param=[{"lr_mult": 0}] * 3)
    return text + layer("Scale", f"{name}/scale", name, name, scale_param={"bias_term": True})


def pool(name, bottom, **options):
    return layer("Pooling", name, bottom, pooling_param=options)


def dense(name, bottom, units, param=None, **options):
    options["num_output"] = units
    return layer("InnerProduct", name, bottom, param=param, inner_product_param=options)


def with_loss(scores, weight=None, **options):
    bottoms, testing = f"{scores} label", {"phase": "TEST"}
    text = layer("SoftmaxWithLoss", f"{scores}/loss", bottoms, loss_weight=weight, **options)
    return text + layer("Accuracy", f"{scores}/top-1", bottoms, include=testing)


def resnet():
    text = layer("BatchNorm", "data/bn", "data", "normed")
    text += normed("stem", "normed", 8, 7, stride=2) + relu("stem")
    text += pool("pool", "stem", kernel_size=3, stride=2) + normed("short", "pool", 16, 1, stride=2)
    text += normed("a", "pool", 4, 1, stride=2) + relu("a") + normed("b", "a", 16, 3)
    text += layer("Eltwise", "res", "short b") + relu("res")
    text += pool("squeezed", "res", pool="AVE", global_pooling=True) + dense("gate", "squeezed", 16)
    text += layer("Sigmoid", "gate/sigmoid", "gate", "gate")
    text += layer("Scale", "excited", "res gate", scale_param={"axis": 0})
    return text + dense("fc", "excited", 5) + with_loss("fc")


def inception():
    text = conv("conv1/7x7", "data", 8, 7, stride=2, group=1) + relu("conv1/7x7")
    text += layer("LRN", "norm", "conv1/7x7", lrn_param={"alpha": 0.1})
    text += pool("3a/pool", "norm", kernel_size=3, pad=1)
    for name, bottom, kernel in [("3a/1", "norm", 1), ("3a/5", "norm", 5), ("3a/p", "3a/pool", 1)]:
        text += conv(name, bottom, 4, kernel) + relu(name)
    text += layer("Concat", "3a/output", "3a/1 3a/5 3a/p") + dense("side", "3a/output", 5)
    text += with_loss("side", 0.3) + pool("mean", "3a/output", pool="AVE", kernel_size=5, stride=3)
    return text + dense("main", "mean", 5) + with_loss("main")


def squeezenet():
    text = conv("squeeze", "data", 4, 3, stride=2) + relu("squeeze")
    text += "".join(conv(f"e{k}", "squeeze", 6, k) + relu(f"e{k}") for k in (1, 3))
    text += layer("Concat", "fire", "e1 e3") + conv("conv10", "fire", 5, 1, pad=1) + relu("conv10")
    return text + pool("pool10", "conv10", pool="AVE", global_pooling=True) + with_loss("pool10")


def mobilenet():
    text = normed("conv1", "data", 8, 3, stride=2) + relu("conv1")
    text += normed("dw", "conv1", 8, 3, group=8, engine="CAFFE") + layer("PReLU", "p", "dw", "dw")
    text += normed("sep", "dw", 16, 1) + relu("sep")
    text += pool("pool6", "sep", pool="AVE", global_pooling=True)
    return text + conv("fc7", "pool6", 5, 1) + with_loss("fc7")


def fcn():
    text = conv("conv1", "data", 6, 3, pad=8) + relu("conv1")
    text += pool("pool1", "conv1", kernel_size=2, stride=2) + conv(
        "score", "pool1", 3, 3, dilation=2
    )
    fixed = {"param": {"lr_mult": 0}, "bias_term": False}
    text += conv("up", "score", 3, 4, "Deconvolution", stride=2, pad=0, **fixed)
    text += layer("Crop", "cut", "up data", crop_param={"axis": 2, "offset": 5})
    return text + with_loss("cut", loss_param={"ignore_label": 255, "normalize": False})


def tied():
    filters, matrix = {"name": '"filters"'}, {"name": '"matrix"'}
    text = conv("down", "data", 4, 3, param=filters) + dense("code", "down", 6)
    text += conv("up", "down", 3, 3, "Deconvolution", filters) + dense("in", "code", 5, matrix)
    text += dense("out", "in", 6, matrix, transpose=True) + with_loss("out")
    return text + layer("EuclideanLoss", "error", "up data", loss_weight=0.01)

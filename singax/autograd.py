"""Eager automatic differentiation, layer objects and losses, with SINGA's names.

While ``autograd.training`` is true, operations are recorded on a tape for `backward`, and layers
such as dropout are in training mode. Images are channels-first (NCHW).
"""

import sys
from types import ModuleType

from singax.eager import functions, mode
from singax.eager.backprop import backward, gradients
from singax.eager.functions import (
    abs,
    add,
    cos,
    div,
    exp,
    log,
    pow,
    relu,
    reshape,
    sigmoid,
    sign,
    sin,
    softmax,
    sqrt,
    sub,
    tanh,
    transpose,
)
from singax.eager.layers.functional import (
    add_bias,
    binary_cross_entropy,
    cross_entropy,
    dropout,
    elu,
    flatten,
    leakyrelu,
    matmul,
    max_pool_2d,
    mse_loss,
    softmax_cross_entropy,
    softplus,
)
from singax.eager.layers.modules import Layer
from singax.eager.layers.registered import Dropout, layer
from singax.eager.layers.singa_layers import (
    AvgPool2d,
    BatchNorm2d,
    Conv2d,
    Linear,
    MaxPool2d,
    ReLU,
    SeparableConv2d,
)

__all__ = [
    "AvgPool2d",
    "BatchNorm2d",
    "Conv2D",
    "Conv2d",
    "Dropout",
    "Layer",
    "Linear",
    "MaxPool2d",
    "ReLU",
    "SeparableConv2d",
    "abs",
    "add",
    "add_bias",
    "backward",
    "binary_cross_entropy",
    "cat",
    "clip",
    "cos",
    "cross_entropy",
    "ctensor2numpy",
    "div",
    "dropout",
    "elu",
    "exp",
    "flatten",
    "gradients",
    "layer",
    "leakyrelu",
    "log",
    "matmul",
    "max_pool_2d",
    "mse_loss",
    "mul",
    "pow",
    "relu",
    "reshape",
    "sigmoid",
    "sign",
    "sin",
    "soft_max",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "sqrt",
    "sub",
    "tanh",
    "training",
    "transpose",
]

Conv2D = Conv2d
cat = functions.concatenate
clip = functions.clamp
ctensor2numpy = functions.to_numpy
mul = functions.eltwise_mult
soft_max = softmax

training: bool


class _Module(ModuleType):
    """The type of this module, which forwards ``autograd.training`` to `singax.eager.mode`."""

    @property
    def training(self) -> bool:
        return mode.training

    @training.setter
    def training(self, value: bool) -> None:
        mode.training = bool(value)


sys.modules[__name__].__class__ = _Module

"""Parameter-free layers and losses as functions, with the names of SINGA's `autograd`."""

import functools
import math
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.eager import functions
from singax.eager.layers.registered import RegisteredLayer, parse_layer
from singax.eager.layers.singa_layers import MaxPool2d, Sizes
from singax.eager.ops.operations import ArrayOperation
from singax.eager.tensor import Tensor, as_row_or_column, run
from singax.eager.tensor_base import as_shape


@functools.lru_cache(maxsize=256)
def _layer(kind: str, **options: Any) -> RegisteredLayer:
    return RegisteredLayer(parse_layer(kind, **options))


def _call_layer(kind: str, *inputs: Tensor, **options: Any) -> Tensor:
    return _layer(kind, **options)(*inputs)


def matmul(x: Tensor, w: Tensor) -> Tensor:
    """The matrix product ``x @ w``."""
    return run(ArrayOperation("matmul"), x, w)


def add_bias(x: Tensor, b: Tensor, axis: int = 0) -> Tensor:
    """Add a bias vector to each row of a matrix; with ``axis=1``, to each column."""
    if axis not in (0, 1):
        raise InputError(f"add_bias: axis is 0 for rows or 1 for columns, not {axis}")
    return x + as_row_or_column(x, b, "column" if axis else "row")


def flatten(x: Tensor, axis: int = 1) -> Tensor:
    """Flatten to a matrix: the axes before ``axis`` become its rows, and the rest its columns."""
    if axis == 1:
        return _call_layer("flatten", x)
    if not -x.ndim() <= axis <= x.ndim():
        raise InputError(f"flatten: {x._value} has no axis {axis}")
    return x.reshape((math.prod(x.shape[:axis]), math.prod(x.shape[axis:])))


def max_pool_2d(
    x: Tensor, kernel_size: Sizes = 3, stride: Sizes = 1, padding: Sizes | None = None
) -> Tensor:
    """Max pooling of images, with SINGA's default padding of ``(kernel_size - 1) // 2``."""
    if padding is None:
        padding = ((np.array(kernel_size) - 1) // 2).tolist()
    sizes = (s if np.ndim(s) == 0 else as_shape(s) for s in (kernel_size, stride, padding))
    return _max_pool(*sizes)(x)


@functools.lru_cache(maxsize=256)
def _max_pool(kernel_size: Sizes, stride: Sizes, padding: Sizes) -> MaxPool2d:
    return MaxPool2d(kernel_size, stride, padding)


def dropout(x: Tensor, ratio: float = 0.5) -> Tensor:
    """In training, zero each value with probability ``ratio``, and scale up the rest."""
    return _call_layer("dropout", x, rate=ratio)


def leakyrelu(x: Tensor, a: float = 0.01) -> Tensor:
    """The leaky ReLU: ``x`` above 0, and ``a * x`` elsewhere."""
    return _call_layer("leaky_relu", x, negative_slope=a)


def elu(x: Tensor, alpha: float = 1.0) -> Tensor:
    """The exponential linear unit: ``x`` above 0, and ``alpha * (exp(x) - 1)`` elsewhere."""
    return _call_layer("elu", x, alpha=alpha)


def softplus(x: Tensor) -> Tensor:
    """The softplus function, ``log(1 + exp(x))``."""
    return _call_layer("softplus", x)


def softmax_cross_entropy(x: Tensor, t: Tensor) -> Tensor:
    """The mean cross-entropy of logits ``x``. ``t`` holds class numbers or distributions."""
    return _call_layer("softmax_loss", x, t)


def cross_entropy(y: Tensor, t: Tensor) -> Tensor:
    """The mean cross-entropy of probabilities ``y``. ``t`` holds class numbers or distributions."""
    return _call_layer("nll_loss", y, t)


def mse_loss(x: Tensor, t: Tensor) -> Tensor:
    """SINGA's squared error: ``sum((x - t) ** 2) / 2``, divided by the number of rows.

    It is the layer ``euclidean_loss``.
    """
    return _call_layer("euclidean_loss", x, t)


def binary_cross_entropy(x: Tensor, t: Tensor) -> Tensor:
    """The binary cross-entropy of probabilities ``x`` and targets ``t``.

    It is ``-sum(t * log(x) + (1 - t) * log(1 - x))``, divided by the number of rows.
    """
    if x.shape != t.shape:
        raise InputError(f"binary_cross_entropy: x is {x._value}, and t is {t._value}")
    wanted = t.as_type(x.dtype)
    hit, missed = (functions.log(functions.clamp(p, 1e-20)) for p in (x, 1 - x))
    return functions.sum(wanted * hit + (1 - wanted) * missed) / -max(len(x), 1)

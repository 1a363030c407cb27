"""The native CPU matrix products of a dense layer, which convolution and LSTM reuse in part."""

from collections.abc import Iterator
from math import prod
from typing import Any

from jax import Array

from singax.kernels.autodiff import differentiable
from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape

# With fewer rows, packing the weights takes longer than XLA's whole product.
_MIN_ROWS = 2


def candidates(library: Library, x: Shape, weight: Shape, *, relu: bool) -> Iterator[Candidate]:
    """Yield the native dense kernel, unless the input has too few rows for it to pay off."""

    def forward(x: Array, weight: Array, bias: Array | None, saving: bool) -> tuple[Array, Any]:
        y = affine(library, x, weight, bias, relu=relu)
        return y, (x, weight, bias, y if relu else None)

    def backward(saved: Any, dy: Array) -> tuple[Array | None, ...]:
        x, weight, bias, y = saved
        dy, dbias = epilogue_gradient(library, dy, y, bias)
        return input_gradient(library, dy, weight), weight_gradient(library, x, dy), dbias

    if prod(x[:-1]) >= _MIN_ROWS:
        cost = prod(x) * library.vectors(weight[1]) / 2
        yield Candidate("native", differentiable(forward, backward), cost)


def affine(
    library: Library, x: Array, weight: Array, bias: Array | None, *, relu: bool = False
) -> Array:
    """Compute ``x @ weight + bias`` natively, followed by a ReLU if ``relu`` is set."""
    return _matmul(library, [x, weight, bias], (*x.shape[:-1], weight.shape[1]), relu=relu)


def input_gradient(library: Library, dy: Array, weight: Array) -> Array:
    """The gradient of a dense layer's input: ``dy @ weight.T``."""
    return _matmul(library, [dy, weight, None], (*dy.shape[:-1], len(weight)), transpose_b=True)


def weight_gradient(library: Library, x: Array, dy: Array) -> Array:
    """The gradient of a dense layer's weight: ``x.T @ dy``, with leading axes flattened to rows."""
    return _matmul(library, [x, dy, None], (x.shape[-1], dy.shape[-1]), transpose_a=True)


def epilogue_gradient(
    library: Library, dy: Array, y: Array | None, bias: Array | None
) -> tuple[Array, Array | None]:
    """The gradients of ``z`` and ``bias`` in ``y = relu(z + bias)``. Pass ``y=None`` without a ReLU."""
    if y is None and bias is None:
        return dy, None
    dz, dbias = library.call(
        "epilogue_gradient",
        [dy, y],
        [None if y is None else dy.shape, dy.shape[-1:]],
        overwrite=None if y is None else {0: 0},
    )
    return dy if y is None else dz, None if bias is None else dbias


def _matmul(library: Library, operands: list[Array | None], result: Shape, **flags: bool) -> Array:
    attributes: dict[str, Any] = {"transpose_a": 0, "transpose_b": 0, "relu": 0, **flags}
    return library.call("matmul", operands, [result], **attributes)[0]

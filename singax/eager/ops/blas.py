"""Products of vectors and matrices, by their names in BLAS and SINGA."""

from collections.abc import Sequence

from singax.base.errors import InputError
from singax.eager.ops import functions
from singax.eager.ops.operations import Plain
from singax.eager.tensor import Tensor, along, run
from singax.eager.tensor_base import as_shape
from singax.layers.shapes import show


def _times(factor: float, t: Tensor) -> Tensor:
    return t if factor == 1 else t * factor


def _check_alike(action: str, a: Tensor, b: Tensor) -> None:
    if a.shape != b.shape:
        raise InputError(f"{action}: the shapes {show(a.shape)} and {show(b.shape)} differ")


def amax(t: Tensor) -> int:
    """The flat index of the largest magnitude; among equal ones, the first."""
    return int(run(Plain("argmax"), abs(t * 1.0)))


def amin(t: Tensor) -> int:
    """The flat index of the smallest magnitude; among equal ones, the first."""
    return int(run(Plain("argmax"), -abs(t * 1.0)))


def asum(t: Tensor) -> Tensor:
    """The sum of the magnitudes, with the shape ``(1,)``."""
    return functions.sum(abs(t))


def axpy(alpha: float, x: Tensor, y: Tensor) -> Tensor:
    """``y += alpha * x``."""
    _check_alike("axpy", x, y)
    return functions.add(y, _times(alpha, x), y)


def scale(alpha: float, x: Tensor) -> Tensor:
    """``x *= alpha``. The arguments may also come the other way round."""
    return functions.eltwise_mult(x, alpha, alpha if isinstance(alpha, Tensor) else x)


def dot(x: Tensor, y: Tensor) -> Tensor:
    """The sum of ``x * y``, with the shape ``(1,)``."""
    _check_alike("dot", x, y)
    return functions.sum(x * y)


def outer(x: Tensor, y: Tensor) -> Tensor:
    """The matrix of the products of each value of ``x`` with each of ``y``."""
    return run(Plain("outer"), x, y)


def mult(
    A: Tensor, B: Tensor, C: Tensor | None = None, alpha: float = 1, beta: float = 0
) -> Tensor:
    """``C = alpha * A @ B + beta * C``, for a vector, a matrix or a stack of matrices ``B``.

    Without ``C``, the result is a new tensor.
    """
    product = _times(alpha, run(Plain("matmul"), A, B))
    if C is None:
        if beta:
            raise InputError(f"mult: beta is {beta}, and there is no C for it to multiply")
        return product
    if product.shape != C.shape:
        raise InputError(f"mult: the product is {show(product.shape)}, and C is {show(C.shape)}")
    return C._receive(product + _times(beta, C) if beta else product, "mult")


def add_row(alpha: float, v: Tensor, beta: float, M: Tensor) -> Tensor:
    """Set each row of ``M`` to ``alpha * v + beta * row``."""
    return functions.add(_times(beta, M), _times(alpha, along(M, v, "row")), M)


def add_column(alpha: float, v: Tensor, beta: float, M: Tensor) -> Tensor:
    """Set each column of ``M`` to ``alpha * v + beta * column``."""
    return functions.add(_times(beta, M), _times(alpha, along(M, v, "column")), M)


def einsum(ops: str, *args: Tensor) -> Tensor:
    """As ``numpy.einsum``."""
    return run(Plain("einsum", (ops,)), *args)


def tensordot(A: Tensor, B: Tensor, axes: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """As ``numpy.tensordot``."""
    pairs = axes if isinstance(axes, int) else tuple(map(as_shape, axes))
    return run(Plain("tensordot", (pairs,)), A, B)

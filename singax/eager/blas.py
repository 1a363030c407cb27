"""Linear algebra on eager tensors, with the names that BLAS and SINGA use."""

from collections.abc import Sequence

from singax.base.errors import InputError
from singax.eager import functions
from singax.eager.ops.operations import ArrayOperation
from singax.eager.tensor import Tensor, as_row_or_column, run
from singax.eager.tensor_base import as_shape
from singax.layers.shapes import show


def _times(factor: float, t: Tensor) -> Tensor:
    return t if factor == 1 else t * factor


def _check_alike(action: str, a: Tensor, b: Tensor) -> None:
    if a.shape != b.shape:
        raise InputError(f"{action}: the shapes {show(a.shape)} and {show(b.shape)} differ")


def amax(t: Tensor) -> int:
    """The flat index of the value with the largest magnitude; the first, if several tie."""
    return int(run(ArrayOperation("argmax"), abs(t * 1.0)))


def amin(t: Tensor) -> int:
    """The flat index of the value with the smallest magnitude; the first, if several tie."""
    return int(run(ArrayOperation("argmax"), -abs(t * 1.0)))


def asum(t: Tensor) -> Tensor:
    """The sum of the absolute values, with the shape ``(1,)``."""
    return functions.sum(abs(t))


def axpy(alpha: float, x: Tensor, y: Tensor) -> Tensor:
    """Add a multiple of one tensor to another in place: ``y += alpha * x``."""
    _check_alike("axpy", x, y)
    return functions.add(y, _times(alpha, x), y)


def scale(alpha: float, x: Tensor) -> Tensor:
    """Scale a tensor in place: ``x *= alpha``. The arguments may come in either order."""
    return functions.eltwise_mult(x, alpha, alpha if isinstance(alpha, Tensor) else x)


def dot(x: Tensor, y: Tensor) -> Tensor:
    """The dot product, ``sum(x * y)``, with the shape ``(1,)``."""
    _check_alike("dot", x, y)
    return functions.sum(x * y)


def outer(x: Tensor, y: Tensor) -> Tensor:
    """The outer product: the matrix of each value of ``x`` times each value of ``y``."""
    return run(ArrayOperation("outer"), x, y)


def mult(
    A: Tensor, B: Tensor, C: Tensor | None = None, alpha: float = 1, beta: float = 0
) -> Tensor:
    """Multiply matrices as BLAS does: ``C = alpha * A @ B + beta * C``.

    ``B`` may be a vector, a matrix or a stack of matrices. Without ``C``, the result is a new
    tensor.
    """
    product = _times(alpha, run(ArrayOperation("matmul"), A, B))
    if C is None:
        if beta:
            raise InputError(f"mult: beta is {beta}, and there is no C for it to multiply")
        return product
    if product.shape != C.shape:
        raise InputError(f"mult: the product is {show(product.shape)}, and C is {show(C.shape)}")
    return C._assign_result(product + _times(beta, C) if beta else product, "mult")


def add_row(alpha: float, v: Tensor, beta: float, M: Tensor) -> Tensor:
    """Set each row of ``M`` to ``alpha * v + beta * row``."""
    return functions.add(_times(beta, M), _times(alpha, as_row_or_column(M, v, "row")), M)


def add_column(alpha: float, v: Tensor, beta: float, M: Tensor) -> Tensor:
    """Set each column of ``M`` to ``alpha * v + beta * column``."""
    return functions.add(_times(beta, M), _times(alpha, as_row_or_column(M, v, "column")), M)


def einsum(ops: str, *args: Tensor) -> Tensor:
    """Sum products of tensors in Einstein notation, as ``numpy.einsum`` does."""
    return run(ArrayOperation("einsum", (ops,)), *args)


def tensordot(A: Tensor, B: Tensor, axes: int | Sequence[Sequence[int]] = 2) -> Tensor:
    """Contract two tensors over ``axes``, as ``numpy.tensordot`` does."""
    pairs = axes if isinstance(axes, int) else tuple(map(as_shape, axes))
    return run(ArrayOperation("tensordot", (pairs,)), A, B)

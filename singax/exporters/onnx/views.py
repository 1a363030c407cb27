"""`View`: a JAX array as an ONNX tensor with a pending transpose and broadcast.

ONNX convolves and pools channel-first. A view lets a result stay in that order through every
operation for which the order does not matter, so that no transposes are written between layers.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from singax.exporters.onnx.tensors import Shape, Tensor, expand, transpose

Order: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class View:
    """A JAX array of ``shape``, held in an ONNX ``tensor`` whose axis ``i`` is its axis ``order[i]``.

    The tensor has size 1 on an axis along which the array is only broadcast.
    """

    tensor: Tensor
    order: Order
    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.tensor.dtype

    @property
    def is_constant(self) -> bool:
        return self.tensor.value is not None

    def tensor_axis(self, axis: int) -> int:
        """The axis of the tensor that holds an axis of the array."""
        return self.order.index(axis)

    def in_tensor_order(self, per_axis: Sequence[Any]) -> list[Any]:
        """Permute per-axis values, such as sizes, from JAX's order of axes to the ONNX tensor's."""
        return [per_axis[axis] for axis in self.order]

    def compact(self, order: Iterable[int] | None = None) -> Tensor:
        """The tensor transposed to ``order``, by default JAX's, but not yet broadcast."""
        return transpose(self.tensor, list(map(self.tensor_axis, self._order_or_default(order))))

    def full(self, order: Iterable[int] | None = None) -> Tensor:
        """The tensor transposed to ``order``, by default JAX's, and broadcast to its full shape."""
        order = self._order_or_default(order)
        return expand(self.compact(order), tuple(self.shape[axis] for axis in order))

    @property
    def untransposed(self) -> Tensor:
        """The tensor broadcast to its full shape, in the order of axes that it already has."""
        return self.full(self.order)

    def _order_or_default(self, order: Iterable[int] | None) -> Order:
        return tuple(range(self.ndim) if order is None else order)


def view(tensor: Tensor, order: Iterable[int] | None = None) -> View:
    """A `View` of a whole tensor, whose axis ``i`` is axis ``order[i]`` of the array."""
    order = tuple(range(len(tensor.shape)) if order is None else order)
    return View(tensor, order, tuple(tensor.shape[order.index(a)] for a in range(len(order))))


def common_order(views: Sequence[View]) -> Order:
    """The order of axes in which to combine operands, so that the largest need not be transposed.

    Among equally large ones, an operand that is already out of JAX's order wins.
    """

    def weight(x: View) -> tuple[int, bool, int, bool]:
        nontrivial = [axis for axis, size in zip(x.order, x.tensor.shape, strict=True) if size != 1]
        return x.ndim, not x.is_constant, len(nontrivial), list(x.order) != sorted(x.order)

    return max(views, key=weight).order

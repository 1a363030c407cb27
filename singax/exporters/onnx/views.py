"""Arrays as JAX sees them, over tensors that may lie in another order.

ONNX convolves and pools channels first. A view lets a result stay in that order, through all the
operations that do not mind, until one does. So transposes between layers never come to exist.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from singax.exporters.onnx.tensors import Shape, Tensor, expand, transpose

Order: TypeAlias = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class View:
    """An array of ``shape`` whose axis ``order[i]`` is axis ``i`` of ``tensor``.

    The tensor has size 1 on an axis along which the array only repeats itself.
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
        """The tensor's axis that holds one of the array's."""
        return self.order.index(axis)

    def in_tensor_order(self, per_axis: Sequence[Any]) -> list[Any]:
        """Settings for the array's axes, in the tensor's order."""
        return [per_axis[axis] for axis in self.order]

    def compact(self, order: Iterable[int] | None = None) -> Tensor:
        """The tensor with its axes in that order, by default JAX's. It may still need broadcasting."""
        return transpose(self.tensor, list(map(self.tensor_axis, self._order_or_default(order))))

    def full(self, order: Iterable[int] | None = None) -> Tensor:
        order = self._order_or_default(order)
        return expand(self.compact(order), tuple(self.shape[axis] for axis in order))

    @property
    def untransposed(self) -> Tensor:
        """The whole array, in the order in which it lies."""
        return self.full(self.order)

    def _order_or_default(self, order: Iterable[int] | None) -> Order:
        return tuple(range(self.ndim) if order is None else order)


def view(tensor: Tensor, order: Iterable[int] | None = None) -> View:
    """All of a tensor whose axes are ``order`` of the array."""
    order = tuple(range(len(tensor.shape)) if order is None else order)
    return View(tensor, order, tuple(tensor.shape[order.index(a)] for a in range(len(order))))


def common_order(views: Sequence[View]) -> Order:
    """The order of the largest operand; among equals, of one that an operator has put its way."""

    def weight(x: View) -> tuple[int, bool, int, bool]:
        wide = [axis for axis, size in zip(x.order, x.tensor.shape, strict=True) if size != 1]
        return x.ndim, not x.is_constant, len(wide), list(x.order) != sorted(x.order)

    return max(views, key=weight).order

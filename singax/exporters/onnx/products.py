"""The rule for matrix products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from singax.exporters.onnx.tensors import cast, node, reshape
from singax.exporters.onnx.translation import Equation, rule, stored_type
from singax.exporters.onnx.views import View, view


class _Factor(NamedTuple):
    """An operand and the parts that its axes play. The free ones are in the order that they lie in."""

    x: View
    batch: Sequence[int]
    summed: Sequence[int]

    @property
    def free(self) -> list[int]:
        return [axis for axis in self.x.order if axis not in (*self.batch, *self.summed)]

    @property
    def suits_the_left(self) -> bool:
        long = [axis for axis in self.x.order if self.x.shape[axis] != 1]
        return not self.x.is_constant and any(axis in self.summed for axis in long[-1:])

    def sizes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.x.shape[axis] for axis in axes)

    def places(self, first: int) -> list[int]:
        """Where the free axes are in the result, in which they begin at ``first``."""
        return [first + sorted(self.free).index(axis) for axis in self.free]


@rule("dot_general")
def _dot(equation: Equation, *operands: View) -> View:
    """``[*batch, rows, summed] @ [*batch, summed, columns]``, whichever way round moves less."""
    summed_axes, batch_axes = equation.params["dimension_numbers"]
    a, b = map(_Factor, operands, batch_axes, summed_axes)
    a_places, b_places = a.places(len(a.batch)), b.places(len(a.batch) + len(a.free))
    if b.suits_the_left and not a.suits_the_left:
        a, b, a_places, b_places = b, a, b_places, a_places
    batch, rows, columns = a.sizes(a.batch), a.sizes(a.free), b.sizes(b.free)
    summed, width = math.prod(a.sizes(a.summed)), math.prod(columns)
    # MatMul applies one matrix to any number of leading axes, so a dense layer needs no reshape.
    leading = (*batch, math.prod(rows)) if batch or not rows else rows
    dtype = stored_type(equation.outvars[0].aval.dtype)
    left = reshape(a.x.full((*a.batch, *a.free, *a.summed)), (*leading, summed))
    right = reshape(b.x.full((*b.batch, *b.summed, *b.free)), (*batch, summed, width))
    op = "Gemm" if len(leading) == 1 and dtype.kind == "f" else "MatMul"
    product = node(op, cast(left, dtype), cast(right, dtype), shape=(*leading, width))
    order = (*range(len(batch)), *a_places, *b_places)
    return view(reshape(product, (*batch, *rows, *columns)), order)

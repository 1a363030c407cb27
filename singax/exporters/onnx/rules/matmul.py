"""The rule for matrix products."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from singax.exporters.onnx.tensors import cast, node, reshape
from singax.exporters.onnx.translation import Equation, onnx_dtype, rule
from singax.exporters.onnx.views import View, view


class _Operand(NamedTuple):
    """An operand and the parts that its axes play. The free ones are in the order that they lie in."""

    x: View
    batch: Sequence[int]
    contracting: Sequence[int]

    @property
    def free(self) -> list[int]:
        return [axis for axis in self.x.order if axis not in (*self.batch, *self.contracting)]

    @property
    def fits_on_left(self) -> bool:
        wide = [axis for axis in self.x.order if self.x.shape[axis] != 1]
        return not self.x.is_constant and any(axis in self.contracting for axis in wide[-1:])

    def sizes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.x.shape[axis] for axis in axes)

    def places(self, first: int) -> list[int]:
        """Where the free axes are in the result, in which they begin at ``first``."""
        return [first + sorted(self.free).index(axis) for axis in self.free]


@rule("dot_general")
def _dot(equation: Equation, *operands: View) -> View:
    """``[*batch, rows, summed] @ [*batch, summed, columns]``, whichever way round moves less."""
    contracting_axes, batch_axes = equation.params["dimension_numbers"]
    a, b = map(_Operand, operands, batch_axes, contracting_axes)
    a_places, b_places = a.places(len(a.batch)), b.places(len(a.batch) + len(a.free))
    if b.fits_on_left and not a.fits_on_left:
        a, b, a_places, b_places = b, a, b_places, a_places
    batch, rows, columns = a.sizes(a.batch), a.sizes(a.free), b.sizes(b.free)
    contracting, width = math.prod(a.sizes(a.contracting)), math.prod(columns)
    # MatMul applies one matrix to any number of leading axes, so a dense layer needs no reshape.
    leading = (*batch, math.prod(rows)) if batch or not rows else rows
    dtype = onnx_dtype(equation.outvars[0].aval.dtype)
    left = reshape(a.x.full((*a.batch, *a.free, *a.contracting)), (*leading, contracting))
    right = reshape(b.x.full((*b.batch, *b.contracting, *b.free)), (*batch, contracting, width))
    op = "Gemm" if len(leading) == 1 and dtype.kind == "f" else "MatMul"
    product = node(op, cast(left, dtype), cast(right, dtype), shape=(*leading, width))
    order = (*range(len(batch)), *a_places, *b_places)
    return view(reshape(product, (*batch, *rows, *columns)), order)

"""The ONNX rule for JAX's ``dot_general``, the matrix product."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from singax.exporters.onnx.tensors import cast, node, reshape
from singax.exporters.onnx.translation import Equation, onnx_dtype, rule
from singax.exporters.onnx.views import View, view


class _Operand(NamedTuple):
    """An operand of ``dot_general``, with its batch and contracting axes."""

    x: View
    batch: Sequence[int]
    contracting: Sequence[int]

    @property
    def free(self) -> list[int]:
        """The axes that are neither batch nor contracting ones, in the tensor's order."""
        return [axis for axis in self.x.order if axis not in (*self.batch, *self.contracting)]

    @property
    def fits_on_left(self) -> bool:
        """Whether the operand's last axis is contracted, so it needs no transpose as the left factor."""
        nontrivial = [axis for axis in self.x.order if self.x.shape[axis] != 1]
        return not self.x.is_constant and any(axis in self.contracting for axis in nontrivial[-1:])

    def sizes(self, axes: Sequence[int]) -> tuple[int, ...]:
        return tuple(self.x.shape[axis] for axis in axes)

    def places(self, first: int) -> list[int]:
        """The axes of the product that the operand's free axes become, counting from ``first``."""
        return [first + sorted(self.free).index(axis) for axis in self.free]


@rule("dot_general")
def _dot(equation: Equation, *operands: View) -> View:
    """Translate ``dot_general`` as Gemm or MatMul, swapping the operands if that saves a transpose."""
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

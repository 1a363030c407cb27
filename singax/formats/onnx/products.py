"""The rule for matrix products."""

import math

from singax.formats.onnx.tensors import cast, node, reshape
from singax.formats.onnx.translation import Equation, rule, stored_type
from singax.formats.onnx.views import View, view


@rule("dot_general")
def _dot(equation: Equation, a: View, b: View) -> View:
    """``[*batch, rows, summed] @ [*batch, summed, columns]``, with the free axes as they lie."""
    (a_summed, b_summed), (a_batch, b_batch) = equation.params["dimension_numbers"]
    a_free = [axis for axis in a.order if axis not in (*a_summed, *a_batch)]
    b_free = [axis for axis in b.order if axis not in (*b_summed, *b_batch)]
    batch, rows = [a.shape[axis] for axis in a_batch], [a.shape[axis] for axis in a_free]
    columns = [b.shape[axis] for axis in b_free]
    summed, width = math.prod(a.shape[axis] for axis in a_summed), math.prod(columns)
    # MatMul applies one matrix to any number of leading axes, so a dense layer needs no reshape.
    leading = (*batch, math.prod(rows)) if batch or not rows else tuple(rows)
    dtype = stored_type(equation.outvars[0].aval.dtype)
    left = cast(reshape(a.full((*a_batch, *a_free, *a_summed)), (*leading, summed)), dtype)
    right = cast(reshape(b.full((*b_batch, *b_summed, *b_free)), (*batch, summed, width)), dtype)
    plain = len(leading) == 1 and dtype.kind == "f"
    product = node("Gemm" if plain else "MatMul", left, right, shape=(*leading, width))
    order = [*range(len(batch))]
    for free in (a_free, b_free):
        order += [len(order) + sorted(free).index(axis) for axis in free]
    return view(reshape(product, (*batch, *rows, *columns)), order)

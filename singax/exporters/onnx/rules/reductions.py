"""ONNX rules for JAX's reductions, cumulative sum, top-k and sort."""

import numpy as np

from singax.exporters.onnx.rules.shapes import squeezed
from singax.exporters.onnx.tensors import (
    Shape,
    Unsupported,
    cast,
    constant,
    integers,
    multi_output_node,
    node,
)
from singax.exporters.onnx.translation import Equation, rule
from singax.exporters.onnx.views import View, view

_REDUCTIONS = {
    "reduce_sum": "ReduceSum",
    "reduce_prod": "ReduceProd",
    "reduce_max": "ReduceMax",
    "reduce_min": "ReduceMin",
    "reduce_or": "ReduceMax",
    "reduce_and": "ReduceMin",
}


def _resized(x: View, axes: tuple[int, ...], size: int) -> Shape:
    """The shape of a view's tensor, with ``size`` on the given axes of the array."""
    return tuple(size if axis in axes else x.shape[axis] for axis in x.order)


@rule(*_REDUCTIONS)
def _reduce(equation: Equation, x: View) -> View:
    name, axes = equation.primitive.name, equation.params["axes"]
    if name in ("reduce_or", "reduce_and") and x.dtype != bool:
        raise Unsupported("a bitwise reduction")
    if not axes:
        return x
    numbers = cast(x.untransposed, np.int32 if x.dtype == bool else x.dtype)
    places = integers(sorted(map(x.tensor_axis, axes)))
    y = node(_REDUCTIONS[name], numbers, places, shape=_resized(x, axes, 1))
    return squeezed(view(cast(y, x.dtype), x.order), axes)


@rule("argmax", "argmin")
def _argmax(equation: Equation, x: View) -> View:
    op = "ArgMax" if equation.primitive.name == "argmax" else "ArgMin"
    (axis,) = axes = equation.params["axes"]
    numbers = cast(x.untransposed, np.int32 if x.dtype == bool else x.dtype)
    y = node(op, numbers, shape=_resized(x, axes, 1), dtype=np.int64, axis=x.tensor_axis(axis))
    return squeezed(view(cast(y, equation.params["index_dtype"]), x.order), axes)


@rule("cumsum")
def _cumsum(equation: Equation, x: View) -> View:
    axis, reverse = (
        constant(x.tensor_axis(equation.params["axis"]), np.int64),
        equation.params["reverse"],
    )
    return view(node("CumSum", x.untransposed, axis, reverse=int(reverse)), x.order)


def _top_k_node(x: View, axis: int, count: int, *, largest: bool) -> list[View]:
    """The top values along an axis and their indices. As in JAX, ties go to the earlier index."""
    shape = _resized(x, (axis,), count)
    inputs, results = (x.untransposed, integers([count])), [(shape, x.dtype), (shape, np.int64)]
    values, positions = multi_output_node(
        "TopK", inputs, results, axis=x.tensor_axis(axis), largest=int(largest)
    )
    return [view(values, x.order), view(cast(positions, np.int32), x.order)]


@rule("top_k")
def _top_k(equation: Equation, x: View) -> list[View]:
    return _top_k_node(x, equation.params["axis"], equation.params["k"], largest=True)


@rule("sort")
def _sort(equation: Equation, keys: View, *others: View) -> list[View]:
    if equation.params["num_keys"] != 1:
        raise Unsupported("sorting by several keys")
    axis, order = equation.params["dimension"], keys.order
    values, positions = _top_k_node(keys, axis, keys.shape[axis], largest=False)
    moved = (
        node("GatherElements", x.full(order), positions.tensor, axis=keys.tensor_axis(axis))
        for x in others
    )
    return [values, *(view(y, order) for y in moved)]

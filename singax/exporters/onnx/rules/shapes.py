"""ONNX rules for JAX's reshaping, slicing, joining and padding. Most need no transpose."""

import itertools
import operator
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from singax.exporters.onnx.tensors import (
    Shape,
    Tensor,
    cast,
    constant,
    flip,
    integers,
    is_static,
    multi_output_node,
    node,
    pad,
    reshape,
    strided_slice,
)
from singax.exporters.onnx.translation import Equation, onnx_dtype, rule, translate_function
from singax.exporters.onnx.views import View, common_order, view


def transposed(x: View, permutation: Any) -> View:
    """Permute the axes of a view, which changes only its order and adds no node."""
    order = tuple(list(permutation).index(axis) for axis in x.order)
    return View(x.tensor, order, tuple(x.shape[axis] for axis in permutation))


def broadcast(x: View, shape: Shape, axes: Any) -> View:
    """Broadcast a view to ``shape``, where its axes become ``axes``, without copying values."""
    sizes = {axes[axis]: size for axis, size in zip(x.order, x.tensor.shape, strict=True)}
    order = list(sizes)
    for axis in range(len(shape)):
        if axis not in sizes:
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    return View(reshape(x.tensor, (sizes.get(a, 1) for a in order)), tuple(order), shape)


def squeezed(x: View, axes: Any) -> View:
    """Remove axes of size 1 from a view."""
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    sizes = [size for axis, size in zip(x.order, x.tensor.shape, strict=True) if axis in kept]
    order = tuple(kept.index(axis) for axis in x.order if axis in kept)
    return View(reshape(x.tensor, sizes), order, tuple(x.shape[axis] for axis in kept))


@rule("transpose", folds=True)
def _transpose(equation: Equation, x: View) -> View:
    return transposed(x, equation.params["permutation"])


@rule("broadcast_in_dim", folds=True)
def _broadcast(equation: Equation, x: View) -> View:
    return broadcast(x, equation.params["shape"], equation.params["broadcast_dimensions"])


@rule("squeeze", folds=True)
def _squeeze(equation: Equation, x: View) -> View:
    return squeezed(x, equation.params["dimensions"])


@rule("reshape", folds=True)
def _reshape(equation: Equation, x: View) -> View:
    """Translate ``reshape``, with no transpose if the axes that merge are adjacent in the tensor."""
    shape = equation.outvars[0].aval.shape
    if equation.params["dimensions"] is not None:
        x = transposed(x, equation.params["dimensions"])
    old, new = _groups(x.shape, shape), _groups(shape, x.shape)
    nontrivial = [axis for axis in x.order if x.shape[axis] != 1]
    place = {group: i for i, group in enumerate(dict.fromkeys(old[axis] for axis in nontrivial))}
    if x.is_constant or nontrivial != sorted(nontrivial, key=lambda axis: (place[old[axis]], axis)):
        return view(reshape(x.full(), shape))
    order = sorted(range(len(shape)), key=lambda axis: place.get(new[axis], len(place)))
    return view(reshape(x.untransposed, (shape[axis] for axis in order)), order)


def _groups(shape: Shape, other: Shape) -> list[int]:
    """Number each axis of ``shape`` by its group: a run of axes that reshapes to a run of ``other``."""
    before, cuts = (list(itertools.accumulate(s, operator.mul, initial=1)) for s in (shape, other))
    return [len({size for size in before[: i + 1] if size in cuts}) for i in range(len(shape))]


@rule("rev", folds=True)
def _reverse(equation: Equation, x: View) -> View:
    axes = list(map(x.tensor_axis, equation.params["dimensions"]))
    return replace(x, tensor=flip(x.tensor, axes))


@rule("slice")
def _slice(equation: Equation, x: View) -> View:
    given = equation.params
    steps = given["strides"] or [1] * x.ndim
    ranges = list(zip(given["start_indices"], given["limit_indices"], steps, strict=True))
    return view(strided_slice(x.untransposed, x.in_tensor_order(ranges)), x.order)


@rule("concatenate")
def _concatenate(equation: Equation, *operands: View) -> View:
    operands = tuple(x for x in operands if 0 not in x.shape)
    if len(operands) == 1:
        return operands[0]
    order, shape = common_order(operands), equation.outvars[0].aval.shape
    pieces, axis = [x.full(order) for x in operands], order.index(equation.params["dimension"])
    return view(node("Concat", *pieces, shape=tuple(shape[a] for a in order), axis=axis), order)


@rule("split")
def _split(equation: Equation, x: View) -> list[View]:
    if len(equation.outvars) == 1:
        return [x]
    results = [(tuple(x.in_tensor_order(v.aval.shape)), x.dtype) for v in equation.outvars]
    inputs, axis = (x.untransposed, integers(equation.params["sizes"])), equation.params["axis"]
    return [
        view(y, x.order)
        for y in multi_output_node("Split", inputs, results, axis=x.tensor_axis(axis))
    ]


@rule("stack")
def _stack(equation: Equation, *operands: View) -> list[View]:
    axis = equation.params["axis"]
    return translate_function(
        lambda *xs: lax.concatenate([jnp.expand_dims(x, axis) for x in xs], axis), *operands
    )


@rule("unstack")
def _unstack(equation: Equation, x: View) -> list[View]:
    axis = equation.params["axis"]
    return translate_function(
        lambda x: [y.squeeze(axis) for y in lax.split(x, [1] * x.shape[axis], axis)], x
    )


@rule("tile")
def _tile(equation: Equation, x: View) -> View:
    repeats, shape = (
        x.in_tensor_order(equation.params["reps"]),
        x.in_tensor_order(equation.outvars[0].aval.shape),
    )
    return view(node("Tile", x.untransposed, integers(repeats), shape=tuple(shape)), x.order)


@rule("pad")
def _pad(equation: Equation, x: View, value: View) -> View:
    config = equation.params["padding_config"]
    for axis, (_, _, gap) in enumerate(config):
        if gap:
            (x,) = translate_function(
                lambda x, value, a=axis, n=gap: _interior_pad(x, value, a, n), x, value
            )
    margins = x.in_tensor_order([(low, high) for low, high, _ in config])
    return view(pad(x.untransposed, margins, value.tensor), x.order)


def _interior_pad(x: Array, value: Array, axis: int, gap: int) -> Array:
    """Insert ``gap`` copies of ``value`` between neighbouring elements along an axis."""
    config = [(0, gap if a == axis + 1 else 0, 0) for a in range(x.ndim + 1)]
    wide = lax.collapse(lax.pad(jnp.expand_dims(x, axis + 1), value, config), axis, axis + 2)
    return lax.slice_in_dim(wide, 0, wide.shape[axis] - gap, axis=axis)


def arange(size: Any, dtype: Any) -> Tensor:
    """The tensor ``0, 1, ..., size - 1``, where the size may depend on the batch."""
    if is_static([size]):
        return constant(np.arange(size), dtype)
    start, step = constant(0, np.int64), constant(1, np.int64)
    limit = reshape(integers([size]), ())
    return cast(node("Range", start, limit, step, shape=(size,)), dtype)


@rule("iota", folds=True)
def _iota(equation: Equation) -> View:
    shape, axis = equation.params["shape"], equation.params["dimension"]
    return broadcast(view(arange(shape[axis], onnx_dtype(equation.params["dtype"]))), shape, [axis])


@rule("dim_as_value", folds=True)
def _size(equation: Equation) -> View:
    size = reshape(integers([equation.params["dim"]]), ())
    return view(cast(size, equation.outvars[0].aval.dtype))

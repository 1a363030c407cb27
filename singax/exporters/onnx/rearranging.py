"""Rules for the primitives that move values. Most leave the tensor in the order that it has."""

import itertools
import operator
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from singax.exporters.onnx import tensors
from singax.exporters.onnx.tensors import Shape, Tensor, cast, constant, integers, is_static, node
from singax.exporters.onnx.translation import Equation, rewritten, rule, stored_type
from singax.exporters.onnx.views import View, common_order, view


def transposed(x: View, permutation: Any) -> View:
    order = tuple(list(permutation).index(axis) for axis in x.order)
    return View(x.tensor, order, tuple(x.shape[axis] for axis in permutation))


def broadcast(x: View, shape: Shape, axes: Any) -> View:
    """``x`` along ``axes`` of ``shape``. A new axis lies behind the one before it."""
    sizes = {axes[axis]: size for axis, size in zip(x.order, x.tensor.shape, strict=True)}
    order = list(sizes)
    for axis in range(len(shape)):
        if axis not in sizes:
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
    return View(tensors.reshape(x.tensor, (sizes.get(a, 1) for a in order)), tuple(order), shape)


def squeezed(x: View, axes: Any) -> View:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    sizes = [size for axis, size in zip(x.order, x.tensor.shape, strict=True) if axis in kept]
    order = tuple(kept.index(axis) for axis in x.order if axis in kept)
    return View(tensors.reshape(x.tensor, sizes), order, tuple(x.shape[axis] for axis in kept))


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
    """No transpose is needed if the axes that merge are neighbours in the tensor too."""
    shape = equation.outvars[0].aval.shape
    if equation.params["dimensions"] is not None:
        x = transposed(x, equation.params["dimensions"])
    old, new = _groups(x.shape, shape), _groups(shape, x.shape)
    long = [axis for axis in x.order if x.shape[axis] != 1]
    place = {group: i for i, group in enumerate(dict.fromkeys(old[axis] for axis in long))}
    if x.is_constant or long != sorted(long, key=lambda axis: (place[old[axis]], axis)):
        return view(tensors.reshape(x.full(), shape))
    order = sorted(range(len(shape)), key=lambda axis: place.get(new[axis], len(place)))
    return view(tensors.reshape(x.unmoved, (shape[axis] for axis in order)), order)


def _groups(shape: Shape, other: Shape) -> list[int]:
    """For each axis, which it is in of the runs of axes that hold the same values in both shapes."""
    before, cuts = (list(itertools.accumulate(s, operator.mul, initial=1)) for s in (shape, other))
    return [len({size for size in before[: i + 1] if size in cuts}) for i in range(len(shape))]


@rule("rev", folds=True)
def _reverse(equation: Equation, x: View) -> View:
    axes = list(map(x.place, equation.params["dimensions"]))
    return replace(x, tensor=tensors.flip(x.tensor, axes))


@rule("slice")
def _slice(equation: Equation, x: View) -> View:
    given = equation.params
    steps = given["strides"] or [1] * x.ndim
    ranges = list(zip(given["start_indices"], given["limit_indices"], steps, strict=True))
    return view(tensors.cut(x.unmoved, x.placed(ranges)), x.order)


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
    results = [(tuple(x.placed(v.aval.shape)), x.dtype) for v in equation.outvars]
    inputs, axis = (x.unmoved, integers(equation.params["sizes"])), equation.params["axis"]
    return [view(y, x.order) for y in tensors.parts("Split", inputs, results, axis=x.place(axis))]


@rule("stack")
def _stack(equation: Equation, *operands: View) -> list[View]:
    axis = equation.params["axis"]
    return rewritten(
        lambda *xs: lax.concatenate([jnp.expand_dims(x, axis) for x in xs], axis), *operands
    )


@rule("unstack")
def _unstack(equation: Equation, x: View) -> list[View]:
    axis = equation.params["axis"]
    return rewritten(
        lambda x: [y.squeeze(axis) for y in lax.split(x, [1] * x.shape[axis], axis)], x
    )


@rule("tile")
def _tile(equation: Equation, x: View) -> View:
    repeats, shape = x.placed(equation.params["reps"]), x.placed(equation.outvars[0].aval.shape)
    return view(node("Tile", x.unmoved, integers(repeats), shape=tuple(shape)), x.order)


@rule("pad")
def _pad(equation: Equation, x: View, value: View) -> View:
    config = equation.params["padding_config"]
    for axis, (_, _, gap) in enumerate(config):
        if gap:
            (x,) = rewritten(lambda x, value, a=axis, n=gap: _spaced(x, value, a, n), x, value)
    margins = x.placed([(low, high) for low, high, _ in config])
    return view(tensors.pad(x.unmoved, margins, value.tensor), x.order)


def _spaced(x: Array, value: Array, axis: int, gap: int) -> Array:
    """With ``gap`` values between neighbours."""
    config = [(0, gap if a == axis + 1 else 0, 0) for a in range(x.ndim + 1)]
    wide = lax.collapse(lax.pad(jnp.expand_dims(x, axis + 1), value, config), axis, axis + 2)
    return lax.slice_in_dim(wide, 0, wide.shape[axis] - gap, axis=axis)


def counting(size: Any, dtype: Any) -> Tensor:
    if is_static([size]):
        return constant(np.arange(size), dtype)
    start, step = constant(0, np.int64), constant(1, np.int64)
    limit = tensors.reshape(integers([size]), ())
    return cast(node("Range", start, limit, step, shape=(size,)), dtype)


@rule("iota", folds=True)
def _iota(equation: Equation) -> View:
    shape, axis = equation.params["shape"], equation.params["dimension"]
    return broadcast(
        view(counting(shape[axis], stored_type(equation.params["dtype"]))), shape, [axis]
    )


@rule("dim_as_value", folds=True)
def _size(equation: Equation) -> View:
    size = tensors.reshape(integers([equation.params["dim"]]), ())
    return view(cast(size, equation.outvars[0].aval.dtype))

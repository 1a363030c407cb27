"""ONNX rules for JAX's gather, scatter and dynamic slices.

XLA's gather is far more general than ONNX's. Each case is rewritten, in JAX, as arithmetic on the
indices and then `_take`, the one gather that ONNX has too.
"""

import functools
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from singax.exporters.onnx.rules.shapes import squeezed
from singax.exporters.onnx.tensors import node
from singax.exporters.onnx.translation import Equation, rule, translate_function
from singax.exporters.onnx.views import View, view

_Mode = lax.GatherScatterMode


def _take_numbers(table_rank: int, index_rank: int) -> lax.GatherDimensionNumbers:
    return lax.GatherDimensionNumbers(
        tuple(range(index_rank, index_rank + table_rank - 1)), (0,), (0,)
    )


def _take(table: Array, rows: Array) -> Array:
    """Gather ``table[rows]`` for indices that are in range, which is what ONNX's ``Gather`` does."""
    numbers, sizes = _take_numbers(table.ndim, rows.ndim), (1, *table.shape[1:])
    return lax.gather(table, rows[..., None], numbers, sizes, mode=_Mode.PROMISE_IN_BOUNDS)


def _take_along(x: Array, positions: Array, axis: int) -> Array:
    return jnp.moveaxis(_take(jnp.moveaxis(x, axis, 0), positions), 0, axis)


@rule("gather")
def _gather(equation: Equation, x: View, indices: View) -> View | list[View]:
    given, rank = equation.params, indices.ndim - 1
    if (
        given["dimension_numbers"] != _take_numbers(x.ndim, rank)
        or given["slice_sizes"][1:] != x.shape[1:]
        or given["mode"] != _Mode.PROMISE_IN_BOUNDS
    ):
        return translate_function(functools.partial(_general_gather, **given), x, indices)
    axis, table, rows = x.tensor_axis(0), x.untransposed, squeezed(indices, [rank]).full()
    shape = (*table.shape[:axis], *rows.shape, *table.shape[axis + 1 :])
    others = [rank + a - 1 for a in x.order]
    order = (*others[:axis], *range(rank), *others[axis + 1 :])
    return view(node("Gather", table, rows, shape=shape, axis=axis), order)


def _general_gather(
    x: Array, indices: Array, *, dimension_numbers: Any, slice_sizes: Any, **given: Any
) -> Array:
    """Any `lax.gather`, written as index arithmetic and one `_take` from a flattened table."""
    numbers, sizes, rank = dimension_numbers, slice_sizes, indices.ndim - 1
    columns = lax.split(indices.astype(np.int32), [1] * indices.shape[-1], rank)
    starts = {a: c.squeeze(rank) for a, c in zip(numbers.start_index_map, columns, strict=True)}
    clipped = {a: jnp.clip(start, 0, x.shape[a] - sizes[a]) for a, start in starts.items()}
    moving = [axis for axis in starts if sizes[axis] != x.shape[axis]]
    # Number the places along the batching and the moving axes, and take those from a flat table.
    grid = (*indices.shape[:-1], *(sizes[axis] for axis in moving))
    rows = jnp.zeros(grid, np.int32)
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    for axis, place in [*pairs, *((axis, rank + i) for i, axis in enumerate(moving))]:
        rows = rows * x.shape[axis] + lax.broadcasted_iota(np.int32, grid, place)
        if axis in moving:
            rows += lax.broadcast_in_dim(clipped[axis], grid, range(rank))
    flat = [*numbers.operand_batching_dims, *moving]
    rest = [axis for axis in range(x.ndim) if axis not in flat]
    x = lax.slice(x, [0] * x.ndim, [x.shape[a] if a in flat else sizes[a] for a in range(x.ndim)])
    table = x.transpose(*flat, *rest)
    y = _take(table.reshape(math.prod(table.shape[: len(flat)]), *table.shape[len(flat) :]), rows)
    if given["mode"] == _Mode.FILL_OR_DROP and starts:
        inside = functools.reduce(jnp.logical_and, (clipped[a] == starts[a] for a in starts))
        y = jnp.where(lax.broadcast_in_dim(inside, y.shape, range(rank)), y, given["fill_value"])
    window = [*moving, *rest]
    y = y.squeeze([rank + window.index(axis) for axis in numbers.collapsed_slice_dims])
    window = [axis for axis in window if axis not in numbers.collapsed_slice_dims]
    places = [numbers.offset_dims[sorted(window).index(axis)] for axis in window]
    return jnp.moveaxis(y, range(rank, y.ndim), places)


@rule("dynamic_slice")
def _dynamic_slice(equation: Equation, x: View, *starts: View) -> list[View]:
    def sliced(x: Array, *starts: Array) -> Array:
        for axis, size in enumerate(equation.params["slice_sizes"]):
            if size != x.shape[axis]:
                start = jnp.clip(starts[axis].astype(np.int32), 0, x.shape[axis] - size)
                x = _take_along(x, start + lax.iota(np.int32, size), axis)
        return x

    return translate_function(sliced, x, *starts)


@rule("dynamic_update_slice")
def _dynamic_update_slice(equation: Equation, *operands: View) -> list[View]:
    def updated(x: Array, update: Array, *starts: Array) -> Array:
        inside = jnp.ones(x.shape, bool)
        for axis, size in enumerate(update.shape):
            if size != x.shape[axis]:
                start = jnp.clip(starts[axis].astype(np.int32), 0, x.shape[axis] - size)
                wanted = lax.iota(np.int32, x.shape[axis]) - start
                nearest = jnp.clip(wanted, 0, size - 1)
                update = _take_along(update, nearest, axis)
                inside &= lax.broadcast_in_dim(wanted == nearest, x.shape, [axis])
        return jnp.where(inside, update, x)

    return translate_function(updated, *operands)


@rule("scatter", "scatter-add", "scatter-mul", "scatter-min", "scatter-max")
def _scatter(equation: Equation, x: View, indices: View, updates: View) -> list[View]:
    """Translate a scatter as ``ScatterElements`` on the flattened array.

    A gather from an array of positions tells where each update goes. An extra element at the front
    takes the updates that are out of range.
    """
    numbers, count = equation.params["dimension_numbers"], math.prod(x.shape)
    single = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    window = (updates.shape[axis] for axis in numbers.update_window_dims)
    sizes = [1 if axis in single else next(window) for axis in range(x.ndim)]
    mode = _Mode.CLIP if equation.params["mode"] == _Mode.CLIP else _Mode.FILL_OR_DROP

    def flattened(x: Array, indices: Array, updates: Array) -> tuple[Array, Array, Array]:
        places = lax.iota(np.int32, count).reshape(x.shape) + 1
        gather_numbers = lax.GatherDimensionNumbers(*numbers)
        targets = lax.gather(places, indices, gather_numbers, sizes, mode=mode, fill_value=0)
        return jnp.pad(x.ravel(), (1, 0)), targets.ravel(), updates.ravel()

    flat = [each.full() for each in translate_function(flattened, x, indices, updates)]
    reduction = equation.primitive.name.partition("-")[2] or "none"
    result = node("ScatterElements", *flat, shape=flat[0].shape, reduction=reduction)
    return translate_function(lambda y: lax.slice(y, [1], y.shape).reshape(x.shape), view(result))

"""Causal attention of new positions to a key-value cache, which they join.

The cache holds one sequence in pages of `PAGE` positions. Only the filled pages are read, so a call
costs the same whatever the capacity.
"""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape
from singax.kernels.operation import REPLICATED, Operation, accumulator, shapes_match
from singax.kernels.operations.attention import rotate

PAGE = 64  # As `kPage` in csrc/decoding.cc.
_WIDEST_VECTOR = 16
# Each turn of the reference form's loop is a round trip to an accelerator.
_PAGES_IN_TURN = 4


class KeyValueCache(NamedTuple):
    """One attention layer's keys and values, laid out as the native products read them.

    Attributes:
        keys: ``[kv_heads, pages, size, PAGE]``, after any rotation.
        values: ``[kv_heads, pages, PAGE, size]``, with ``size`` rounded up to whole SIMD vectors.
        length: The number of filled positions, an int32 scalar.
    """

    keys: Array
    values: Array
    length: Array


def cache_shapes(kv_heads: int, size: int, capacity: int) -> dict[str, Shape]:
    """The shape of each array of a `KeyValueCache` with room for ``capacity`` positions."""
    pages, padded = -(-capacity // PAGE), size + -size % _WIDEST_VECTOR
    keys, values = (kv_heads, pages, size, PAGE), (kv_heads, pages, PAGE, padded)
    return {"keys": keys, "values": values, "length": ()}


def operation(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    needed: Array | None,
    rotation: Array | np.ndarray | None,
    cache: KeyValueCache,
) -> Operation:
    """Describe a call of `Kernels.cached_attention`. Queries not ``needed`` may be left out."""
    kv_heads, pages, size, _ = cache.keys.shape
    time, shapes = (1, query.shape[1]), cache_shapes(kv_heads, size, pages * PAGE)
    source = (*time, kv_heads * size)
    fits = (
        shapes_match((key, source), (value, source), (mask, time), (needed, time))
        and shapes_match(*zip(cache, shapes.values(), strict=True))
        and shapes_match((rotation, (pages * PAGE, size)))
    )

    def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
        if library and fits:
            yield Candidate("native", partial(_native, library), 0)

    operands = query, key, value, mask, needed, rotation, cache
    return Operation(
        "cached_attention",
        partial(reference),
        operands,
        candidates,
        (REPLICATED,) * len(operands),
        result_specs=REPLICATED,
        integers=(mask, needed, cache.length),
    )


def reference(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    needed: Array | None,
    rotation: Array | None,
    cache: KeyValueCache,
) -> tuple[Array, KeyValueCache]:
    """The reference form, in plain JAX."""
    (kv_heads, pages, size, _), time = cache.keys.shape, query.shape[1]
    valid = jnp.ones(time, bool) if mask is None else mask[0]
    seen = cache.length + valid.cumsum(dtype=jnp.int32)
    query, key, value = (x.reshape(1, time, -1, size) for x in (query, key, value))
    if rotation is not None:
        turns = jnp.asarray(rotation)[None, (seen - 1).clip(0)]
        query, key = rotate(query, turns), rotate(key, turns)
    page, slot = jnp.where(valid, (seen - 1) // PAGE, pages), (seen - 1) % PAGE
    value = jnp.pad(value[0], [(0, 0), (0, 0), (0, cache.values.shape[-1] - size)])
    keys = _written(cache.keys, key[0], page, slot, axis=3)
    cache = KeyValueCache(keys, _written(cache.values, value, page, slot, axis=2), seen[-1])
    y = _attend(query.reshape(time, kv_heads, -1, size), cache, seen)
    return y[..., :size].reshape(1, time, -1).astype(query.dtype), cache


def _written(pages: Array, rows: Array, page: Array, slot: Array, axis: int) -> Array:
    """Write ``[time, kv_heads, size]`` into pages whose slots are on ``axis``, except past the end."""
    start = jnp.zeros((len(rows), 4), jnp.int32).at[:, 1].set(page).at[:, axis].set(slot)
    rows = jnp.expand_dims(rows.astype(pages.dtype), (2, axis + 1))
    # With windows of the operand's own rank, XLA writes in place and transposes nothing.
    numbers = lax.ScatterDimensionNumbers((1, 2, 3, 4), (), (0, 1, 2, 3))
    return lax.scatter(pages, start, rows, numbers, mode="drop")


def _attend(query: Array, cache: KeyValueCache, seen: Array) -> Array:
    """Attention of ``[time, kv_heads, group, size]`` to the filled pages, with an online softmax."""
    wide, size = accumulator(query), query.shape[-1]
    step, lowest = math.gcd(cache.keys.shape[1], _PAGES_IN_TURN), jnp.finfo(wide).min
    product = partial(jnp.einsum, preferred_element_type=wide)

    def turn(index: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        old_top, total, y = sums
        keys, values = (lax.dynamic_slice_in_dim(x, index * step, step, 1) for x in cache[:2])
        positions = index * step * PAGE + jnp.arange(step * PAGE).reshape(step, PAGE)
        visible = positions < seen.reshape(-1, 1, 1, 1, 1)
        scores = product("thgd,hpdk->thgpk", query, keys.astype(query.dtype)) / math.sqrt(size)
        top = jnp.maximum(old_top, jnp.where(visible, scores, lowest).max((3, 4)))
        weights = jnp.where(visible, jnp.exp(scores - top[..., None, None]), 0)
        kept = jnp.exp(old_top - top)
        y = y * kept[..., None] + product("thgpk,hpkd->thgd", weights, values.astype(wide))
        return top, total * kept + weights.sum((3, 4)), y

    zeros = jnp.zeros(query.shape[:-1], wide)
    start = zeros + lowest, zeros, jnp.zeros((*zeros.shape, cache.values.shape[-1]), wide)
    _, total, y = lax.fori_loop(0, -(-cache.length // (step * PAGE)), turn, start)
    return y / jnp.where(total > 0, total, 1)[..., None]


def _native(library: Library, *operands: Any) -> tuple[Array, KeyValueCache]:
    *new, cache = operands
    results = [new[0].shape, cache.keys.shape, cache.values.shape, jax.ShapeDtypeStruct((), "i4")]
    y, *arrays = library.call("cached_attention", [*new, *cache], results, overwrite={6: 1, 7: 2})
    return y, KeyValueCache(*arrays)

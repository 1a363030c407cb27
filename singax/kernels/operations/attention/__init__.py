"""Scaled dot-product attention, with rotary positions, grouped heads, masks and dropout."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.kernels.autodiff import differentiable
from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape
from singax.kernels.operation import BY_BATCH, REPLICATED, Operation, accumulator, shapes_match

# The blocked form computes every score twice, which only a large score matrix makes up for.
_MANY_SCORES = 1 << 24
_QUERIES_IN_BLOCK = 256
_TASKS = 8  # As `kTasks` in csrc/attention.cc.


def operation(
    query: Array,
    key: Array | None,
    value: Array | None,
    mask: Array | None,
    rotation: Array | np.ndarray | None,
    seeds: Array | None,
    *,
    heads: int,
    kv_heads: int,
    causal: bool,
    dropout: float,
    skip: bool,
) -> Operation:
    """Describe a call of `Kernels.attention`. With ``skip``, masked queries need no result."""
    if (key is None) != (value is None) or (dropout > 0) != (seeds is not None):
        raise TypeError("attention takes key together with value, and dropout together with seeds")
    options: dict[str, Any] = {"heads": heads, "kv_heads": kv_heads}
    options |= {"causal": causal, "dropout": float(dropout)}
    batch, length, width = query.shape
    keys = length if key is None else key.shape[1]
    size = width // (heads + 2 * kv_heads if key is None else heads)
    source = batch, keys, kv_heads * size
    fits = (
        shapes_match((key, source), (value, source), (mask, (batch, keys)))
        and shapes_match((rotation, (keys, size)), (seeds, (batch, length, heads)))
        and (mask is None or mask.dtype == bool)
        and (seeds is None or seeds.dtype == np.uint32)
        and (keys == length or not (causal or rotation is not None))
    )
    scores = heads * length * keys

    def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
        if library and fits:
            # With few heads in the batch, each task has a gradient of the queries to itself.
            copies = math.ceil(_TASKS / (shape[0] * kv_heads))
            workspace = 4 * copies * shape[0] * length * heads * size if copies > 1 else 0
            yield Candidate("flash", _flash(library, size, options | {"skip": skip}), 0, workspace)

    def anywhere(shape: Shape) -> Iterator[Candidate]:
        if fits and length > _QUERIES_IN_BLOCK and shape[0] * scores >= _MANY_SCORES:
            yield Candidate("blocked", partial(_prepared, _attend_by_block, **options), 1)

    return Operation(
        "attention",
        partial(reference, **options),
        (query, key, value, mask, rotation, seeds),
        candidates,
        (BY_BATCH, BY_BATCH, BY_BATCH, BY_BATCH, REPLICATED, BY_BATCH),
        integers=(mask, seeds),
        anywhere=anywhere,
        reference_workspace=4 * batch * scores,
    )


def reference(*operands: Any, **options: Any) -> Array:
    """The reference form, in plain JAX. It stores every score."""
    return _prepared(_attend, *operands, **options)


def _prepared(
    attend: Callable[..., Array],
    query: Array,
    key: Array | None,
    value: Array | None,
    mask: Array | None,
    rotation: Array | None,
    seeds: Array | None,
    *,
    heads: int,
    kv_heads: int,
    causal: bool,
    dropout: float,
) -> Array:
    """Split the operands into heads, rotate and mask them, and pass them to ``attend``."""
    if key is None or value is None:
        joined = query.reshape(*query.shape[:2], heads + 2 * kv_heads, -1)
        query, key, value = jnp.split(joined, [heads, heads + kv_heads], 2)
    else:
        query = query.reshape(*query.shape[:2], heads, -1)
        key, value = (x.reshape(*x.shape[:2], kv_heads, -1) for x in (key, value))
    positions = np.arange(key.shape[1])[None] if mask is None else (mask.cumsum(1) - 1).clip(0)
    if rotation is not None:
        rotation = jax.lax.stop_gradient(rotation)
        turns = rotation[None] if mask is None else jnp.asarray(rotation)[positions]
        query, key = rotate(query, turns), rotate(key, turns)
    visible = None
    if mask is not None:
        visible, value = mask[:, None, None, :], jnp.where(mask[..., None, None], value, 0)
    y = attend(query, key, value, visible, causal, seeds, partial(_drop, dropout, positions))
    y = y.reshape(*y.shape[:2], -1)
    if mask is None:
        return y
    # The softmax of a query that sees no key is uniform, and its output must be zero.
    seen = mask.cumsum(1) if causal else mask.sum(1, keepdims=True)
    return jnp.where(seen[..., None] > 0, y, 0)


def rotate(x: Array, turns: Array) -> Array:
    """Rotate the pairs ``(i, i + size / 2)`` of each head of ``[batch, time, heads, size]``."""
    cos, sin = jnp.split(turns[:, :, None], 2, -1)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _attend(
    query: Array,
    key: Array,
    value: Array,
    visible: Array | None,
    causal: bool,
    seeds: Array | None,
    drop: Callable[[Array, Array], Array],
) -> Array:
    """Attention on arrays of shape ``[batch, time, heads, size]``."""
    if seeds is not None:
        if causal:
            visible = _and_earlier(visible, jnp.arange(query.shape[1]), key.shape[1])
        return _attend_with_dropout(query, key, value, visible, partial(drop, seeds))
    attend = partial(jax.nn.dot_product_attention, mask=visible, is_causal=causal)
    if query.dtype != jnp.float16:
        return attend(query, key, value)

    def in_float32(*arrays: Array) -> Array:
        return attend(*(x.astype(jnp.float32) for x in arrays)).astype(jnp.float16)

    # For float16, JAX asks for a dot algorithm that XLA does not implement on the CPU.
    return jax.lax.platform_dependent(query, key, value, cpu=in_float32, default=attend)


def _attend_by_block(
    query: Array,
    key: Array,
    value: Array,
    visible: Array | None,
    causal: bool,
    seeds: Array | None,
    drop: Callable[[Array, Array], Array],
) -> Array:
    """As `_attend`, for a block of queries at a time, whose scores are not kept."""
    batch, length = query.shape[:2]
    blocks = math.ceil(length / _QUERIES_IN_BLOCK)
    rows = min(_QUERIES_IN_BLOCK, 8 * math.ceil(length / blocks / 8))
    # Their gradients are summed over the blocks, in the type that they have outside the loop.
    wide = key.astype(accumulator(key)), value.astype(accumulator(value))

    def by_block(x: Array) -> Array:
        x = jnp.pad(x, [(0, blocks * rows - length if axis == 1 else 0) for axis in range(x.ndim)])
        return x.reshape(len(x), blocks, rows, *x.shape[2:]).swapaxes(0, 1)

    @partial(jax.checkpoint, prevent_cse=False)
    def attend(block: tuple[Array, Array | None, Array]) -> Array:
        queries, own_seeds, (numbers,) = block
        sees = _and_earlier(visible, numbers, key.shape[1]) if causal else visible
        keys, values = wide[0].astype(key.dtype), wide[1].astype(value.dtype)
        return _attend(queries, keys, values, sees, False, own_seeds, drop)

    y = jax.lax.map(attend, jax.tree.map(by_block, (query, seeds, jnp.arange(length)[None])))
    return y.swapaxes(0, 1).reshape(batch, -1, *y.shape[3:])[:, :length]


def _and_earlier(visible: Array | None, queries: Array, keys: int) -> Array:
    """Add the causal mask of the queries with these numbers to ``visible``."""
    earlier = (jnp.arange(keys) <= queries[:, None])[None, None]
    return earlier if visible is None else visible & earlier


def _attend_with_dropout(
    query: Array, key: Array, value: Array, visible: Array | None, drop: Callable[[Array], Array]
) -> Array:
    """JAX's own attention has no dropout."""
    key, value = (x.repeat(query.shape[2] // x.shape[2], 2) for x in (key, value))
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=accumulator(query))
    scores /= math.sqrt(query.shape[-1])
    if visible is not None:
        scores = jnp.where(visible, scores, jnp.finfo(scores.dtype).min)
    return jnp.einsum("bhqk,bkhd->bqhd", drop(jax.nn.softmax(scores)).astype(value.dtype), value)


def _drop(rate: float, positions: Array | np.ndarray, seeds: Array, probabilities: Array) -> Array:
    """Dropout on ``[batch, heads, queries, keys]``, with random bits made as in SplitMix.

    Each query's seed starts a counter that runs over the keys, and MurmurHash3's finalizer scrambles
    it. A kernel can thus compute any block of the mask alone. Runs depend on this rule.
    """
    steps = positions.astype(np.uint32)[:, None, None, :] * np.uint32(0x9E3779B9)
    bits = seeds.mT[..., None] + steps
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return probabilities * (bits >= np.uint32(int(rate * 2**32))) / (1 - rate)


def _flash(library: Library, size: int, options: dict[str, Any]) -> Callable[..., Array]:
    def forward(*operands: Any, saving: bool) -> Any:
        (batch, length, _), heads = operands[0].shape, options["heads"]
        results = [(batch, length, heads * size), (batch, heads, length, 2) if saving else None]
        y, softmax = library.call("attention", operands, results, **options)
        return y, (*operands, y, softmax)

    def backward(saved: Any, dy: Array) -> list[Array | None]:
        shapes = [None if x is None else x.shape for x in saved[:3]]
        given = [index for index, shape in enumerate(shapes) if shape]
        gradients = library.call(
            "attention_gradient", [*saved, dy], shapes, overwrite={i: i for i in given}, **options
        )
        rotation = saved[4]
        return [*(gradients[i] for i in given), None if rotation is None else 0 * rotation]

    return differentiable(forward, backward)

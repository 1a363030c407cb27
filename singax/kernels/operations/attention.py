"""Scaled dot-product attention, with rotary positions, grouped heads, masks and dropout."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def reference(
    query: Array,
    key: Array,
    value: Array,
    mask: Array | None,
    rotation: Array | None,
    seeds: Array | None,
    *,
    heads: int,
    causal: bool,
    dropout: float,
) -> Array:
    """Attention in plain JAX. `Kernels.attention` describes the arguments."""
    shape, size = query.shape, query.shape[-1] // heads
    query, key, value = (x.reshape(*x.shape[:2], -1, size) for x in (query, key, value))
    positions = np.arange(key.shape[1])[None] if mask is None else (mask.cumsum(1) - 1).clip(0)
    if rotation is not None:
        turns = rotation[None] if mask is None else jnp.asarray(rotation)[positions]
        query, key = _rotate(query, turns), _rotate(key, turns)
    visible = None
    if mask is not None:
        visible, value = mask[:, None, None, :], jnp.where(mask[..., None, None], value, 0)
    if seeds is None:
        y = _attend(query, key, value, visible, causal)
    else:
        kept = _random_bits(seeds, positions) >= np.uint32(_threshold(dropout))
        y = _attend_with_dropout(query, key, value, visible, causal, kept) / (1 - dropout)
    if mask is None:
        return y.reshape(shape)
    # The softmax of a query that sees no key is uniform, and its output must be zero.
    seen = mask.cumsum(1) if causal else mask.sum(1, keepdims=True)
    return jnp.where(seen[..., None] > 0, y.reshape(shape), 0)


def _rotate(x: Array, turns: Array) -> Array:
    """Rotate the pairs ``(i, i + size / 2)`` of each head of ``[batch, time, heads, size]``."""
    cos, sin = jnp.split(turns[:, :, None], 2, -1)
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def _attend(query: Array, key: Array, value: Array, visible: Array | None, causal: bool) -> Array:
    attend = partial(jax.nn.dot_product_attention, mask=visible, is_causal=causal)
    if query.dtype != jnp.float16:
        return attend(query, key, value)

    def in_float32(*arrays: Array) -> Array:
        return attend(*(x.astype(jnp.float32) for x in arrays)).astype(jnp.float16)

    # For float16, JAX asks for a dot algorithm that XLA does not implement on the CPU.
    return jax.lax.platform_dependent(query, key, value, cpu=in_float32, default=attend)


def _attend_with_dropout(
    query: Array, key: Array, value: Array, visible: Array | None, causal: bool, kept: Array
) -> Array:
    """As `_attend`, with only the probabilities ``kept`` of ``[batch, heads, queries, keys]``."""
    key, value = (x.repeat(query.shape[2] // x.shape[2], 2) for x in (key, value))
    wide = jnp.promote_types(query.dtype, jnp.float32)
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key, preferred_element_type=wide)
    scores /= math.sqrt(query.shape[-1])
    if causal:
        earlier = jnp.tri(scores.shape[-1], dtype=bool)
        visible = earlier if visible is None else visible & earlier
    if visible is not None:
        scores = jnp.where(visible, scores, jnp.finfo(wide).min)
    probabilities = jnp.where(kept, jax.nn.softmax(scores), 0).astype(value.dtype)
    return jnp.einsum("bhqk,bkhd->bqhd", probabilities, value)


def _random_bits(seeds: Array, positions: Array | np.ndarray) -> Array:
    """32 random bits for each of ``[batch, heads, queries, keys]``, as in SplitMix.

    Each query's seed starts a counter that runs over the keys, and MurmurHash3's finalizer scrambles
    it. A kernel can thus compute any block of the mask alone. Runs depend on this rule.
    """
    steps = positions.astype(np.uint32)[:, None, None, :] * np.uint32(0x9E3779B9)
    x = seeds.mT[..., None] + steps
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    return (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)


def _threshold(dropout: float) -> int:
    """Random bits below this number drop their probability."""
    return int(dropout * 2**32)

"""A JAX PRNG that draws each row's random numbers from the row's index in the global batch.

With it, an NNX module's dropout or a loss's noise is the same however the rows are cut into
batches, although it is drawn for all rows of a batch at once.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.random import define_prng_impl

_BASE_PRNG = "threefry2x32"
_KEY_WORDS = 2


def per_row_key(key: Array, rows: Array) -> Array:
    """A random key whose draws for a row depend only on ``key`` and the row's index.

    That holds for draws whose first axis is the batch, alone or merged with the axes after it. A
    draw whose first size is 1 is the same for every part of the batch; any other differs by part.

    Args:
        rows: The index of each local row in the global batch, of shape ``[batch]``.
    """
    seed = jax.random.bits(key, (_KEY_WORDS,), jnp.uint32)
    words = jnp.concatenate([seed, rows.astype(jnp.uint32)])
    return jax.random.wrap_key_data(words, impl=_prng_impl(len(rows)))


@functools.cache
def _prng_impl(rows: int) -> Any:
    """Define a PRNG whose key data is a threefry key followed by ``rows`` row indices."""

    def seed(_: Array) -> Array:
        raise TypeError("these keys are not made from a seed")

    return define_prng_impl(
        key_shape=(_KEY_WORDS + rows,),
        seed=seed,
        split=_split,
        random_bits=_bits,
        fold_in=_fold_in,
        name=f"rows{rows}",
        tag=f"rows{rows}",
    )


def _key_and_rows(words: Array) -> tuple[Array, Array]:
    return jax.random.wrap_key_data(words[:_KEY_WORDS], impl=_BASE_PRNG), words[_KEY_WORDS:]


def _bits(words: Array, width: int, shape: Sequence[int]) -> Array:
    (key, rows), dtype = _key_and_rows(words), f"uint{width}"
    first = shape[0] if shape else 1
    if shape and first % len(rows) == 0:
        each = (math.prod(shape) // len(rows),)
        drawn = jax.vmap(lambda row: jax.random.bits(jax.random.fold_in(key, row), each, dtype))
        return drawn(rows).reshape(shape)
    return jax.random.bits(key if first == 1 else jax.random.fold_in(key, rows[0]), shape, dtype)


def _split(words: Array, shape: Sequence[int]) -> Array:
    key, rows = _key_and_rows(words)
    if math.prod(shape) == len(rows) > 1:  # these may be a key for each row
        key = jax.random.fold_in(key, rows[0])
    parts = jax.random.key_data(jax.random.split(key, tuple(shape)))
    return jnp.concatenate([parts, jnp.broadcast_to(rows, (*shape, len(rows)))], -1)


def _fold_in(words: Array, data: Any) -> Array:
    key, rows = _key_and_rows(words)
    return jnp.concatenate([jax.random.key_data(jax.random.fold_in(key, data)), rows])

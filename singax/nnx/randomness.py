"""Random keys that know the rows of the batch, for modules that draw for all rows at once."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.random import define_prng_impl

_PLAIN = "threefry2x32"
_WORDS = 2


def key_over_rows(key: Array, rows: Array) -> Array:
    """A key that gives a row the same numbers in whichever part of the global batch it is.

    That holds for draws whose first axis is the batch, alone or joined with the axes after it. A
    draw whose first size is 1 is the same for all parts, and any other is a part's own.
    """
    words = jnp.concatenate([jax.random.bits(key, (_WORDS,), jnp.uint32), rows.astype(jnp.uint32)])
    return jax.random.wrap_key_data(words, impl=_kind_of_key(len(rows)))


@functools.cache
def _kind_of_key(rows: int) -> Any:
    def seed(_: Array) -> Array:
        raise TypeError("these keys are not made from a seed")

    return define_prng_impl(
        key_shape=(_WORDS + rows,),
        seed=seed,
        split=_split,
        random_bits=_bits,
        fold_in=_fold_in,
        name=f"rows{rows}",
        tag=f"rows{rows}",
    )


def _taken_apart(words: Array) -> tuple[Array, Array]:
    return jax.random.wrap_key_data(words[:_WORDS], impl=_PLAIN), words[_WORDS:]


def _bits(words: Array, width: int, shape: Sequence[int]) -> Array:
    (key, rows), dtype = _taken_apart(words), f"uint{width}"
    first = shape[0] if shape else 1
    if shape and first % len(rows) == 0:
        each = (math.prod(shape) // len(rows),)
        drawn = jax.vmap(lambda row: jax.random.bits(jax.random.fold_in(key, row), each, dtype))
        return drawn(rows).reshape(shape)
    return jax.random.bits(key if first == 1 else jax.random.fold_in(key, rows[0]), shape, dtype)


def _split(words: Array, shape: Sequence[int]) -> Array:
    key, rows = _taken_apart(words)
    if math.prod(shape) == len(rows) > 1:  # these may be a key for each row
        key = jax.random.fold_in(key, rows[0])
    parts = jax.random.key_data(jax.random.split(key, tuple(shape)))
    return jnp.concatenate([parts, jnp.broadcast_to(rows, (*shape, len(rows)))], -1)


def _fold_in(words: Array, data: Any) -> Array:
    key, rows = _taken_apart(words)
    return jnp.concatenate([jax.random.key_data(jax.random.fold_in(key, data)), rows])

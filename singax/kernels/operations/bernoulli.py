"""Dropout's masks, drawn natively with the very bits that ``jax.random.bernoulli`` gives."""

from collections.abc import Iterator
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array

from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape
from singax.kernels.operation import BY_BATCH, Operation

_THREEFRY = "threefry2x32"


def partitionable() -> bool:
    """Whether fewer random numbers are the first ones of more, as they are by JAX's default."""
    return jax.config.values.get("jax_threefry_partitionable", True)


def is_standard(keys: Array) -> bool:
    """Whether these keys, and JAX's settings, give the bits that the native kernel computes."""
    return partitionable() and jax.random.key_impl(keys) == _THREEFRY


def draw(keys: Array, p: float, size: int) -> Array:
    """``size`` booleans for each of ``keys``, which may be of any kind."""
    # A flat random array compiles several times as fast as one with more axes.
    return jax.vmap(lambda key: jax.random.bernoulli(key, jnp.float32(p), (size,)))(keys)


def operation(keys: Array, p: float, size: int) -> Operation:
    """Describe a call of `Kernels.bernoulli` with standard keys."""

    def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
        if library and len(shape) == 2 and size < 2**32:
            yield Candidate("native", partial(_native, library, p=p, size=size), shape[0] * size)

    words, plain = jax.random.key_data(keys), partial(reference, p=p, size=size)
    return Operation("bernoulli", plain, (words,), candidates, (BY_BATCH,), integers=(words,))


def reference(words: Array, *, p: float, size: int) -> Array:
    """The reference form, in plain JAX."""
    return draw(jax.random.wrap_key_data(words, impl=_THREEFRY), p, size)


def _native(library: Library, words: Array, *, p: float, size: int) -> Array:
    result = jax.ShapeDtypeStruct((len(words), size), bool)
    return library.call("bernoulli", [words], [result], p=float(p))[0]

"""Sums, means and variances that leave masked positions out and keep their digits."""

import jax.numpy as jnp
from jax import Array, lax


def widened(x: Array) -> Array:
    """``x`` in at least float32: half precision cannot hold a long sum."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def mean(x: Array, axes: tuple[int, ...], valid: Array | None) -> Array:
    """The mean of the valid values, or 0 where there are none. The axes are kept with size 1."""
    if valid is None:
        return x.mean(axes, keepdims=True)
    count = jnp.broadcast_to(valid, x.shape).sum(axes, keepdims=True)
    return x.sum(axes, keepdims=True, where=valid) / jnp.maximum(count, 1).astype(x.dtype)


def centre(x: Array, axes: tuple[int, ...], valid: Array | None) -> tuple[Array, Array, Array]:
    """``x - mean`` (0 where it is not valid), the mean and the variance, all `widened`."""
    x = widened(x)
    # A rounded mean can be off by more than a small spread around a large offset. Subtracting it
    # is exact all the same, and the mean of what is left corrects it.
    rough = lax.stop_gradient(mean(x, axes, valid))
    shifted = x - rough
    correction = mean(shifted, axes, valid)
    centred = shifted - correction if valid is None else jnp.where(valid, shifted - correction, 0)
    return centred, rough + correction, mean(jnp.square(centred), axes, valid)


def root(x: Array) -> Array:
    """The square root, with a gradient of 0 at 0 in place of infinity."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))

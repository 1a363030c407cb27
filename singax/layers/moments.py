"""Numerically stable means and variances that leave out masked positions."""

import jax.numpy as jnp
from jax import Array, lax


def widened(x: Array) -> Array:
    """Cast ``x`` to at least float32, since long sums lose accuracy in half precision."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def mean(x: Array, axes: tuple[int, ...], valid: Array | None) -> Array:
    """The mean of ``x`` over ``axes`` where ``valid`` is true, or 0 if it nowhere is.

    The reduced axes are kept, with size 1.
    """
    if valid is None:
        return x.mean(axes, keepdims=True)
    count = jnp.broadcast_to(valid, x.shape).sum(axes, keepdims=True)
    return x.sum(axes, keepdims=True, where=valid) / jnp.maximum(count, 1).astype(x.dtype)


def centre(x: Array, axes: tuple[int, ...], valid: Array | None) -> tuple[Array, Array, Array]:
    """Return ``x - mean``, the mean and the biased variance over ``axes``, in at least float32.

    Positions where ``valid`` is false are left out of the statistics, and are 0 in ``x - mean``.
    """
    x = widened(x)
    # When the mean is far larger than the deviations, its rounding error can exceed them. A second
    # pass corrects that: subtracting the rough mean is exact, and the remainder's mean is the error.
    rough = lax.stop_gradient(mean(x, axes, valid))
    shifted = x - rough
    correction = mean(shifted, axes, valid)
    centred = shifted - correction if valid is None else jnp.where(valid, shifted - correction, 0)
    return centred, rough + correction, mean(jnp.square(centred), axes, valid)


def root(x: Array) -> Array:
    """``sqrt(x)``, with a gradient of 0 instead of infinity at ``x = 0``."""
    return jnp.where(x == 0, 0, jnp.sqrt(jnp.where(x == 0, 1, x)))

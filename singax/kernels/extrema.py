"""Maxima and minima whose gradients do not depend on equal rounding.

JAX finds a maximum's winner by ``x == max(x)``. XLA may compute ``x`` twice, once with a fused
multiply-add and once without. Then nothing is equal, and the gradient is lost or NaN. The rules here
compare the inputs only with each other.
"""

from functools import partial

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike


def maximum(a: ArrayLike, b: ArrayLike) -> Array:
    """``jnp.maximum``. Equal inputs share the gradient."""
    return _either(True, a, b) if _are_floats(a, b) else jnp.maximum(a, b)


def minimum(a: ArrayLike, b: ArrayLike) -> Array:
    """``jnp.minimum``. Equal inputs share the gradient."""
    return _either(False, a, b) if _are_floats(a, b) else jnp.minimum(a, b)


def clip(x: Array, low: float | None, high: float | None) -> Array:
    """``jnp.clip``."""
    x = x if low is None else maximum(x, low)
    return x if high is None else minimum(x, high)


def amax(x: Array, axes: tuple[int, ...], *, keepdims: bool = False) -> Array:
    """``x.max(axes)``. The first of equal maxima gets the whole gradient."""
    if not _are_floats(x):
        return x.max(axes, keepdims=keepdims)
    y = _largest(tuple(sorted(axis % x.ndim for axis in axes)), x)
    return y if keepdims else y.squeeze(axes)


def _are_floats(*values: ArrayLike) -> bool:
    return all(jnp.issubdtype(jnp.result_type(x), jnp.floating) for x in values)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _either(larger: bool, a: ArrayLike, b: ArrayLike) -> Array:
    return jnp.maximum(a, b) if larger else jnp.minimum(a, b)


@_either.defjvp
def _either_jvp(
    larger: bool, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    (a, b), (da, db), y = primals, tangents, _either(larger, *primals)
    share = jnp.where(a == b, 0.5, a > b if larger else a < b).astype(y.dtype)
    return y, (share * da + (1 - share) * db).astype(y.dtype)


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _largest(axes: tuple[int, ...], x: Array) -> Array:
    return x.max(axes, keepdims=True)


@_largest.defjvp
def _largest_jvp(
    axes: tuple[int, ...], primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    (x,), (dx,) = primals, tangents
    for axis in reversed(axes):
        won = lax.broadcasted_iota(jnp.int32, x.shape, axis) == jnp.argmax(x, axis, keepdims=True)
        x, dx = _largest((axis,), x), jnp.where(won, dx, 0).sum(axis, keepdims=True)
    return x, dx

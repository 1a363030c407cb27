"""Gradient transformations that the updaters need and optax lacks."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

Arrays = Mapping[str, Array]


def add_decay(
    l2: float, l1: float, multipliers: Mapping[str, float]
) -> optax.GradientTransformation:
    """L2 and L1 weight decay: add ``multiplier * (l2 * w + l1 * sign(w))`` to each update.

    ``multipliers`` holds one factor for each parameter ``w``, by name.
    """

    def decayed(update: Array, w: Array, multiplier: float) -> Array:
        if l2 * multiplier:
            update += l2 * multiplier * w
        if l1 * multiplier:
            update += l1 * multiplier * jnp.sign(w)
        return update

    def add(updates: Arrays, params: Arrays) -> Arrays:
        return {name: decayed(u, params[name], multipliers[name]) for name, u in updates.items()}

    return optax.stateless(add)


def scale_each(multipliers: Mapping[str, float]) -> optax.GradientTransformation:
    """Multiply each parameter's update by its own factor, given by name in ``multipliers``."""
    return optax.stateless(lambda updates, _: {k: multipliers[k] * u for k, u in updates.items()})


def clamp(low: float, high: float) -> optax.GradientTransformation:
    """Clip each element to ``[low, high]``, a range that ``optax.clip`` requires to be symmetric."""
    return optax.stateless_with_tree_map(lambda update, _: jnp.clip(update, low, high))


def root(x: Array, eps: float, eps_in_sqrt: bool) -> Array:
    """An adaptive optimizer's denominator: ``sqrt(x + eps)`` or ``sqrt(x) + eps``."""
    return jnp.sqrt(x + eps) if eps_in_sqrt else jnp.sqrt(x) + eps


def scale_by_root_sum(eps: float, eps_in_sqrt: bool) -> optax.GradientTransformation:
    """AdaGrad's scaling by the root of the summed squared gradients.

    Unlike ``optax.scale_by_rss``, it can add ``eps`` outside the root.
    """

    def update(updates: Arrays, state: Any, params: Any = None) -> tuple[Arrays, Any]:
        sums = {name: state.sum_of_squares[name] + jnp.square(g) for name, g in updates.items()}
        scaled = {name: g / root(sums[name], eps, eps_in_sqrt) for name, g in updates.items()}
        return scaled, optax.ScaleByRssState(sums)

    return optax.GradientTransformation(optax.scale_by_rss(0.0).init, update)


def scale_by_moments(
    beta1: float,
    second_moment: Callable[[Array, Array], Array],
    direction: Callable[[Array, Array, Array], Array],
) -> optax.GradientTransformation:
    """The scaling of Adam-like optimizers, with a custom second moment and direction.

    It keeps ``m``, the EMA of the gradient ``g``, and ``v = second_moment(v, g)``. The update at
    step ``t``, counted from 1, is ``direction(m, v, t)``.
    """

    def update(updates: Arrays, state: Any, params: Any = None) -> tuple[Arrays, Any]:
        t = optax.safe_increment(state.count)
        m = optax.tree.update_moment(updates, state.mu, beta1, 1)
        v = {name: second_moment(state.nu[name], g) for name, g in updates.items()}
        return {k: direction(m[k], v[k], t) for k in updates}, optax.ScaleByAdamState(t, m, v)

    return optax.GradientTransformation(optax.scale_by_adam().init, update)

"""The gradient transformations that optax lacks."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import optax
from jax import Array

Arrays = Mapping[str, Array]


def add_decay(
    l2: float, l1: float, multipliers: Mapping[str, float]
) -> optax.GradientTransformation:
    """Add ``multiplier * (l2 * w + l1 * sign(w))`` to each update."""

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
    """Multiply each update by its parameter's multiplier."""
    return optax.stateless(lambda updates, _: {k: multipliers[k] * u for k, u in updates.items()})


def clamp(low: float, high: float) -> optax.GradientTransformation:
    """Limit each element to a range that, unlike that of ``optax.clip``, need not be centred."""
    return optax.stateless_with_tree_map(lambda update, _: jnp.clip(update, low, high))


def root(x: Array, eps: float, eps_in_sqrt: bool) -> Array:
    return jnp.sqrt(x + eps) if eps_in_sqrt else jnp.sqrt(x) + eps


def scale_by_root_sum(eps: float, eps_in_sqrt: bool) -> optax.GradientTransformation:
    """AdaGrad's scaling. That of optax has ``eps`` under the root only."""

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
    """Adam's family: keep ``m``, the moving average of the gradient, and ``second_moment(v, g)``.

    Update number ``t``, counted from 1, is ``direction(m, v, t)``.
    """

    def update(updates: Arrays, state: Any, params: Any = None) -> tuple[Arrays, Any]:
        t = optax.safe_increment(state.count)
        m = optax.tree.update_moment(updates, state.mu, beta1, 1)
        v = {name: second_moment(state.nu[name], g) for name, g in updates.items()}
        return {k: direction(m[k], v[k], t) for k in updates}, optax.ScaleByAdamState(t, m, v)

    return optax.GradientTransformation(optax.scale_by_adam().init, update)

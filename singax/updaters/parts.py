"""The gradient transformations that optax lacks: those with a multiplier for each parameter."""

from collections.abc import Mapping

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

"""Several updaters in one job: the main one, and those that ``params`` rules give to some parameters.

``updaters`` holds them by the key that `Parameter.updater` names. With several, the optimizer state
is a dictionary of their states by those keys. With one, it is that updater's state.
"""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from singax.graph.variables import MAIN_UPDATER, Parameter
from singax.updaters.parts import Arrays
from singax.updaters.updater import Updater


def group_of(key: str, parameters: Mapping[str, Parameter], arrays: Arrays) -> Arrays:
    """Those of ``arrays`` whose parameters the updater ``key`` trains."""
    return {name: array for name, array in arrays.items() if parameters[name].updater == key}


def init_updaters(
    updaters: Mapping[str, Updater], parameters: Mapping[str, Parameter], params: Arrays
) -> Any:
    """The optimizer state at step 0 for ``params``, which are some of a net's ``parameters``."""

    def init(key: str) -> Any:
        own, updater = group_of(key, parameters, params), updaters[key]
        rate = jnp.float32(updater.lr)
        return updater.chain(rate, {name: parameters[name] for name in own}).init(own)

    if len(updaters) == 1:
        return init(MAIN_UPDATER)
    used = {parameter.updater for parameter in parameters.values() if not parameter.frozen}
    return {key: init(key) for key in updaters if key in used}


def has_schedule(updater: Updater) -> bool:
    """Whether an updater was given a schedule, even a constant one."""
    return "schedule" in updater.model_fields_set


def learning_rate(updater: Updater, main: Updater, step: Array, total: int, factor: Array) -> Array:
    """An updater's rate: by its own schedule, or else in a fixed ratio to the main updater's.

    Args:
        factor: What the main updater's plateau schedule multiplies its rate by.
    """
    if updater is not main and has_schedule(updater):
        return updater.schedule(updater.lr, step, total)
    base = main.lr or updater.lr
    rate = main.schedule(base, step, total) * factor
    return rate if updater.lr == base else rate * (updater.lr / base)

"""Optimizers of optax by name: their other learning rates, and the settings that they ignore."""

import jax
import numpy as np
import pytest

from singax.graph.variables import Parameter
from singax.layers.initializers import Constant
from singax.updaters import UPDATERS
from singax.updaters.rules import optax_caveats

PARAMS = {"weight": np.float32([[1, 2], [-3, 4]]), "bias": np.float32([1, -2])}


def table(**settings):
    return {name: Parameter(array.shape, Constant(), **settings) for name, array in PARAMS.items()}


def first_update(options, **settings):
    updater = UPDATERS.parse({"type": "optax", "lr": 0.02, **options})

    @jax.jit
    def update(rate):
        chain = updater.chain(rate, table(**settings))
        return chain.update(PARAMS, chain.init(PARAMS), PARAMS)[0]

    return update


def test_both_halves_of_muon_follow_the_schedule_and_lr_mult():
    options = {"adam_learning_rate": 0.001, "nesterov": False}
    update = first_update({"name": "muon", "options": options}, lr_mult=2)
    full, quarter = update(0.02), update(0.005)
    np.testing.assert_allclose(full["bias"], [-0.002, 0.002], rtol=1e-4)  # Adam's first step
    for name in PARAMS:
        np.testing.assert_allclose(quarter[name], full[name] / 4, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:`optimistic_adam` is deprecated")
def test_optimism_follows_the_schedule():
    updater = UPDATERS.parse(
        {"type": "optax", "name": "optimistic_adam", "options": {"optimism": 1}}
    )

    @jax.jit
    def second_update(rate):
        chain = updater.chain(rate, table())
        _, state = chain.update(PARAMS, chain.init(PARAMS), PARAMS)
        return chain.update(jax.tree.map(lambda g: -g, PARAMS), state, PARAMS)[0]["bias"]

    np.testing.assert_allclose(second_update(0.0005), second_update(0.001) / 2, rtol=1e-5)


@pytest.mark.parametrize(
    ("options", "settings", "expected"),
    [
        ({"name": "lion"}, {"decay_mult": 0}, "own weight_decay of 0.001 ignores decay_mult"),
        ({"name": "adamw", "weight_decay": 0.1}, {}, "is not adamw's own decay"),
        ({"name": "dog"}, {}, "set lr: 1"),
        ({"name": "dog", "lr": 1}, {}, ""),
        (
            {"name": "lion", "weight_decay": 0.1, "options": {"weight_decay": 0}},
            {"decay_mult": 0},
            "",
        ),
    ],
)
def test_a_setting_that_an_optimizer_cannot_honour_is_reported(options, settings, expected):
    found = list(optax_caveats(UPDATERS.parse({"type": "optax", **options}), table(**settings)))
    assert len(found) == bool(expected) and expected in "".join(found)

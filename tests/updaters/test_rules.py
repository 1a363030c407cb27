import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from pydantic import ValidationError

from singax.graph.variables import Parameter
from singax.layers.initializers import Constant
from singax.updaters import UPDATERS

RATES = [0.1, 0.1, 0.03, 0.2, 0.01]
GRADIENTS = np.random.default_rng(0).normal(size=(5, 3))
START = np.array([0.5, -1.0, 2.0])


def run(options, gradients=GRADIENTS, rates=RATES, start=START, **settings):
    updater, table = UPDATERS.parse(options), {"w": Parameter((3,), Constant(), **settings)}
    params = {"w": jnp.asarray(start, jnp.float32)}
    state = updater.chain(0.0, table).init(params)

    @jax.jit
    def step(params, state, gradient, rate):
        updates, state = updater.chain(rate, table).update({"w": gradient}, state, params)
        return optax.apply_updates(params, updates), state

    for gradient, rate in zip(gradients, rates, strict=True):
        params, state = step(params, state, np.float32(gradient), rate)
    return np.asarray(params["w"])


# Each rule by its definition: (w, g, rate, t, memory a, memory b) -> (step, a, b).
def sgd(w, g, rate, t, a, b):
    return rate * (0.9 * a + g), 0.9 * a + g, b


def nesterov(w, g, rate, t, a, b):
    return rate * (g + 0.9 * (0.9 * a + g)), 0.9 * a + g, b


def caffe(w, g, rate, t, a, b):
    return 0.9 * a + rate * g, 0.9 * a + rate * g, b


def caffe_nesterov(w, g, rate, t, a, b):
    return 1.9 * (0.9 * a + rate * g) - 0.9 * a, 0.9 * a + rate * g, b


def adam(w, g, rate, t, a, b):
    a, b = 0.9 * a + 0.1 * g, 0.999 * b + 0.001 * g**2
    return rate * a / (1 - 0.9**t) / (np.sqrt(b / (1 - 0.999**t)) + 1e-8), a, b


def adamw(w, g, rate, t, a, b):
    step, a, b = adam(w, g - 0.1 * w, rate, t, a, b)
    return step + rate * 0.1 * w, a, b


def adagrad(w, g, rate, t, a, b):
    return rate * g / np.sqrt(a + g**2 + 1e-8), a + g**2, b


def rmsprop(w, g, rate, t, a, b):
    a = 0.9 * a + 0.1 * g**2
    return rate * g / np.sqrt(a + 1e-8), a, b


def adadelta(w, g, rate, t, a, b):
    a = 0.9 * a + 0.1 * g**2
    step = g * np.sqrt(b + 1e-2) / np.sqrt(a + 1e-2)
    return rate * step, a, 0.9 * b + 0.1 * step**2


def caffe_adam(w, g, rate, t, a, b):
    a, b = 0.9 * a + 0.1 * g, 0.999 * b + 0.001 * g**2
    return rate * np.sqrt(1 - 0.999**t) / (1 - 0.9**t) * a / (np.sqrt(b) + 0.1), a, b


def singa_adam(w, g, rate, t, a, b):
    a, b = 0.9 * a + 0.1 * g, 0.999 * b + 0.001 * g**2
    return rate * a / np.sqrt(b + 0.1), a, b


def singa_adamax(w, g, rate, t, a, b):
    a, b = 0.9 * a + 0.1 * g, np.maximum(0.999 * b, abs(g)) + 0.1
    return rate * a / b, a, b


def adamax(w, g, rate, t, a, b):
    return singa_adamax(w, g, rate / (1 - 0.9**t), t, a, b)


def caffe_adagrad(w, g, rate, t, a, b):
    return rate * g / (np.sqrt(a + g**2) + 0.1), a + g**2, b


def caffe_rmsprop(w, g, rate, t, a, b):
    a = 0.9 * a + 0.1 * g**2
    return rate * g / (np.sqrt(a) + 0.1), a, b


def lion(w, g, rate, t, a, b):
    return rate * np.sign(0.8 * a + 0.2 * g), 0.99 * a + 0.01 * g, b


MOMENTUM = {"type": "sgd", "momentum": 0.9}


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        (MOMENTUM, sgd),
        (MOMENTUM | {"nesterov": True}, nesterov),
        (MOMENTUM | {"momentum_rule": "caffe"}, caffe),
        (MOMENTUM | {"momentum_rule": "caffe", "nesterov": True}, caffe_nesterov),
        ({"type": "adam"}, adam),
        ({"type": "adam", "eps": 0.1, "bias_correction": "rate"}, caffe_adam),
        ({"type": "adam", "eps": 0.1, "bias_correction": "none", "eps_in_sqrt": True}, singa_adam),
        ({"type": "adamw"}, adamw),
        ({"type": "adamax", "eps": 0.1}, adamax),
        ({"type": "adamax", "eps": 0.1, "bias_correction": "none"}, singa_adamax),
        ({"type": "adagrad", "eps": 0.1, "eps_in_sqrt": False}, caffe_adagrad),
        ({"type": "rmsprop", "eps": 0.1, "eps_in_sqrt": False}, caffe_rmsprop),
        ({"type": "adagrad"}, adagrad),
        ({"type": "rmsprop"}, rmsprop),
        ({"type": "adadelta", "eps": 1e-2}, adadelta),
        ({"type": "optax", "name": "lion", "options": {"b1": 0.8, "weight_decay": 0}}, lion),
    ],
)
def test_a_rule_matches_its_definition_under_a_changing_rate_with_decay(options, rule):
    w, a, b = START, 0, 0
    for t, (g, rate) in enumerate(zip(GRADIENTS, RATES, strict=True), 1):
        step, a, b = rule(w, g + 0.1 * w, 2 * rate, t, a, b)
        w = w - step
    found = run(options | {"weight_decay": 0.2}, lr_mult=2, decay_mult=0.5)
    np.testing.assert_allclose(found, w, rtol=1e-4)


@pytest.mark.parametrize(("rule", "expected"), [("optax", -0.119), ("caffe", -0.2)])
def test_the_two_momentum_rules_part_when_the_rate_changes(rule, expected):
    found = run(MOMENTUM | {"momentum_rule": rule}, np.ones((2, 3)), [0.1, 0.01], np.zeros(3))
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("options", "gradient", "settings", "expected"),
    [
        ({"weight_decay": 0.1}, [0, 0, 0], {}, [0.9, -1.8, 0]),
        ({"weight_decay": 0.1}, [0, 0, 0], {"decay_mult": 0}, [1, -2, 0]),
        ({"l1_decay": 0.1}, [0, 0, 0], {}, [0.9, -1.9, 0]),
        ({"clip_norm": 1, "weight_decay": 0.1}, [3, 4, 0], {}, [0.3, -2.6, 0]),
        ({"clip_value": 1}, [3, -4, 0.5], {}, [0, -1, -0.5]),
        ({"clip_value": ["-2", "1"]}, [3, -4, 0.5], {}, [0, 0, -0.5]),
    ],
)
def test_decay_and_clipping(options, gradient, settings, expected):
    found = run({"type": "sgd", **options}, [gradient], [1.0], [1, -2, 0], **settings)
    np.testing.assert_allclose(found, expected, atol=1e-6)


@pytest.mark.parametrize("limits", [0, -1, "inf", [1], [1, 1], [0, 1, 2], ["low", 1]])
def test_a_clipping_range_that_is_empty_or_no_range_is_refused(limits):
    with pytest.raises(ValidationError, match="clip_value"):
        UPDATERS.parse({"type": "sgd", "clip_value": limits})


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"name": "loin"}, 'did you mean "lion"'),
        ({"name": "lion", "options": {"b3": 1}}, 'no option "b3"'),
        ({"name": "lbfgs"}, "cannot run from gradients"),
    ],
)
def test_an_optax_optimizer_is_tried_before_training(options, expected):
    with pytest.raises(ValidationError, match=expected):
        UPDATERS.parse({"type": "optax", **options})

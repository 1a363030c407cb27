import jax
import numpy as np
import optax
import pytest

from singax.graph.variables import Parameter
from singax.kernels import native
from singax.layers.initializers import Constant
from singax.updaters.fused import can_fuse, fused_update
from singax.updaters.rules import AdaGrad, Adam, AdamW, Sgd

SHAPES = {"a.weight": (129, 131), "a.bias": (1,), "b.weight": (3, 5, 2), "empty": (0,)}
MULTIPLIERS = {"a.bias": {"lr_mult": 2.0, "decay_mult": 0.0}, "b.weight": {"decay_mult": 3.0}}
PARAMETERS = {
    name: Parameter(shape, Constant(), **MULTIPLIERS.get(name, {}))
    for name, shape in SHAPES.items()
}


def arrays(seed, scale=1.0):
    random = np.random.default_rng(seed)
    return {k: scale * random.normal(size=shape).astype(np.float32) for k, shape in SHAPES.items()}


def steps(updater):
    """A fused step and optax's, each from ``(params, state)`` and gradients to the next pair."""
    chain = updater.chain(0.1, PARAMETERS)

    def fused(params, state, grads, apply=True):
        library = native.library()
        return fused_update(library, updater, 0.1, PARAMETERS, grads, state, params, apply=apply)[0]

    def plain(params, state, grads):
        updates, state = chain.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return jax.jit(fused), jax.jit(plain), (arrays(0), chain.init(arrays(0)))


@pytest.mark.parametrize(
    "updater",
    [
        Sgd(weight_decay=0.1),
        Sgd(momentum=0.9, clip_norm=50),
        Sgd(momentum=0.8, nesterov=True, weight_decay=0.1),
        Adam(weight_decay=0.1, eps=0.01),
        Adam(bias_correction="rate", eps=0.01),
        AdamW(bias_correction="none"),
        AdamW(weight_decay=0.1, beta2=0.95, clip_norm=50),
    ],
)
def test_three_steps_give_optaxs_parameters_and_state(instruction_sets, updater):
    assert can_fuse(updater, arrays(0))
    fused, plain, found = steps(updater)
    expected = found
    for seed, scale in enumerate([1.0, 0.1, 2.0], 1):  # the second is too small to be clipped
        grads = arrays(seed, scale)
        found, expected = fused(*found, grads), plain(*expected, grads)
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-4, 1e-5), found, expected)


def test_nan_reaches_every_parameter_through_the_norm_unless_the_step_is_held(instruction_sets):
    fused, _, start = steps(AdamW(clip_norm=1))
    grads = arrays(1)
    grads["b.weight"][0, 0, 0] = np.nan
    assert all(np.isnan(array).all() for array in fused(*start, grads)[0].values())
    jax.tree.map(np.testing.assert_array_equal, fused(*start, grads, False)[0], arrays(0))


def test_what_the_kernel_lacks_is_left_to_optax():
    class Own(Sgd):
        pass

    lacking = [Sgd(l1_decay=0.1), Sgd(clip_value=1), Sgd(momentum_rule="caffe"), Own(), AdaGrad()]
    assert not any(can_fuse(each, arrays(0)) for each in [*lacking, Adam(eps_in_sqrt=True)])
    assert not can_fuse(Sgd(), {"w": np.ones(2, np.float64)})
    assert not can_fuse(Sgd(), {})


def test_a_new_option_must_be_taught_to_the_kernel_or_refused():
    shared = {"lr", "schedule", "weight_decay", "l1_decay", "clip_norm", "clip_value", "average"}
    assert set(Sgd.model_fields) - shared == {"momentum", "nesterov", "momentum_rule"}
    assert set(AdamW.model_fields) - shared == {
        "beta1",
        "beta2",
        "eps",
        "eps_in_sqrt",
        "bias_correction",
    }

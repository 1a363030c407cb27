"""The Flax nets compute what singax does, or their times would mean nothing."""

import functools
import math
from dataclasses import replace

import flax
import jax
import numpy as np
import pytest

import singax
from benchmarks.contenders import flax_nets, with_flax, with_singax
from benchmarks.workloads import WORKLOADS

# Not here: resnet20, whose `same` padding puts a strided window one pixel on from Flax's;
# lstm, whose weights Flax splits differently; and resnet50, for its size.
COMPARABLE = ["mlp", "lenet", "cifar_quick", "vgg", "separable", "odd"]


@functools.cache
def ours(name):
    return singax.compile(with_singax.load(replace(WORKLOADS[name], batch=2)))


def parameter_count(name):
    return sum(math.prod(p.shape) for p in ours(name).parameters.values())


@functools.cache
def flax_shapes(name):
    """The parameters' shapes by path in the order of their making, and the other variables."""
    shapes = {}

    def statistics(x):
        variables = flax_nets.NETS[name]().init(jax.random.key(0), x)
        flat = flax.traverse_util.flatten_dict(variables.pop("params"))
        shapes.update((path, array.shape) for path, array in flat.items())
        return variables

    others = jax.eval_shape(statistics, ours(name).fields["x"])
    return shapes, jax.tree.map(lambda x: np.ones(x.shape, x.dtype), others)


@pytest.mark.slow
@pytest.mark.parametrize("name", flax_nets.NETS)
def test_flax_has_as_many_parameters(name):
    shapes, _ = flax_shapes(name)
    assert sum(map(math.prod, shapes.values())) == parameter_count(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPARABLE)
def test_flax_gives_the_same_loss_from_the_same_weights(name):
    net, random = ours(name), np.random.default_rng(0)
    x, y = random.random(net.fields["x"].shape, np.float32), np.int32([0, 5])
    weights = {
        key: np.float32(random.normal(size=p.shape) / math.sqrt(math.prod(p.shape[:-1])))
        for key, p in net.parameters.items()
    }
    state = {key: np.ones(s.shape, "float32") for key, s in net.state.items()}
    expected, _ = jax.jit(net.loss)(weights, state, {"x": x, "y": y}, jax.random.key(0))
    shapes, statistics = flax_shapes(name)
    params = flax.traverse_util.unflatten_dict(dict(zip(shapes, weights.values(), strict=True)))
    loss, _ = jax.jit(with_flax.objective, static_argnums=0)(name, params, statistics, x, y)
    assert float(loss) == pytest.approx(float(expected), rel=1e-3)


def test_resnet50_has_its_published_size():
    assert parameter_count("resnet50") == 25_557_032

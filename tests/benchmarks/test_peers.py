"""The peers compute what singax does, or their times would mean nothing."""

import functools
import math
from dataclasses import replace

import flax
import jax
import numpy as np
import pytest
from pytorch.stored import COMPARABLE_BENCHMARKS, benchmark_batch, benchmark_weights, stored

import singax
from benchmarks.contenders import flax_nets, with_flax, with_singax
from benchmarks.workloads import WORKLOADS

LSTM_BIASES = 2 * 4 * 256


@functools.cache
def ours(name):
    return singax.compile(with_singax.load(replace(WORKLOADS[name], batch=2)))


@functools.cache
def weights_and_loss(name):
    """Random weights in the job file's order, and singax's loss with them."""
    net, (x, y) = ours(name), benchmark_batch(WORKLOADS[name])
    weights = benchmark_weights([p.shape for p in net.parameters.values()])
    params = dict(zip(net.parameters, weights, strict=True))
    state = {key: np.ones(s.shape, "float32") for key, s in net.state.items()}
    loss, _ = jax.jit(net.loss)(params, state, {"x": x, "y": y}, jax.random.key(0))
    return weights, float(loss)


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

    x, _ = replace(WORKLOADS[name], batch=2).batches()[0]
    others = jax.eval_shape(statistics, x)
    return shapes, jax.tree.map(lambda x: np.ones(x.shape, x.dtype), others)


@pytest.mark.slow
@pytest.mark.parametrize("name", WORKLOADS)
def test_flax_has_as_many_parameters(name):
    shapes, _ = flax_shapes(name)
    assert sum(map(math.prod, shapes.values())) == parameter_count(name)


@pytest.mark.parametrize("name", WORKLOADS)
def test_torch_has_as_many_parameters(name):
    second_biases = LSTM_BIASES if name == "lstm" else 0
    assert stored("benchmark_sizes")[name] - second_biases == parameter_count(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", COMPARABLE_BENCHMARKS)
def test_flax_gives_the_same_loss_from_the_same_weights(name):
    shapes, statistics = flax_shapes(name)
    weights, expected = weights_and_loss(name)
    params = flax.traverse_util.unflatten_dict(dict(zip(shapes, weights, strict=True)))
    objective = jax.jit(with_flax.objective, static_argnums=0)
    loss, _ = objective(name, params, statistics, *benchmark_batch(WORKLOADS[name]))
    assert loss == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", COMPARABLE_BENCHMARKS)
def test_torch_gives_the_same_loss_from_the_same_weights(name):
    _, loss = weights_and_loss(name)
    assert stored("benchmark_losses")[name] == pytest.approx(loss, rel=1e-3)


def test_resnet50_has_its_published_size():
    assert parameter_count("resnet50") == 25_557_032


@pytest.mark.parametrize("name", ["cifar_quick", "resnet20", "lstm", "vgg", "separable", "odd"])
def test_a_workload_has_the_batch_and_the_data_of_its_job(name):
    workload = WORKLOADS[name]
    job = singax.load_job(workload.job)
    stated = job.train.batch_size, job.data.train.shape, job.data.train.classes
    assert stated == (workload.batch, workload.shape, workload.classes)

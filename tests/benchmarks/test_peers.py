"""The peers compute what singax does, or their times would mean nothing."""

import functools
import math
from dataclasses import replace

import jax
import numpy as np
import pytest

import singax
from benchmarks.contenders import with_singax
from benchmarks.workloads import WORKLOADS

# Not here: resnet20, whose `same` padding puts a strided window one pixel on from the peers';
# lstm, whose weights each framework splits differently; and resnet50, for its size.
SAME_LOSS = ["mlp", "lenet", "cifar_quick", "vgg", "separable", "odd"]
LSTM_BIASES = 2 * 4 * 256


@functools.cache
def ours(name):
    workload = replace(WORKLOADS[name], batch=2)
    return singax.compile(with_singax.load(workload)), *workload.batches()[0]


@functools.cache
def weights_and_loss(name):
    """Random weights in the job file's order, and singax's loss with them."""
    net, x, y = ours(name)
    random = np.random.default_rng(0)
    params = {
        key: random.normal(size=p.shape).astype("float32") / math.sqrt(math.prod(p.shape[:-1]))
        for key, p in net.parameters.items()
    }
    state = {key: np.ones(s.shape, "float32") for key, s in net.state.items()}
    loss, _ = jax.jit(net.loss)(params, state, {"x": x, "y": y}, jax.random.key(0))
    return list(params.values()), float(loss)


def parameter_count(name):
    return sum(math.prod(p.shape) for p in ours(name)[0].parameters.values())


def flax_shapes(name):
    """The parameters' shapes by path in the order of their making, and the other variables."""
    flax = pytest.importorskip("flax")
    from benchmarks.contenders.flax_nets import NETS

    shapes = {}

    def statistics(x):
        variables = NETS[name]().init(jax.random.key(0), x)
        flat = flax.traverse_util.flatten_dict(variables.pop("params"))
        shapes.update((path, array.shape) for path, array in flat.items())
        return variables

    others = jax.eval_shape(statistics, ours(name)[1])
    return shapes, jax.tree.map(lambda x: np.ones(x.shape, x.dtype), others)


@pytest.mark.parametrize("name", WORKLOADS)
def test_flax_has_as_many_parameters(name):
    shapes, _ = flax_shapes(name)
    assert sum(map(math.prod, shapes.values())) == parameter_count(name)


@pytest.mark.parametrize("name", WORKLOADS)
def test_torch_has_as_many_parameters(name):
    torch = pytest.importorskip("torch")
    from benchmarks.contenders.torch_nets import NETS

    with torch.device("meta"):
        count = sum(parameter.numel() for parameter in NETS[name]().parameters())
    second_biases = LSTM_BIASES if name == "lstm" else 0
    assert count - second_biases == parameter_count(name)


@pytest.mark.parametrize("name", SAME_LOSS)
def test_flax_gives_the_same_loss_from_the_same_weights(name):
    shapes, statistics = flax_shapes(name)
    from flax.traverse_util import unflatten_dict

    from benchmarks.contenders.with_flax import objective

    weights, expected = weights_and_loss(name)
    params = unflatten_dict(dict(zip(shapes, weights, strict=True)))
    loss, _ = jax.jit(objective, static_argnums=0)(name, params, statistics, *ours(name)[1:])
    assert loss == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("name", SAME_LOSS)
def test_torch_gives_the_same_loss_from_the_same_weights(name):
    torch = pytest.importorskip("torch")
    from benchmarks.contenders.torch_nets import NETS
    from benchmarks.contenders.with_torch import as_input, objective

    model, (_, x, y), (weights, expected) = NETS[name](), ours(name), weights_and_loss(name)
    for parameter, weight in zip(model.parameters(), weights, strict=True):
        out_first = weight.transpose(3, 2, 0, 1) if weight.ndim == 4 else weight.T
        parameter.data.copy_(torch.from_numpy(out_first))
    for module in model.modules():
        if isinstance(module, torch.nn.Flatten):  # singax flattens with the channels last
            module.register_forward_pre_hook(lambda _, inputs: inputs[0].permute(0, 2, 3, 1))
    loss = objective(model, as_input(x), torch.from_numpy(y).long())
    assert loss.item() == pytest.approx(expected, rel=1e-3)


def test_resnet50_has_its_published_size():
    assert parameter_count("resnet50") == 25_557_032


@pytest.mark.parametrize("name", ["cifar_quick", "resnet20", "lstm", "vgg", "separable", "odd"])
def test_a_workload_has_the_batch_and_the_data_of_its_job(name):
    workload = WORKLOADS[name]
    job = singax.load_job(workload.job)
    stated = job.train.batch_size, job.data.train.shape, job.data.train.classes
    assert stated == (workload.batch, workload.shape, workload.classes)

"""Warnings of jobs that would train without an error, and badly."""

import jax
import numpy as np
import pytest
from small_jobs import arrays

import singax
from singax import autograd, tensor
from singax.prepare import prepare
from singax.training.evaluation import Evaluator

DENSE = ["flatten", {"type": "dense", "units": 4}]
CONV = {"type": "conv", "filters": 4, "kernel": 4}
LAST_STAGE = {"type": "tanh", "stage": 1}


def prepared(layers, changes=()):
    job = {
        "data": {"train": {"type": "random", "shape": [4, 4, 2], "classes": 3, "rows": 9}},
        "net": [
            *layers,
            {"name": "flat", "type": "flatten"},
            {"type": "dense", "units": 3},
            "softmax_loss",
        ],
        "train": {"steps": 100, "batch_size": 4},
    }
    return prepare(singax.load_job(job, changes))


@pytest.mark.parametrize(
    ("layers", "changes", "expected"),
    [
        ([*DENSE, "batch_norm"], {"train.batch_size": 1}, "one row at a time"),
        ([*DENSE, "batch_norm"], {"train.accumulate": 4}, "each batch of 4 is cut into 4"),
        (
            [*DENSE, "batch_norm", LAST_STAGE],
            {"cluster": {"mesh": {"stage": 2}, "micro_batches": 4}},
            "each batch of 4 is cut into 4",
        ),
        ([CONV, "batch_norm"], {"train.batch_size": 1, "cluster.worker_groups": 2}, "one row at"),
        ([*DENSE, {"type": "group_norm", "groups": 4}], {}, "each value by itself"),
        ([{"type": "dense", "units": 1}, "layer_norm"], {}, "each value by itself"),
        ([CONV, "mvn"], {}, "each value by itself"),
        ([{"type": "batch_norm", "momentum": 0.999}], {}, "end up 90% their initial values"),
        ([{"type": "batch_norm", "momentum": 0.1}], {}, "PyTorch's momentum"),
        ([], {"train.shuffle": False}, "the last 1 training row(s) are never trained on"),
        ([], {"train.eval_batches": 2}, "eval_batches has no effect"),
        ([], {"train.kernels": "reference", "train.workspace": "1MiB"}, "workspace has no effect"),
        (
            [{"type": "reshape", "shape": [4, 8]}, {"type": "rnn", "units": 2}],
            {"train.algorithm": "bptt", "train.wrap_around": True},
            "wrap_around has no effect under bptt",
        ),
        ([], {"updater": {"type": "optax", "name": "prodigy"}}, "set lr: 1"),
    ],
)
def test_a_trap_gets_one_warning(layers, changes, expected, caplog):
    prepared(layers, changes)
    (message,) = caplog.messages
    assert expected in message


@pytest.mark.parametrize(
    ("layers", "changes"),
    [
        (["batch_norm"], {"train.batch_size": 1}),
        ([*DENSE, "batch_norm", "layer_norm"], {"train.accumulate": 2}),
        ([*DENSE, {"type": "batch_norm", "frozen": True}], {"train.batch_size": 1}),
        ([{"type": "batch_norm", "debias": True}], {"train.steps": 2}),
        ([{"type": "group_norm", "groups": 2}], {}),
    ],
)
def test_a_sound_job_gets_none(layers, changes, caplog):
    prepared(layers, changes)
    assert not caplog.messages


@pytest.mark.parametrize(("tokens", "warns"), [([0, 1, 2], True), ([1, 2, 0], False)])
def test_padding_at_the_front_of_a_convolution_is_reported(tokens, warns, caplog):
    embed = {"type": "embed", "vocab": 3, "units": 2, "padding": 0}
    job = {
        "data": {"train": arrays(x=np.array([[1, 1, 1], tokens]), y=np.arange(2))},
        "net": [embed, "relu", CONV | {"kernel": 2}, "global_max_pool", "softmax_loss"],
        "train": {"steps": 1, "batch_size": 2},
    }
    prepare(singax.load_job(job))
    assert ('"x" has padding before real values' in caplog.text) == warns


def test_the_pure_functions_and_eager_layers_warn_of_one_row_too(caplog):
    net = prepared([*DENSE, "batch_norm"]).net
    batch = {"x": np.zeros((1, 4, 4, 2), "f"), "y": np.zeros(1, int)}
    jax.eval_shape(lambda key: net.apply(*net.init(key), batch), jax.random.key(0))
    assert not caplog.messages
    jax.eval_shape(lambda key: net.loss(*net.init(key), batch), jax.random.key(0))
    assert "one row at a time" in caplog.text
    caplog.clear()
    autograd.training = True
    try:
        autograd.BatchNorm2d(3)(tensor.from_numpy(np.ones((1, 3, 1, 1), "f")))
    finally:
        autograd.training = False
    assert "one value in each channel" in caplog.text


def test_a_last_batch_of_one_row_under_batch_statistics_is_reported_once(caplog):
    job = prepared([*DENSE, {"type": "batch_norm", "batch_statistics": True}])
    weights = {
        k: 0.1 + np.zeros(v.shape, "f") for k, v in (job.net.parameters | job.net.state).items()
    }
    evaluator = Evaluator(job.net, job.job.data, job.data.schema, job.placement, 4)
    for _ in range(2):
        evaluator.metrics((weights, weights), job.data.train, "test")
    (message,) = caplog.messages
    assert "the last batch has one row" in message

"""Batch norm statistics for the averaged weights."""

import json
import runpy

import numpy as np
import pytest
from small_jobs import (
    StopAt,
    arrays,
    assert_close,
    assert_same_run,
    blobs,
    process,
    records,
    slow,
    train,
    write,
)

import singax
from singax.runs.folder import RunFolder
from singax.training.averaged_statistics import AveragedStatistics

ROWS = blobs(24)


def job(norm="batch_norm", **cluster):
    norm = {"type": norm} if isinstance(norm, str) else norm
    return {
        "data": {"train": arrays(**ROWS), "test": arrays(**ROWS)},
        "net": [
            {"name": "fc", "type": "dense", "units": 4},
            {"name": "norm", "stage": 1, **norm},
            {"name": "logits", "type": "dense", "units": 3},
            "softmax_loss",
        ],
        "updater": {"type": "sgd", "lr": 1, "average": 1},
        "train": {"steps": 9, "batch_size": 8, "shuffle": False},
        "cluster": cluster,
    }


def assert_statistics_suit(run, prefix="norm.", ddof=1):
    batches = (ROWS["x"] @ run.params["fc.weight"] + run.params["fc.bias"]).reshape(3, 8, 4)
    np.testing.assert_allclose(run.state[f"{prefix}mean"], batches.mean((0, 1)), 1e-3, 1e-4)
    np.testing.assert_allclose(run.state[f"{prefix}var"], batches.var(1, ddof=ddof).mean(0), 1e-3)


@pytest.mark.parametrize(
    ("norm", "cluster"),
    [
        ("batch_norm", {}),
        slow({"type": "batch_norm", "debias": True}, {"mesh": {"data": 2}, "shard_state": True}),
        slow("batch_norm", {"mesh": {"stage": 2}}),
    ],
)
def test_the_statistics_are_those_of_the_averaged_weights(norm, cluster):
    run = train(job(norm, **cluster))
    assert_statistics_suit(run)
    assert run.evaluate()["test"] == pytest.approx(run.summary.metrics["test"], rel=1e-4)


LABEL_MEAN = """
import singax

@singax.register_layer("label_mean")
class LabelMean(singax.layers.Metric):
    def sums(self, inputs, context):
        return {"total": inputs[1].sum(), "count": len(inputs[1])}
"""


@pytest.mark.slow
def test_two_processes_measure_them_and_share_an_unpadded_last_batch():
    write("own.py", LABEL_MEAN)
    np.savez("rows.npz", **ROWS)
    np.savez("seven.npz", **blobs(7))
    data = {
        "train": {"type": "npz", "path": "rows.npz"},
        "test": {"type": "npz", "path": "seven.npz"},
    }
    net = [*job()["net"], {"name": "own", "type": "label_mean", "from": ["logits", "y"]}]
    write("job.json", json.dumps(job() | {"data": data, "net": net}))
    result = process("launch", "job.json", "--processes", "2", "--plugin", "own.py", "--out", "run")
    assert result.returncode == 0, result.stderr
    assert records("run", "test")[-1]["metrics"]["own"] == pytest.approx(6 / 7)
    runpy.run_path("own.py")
    assert_statistics_suit(singax.load("run"))


@pytest.mark.slow
def test_a_flax_batch_norm_gets_them_too():
    from flax import nnx

    from singax.nnx import register_module

    @register_module("flax_norm")
    def flax_norm(num_features: int, rngs):
        return nnx.BatchNorm(num_features, rngs=rngs)

    assert_statistics_suit(train(job("flax_norm")), ddof=0)


@pytest.mark.slow
def test_a_resumed_run_ends_with_the_same_ones():
    train(job(), "whole")
    train(job(), callbacks=[StopAt(4)])
    train(job())
    assert_same_run("run", "whole")


@pytest.mark.slow
def test_a_run_without_them_warns_and_a_new_run_from_it_gets_them(monkeypatch, caplog):
    with monkeypatch.context() as patched:
        patched.setattr(AveragedStatistics, "measure", lambda *_, **__: {})
        train(job(), callbacks=[StopAt(4)])
    caplog.clear()
    old = train(job())
    assert "not those of its averaged weights" in caplog.text
    np.testing.assert_equal(dict(old.state), RunFolder("run").checkpoints.newest().group("state"))
    new = train(job(), "new", {"train.init_from": "run", "train.steps": 1, "updater.lr": 0})
    assert_close(new.params, old.params)
    assert_statistics_suit(new)

"""Slips that are easy to make in a layer or metric of one's own."""

import numpy as np
import pytest
from small_jobs import (
    JOB,
    blobs,
    cli,
    cli_json,
    records,
    refusal,
    slow,
    train,
    write_job,
)

import singax
from singax.layers import Accuracy, Layer, Metric, Param, Tanh, mean_of
from singax.prepare.custom_sums import warn_of_custom_sums


def test_a_metric_may_return_a_numpy_number():
    @singax.register_layer("count")
    class Count(Accuracy):
        def value(self, sums):
            return np.float32(sums["count"])

    train(write_job(JOB.replace("type: accuracy", "type: count")))
    assert records("run", "test")[-1]["metrics"]["accuracy"] == 7


def test_an_initializers_name_in_place_of_the_object_is_refused_at_its_layer():
    @singax.register_layer("gain")
    class Gain(Tanh):
        def parameters(self, x):
            return {"gain": Param(x.shape[-1:], "xavier")}

    result = cli("check", write_job(JOB.replace("type: tanh", "type: gain")))
    assert result.exit_code == 2 and "job.yaml:6:" in result.stderr
    assert "its gain has 'xavier' in place of an initializer" in result.stderr


def by_hand(count):
    """A job with an accuracy that sums by hand, and one that is built in."""

    @singax.register_layer("by_hand")
    class ByHand(Metric):
        def sums(self, inputs, context):
            right = inputs[0].argmax(-1) == inputs[1]
            if count == "mean_of":
                return mean_of(right, context)
            if count == "one":
                return {"total": right.mean(), "count": 1}
            return {"total": right.sum(), count: len(right)}

    return JOB.replace("updater:", "  - {name: own, type: by_hand, from: [logits, y]}\nupdater:")


@pytest.mark.parametrize(
    "settings",
    [
        ["train.eval_batch_size=5"],
        slow(["train.eval_batch_size=5", "cluster.mesh.data=2", "cluster.device=cpu"]),
        slow(["cluster.mesh.stage=2", "cluster.device=cpu", "net.logits.stage=1"]),
    ],
)
def test_a_metric_that_sums_by_hand_to_a_python_count_sees_no_padding_rows(settings):
    run = train(write_job(by_hand("count")), overrides=[*settings, "train.steps=1"])
    test = blobs(7, seed=1)
    exact = np.mean(run.predict(test["x"])["logits"].argmax(1) == test["y"])
    assert 0 < exact < 1
    assert records("run", "test")[-1]["metrics"]["own"] == pytest.approx(exact)
    assert run.evaluate()["test"]["own"] == pytest.approx(exact)


@pytest.mark.parametrize(
    ("count", "cause"), [("count", "count padding rows"), ("one", "a mean of the batches' means")]
)
def test_check_warns_of_sums_by_hand(count, cause):
    (warning,) = cli_json("check", write_job(by_hand(count)))["warnings"]
    assert "job.yaml:11:" in warning and cause in warning and "mean_of" in warning


def test_check_accepts_mean_of_and_refuses_sums_without_a_count():
    assert "warnings" not in cli_json("check", write_job(by_hand("mean_of")))
    result = cli("check", write_job(by_hand("rows")))
    assert result.exit_code == 2 and 'a dictionary with a "count"' in result.stderr


@pytest.mark.parametrize("count", ["count", "mean_of"])
def test_sums_that_count_the_padding_of_sequences_get_a_warning(count, caplog):
    by_hand(count)
    net = [
        {"name": "logits", "type": "embed", "vocab": 3, "units": 3, "padding": 0},
        {"name": "own", "type": "by_hand"},
    ]
    job = {"data": {"train": {"type": "npz", "path": "-"}}, "net": net, "train": {"steps": 1}}
    warn_of_custom_sums(singax.compile(job, {"x": (5,), "y": (5,)}))
    assert ("only pad a sequence" in caplog.text) == bool(caplog.text) == (count == "count")


def test_a_total_may_keep_axes_of_size_one():
    class Kept(Metric):
        def sums(self, inputs, context):
            return {"total": inputs[0].sum(keepdims=True), "count": len(inputs[0])}

    net = singax.compile(singax.Graph([singax.Node("own", Kept(), ("x", "x"))]), {"x": (2,)})
    sums, _ = net.apply({}, {}, {"x": np.ones((3, 2))}, layers=["own"])
    assert net.results(sums, "test") == {"own": 2}


@pytest.mark.slow
def test_a_penalty_without_a_batch_axis_is_no_prediction():
    @singax.register_layer("penalty")
    class Penalty(Layer):
        def __call__(self, params, state, inputs, context):
            return ((inputs[0] ** 2).mean(),), state

    layers = "  - {name: size, type: penalty, from: logits}\n  - mean_loss\nupdater:"
    run = train(write_job(JOB.replace("updater:", layers)), overrides={"train.steps": 1})
    assert list(run.predict(blobs(3)["x"])) == ["logits"]
    assert "one number for a batch" in refusal(run.predict, blobs(3)["x"], layers=["size"])

import jax
import numpy as np
import pytest
from small_jobs import (
    StopAt,
    arrays,
    assert_close,
    assert_same_run,
    last_weights,
    refusal,
    smooth_job,
    train,
)

import singax
from singax.prepare import prepare
from singax.training.compiled_step import CompiledStep
from singax.training.pipeline import schedule

STAGED = {"cluster.mesh.stage": 2}


def small(net, fields, **train):
    return {
        "data": {"train": arrays(**fields)},
        "net": net,
        "updater": {"type": "adam", "lr": 0.01, "average": 0.9},
        "train": {"steps": 6, "batch_size": 4, **train},
        "cluster": {"device": "cpu"},
    }


def assert_stages_change_nothing(job, tolerance=1e-4):
    staged, plain = train(job, "staged", STAGED), train(job, "plain")
    assert_close(last_weights(staged.path), last_weights(plain.path), tolerance)
    assert_close(staged.summary.metrics["train"], plain.summary.metrics["train"], tolerance)


def test_the_schedule_keeps_every_stage_busy_but_for_filling_and_draining():
    ticks = [part + stage for part, stage in schedule(8, 3)]
    assert sorted(schedule(8, 3)) == [(part, stage) for part in range(8) for stage in range(3)]
    assert ticks == sorted(ticks) and np.bincount(ticks).tolist() == [1, 2, 3, 3, 3, 3, 3, 3, 2, 1]


def test_a_layers_parameters_and_momentum_lie_on_its_stage_alone():
    prepared = prepare(singax.load_job(smooth_job(norm=False), STAGED))
    step = CompiledStep(prepared)
    with step.loader.batches(0, transfer=True) as batches:
        state = step.advance(step.initialize({}), [next(batches)])
    first, second = jax.devices("cpu")[:2]
    for path, leaf in jax.tree.leaves_with_path((state.params, state.updater)):
        assert leaf.devices() == {first if path[-1].key.startswith(("conv", "grouped")) else second}
    assert prepared.micro_batches == 8


def test_batch_statistics_keep_the_batch_whole_and_say_so(caplog):
    assert prepare(singax.load_job(smooth_job(), STAGED)).micro_batches == 1
    assert "the stages take turns" in caplog.text


@pytest.mark.slow
def test_towers_on_two_stages_share_weights_and_meet_on_the_first():
    x = np.random.default_rng(0).normal(size=(3, 8, 5)).astype(np.float32)
    net = [
        {"name": "left", "type": "dense", "units": 5, "from": "a"},
        {"name": "right", "type": "dense", "units": 5, "from": "b", "share": "left", "stage": 3},
        {"name": "both", "type": "add", "from": ["left", "right"]},
        {"name": "side", "type": "mse_loss", "from": ["both", "y"], "weight": 0.5},
        {"name": "back", "type": "add", "from": ["both", "left", "right"], "stage": 0},
        {"name": "loss", "type": "mse_loss", "from": ["back", "y"]},
    ]
    assert_stages_change_nothing(small(net, {"a": x[0], "b": x[1], "y": x[2]}))


@pytest.mark.slow
@pytest.mark.parametrize("algorithm", ["bp", "bptt"])
def test_masks_and_carries_cross_the_stages(algorithm):
    rng = np.random.default_rng(0)
    tokens = rng.integers(1, 7, (16, 5)) * (np.arange(5) < rng.integers(1, 6, (16, 1)))
    net = [
        {"type": "embed", "vocab": 7, "units": 4, "padding": 0},
        {"type": "gru", "units": 4},
        {"type": "dense", "units": 7, "stage": 1},
        "softmax_loss",
    ]
    assert_stages_change_nothing(
        small(net, {"x": tokens, "y": tokens[:, ::-1]}, algorithm=algorithm)
    )


@pytest.mark.slow
def test_float16_scales_the_loss_across_the_stages():
    x = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
    net = [{"type": "dense", "units": 3}, {"type": "dense", "units": 3, "stage": 1}, "mse_loss"]
    job = small(net, {"x": x / 10, "y": x / 10}, precision="f16") | {
        "updater": {"type": "sgd", "lr": 1}
    }
    assert_stages_change_nothing(job, 2e-3)


@pytest.mark.slow
@pytest.mark.optimized
def test_a_pipeline_resumes_bit_for_bit():
    job = smooth_job(norm=False, mesh={"stage": 2})
    train(job, callbacks=[StopAt(7)])
    assert_same_run(train(job).path, train(job, "straight").path)


def test_an_updater_that_couples_the_parameters_is_refused():
    job = smooth_job(mesh={"stage": 2}) | {"updater": {"type": "optax", "name": "prodigy"}}
    assert "needs them all at once" in refusal(prepare, singax.load_job(job))


def test_a_net_that_mixes_its_rows_is_never_cut():
    job, mixing = smooth_job(norm=False, mesh={"stage": 2}), {"net.tanh.whole_batch": True}
    assert prepare(singax.load_job(job, mixing)).micro_batches == 1
    cut = singax.load_job(job, mixing | {"cluster.micro_batches": 2})
    assert "layers that mix its rows" in refusal(prepare, cut)

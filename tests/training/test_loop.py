import gc
import io
import re
import threading
import weakref

import jax
import numpy as np
import pytest
from small_jobs import (
    JOB,
    arrays,
    assert_close,
    blobs,
    records,
    saved_steps,
    slow,
    train,
    write_job,
)

import singax
from singax.runs.folder import RunFolder
from singax.training.console import progress_display
from singax.training.loader import Loader


class Watcher(singax.Callback):
    def __init__(self):
        self.params, self.events = {}, []

    def on_start(self, training):
        self.params[training.step] = training.parameters()

    on_step = on_start

    def on_checkpoint(self, training):
        self.events.append(training.step)

    def on_end(self, training):
        self.events.append("end")


def linear_job(x, y, updater, weight=0, **train):
    init = {"weight": {"init": {"type": "constant", "value": weight}}}
    source = arrays(x=np.float32(x), y=np.float32(y))
    return {
        "data": {"train": source, "test": source},
        "net": [
            {"name": "fc", "type": "dense", "units": 1, "bias": False, "params": init},
            {"name": "loss", "type": "mse_loss"},
        ],
        "updater": {"type": "sgd", **updater},
        "train": {"shuffle": False, **train},
    }


@pytest.mark.optimized
def test_training_is_gradient_descent_as_numpy_does_it():
    x, y = blobs(7)["x"], np.arange(7.0)
    schedule = {"type": "step", "every": 2, "gamma": 0.5}
    job = linear_job(
        x,
        y,
        {"lr": 0.05, "schedule": schedule, "average": 0.6},
        epochs=3,
        batch_size=3,
        display_every=2,
    )
    run, w, average, losses = train(job), np.zeros(4), 0, []
    for t, rows in enumerate([slice(0, 3), slice(3, 6)] * 3):  # the seventh row is a short batch
        errors = x[rows] @ w - y[rows]
        losses.append(np.square(errors).mean())
        w = w - 0.05 * 0.5 ** (t // 2) * 2 * x[rows].T @ errors / 3
        average += max(0.4, 1 / (t + 1)) * (w - average)
    assert_close(RunFolder("run").checkpoints.newest().group("params"), {"fc.weight": w[:, None]})
    assert_close(run.params, {"fc.weight": average[:, None]})
    logged = records("run", "train")
    assert [r["metrics"]["loss"] for r in logged] == pytest.approx(
        np.reshape(losses, (3, 2)).mean(1), 1e-5
    )
    assert [(r["lr"], r["epoch"]) for r in logged] == [(0.05, 1), (0.025, 2), (0.0125, 3)]
    assert run.summary.metrics["test"]["loss"] == pytest.approx(
        np.square(x @ average - y).mean(), 1e-5
    )


@pytest.mark.parametrize("batch_size", [1, 2, 5])
def test_evaluation_weighs_every_row_once(batch_size):
    job = linear_job(
        np.ones((3, 1)),
        np.sqrt([10, 10, 1]),
        {"lr": 0},
        steps=1,
        batch_size=1,
        eval_batch_size=batch_size,
    )
    assert train(job).summary.metrics["test"]["loss"] == pytest.approx(7.0)


def test_a_cap_on_batches_holds_during_training_and_not_for_the_result():
    job = linear_job(
        np.ones((3, 1)),
        np.sqrt([10, 10, 1]),
        {"lr": 0},
        steps=2,
        batch_size=2,
        eval_batches=1,
        test_every=1,
    )
    assert train(job).summary.metrics["test"]["loss"] == pytest.approx(7.0)
    assert [r["metrics"]["loss"] for r in records("run", "test")] == pytest.approx([10, 7])


ADAMW = {
    "updater": {
        "type": "adamw",
        "lr": 0.05,
        "weight_decay": 0.1,
        "schedule": "cosine",
        "clip_norm": 0.5,
    }
}


@pytest.mark.slow
@pytest.mark.optimized
@pytest.mark.parametrize(
    "change",
    [{"train.accumulate": 3}, {"train.data_on_device": True, "train.steps_per_dispatch": 3}],
)
def test_how_a_batch_is_computed_changes_only_the_rounding(change):
    # With an ignored class the parts count unequal numbers of rows.
    base = ADAMW | {"train.steps": 5, "train.batch_size": 12, "net.loss.ignore": 2}
    path = write_job(rows=30)
    whole, changed = train(path, "whole", base), train(path, "changed", base | change)
    assert_close(changed.params, whole.params)
    for ours, theirs in zip(records("changed"), records("whole"), strict=True):
        assert_close(ours["metrics"], theirs["metrics"])


def test_data_that_cannot_be_put_on_the_device_fails_before_the_run_begins(monkeypatch):
    def unreadable(loader):
        raise singax.InputError("row 3 is damaged")

    monkeypatch.setattr(Loader, "device_data", property(unreadable))
    with pytest.raises(singax.InputError, match="row 3"):
        train(write_job(), overrides={"train.data_on_device": True})
    assert not RunFolder("run").exists


def test_there_is_one_trace_for_training_and_one_for_evaluation():
    traces = []

    @singax.register_layer("counted")
    class Counted(singax.layers.Layer):
        def __call__(self, params, state, inputs, context):
            if context.rows is not None or context.weights is not None:  # not shape inference
                traces.append(context.training)
            return inputs, state

    changes = {
        "train.epochs": 3,
        "train.batch_size": 16,
        "data.validation": 0.2,
        "train.test_every": 4,
    }
    train(write_job(JOB.replace("tanh", "counted"), rows=103), overrides=changes)
    assert traces == [True, False]


def test_the_state_is_donated_and_the_host_reads_nothing_between_displays(monkeypatch):
    from singax.training.compiled_step import CompiledStep

    given, reads, advance = [], [], CompiledStep.advance
    array_type = type(jax.numpy.zeros(1))
    value = array_type._value
    monkeypatch.setattr(
        CompiledStep, "advance", lambda self, s, b: given.append(s) or advance(self, s, b)
    )
    monkeypatch.setattr(
        array_type, "_value", property(lambda a: reads.append(len(given)) or value.fget(a))
    )
    train(write_job(), overrides={"train.display_every": 10})
    assert all(state.params["fc1.weight"].is_deleted() for state in given)
    assert set(reads) - {0} == {10, 15}


def test_each_interval_has_its_first_step():
    watcher = Watcher()
    train(
        write_job(rows=30),
        overrides={
            "data.validation": 0.2,
            "updater.lr": 0,
            "train": {
                "steps": 15,
                "batch_size": 2,
                "display_every": 6,
                "display_first": 1,
                "validate_every": 5,
                "validate_first": 3,
                "test_every": 9,
                "test_first": 0,
                "checkpoint_every": 2,
                "checkpoint_first": 9,
                "keep_checkpoints": 2,
            },
        },
        callbacks=[watcher],
    )
    steps = {
        phase: [r["step"] for r in records("run", phase)]
        for phase in ("train", "validation", "test")
    }
    assert steps == {"train": [1, 7, 13, 15], "validation": [3, 8, 13, 15], "test": [0, 9, 15]}
    assert watcher.events == [3, 9, 11, 13, 15, "end"]
    assert saved_steps("run") == [3, 13, 15]  # nothing beats the first validation


def test_checkpoints_come_by_the_clock_too():
    train(write_job(), overrides={"train.steps": 4, "train.checkpoint_minutes": 1e-9})
    assert saved_steps("run") == [2, 3, 4]


def overshooting_job(**changes):
    """The weight climbs from 0 to 1 in halves, and validation wants 0.76."""
    job = linear_job(
        [[1.0]],
        [1.0],
        {"lr": 0.25, **changes.pop("updater", {})},
        steps=50,
        batch_size=1,
        **changes,
    )
    job["data"]["validation"] = arrays(x=np.ones((1, 1), "f"), y=np.float32([0.76]))
    return job


def test_early_stopping_ends_the_run_and_the_best_checkpoint_is_the_one_used():
    run = train(overshooting_job(early_stopping=3, keep_checkpoints=1))
    assert (run.summary.step, run.summary.best_step, run.summary.stopped_early) == (5, 2, True)
    assert (run.checkpoint, run.step, run.params["fc.weight"].item()) == ("best", 2, 0.75)
    assert run.summary.metrics["test"] == run.evaluate()["test"] == {"loss": 0.0625}
    assert singax.load("run", checkpoint="last").params["fc.weight"].item() == 1 - 2**-5
    assert train(overshooting_job(early_stopping=3, keep_checkpoints=1)).summary.step == 5


def test_a_gain_below_min_delta_does_not_put_stopping_off():
    run = train(overshooting_job(early_stopping={"patience": 1, "min_delta": 0.1}))
    assert (run.summary.step, run.summary.best_step) == (2, 2)


def test_a_monitored_accuracy_is_maximised():
    changes = {
        "data.validation": 0.5,
        "train.monitor": "accuracy",
        "train.validate_every": 1,
        "train.steps": 6,
    }
    run = train(write_job(rows=60), overrides=changes)
    accuracies = [record["metrics"]["accuracy"] for record in records("run", "validation")]
    assert run.step == 1 + np.argmax(accuracies) != 1 + np.argmin(accuracies)


def test_the_plateau_schedule_cuts_the_rate_that_is_used():
    schedule, watcher = (
        {"type": "plateau", "patience": 2, "gamma": 0.1, "final_lr": 0.01},
        Watcher(),
    )
    train(
        overshooting_job(updater={"schedule": schedule}, display_every=1),
        overrides={"train.steps": 8},
        callbacks=[watcher],
    )
    rates = [record["lr"] for record in records("run", "train")]
    assert rates == [0.25] * 4 + [0.025] * 2 + [0.01] * 2
    assert watcher.params[8]["fc.weight"].item() == pytest.approx(
        1 - np.prod(1 - 2 * np.array(rates))
    )


def test_frozen_parameters_and_statistics_do_not_move():
    watcher = Watcher()
    changes = {
        "net.tanh": {"name": "norm", "type": "batch_norm", "frozen": True},
        "net.fc1.params.weight.frozen": True,
    }
    run = train(write_job(), overrides=changes | {"updater.weight_decay": 0.1}, callbacks=[watcher])
    moved = {name for name, start in watcher.params[0].items() if (start != run.params[name]).any()}
    assert moved == {"fc1.bias", "logits.weight", "logits.bias"}
    assert_close(run.state, {"norm.mean": np.zeros(8), "norm.var": np.ones(8)}, 0)


@pytest.mark.optimized
def test_a_loss_that_is_not_finite_names_its_step_and_keeps_the_last_good_checkpoint():
    # Each step multiplies the weight by -1e5, so the loss of step 5 is 1e40.
    job = linear_job(
        [[1.0]],
        [0.0],
        {"lr": 50_000.5},
        1,
        steps=100,
        batch_size=1,
        display_every=7,
        checkpoint_every=3,
    )
    with pytest.raises(singax.RunError, match=r"not finite at step 5\n(.*\n)*.*step 3 is kept"):
        train(job)
    assert saved_steps("run") == [3] and records("run") == []


def test_weights_that_overflow_in_the_last_step_are_not_saved():
    with pytest.raises(singax.RunError, match=r"fc\.weight is not finite after step 1"):
        train(linear_job([[1.0]], [1e10], {"lr": 1e30}, steps=1, batch_size=1))
    assert saved_steps("run") == []


@pytest.mark.optimized
@pytest.mark.parametrize("precision", ["bf16", slow("f16")])
def test_half_precision_follows_float32_with_float32_weights(precision):
    path, changes = write_job(rows=60), {"train.batch_size": 20, "updater.lr": 0.03}
    full = train(path, "full", changes)
    half = train(path, "half", changes | {"train.precision": precision})
    assert {array.dtype.name for array in half.params.values()} == {"float32"}
    assert_close(half.params, full.params, 0.03)
    assert not np.allclose(half.params["fc1.weight"], full.params["fc1.weight"], atol=1e-6)


@pytest.mark.optimized
def test_f16_skips_the_steps_that_overflow_and_keeps_gradients_that_would_vanish():
    # The gradient of 200 overflows until the scale has been halved seven times, to 256.
    run = train(linear_job([[1.0]], [100.0], {"lr": 0.01}, steps=8, batch_size=1, precision="f16"))
    assert run.params["fc.weight"].item() == pytest.approx(2.0)
    tiny = train(
        linear_job([[1e-4]], [1e-4], {"lr": 1}, steps=1, batch_size=1, precision="f16"), "tiny"
    )
    assert tiny.params["fc.weight"].item() == pytest.approx(2e-8, 1e-2)


@pytest.mark.slow
@pytest.mark.optimized
def test_f16_warns_once_if_the_gradients_overflow_without_scaling(caplog):
    settings = {"steps": 18, "batch_size": 1, "precision": "f16", "display_every": 1}
    run = train(linear_job([[1.0]], [1e7], {"lr": 0.01}, **settings))
    assert run.params["fc.weight"].item() == 0
    (warning,) = caplog.messages
    assert "overflow even without loss scaling" in warning


def test_running_out_of_memory_says_what_to_lower():
    with pytest.raises(singax.RunError, match=r"out of memory.*\n.*lower train\.batch_size"):
        train(write_job(), callbacks=[Exhausting()])


class Exhausting(singax.Callback):
    def on_step(self, training):
        jax.jit(lambda: jax.numpy.zeros((2**24, 2**24)))().block_until_ready()


def test_a_terminal_gets_a_bar_and_a_log_gets_plain_lines():
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    terminal, log = Terminal(), io.StringIO()
    train(write_job(), callbacks=[progress_display(terminal), progress_display(log)])
    assert re.search(r"━.*15/15.*loss \d.*samples/s.*\d:\d\d:\d\d", terminal.getvalue())
    line = r"step +\d+/15  train  loss \S+  accuracy \S+  grad norm \S+  "
    line += r"lr 0.1  [\d,]+ samples/s  \d:\d\d:\d\d left\n"
    assert re.fullmatch(f"({line}){{4}}step 15/15  test .*\n", log.getvalue())


@pytest.mark.parametrize(
    "settings",
    [
        {},
        slow({"train.accumulate": 2, "train.debug": True, "data.validation": 0.3}),
        slow({"cluster.mesh.stage": 2, "net.logits.stage": 1}),
    ],
)
def test_a_call_of_train_leaves_no_thread_and_no_data_behind(settings, monkeypatch):
    init, data, threads = Loader.__init__, [], set(threading.enumerate())

    def watched(self, prepared):
        data.append(weakref.ref(prepared.data.train))
        init(self, prepared)

    monkeypatch.setattr(Loader, "__init__", watched)
    gc.disable()  # Python counts objects and not their bytes, so it may not collect for long
    try:
        run = train(write_job(), overrides=settings)
        assert run.summary.step == 15 and [held() for held in data] == [None]
        run.evaluate()
        weight = weakref.ref(run.params["fc1.weight"])
        del run
        assert weight() is None
    finally:
        gc.enable()
    assert set(threading.enumerate()) <= threads


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        slow({"updater.clip_norm": 0.01}),
        slow({"train.kernels": "reference", "train.accumulate": 2}),
        slow({"cluster.mesh": {"stage": 2}, "net.second.stage": 1, "updater.clip_norm": 0.01}),
    ],
)
def test_the_log_has_the_norm_of_the_gradients_before_clipping(overrides):
    x, y = np.float32(np.random.default_rng(0).normal(size=(2, 4, 3)))
    ones = {
        "bias": False,
        "units": 3,
        "params": {"weight": {"init": {"type": "constant", "value": 1}}},
    }
    job = {
        "data": {"train": arrays(x=x, y=y)},
        "net": [{"type": "dense", **ones}, {"name": "second", "type": "dense", **ones}, "mse_loss"],
        "updater": {"type": "sgd", "lr": 0},
        "train": {"steps": 2, "batch_size": 4},
    }
    train(job, overrides=overrides)
    w = np.ones((3, 3))
    error = 2 * (x @ w @ w - y) / y.size
    expected = np.linalg.norm([x.T @ error @ w.T, (x @ w).T @ error])
    assert records("run", "train")[-1]["grad_norm"] == pytest.approx(expected, rel=1e-5)

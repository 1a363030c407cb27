import json
import os
import shutil
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import jax
import pytest
from small_jobs import (
    SINGAX,
    assert_same_run,
    records,
    refusal,
    saved_steps,
    slow,
    train,
    write_job,
)

import singax
from singax.processes.streams import ignoring_output_errors
from singax.training import compiled_step
from singax.training.evaluation import Evaluator

LONG = [
    "train.steps=3000",
    "train.display_every=50",
    "train.checkpoint_every=600",
    "updater.lr=0.01",
]


def start(*overrides):
    flags = [f"--set={override}" for override in (*LONG, *overrides)]
    command = [*SINGAX, "train", "job.yaml", "--out=run", "--json", *flags]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)


def wait_for(condition, child):
    deadline = time.monotonic() + 200
    while not condition():
        assert child.poll() is None and time.monotonic() < deadline
        time.sleep(0.001)


@pytest.mark.slow
def test_a_kill_while_saving_or_between_saves_loses_nothing():
    train(write_job(), "straight", LONG)

    def saving():
        return saved_steps("run") and any(Path("run/checkpoints").glob("*tmp*"))

    for moment in (saving, lambda: max(saved_steps("run")) >= 1800):
        with start() as child:
            wait_for(moment, child)
            child.kill()
    train("job.yaml", "run", LONG)  # the dead process's lock is no obstacle
    assert_same_run("run", "straight")
    assert not any(Path("run/checkpoints").glob("*tmp*"))


@pytest.mark.slow
def test_a_second_process_is_refused_and_sigterm_exits_with_75():
    write_job()
    with start("train.steps=1e9") as child:
        try:
            wait_for(lambda: Path("run/metrics.jsonl").exists(), child)
            assert "another process is training in run" in refusal(train, "job.yaml", "run", LONG)
            child.terminate()
            output, _ = child.communicate(timeout=200)
        finally:
            child.kill()
    assert child.returncode == 75
    assert json.loads(output)["step"] == max(saved_steps("run"))


class SignalAt(singax.Callback):
    def __init__(self, step, number=signal.SIGTERM):
        self.step, self.number = step, number

    def on_step(self, training):
        if training.step == self.step:
            signal.raise_signal(self.number)


@contextmanager
def handled_by(number, handler):
    before = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, before)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_first(number):
    def killed(*_):
        pytest.fail("the signal was not caught")

    with handled_by(number, killed):
        with pytest.raises(singax.Interrupted, match=f"{number.name} at step 6"):
            train(write_job(), callbacks=[SignalAt(6, number)])
        assert saved_steps("run") == [6] and signal.getsignal(number) is killed


@pytest.mark.slow
def test_under_nohup_a_hangup_does_not_stop_the_run():
    with handled_by(signal.SIGHUP, signal.SIG_IGN):
        assert train(write_job(), callbacks=[SignalAt(6, signal.SIGHUP)]).summary.step == 15


class SimulatedDevice:
    """Queues the steps that it is given, and its clock runs only while the host waits for them."""

    def __init__(self, monkeypatch, seconds_per_step):
        self.now, self.queued, self.waits = 0.0, 0, []
        advance = compiled_step.CompiledStep.advance

        def queue(step, state, batches):
            self.queued += len(batches)
            return advance(step, state, batches)

        def wait(_):
            self.waits.append(self.queued)
            self.now, self.queued = self.now + self.queued * seconds_per_step, 0

        monkeypatch.setattr(compiled_step.CompiledStep, "advance", queue)
        monkeypatch.setattr(compiled_step, "time", self)
        monkeypatch.setattr(jax, "block_until_ready", wait)

    def perf_counter(self):
        return self.now


@pytest.mark.parametrize(
    ("seconds", "accelerator", "waits"),
    [(1.5, False, [1] * 15), (1 / 1024, False, [1]), slow(0.25, True, [1, 4, 4, 4])],
)
def test_about_a_second_of_steps_is_queued_before_a_save(seconds, accelerator, waits, monkeypatch):
    device = SimulatedDevice(monkeypatch, seconds)
    monkeypatch.setattr(compiled_step, "on_accelerator", lambda _: accelerator)
    train(write_job(), overrides={"train.display_every": 15, "train.data_on_device": accelerator})
    assert device.waits == waits


def signal_in_evaluation(monkeypatch, phase, number):
    """Send SIGTERM as the ``number``-th evaluation of a phase begins."""
    metrics, seen = Evaluator.metrics, []

    def signalled(self, weights, dataset, kind, *args):
        seen.append(kind)
        if kind == phase and seen.count(phase) == number:
            signal.raise_signal(signal.SIGTERM)
        return metrics(self, weights, dataset, kind, *args)

    monkeypatch.setattr(Evaluator, "metrics", signalled)


LONG_EVALUATIONS = {
    "data.validation": 0.5,
    "data.test.path": "train.npz",
    "train.validate_every": 5,
    "train.test_every": 5,
    "train.keep_checkpoints": 1,
    "updater.lr": 2,
    "updater.schedule": {"type": "plateau", "patience": 1},
}


@pytest.mark.slow
@pytest.mark.parametrize(("phase", "step"), [("validation", 15), ("validation", 10), ("test", 10)])
def test_a_signal_cuts_a_long_evaluation_short_and_the_resume_makes_up_for_it(
    phase, step, monkeypatch
):
    train(write_job(rows=160), "straight", LONG_EVALUATIONS)
    signal_in_evaluation(monkeypatch, phase, step // 5)
    with pytest.raises(singax.Interrupted, match=f"at step {step},"):
        train("job.yaml", "run", LONG_EVALUATIONS)
    assert max(saved_steps("run")) == step and records("run", phase)[-1]["step"] == step - 5
    shutil.copytree("run", "killed")
    train("job.yaml", "run", LONG_EVALUATIONS)
    assert_same_run("run", "straight")
    shutil.copy("run/metrics.jsonl", "killed")  # as if a resume had been killed before it saved
    train("job.yaml", "killed", LONG_EVALUATIONS)
    assert_same_run("killed", "straight")


@pytest.mark.slow
def test_a_validation_that_is_cut_short_can_still_stop_the_run_early(monkeypatch):
    settings = LONG_EVALUATIONS | {"train.early_stopping": {"patience": 1, "min_delta": 100}}
    assert train(write_job(rows=160), "straight", settings).summary.step == 10
    signal_in_evaluation(monkeypatch, "validation", 2)
    with pytest.raises(singax.Interrupted, match="at step 10,"):
        train("job.yaml", "run", settings)
    shutil.copytree("run", "killed")
    singax.train("run")
    assert_same_run("run", "straight")
    shutil.copy("run/metrics.jsonl", "killed")
    train("job.yaml", "killed", settings)
    assert_same_run("killed", "straight")


def closed_pipe():
    read_end, write_end = os.pipe()
    os.close(read_end)
    return open(write_end, "w")  # noqa: PTH123


def closed_terminal():
    window, terminal = os.openpty()
    os.close(window)
    return open(terminal, "w")  # noqa: PTH123


@pytest.mark.parametrize("dead_end", [closed_pipe, slow(closed_terminal)])
def test_the_library_trains_on_when_nobody_reads_its_progress(dead_end, caplog):
    with dead_end() as stream, redirect_stderr(stream):
        assert singax.train(write_job(), "run").summary.step == 15
    assert caplog.text.count("the rest of standard error is dropped") == 1


def test_a_run_in_another_thread_leaves_the_streams_alone():
    def streams_while_training():
        with ignoring_output_errors():
            return sys.stdout, sys.stderr

    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(streams_while_training).result() == (sys.stdout, sys.stderr)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "run"),
    [
        (["train"], "out"),
        (["launch", "--processes=1"], "out"),
        (["sweep", "--vary=updater.lr=0.1,0.2", "--set=data.validation=0.3"], "out/002"),
    ],
)
def test_a_command_trains_on_when_nobody_reads_its_output(words, run):
    with closed_pipe() as pipe:
        argv = [*SINGAX, *words, write_job(), "--out=out"]
        done = subprocess.run(argv, stdout=pipe, stderr=pipe, timeout=240)
    assert done.returncode == 0 and max(saved_steps(run)) == 15

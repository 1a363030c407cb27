import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from small_jobs import SINGAX, assert_same_run, refusal, saved_steps, train, write_job

import singax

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


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT])
def test_a_signal_saves_first(number):
    class Sender(singax.Callback):
        def on_step(self, training):
            if training.step == 6:
                os.kill(os.getpid(), number)

    handler = signal.getsignal(number)
    with pytest.raises(singax.Interrupted, match=f"{number.name} at step 6"):
        train(write_job(), callbacks=[Sender()])
    assert saved_steps("run") == [6] and signal.getsignal(number) is handler

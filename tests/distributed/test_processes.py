"""Real processes on loopback. A plug-in lets an accident happen to one of them at a set step."""

import json
import signal
import socket
import subprocess
import time
from pathlib import Path

import psutil
import pytest
from small_jobs import (
    SINGAX,
    assert_close,
    assert_same_run,
    cli,
    last_weights,
    process,
    saved_steps,
    smooth_job,
    train,
    write,
    write_job,
)

ACCIDENT = """
import json, os, pathlib, psutil
import jax
from singax.data import Dataset
from singax.training.compiled_step import CompiledStep

advance, take, rows = CompiledStep.advance, Dataset.take, []

def counted(self, taken, names):
    rows.extend(taken.tolist())
    return take(self, taken, names)

def eventful(self, state, batches):
    rank, step = jax.process_index(), int(state.step)
    listens = [c.laddr.ip for c in psutil.Process().net_connections() if c.status == "LISTEN"]
    seen = {{"listens": listens, "rows": rows[:48 // jax.process_count()]}}
    if step == 0:
        pathlib.Path(f"seen-{{rank}}.json").write_text(json.dumps(seen))
    if (rank, step) == ({rank}, {step}) and not os.path.exists("happened"):
        pathlib.Path("happened").touch()
        os.kill({target}, {signal})
    return advance(self, state, batches)

CompiledStep.advance, Dataset.take = eventful, counted
"""


SLOW_DISK = """
import time
from singax.runs.checkpoints import Checkpoints

commit = Checkpoints._commit

def slowly(self, staged, step):
    time.sleep(5)
    if len(psutil.Process().parent().children()) == 2:
        pathlib.Path("both were there").touch()
    commit(self, staged, step)

Checkpoints._commit = slowly
"""

REVERSED = """
import jax
from jaxlib import xla_client
from singax.training.loop import Loop

make, run = xla_client.make_cpu_client, Loop.run

def reversed_client(*args, node_id, num_nodes, **options):
    return make(*args, node_id=num_nodes - 1 - node_id, num_nodes=num_nodes, **options)

def telling(self, signals):
    print("primary", self._group.is_primary, "has index", jax.process_index())
    return run(self, signals)

xla_client.make_cpu_client, Loop.run = reversed_client, telling
"""


def accident(number=0, rank=1, step=4, target="os.getpid()"):
    Path("happened").unlink(missing_ok=True)
    write("accident.py", ACCIDENT.format(signal=int(number), rank=rank, step=step, target=target))
    return "--plugin", "accident.py"


def launch(count, *more, job="job.json", out="run", plugin=()):
    return process(*plugin, "launch", job, "--processes", str(count), "--out", out, "--json", *more)


def answer(done, status=0):
    assert done.returncode == status and "Traceback" not in done.stderr, done.stderr
    return json.loads(done.stdout)


def survivors():
    def here(found):
        return found.info["cwd"] == str(Path.cwd()) and "--rank" in " ".join(
            found.info["cmdline"] or ()
        )

    return list(filter(here, psutil.process_iter(["cwd", "cmdline"])))


def by_hand(*more_for_each, count=2):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        flags = [f"--coordinator=127.0.0.1:{probe.getsockname()[1]}", f"--processes={count}"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [
        subprocess.Popen([*SINGAX, "train", *more, *flags, f"--rank={rank}"], **pipes)
        for rank, more in enumerate(more_for_each)
    ]
    try:
        return [(*one.communicate(timeout=200), one.returncode) for one in started]
    finally:
        for one in started:
            one.kill()


@pytest.fixture
def job():
    job = smooth_job()
    job["train"] |= {"kernels": "reference", "checkpoint_every": 5}
    write("job.json", json.dumps(job))
    return job


@pytest.mark.slow
def test_four_processes_match_one_and_survive_a_kill(job):
    unbroken = answer(launch(4, out="unbroken", plugin=accident()))
    alone = train(job, "alone")
    assert_close(last_weights("unbroken"), last_weights("alone"), 1e-4)
    assert_close(unbroken["metrics"]["test"], alone.summary.metrics["test"], 1e-4)

    seen = [json.loads(Path(f"seen-{rank}.json").read_text()) for rank in range(4)]
    assert {ip.removeprefix("::ffff:") for one in seen for ip in one["listens"]} == {"127.0.0.1"}
    shares = [row for one in seen[1:] for row in one["rows"]]  # of the first epoch's 48 rows
    assert len(shares) == len(set(shares)) == 36

    done = launch(4, plugin=accident(signal.SIGKILL, rank=2, step=17))
    assert answer(done)["restarts"] == 1 and answer(done)["resumed_from"] in (10, 15)
    assert "process 2 was killed by SIGKILL" in done.stderr and "[0] step 20/20" in done.stderr
    assert_same_run("run", "unbroken")
    assert not survivors()


@pytest.mark.slow
def test_a_signal_to_one_saves_all_and_the_run_goes_on_in_any_number_of_processes(job):
    job["data"]["validation"] = job["data"]["test"]
    job["train"]["validate_every"] = 5
    write("job.json", json.dumps(job))
    hybrid = "--set", "cluster.mesh={data: 2, model: 2}", "--set", "cluster.shard_state=true"
    step = answer(launch(2, *hybrid, plugin=accident(signal.SIGTERM)), 75)["step"]
    assert 4 < step < 12 and saved_steps("run")[-1] == step and not survivors()
    train(job, overrides={"train.steps": 15})
    resumed, alone = answer(launch(2, *hybrid)), train(job, "alone")
    assert (resumed["resumed_from"], resumed["best_step"]) == (15, alone.summary.best_step)
    assert_close(last_weights("run"), last_weights("alone"), 1e-4)
    assert_close(resumed["metrics"]["test"], alone.summary.metrics["test"], 1e-4)


@pytest.mark.slow
def test_ranks_that_are_not_jaxs_process_indices_save_and_resume():
    """As on a TPU pod, where the hardware numbers the processes."""
    write("reversed.py", REVERSED)
    train(write_job(), overrides={"train.steps": 5})
    done = launch(2, job="job.yaml", plugin=("--plugin", "reversed.py"))
    assert answer(done)["resumed_from"] == 5 and "primary True has index 1" in done.stderr
    assert saved_steps("run") == [5, 15]
    assert_close(last_weights("run"), train("job.yaml", "alone").params)


@pytest.mark.slow
def test_the_others_wait_for_a_slow_last_checkpoint():
    plugin = accident(signal.SIGTERM)
    with Path("accident.py").open("a") as file:
        file.write(SLOW_DISK)
    step = answer(launch(2, job=write_job(), plugin=plugin), 75)["step"]
    assert saved_steps("run") == [step] and Path("both were there").exists()


@pytest.mark.slow
def test_a_frozen_process_stops_the_rest_within_the_heartbeat_timeout():
    settings = "--set", "cluster.heartbeat_timeout=5", "--set", "cluster.restarts=0"
    done = launch(2, *settings, job=write_job(), plugin=accident(signal.SIGSTOP))
    assert "after 0 restart(s)" in answer(done, 1)["error"] and not survivors()


@pytest.mark.slow
def test_the_processes_save_and_go_when_the_launcher_is_killed():
    plugin = accident(signal.SIGKILL, target="os.getppid()")
    done = launch(2, "--set", "train.steps=10000000", job=write_job(), plugin=plugin)
    assert done.returncode == -signal.SIGKILL
    for _ in range(600):
        time.sleep(0.1 * bool(survivors()))
    assert not survivors() and saved_steps("run")


@pytest.mark.slow
def test_a_mistake_is_shown_once_and_not_tried_again():
    done = launch(2, "--set", "train.batch_size=3", job=write_job())
    assert "a batch of 3 rows does not divide among 2 devices" in answer(done, 2)["error"]
    assert done.stderr.count("does not divide") == 1 and not Path("run").exists()


@pytest.mark.slow
@pytest.mark.optimized
def test_processes_started_by_hand_print_one_json_object_between_them():
    words = [str(write_job()), "--json"]
    first, second = by_hand(words, words)
    assert json.loads(first[0] + second[0])["step"] == 15 and first[2] == second[2] == 0


@pytest.mark.slow
def test_processes_with_different_jobs_are_told_the_difference():
    job = str(write_job())
    (_, first, status), (*_, other_status) = by_hand([job], [job, "--set", "updater.lr=0.5"])
    assert "process 1 of 2: its job differs" in first and "updater.lr: 0.1 -> 0.5" in first
    assert status == other_status == 2


@pytest.mark.slow
def test_a_missing_peer_is_an_error_with_the_numbers():
    ((_, error, status),) = by_hand([str(write_job()), "--set", "cluster.join_timeout=1"], count=3)
    assert error.startswith("process 0 of 3 waited 1 s at 127.0.0.1:") and status == 1


@pytest.mark.slow
def test_a_port_that_is_taken_is_an_error():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        done = process("train", write_job(), "--coordinator", address, "--processes=2", "--rank=0")
    assert done.returncode == 1 and done.stderr.startswith(f"process 0 cannot listen on {address}")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give --processes N"),
        (["--processes=1000"], "past the limit of 256"),
        (["--processes=2", "--nodes=2"], "--nodes goes with --slurm"),
        (["--processes=2", "--set=cluster.worker_groups=2"], "run on Dask"),
    ],
)
def test_launch_refuses_before_it_starts_anything(words, message):
    result = cli("launch", write_job(), *words)
    assert result.exit_code == 2 and message in result.stderr and not Path("runs").exists()

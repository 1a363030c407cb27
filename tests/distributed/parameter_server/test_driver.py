"""Whole runs on a Dask cluster that is joined by its address."""

import socket
import sys
import threading
import time
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from small_jobs import (
    JOB,
    StopAt,
    arrays,
    assert_close,
    blobs,
    records,
    refusal,
    saved_steps,
    slow,
    train,
    write_job,
)

import singax
from singax.algorithms import Algorithm, register_algorithm
from singax.distributed.parameter_server.batch_scheduler import BatchScheduler
from singax.distributed.parameter_server.server import ModelReplica
from singax.distributed.parameter_server.worker import GradientComputer
from singax.runs.folder import RunFolder
from singax.updaters import Updater, register_updater


def on(cluster, **keys):
    keys = {"scheduler": cluster.scheduler_address, "worker_groups": 2} | keys
    return {f"cluster.{key}": value for key, value in keys.items()}


def last(folder):
    return dict(RunFolder(folder).checkpoints.newest().arrays)


def assert_alike(folder, other):
    assert_close(last(folder), last(other))
    ours, theirs = records(folder), records(other)
    assert [(r["step"], r["phase"]) for r in ours] == [(r["step"], r["phase"]) for r in theirs]
    for line, expected in zip(ours, theirs, strict=True):
        assert line.keys() == expected.keys() and line.get("lr") == expected.get("lr")
        assert_close(line["metrics"], expected["metrics"], 1e-4)


RICH = """\
data:
  train: {type: npz, path: train.npz}
  validation: 0.25
  test: {type: npz, path: test.npz}
net:
  - {name: fixed, type: dense, units: 6, frozen: true}
  - {name: fc1, type: dense, units: 8, bias: false, partition: model}
  - {type: batch_norm}
  - {type: tanh}
  - {type: dropout, rate: 0.25}
  - {name: logits, type: dense, units: 3}
  - {name: loss, type: softmax_loss, from: [logits, y]}
updater: {type: adam, lr: 0.3, average: 0.8, clip_norm: 1, schedule: {type: plateau, patience: 1}}
train: {steps: 40, batch_size: 8, display_every: 7, validate_every: 2, early_stopping: 5}
"""
RBM = """\
data: {train: {type: npz, path: train.npz}}
net: [{name: rbm, type: rbm, units: 5}, {type: mse_loss, from: ["rbm:1", x]}]
updater: {type: sgd, lr: 0.05, schedule: cosine}
train: {steps: 9, batch_size: 4, algorithm: cd}
"""


@pytest.mark.parametrize(
    ("text", "changes"),
    [
        slow(RICH, {"train.accumulate": 2, "cluster.mesh": {"data": 2, "model": 2}}),
        slow(JOB, {"train.precision": "f16"}),
        (RBM, {}),
    ],
    ids=["rich", "f16", "cd"],
)
def test_downpour_without_staleness_is_synchronous_training(shared, caplog, text, changes):
    caplog.set_level("INFO", "singax")
    job = write_job(text, rows=48)
    train(job, "together", changes)
    train(job, "apart", changes | on(shared, max_staleness=0))
    assert "Downpour: 2 worker groups" in caplog.text
    assert_alike("apart", "together")
    if text is RICH:
        assert last("apart")["rate_factor"] < 1 and last("apart")["step"] < 40


@pytest.mark.slow
@pytest.mark.optimized
def test_a_run_goes_from_synchronous_to_asynchronous_and_back(shared):
    job = write_job()
    train(job, "whole")
    train(job, "mixed", callbacks=[StopAt(3)])
    train(job, "mixed", on(shared, max_staleness=0), callbacks=[StopAt(7)])
    assert 7 <= saved_steps("mixed")[-1] <= 8
    train(job, "mixed")
    assert_alike("mixed", "whole")


class Uneven:
    """A column of row numbers in which some batches take long to read."""

    def __len__(self):
        return 24

    def __getitem__(self, rows):
        time.sleep(0.03 if len(rows) == 2 and rows[0] % 8 == 0 else 0)
        return np.float32(rows)[:, None]


class Audit(Algorithm):
    def gradients(self, net, params, state, batch, step):
        _, outcome = net.loss(params, state, batch, step.key)
        uses = jnp.bincount(batch["x"][:, 0].astype(int), length=24)
        return {"counts.bias": params["counts.bias"].at[:24].set(uses)}, outcome


class Count(Updater):
    def rule(self, rate, decay):
        def update(gradients, params):
            seen, now = gradients["counts.bias"], params["counts.bias"]
            worse = jnp.maximum(now[24] - seen[24] - now[25], 0)
            return gradients | {"counts.bias": seen.at[24].set(1).at[25].set(worse)}

        return optax.stateless(update)


def audited(cluster, **keys):
    """Train a bias whose elements count each row's uses, the updates, and the worst staleness."""

    register_algorithm("audit")(Audit)
    register_updater("count")(Count)
    job = {
        "data": {"train": arrays(x=Uneven(), y=np.arange(24))},
        "net": [
            {"name": "counts", "type": "dense", "units": 26},
            {"type": "softmax_loss", "from": ["counts", "y"]},
        ],
        "updater": "count",
        "train": {"epochs": 4, "batch_size": 2, "algorithm": "audit", "display_every": 5},
    }
    train(job, "run", on(cluster, worker_groups=3, **keys))
    uses, (updates, staleness) = np.split(last("run")["params/counts.bias"], [24])
    assert updates == 48 and set(uses) == {4}
    return staleness


def test_each_epoch_uses_each_row_once_and_nobody_waits_for_a_slow_batch(shared):
    assert audited(shared) >= 2


def test_no_gradient_is_staler_than_the_bound(shared):
    assert audited(shared, max_staleness=1) == 1


@pytest.mark.slow
@pytest.mark.optimized
def test_hogwild_averages_copies_that_each_follow_their_own_gradients(shared, monkeypatch):
    applied, update = {}, ModelReplica.update

    def noting(self, result, step):
        applied[step] = self, np.array(result.gradients["logits.bias"])
        update(self, result, step)

    monkeypatch.setattr(ModelReplica, "update", noting)
    changes = {"train.steps": 43, "updater.schedule": {"type": "exponential", "gamma": 0.9}}
    train(write_job(), "run", changes | on(shared, worker_groups=3, server_groups=2, sync_every=5))
    servers = list({server: None for server, _ in applied.values()})
    assert sorted(applied) == list(range(43)) and len(servers) == 2
    biases, velocities, updates = np.zeros((2, 3)), np.zeros((2, 3)), np.zeros(2)
    for step in range(43):
        server, gradient = servers.index(applied[step][0]), applied[step][1]
        velocities[server] = 0.9 * velocities[server] + gradient
        biases[server] -= 0.1 * 0.9**step * velocities[server]
        updates[server] += 1
        if (step + 1) % 5 == 0 or step == 42:
            biases[:], updates[:] = np.average(biases, axis=0, weights=updates), 0
    np.testing.assert_allclose(last("run")["params/logits.bias"], biases[0], atol=1e-5)
    assert train("run", overrides={"train.steps": 45, "cluster": {}}).summary.resumed_from == 43


@pytest.mark.slow
def test_hogwild_displays_the_rows_of_all_servers_once(shared):
    job, still = write_job(), {"updater.lr": 0, "train.display_every": 15, "updater.average": 0.5}
    train(job, "together", still)
    train(job, "apart", still | on(shared, server_groups=2, sync_every=4))
    assert_close(*(records(folder, "train")[0]["metrics"] for folder in ("apart", "together")))


def job_of(source):
    net = [
        {"name": "out", "type": "dense", "units": 3},
        {"type": "softmax_loss", "from": ["out", "y"]},
    ]
    return {"data": {"train": source}, "net": net, "train": {"steps": 6, "batch_size": 2}}


@pytest.mark.slow
def test_the_batches_of_a_generator_reach_the_workers(shared):
    for folder, changes in {"together": {}, "apart": on(shared, max_staleness=0)}.items():
        train(job_of(singax.data.Batches(batches=(blobs(5, n) for n in range(2)))), folder, changes)
    assert_alike("apart", "together")


def test_data_that_cannot_travel_is_refused(shared):
    column = Uneven()
    column.lock = threading.Lock()
    message = refusal(train, job_of(arrays(x=column, y=np.arange(24) % 3)), "run", on(shared))
    assert "cannot be sent to its worker groups" in message and "lock" in message


class Drifting(singax.data.Source):
    def read(self):
        return blobs(10 if threading.current_thread() is threading.main_thread() else 9)


def test_a_worker_that_finds_other_data_says_so(shared):
    singax.register_source("drifting")(Drifting)
    message = refusal(train, job_of("drifting"), "run", on(shared))
    assert "other training data" in message and "9 rows, and the driver 10" in message


def test_a_workers_failure_ends_the_run_with_its_cause(shared):
    class Failing(Uneven):
        def __getitem__(self, rows):
            if len(rows) == 2 and rows[0] == 6:
                raise OSError("the disk is gone")
            return np.float32(rows)[:, None]

    job = job_of(arrays(x=Failing(), y=np.arange(24) % 3))
    with pytest.raises(singax.RunError, match=r"worker group \d failed: OSError: the disk is gone"):
        train(job, "run", on(shared) | {"train.shuffle": False})


@pytest.mark.slow
def test_a_silent_worker_loses_its_batch_to_another(shared, monkeypatch, caplog):
    fill, stalled, over = GradientComputer.__call__, threading.Lock(), threading.Event()

    def stalling(self, task):
        if task.batch == 5 and stalled.acquire(blocking=False):
            over.wait()
        return fill(self, task)

    def hasty(self, group):  # only this lease is short, so that no start or step has to be quick
        lease = acquire(self, group)
        lease.expires -= 1e3 * (lease.batch == 5 and not stalled.locked())
        return lease

    acquire = BatchScheduler._new_lease
    monkeypatch.setattr(BatchScheduler, "_new_lease", hasty)
    monkeypatch.setattr(GradientComputer, "__call__", stalling)
    try:
        train(write_job(), "apart", on(shared, max_staleness=0))
    finally:
        over.set()
    train("job.yaml", "together")
    assert_alike("apart", "together")
    assert "has not answered in 120 s, so another gets its batch" in caplog.text


def test_divergence_is_reported(shared):
    with pytest.raises(singax.RunError, match="training diverged"):
        train(write_job(), "run", on(shared, server_groups=2) | {"updater.lr": 1e38})


class Closing(singax.Callback):
    def __init__(self, cluster, *names):
        self.cluster, self.names = cluster, names

    def on_checkpoint(self, training):
        for name in self.names:
            self.cluster.sync(self.cluster.workers[name].close)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("names", "message"),
    [([0], "server group 0 at .* is lost"), ([1, 2], "last worker group is lost")],
)
def test_a_loss_that_ends_the_run_keeps_its_checkpoint(disposable, names, message):
    changes = on(disposable) | {"train.checkpoint_first": 4}
    with pytest.raises(singax.RunError, match=message):
        train(write_job(), "run", changes, [Closing(disposable, *names)])
    assert train("job.yaml", "run").summary.resumed_from == 4


def test_a_joined_cluster_is_left_as_it_was_found(shared):
    train(write_job(), "run", on(shared), [StopAt(4)])
    deadline = time.monotonic() + 30
    while any(worker.state.actors for worker in shared.workers.values()) or shared.scheduler.tasks:
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert len(shared.scheduler.workers) == 5


def test_too_few_dask_workers_are_counted(shared):
    message = refusal(train, write_job(), "run", on(shared, worker_groups=5, group_timeout=1))
    assert "need 6 Dask workers, and after 1 s there are 5" in message
    assert not Path("run/job.yaml").exists()


def test_an_absent_scheduler_is_named():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{deaf.getsockname()[1]}"
        changes = {"cluster": {"worker_groups": 2, "scheduler": address, "group_timeout": 0.2}}
        assert f"cannot join a Dask scheduler at {address}" in refusal(
            train, write_job(), "run", changes
        )


def test_without_dask_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert '".[dask]"' in refusal(train, write_job(), "run", {"cluster.worker_groups": 2})

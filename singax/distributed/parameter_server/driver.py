"""The driver of parameter-server training, which lets the ordinary training loop control it."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from singax.distributed.parameter_server.actor_pool import ActorPool
from singax.distributed.parameter_server.averaging import SYNCED, average_replicas, state_for_server
from singax.distributed.parameter_server.batch_scheduler import BatchScheduler, RunProgress
from singax.distributed.parameter_server.dask_cluster import lost_error, open_dask_cluster
from singax.distributed.parameter_server.messages import HostArrays
from singax.distributed.parameter_server.serialized_job import SerializedJob
from singax.distributed.parameter_server.server import ServerGroup
from singax.distributed.parameter_server.worker import WorkerGroup
from singax.training.compiled_step import CompiledStep
from singax.training.state import TrainState, from_arrays, to_arrays, trainable

log = logging.getLogger("singax")

_SLICE_SECONDS = 0.2
"""The longest that `Driver.advance` blocks, so that the loop sees signals and calls callbacks."""


class Driver:
    """The `StepRunner` of asynchronous training: it paces the parameter servers and averages them.

    Between calls of `advance` the servers apply no gradients, while the workers keep computing.
    """

    def __init__(self, compiled: CompiledStep, state: TrainState, pool: ActorPool) -> None:
        self._compiled, self._pool, self._groups = compiled, pool, compiled.prepared.job.cluster
        self._state: TrainState | None = state
        trained = trainable(compiled.prepared.net, state.params)
        self._frozen = {k: v for k, v in state.params.items() if k not in trained}
        self._progress = self._synced = RunProgress(int(state.step), (0,) * len(pool.servers))
        self._idle = self.waited = 0.0

    def start(self, for_servers: SerializedJob, for_workers: SerializedJob) -> None:
        """Create the actors, send them the job and the initial state, and start the workers."""
        pool, total_steps = self._pool, self._compiled.prepared.total_steps
        pool.create(pool.scheduler, BatchScheduler, self._groups, self._progress.step, total_steps)
        for server in pool.servers:
            pool.create(server, ServerGroup, server.name)
        for worker in pool.workers:
            pool.create(worker, WorkerGroup, worker.name)
        arrays, frozen = to_arrays(self._without_frozen(self.state)), to_arrays(self._frozen)
        calls: list[tuple[Any, ...]] = [
            (server, "start", for_servers, state_for_server(arrays, index), pool.scheduler.actor)
            for index, server in enumerate(pool.servers)
        ]
        calls += [(worker, "start", for_workers, frozen) for worker in pool.workers]
        pool.call_all(calls)
        for group, worker in enumerate(pool.workers):
            pool.start_training(worker, pool.servers[self._groups.server_of(group)])

    @property
    def state(self) -> TrainState:
        if self._state is None:
            arrays = self._averaged(TrainState._fields) | {"step": np.array(self._progress.step)}
            template = self._without_frozen(self._compiled.abstract_state)
            state = self._compiled.prepared.placement.put(from_arrays(arrays, template))
            self._state = state._replace(params={**state.params, **self._frozen})
        return self._state

    def advance(self, limit: int) -> int:
        before, every, pool = self._progress.step, self._groups.steps_between_syncs, self._pool
        syncs = len(pool.servers) > 1
        until = before + (min(limit, every - before % every) if syncs else limit)
        pool.check_health()
        self._progress = pool.call(pool.scheduler, "run", until, _SLICE_SECONDS, pool.lost)
        self.waited = self._progress.waited / len(pool.workers)
        made = self._progress.step - before
        self._idle = 0.0 if made else self._idle + _SLICE_SECONDS
        self._check_for_stalls()
        if made:
            self._state = None
            if syncs and self._progress.step % every == 0:
                self._write(self._averaged(SYNCED))
                self._synced = self._progress
        return made

    def assign(self, **fields: Any) -> None:
        self._write(to_arrays(fields))
        if self._state is not None:
            self._state = self._state._replace(**self._compiled.prepared.placement.put(fields))

    def _without_frozen(self, state: TrainState) -> TrainState:
        return state._replace(params=trainable(self._compiled.prepared.net, state.params))

    def _averaged(self, fields: Collection[str]) -> dict[str, np.ndarray]:
        """Read some `TrainState` fields from every server, and average them."""
        servers = zip(self._pool.servers, self._progress.updates, strict=True)
        calls = [(server, "read", updates, fields) for server, updates in servers]
        since_sync = np.subtract(self._progress.updates, self._synced.updates).tolist()
        return average_replicas(self._pool.call_all(calls), since_sync)

    def _write(self, arrays: HostArrays) -> None:
        """Replace some `TrainState` fields on every server."""
        servers = enumerate(zip(self._pool.servers, self._progress.updates, strict=True))
        self._pool.call_all(
            (server, "write", updates, state_for_server(arrays, n))
            for n, (server, updates) in servers
        )

    def _check_for_stalls(self) -> None:
        timeout = self._groups.group_timeout_seconds
        for group in self._progress.overdue:
            message = "worker group %d has not answered in %g s, so another gets its batch"
            log.warning(message, group, timeout)
        # Twice as long, since a silent group's batch goes to another only after one timeout.
        if self._idle > 2 * timeout + 1:
            cause = f"none has made a step within cluster.group_timeout, {timeout:g} s"
            raise lost_error("every worker group", cause)


@contextmanager
def open_driver(compiled: CompiledStep, state: TrainState) -> Iterator[Driver]:
    """Start the worker and server groups on Dask from ``state``, and yield their driver."""
    prepared, groups = compiled.prepared, compiled.prepared.job.cluster
    jobs = SerializedJob.of(prepared, with_data=False), SerializedJob.of(prepared, with_data=True)
    with open_dask_cluster(prepared) as (client, addresses):
        driver = Driver(compiled, state, ActorPool(client, groups, addresses))
        driver.start(*jobs)
        del jobs  # they may hold a copy of the data
        log.info(
            "%s: %d worker groups and %d server group(s), under the Dask scheduler at %s",
            "Downpour" if groups.server_groups == 1 else "distributed Hogwild",
            groups.worker_groups,
            groups.server_groups,
            client.scheduler_info()["address"],
        )
        yield driver

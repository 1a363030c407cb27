"""The engine that the training loop drives: it lets steps happen, and averages the servers."""

import logging
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from singax.distributed.parameter_server.actor_pool import Roster
from singax.distributed.parameter_server.averaging import SYNCED, merged, portion
from singax.distributed.parameter_server.batch_scheduler import Ledger, Tally
from singax.distributed.parameter_server.hosting import hosts, lost
from singax.distributed.parameter_server.messages import HostArrays
from singax.distributed.parameter_server.serialized_job import Recipe
from singax.distributed.parameter_server.server import ServerGroup
from singax.distributed.parameter_server.worker import WorkerGroup
from singax.training.compiled_step import CompiledStep
from singax.training.state import TrainState, from_arrays, to_arrays, trainable

log = logging.getLogger("singax")

_SLICE_SECONDS = 0.2
"""The longest that the loop goes without seeing a signal or calling a callback."""


class Driver:
    """An `StepRunner`. Between calls of `advance` the servers stand still, but the workers do not."""

    def __init__(self, compiled: CompiledStep, state: TrainState, roster: Roster) -> None:
        self._compiled, self._roster, self._groups = compiled, roster, compiled.prepared.job.cluster
        self._state: TrainState | None = state
        trained = trainable(compiled.prepared.net, state.params)
        self._frozen = {k: v for k, v in state.params.items() if k not in trained}
        self._tally = self._synced = Tally(int(state.step), (0,) * len(roster.servers))
        self._idle = self.waited = 0.0

    def start(self, for_servers: Recipe, for_workers: Recipe) -> None:
        roster, total = self._roster, self._compiled.prepared.total_steps
        roster.create(roster.ledger, Ledger, self._groups, self._tally.step, total)
        for seat in roster.servers + roster.workers:
            roster.create(seat, ServerGroup if seat.group is None else WorkerGroup, seat.name)
        arrays = to_arrays(
            self.state._replace(params=trainable(self._compiled.prepared.net, self.state.params))
        )
        frozen, ledger = to_arrays(self._frozen), roster.ledger.actor
        servers = enumerate(roster.servers)
        roster.ask(
            [(seat, "start", for_servers, portion(arrays, n), ledger) for n, seat in servers]
            + [(seat, "start", for_workers, frozen) for seat in roster.workers]
        )
        for group, seat in enumerate(roster.workers):
            roster.set_to_work(seat, roster.servers[self._groups.server_of(group)])

    @property
    def state(self) -> TrainState:
        if self._state is None:
            arrays = self._mean(TrainState._fields) | {"step": np.array(self._tally.step)}
            template = self._compiled.abstract_state
            template = template._replace(
                params=trainable(self._compiled.prepared.net, template.params)
            )
            state = self._compiled.prepared.placement.put(from_arrays(arrays, template))
            self._state = state._replace(params={**state.params, **self._frozen})
        return self._state

    def advance(self, limit: int) -> int:
        before, every, roster = self._tally.step, self._groups.steps_between_syncs, self._roster
        syncs = len(roster.servers) > 1
        until = before + (min(limit, every - before % every) if syncs else limit)
        roster.watch()
        (self._tally,) = roster.ask([(roster.ledger, "run", until, _SLICE_SECONDS, roster.lost)])
        self.waited = self._tally.waited / len(roster.workers)
        made = self._tally.step - before
        self._idle = 0.0 if made else self._idle + _SLICE_SECONDS
        self._check_pace()
        if made:
            self._state = None
            if syncs and self._tally.step % every == 0:
                self._write(self._mean(SYNCED))
                self._synced = self._tally
        return made

    def assign(self, **fields: Any) -> None:
        self._write(to_arrays(fields))
        if self._state is not None:
            self._state = self._state._replace(**self._compiled.prepared.placement.put(fields))

    def _mean(self, fields: Collection[str]) -> dict[str, np.ndarray]:
        servers = zip(self._roster.servers, self._tally.updates, strict=True)
        copies = self._roster.ask((seat, "read", updates, fields) for seat, updates in servers)
        return merged(copies, np.subtract(self._tally.updates, self._synced.updates).tolist())

    def _write(self, arrays: HostArrays) -> None:
        servers = enumerate(zip(self._roster.servers, self._tally.updates, strict=True))
        self._roster.ask(
            (seat, "write", updates, portion(arrays, n)) for n, (seat, updates) in servers
        )

    def _check_pace(self) -> None:
        patience = self._groups.group_patience
        for group in self._tally.overdue:
            message = "worker group %d has not answered in %g s, so another gets its batch"
            log.warning(message, group, patience)
        # Twice as long, since the batch of a silent group is lent again only after the first half.
        if self._idle > 2 * patience + 1:
            cause = f"none has made a step within cluster.group_timeout, {patience:g} s"
            raise lost("every worker group", cause)


@contextmanager
def open_driver(compiled: CompiledStep, state: TrainState) -> Iterator[Driver]:
    prepared, groups = compiled.prepared, compiled.prepared.job.cluster
    recipes = Recipe.of(prepared, with_data=False), Recipe.of(prepared, with_data=True)
    with hosts(prepared) as (client, addresses):
        driver = Driver(compiled, state, Roster(client, groups, addresses))
        driver.start(*recipes)
        del recipes  # they may hold a copy of the data
        log.info(
            "%s: %d worker groups and %d server group(s), under the Dask scheduler at %s",
            "Downpour" if groups.server_groups == 1 else "distributed Hogwild",
            groups.worker_groups,
            groups.server_groups,
            client.scheduler_info()["address"],
        )
        yield driver

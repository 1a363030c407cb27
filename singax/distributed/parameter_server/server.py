"""A server group: it holds a copy of the model, and applies gradients as they arrive."""

import asyncio
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
import optax
from distributed import get_worker
from jax import Array

from singax.compiler.runtime import managed_runtime
from singax.distributed.parameter_server.actor import Member
from singax.distributed.parameter_server.batch_scheduler import Turn
from singax.distributed.parameter_server.messages import Delivery, HostArrays, Order
from singax.distributed.parameter_server.serialized_job import Recipe
from singax.prepare import PreparedJob
from singax.training.state import TrainState, abstract_state, from_arrays, to_arrays, trainable
from singax.training.step import Gradients, apply_gradients


class Copy:
    """The training state, less the frozen parameters."""

    def __init__(self, prepared: PreparedJob, arrays: HostArrays) -> None:
        self._prepared, self._put = prepared, prepared.placement.put
        self._decay = prepared.job.updater.average
        whole = abstract_state(prepared)
        self._template = whole._replace(params=trainable(prepared.net, whole.params))
        self._state: TrainState = self._put(from_arrays(arrays, self._template))
        self._steps = int(self._state.step)
        # The parameters are not donated: a socket may still be reading the old ones.
        update = jax.jit(self._updated, donate_argnums=0)
        like = Gradients(self._state.params, self._state.window)
        self._update = update.lower(*self._arguments(like, 0)).compile()

    def order(self, batch: int) -> Order:
        state = self._state
        return Order(
            batch, *jax.tree.map(np.asarray, (state.params, state.state, state.loss_scale))
        )

    def update(self, delivery: Delivery, step: int) -> None:
        """Make the run's step after ``step``. The statistics become those of the delivery."""
        gradients = Gradients._make((delivery.gradients, delivery.sums))
        state = self._update(*self._arguments(gradients, step))
        self._state, self._steps = state._replace(state=delivery.statistics), step + 1

    def read(self, fields: Collection[str]) -> HostArrays:
        return to_arrays(_only(self._state, fields))

    def write(self, arrays: HostArrays) -> None:
        fields = {name.partition("/")[0] for name in arrays}
        new = self._put(from_arrays(arrays, _only(self._template, fields)))
        self._state = self._state._replace(**{name: getattr(new, name) for name in fields})

    def _arguments(self, part: Any, step: int) -> tuple[Any, ...]:
        number: Any = np.int32(step)
        state = self._state._replace(step=number, params={}, state={})
        return state, self._state.params, part, np.float32(self._kept_since(step))

    def _kept_since(self, step: int) -> float:
        """What the moving average keeps of itself over the steps that other servers have made."""
        if self._decay is None:
            return 1.0
        return float(np.minimum(self._decay, 1 - 1 / np.arange(self._steps + 1, step + 1)).prod())

    def _updated(self, state: TrainState, params: Any, part: Gradients, kept: Array) -> TrainState:
        average = state.average and optax.incremental_update(params, state.average, 1 - kept)
        return apply_gradients(self._prepared, state._replace(params=params, average=average), part)


def _only(state: TrainState, fields: Collection[str]) -> TrainState:
    return TrainState._make(v if k in fields else None for k, v in state._asdict().items())


class ServerGroup(Member):
    async def start(self, recipe: Recipe, arrays: HostArrays, ledger: Any) -> None:
        with self._reporting(), managed_runtime():
            self._copy = await asyncio.to_thread(lambda: Copy(recipe.for_server(), arrays))
        self._updates, self._changed = 0, asyncio.Condition()
        # The first server shares a process with the ledger, so a Downpour step is one round trip.
        self._ledger: Any = get_worker().state.actors.get(ledger.key, ledger)
        if self._ledger is not ledger:
            self._closing = asyncio.create_task(self._close_on_dismissal())

    async def exchange(self, group: int, delivery: Delivery | None) -> Order | None:
        """Apply a worker group's gradients, and give it its next order, if the run goes on."""
        loan = None
        if delivery:
            turn, loan = await self._ledger.commit(group, delivery.waited)
            if turn:
                await self._apply(delivery, turn)
        if not (loan := loan or await self._ledger.lend(group)):
            return None
        await self._reach(loan.updates)
        with self._reporting():
            return self._copy.order(loan.batch)

    async def read(self, updates: int, fields: Collection[str]) -> HostArrays:
        """Those fields of the state, once this many updates are made."""
        await self._reach(updates)
        with self._reporting():
            return self._copy.read(fields)

    async def write(self, updates: int, arrays: HostArrays) -> None:
        await self._reach(updates)
        with self._reporting():
            self._copy.write(arrays)

    async def _apply(self, delivery: Delivery, turn: Turn) -> None:
        await self._reach(turn.updates)
        with self._reporting():
            self._copy.update(delivery, turn.step)
        async with self._changed:
            self._updates += 1
            self._changed.notify_all()

    async def _reach(self, updates: int) -> None:
        """The ledger's answers may overtake each other."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._updates >= updates)

    async def _close_on_dismissal(self) -> None:
        await self._dismissal()
        await self._ledger.close()

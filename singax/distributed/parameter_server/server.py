"""A parameter server: it holds a replica of the model, and applies gradients as they arrive."""

import asyncio
from collections.abc import Collection
from typing import Any

import jax
import numpy as np
import optax
from distributed import get_worker
from jax import Array

from singax.compiler.runtime import managed_runtime
from singax.distributed.parameter_server.actor import GroupActor
from singax.distributed.parameter_server.batch_scheduler import UpdateSlot
from singax.distributed.parameter_server.messages import BatchResult, BatchTask, HostArrays
from singax.distributed.parameter_server.serialized_job import SerializedJob
from singax.kernels.weak import weak
from singax.prepare import PreparedJob
from singax.training.state import TrainState, abstract_state, from_arrays, to_arrays, trainable
from singax.training.step import Gradients, apply_gradients


class ModelReplica:
    """A parameter server's training state, without the frozen parameters, and its compiled update."""

    def __init__(self, prepared: PreparedJob, arrays: HostArrays) -> None:
        self._prepared, self._put = prepared, prepared.placement.put
        self._decay = prepared.job.updater.average
        whole = abstract_state(prepared)
        self._template = whole._replace(params=trainable(prepared.net, whole.params))
        self._state: TrainState = self._put(from_arrays(arrays, self._template))
        self._steps = int(self._state.step)
        # The parameters are not donated: a socket may still be reading the old ones.
        update = jax.jit(weak(self._updated), donate_argnums=0)
        like = Gradients(self._state.params, self._state.metric_sums())
        self._update = update.lower(*self._arguments(like, 0)).compile()

    def task(self, batch: int) -> BatchTask:
        """A request for the gradients of a batch at the current parameters."""
        arrays = self._state.params, self._state.state, self._state.loss_scale
        return BatchTask(batch, *jax.tree.map(np.asarray, arrays))

    def update(self, result: BatchResult, step: int) -> None:
        """Apply a worker's gradients as step ``step + 1`` of the run, and adopt its batch statistics."""
        gradients = Gradients._make((result.gradients, result.sums))
        state = self._update(*self._arguments(gradients, step))
        self._state, self._steps = state._replace(state=result.statistics), step + 1

    def read(self, fields: Collection[str]) -> HostArrays:
        return to_arrays(_select_fields(self._state, fields))

    def write(self, arrays: HostArrays) -> None:
        fields = {name.partition("/")[0] for name in arrays}
        new = self._put(from_arrays(arrays, _select_fields(self._template, fields)))
        self._state = self._state._replace(**{name: getattr(new, name) for name in fields})

    def _arguments(self, gradients: Any, step: int) -> tuple[Any, ...]:
        """The arguments of the compiled update, with the parameters apart from the donated state."""
        number: Any = np.int32(step)
        state = self._state._replace(step=number, params={}, state={})
        return state, self._state.params, gradients, np.float32(self._ema_decay_since(step))

    def _ema_decay_since(self, step: int) -> float:
        """The EMA's total decay over the steps that other servers have made since this one's last."""
        if self._decay is None:
            return 1.0
        return float(np.minimum(self._decay, 1 - 1 / np.arange(self._steps + 1, step + 1)).prod())

    def _updated(
        self, state: TrainState, params: Any, gradients: Gradients, decay: Array
    ) -> TrainState:
        """Catch the EMA up on the other servers' steps, and then apply the gradients."""
        average = state.average and optax.incremental_update(params, state.average, 1 - decay)
        state = state._replace(params=params, average=average)
        return apply_gradients(self._prepared, state, gradients)


def _select_fields(state: TrainState, fields: Collection[str]) -> TrainState:
    return TrainState._make(v if k in fields else None for k, v in state._asdict().items())


class ServerGroup(GroupActor):
    """The Dask actor of a parameter server, which trades parameters for its workers' gradients."""

    async def start(self, job: SerializedJob, arrays: HostArrays, scheduler: Any) -> None:
        """Build the model replica from the initial state ``arrays``, and compile its update."""
        with self._as_run_error(), managed_runtime():
            self._replica = await asyncio.to_thread(lambda: ModelReplica(job.for_server(), arrays))
        self._updates, self._changed = 0, asyncio.Condition()
        # Server 0 shares a process with the batch scheduler, so a Downpour step is one round trip.
        self._scheduler: Any = get_worker().state.actors.get(scheduler.key, scheduler)
        if self._scheduler is not scheduler:
            self._closing = asyncio.create_task(self._close_when_released())

    async def exchange(self, group: int, result: BatchResult | None) -> BatchTask | None:
        """Apply a worker group's gradients and return its next task, or None if the run is over."""
        lease = None
        if result:
            slot, lease = await self._scheduler.commit(group, result.waited)
            if slot:
                await self._apply(result, slot)
        if not (lease := lease or await self._scheduler.acquire(group)):
            return None
        await self._wait_for_updates(lease.updates)
        with self._as_run_error():
            return self._replica.task(lease.batch)

    async def read(self, updates: int, fields: Collection[str]) -> HostArrays:
        """Return some `TrainState` fields, once this server has made ``updates`` updates."""
        await self._wait_for_updates(updates)
        with self._as_run_error():
            return self._replica.read(fields)

    async def write(self, updates: int, arrays: HostArrays) -> None:
        """Replace some `TrainState` fields, once this server has made ``updates`` updates."""
        await self._wait_for_updates(updates)
        with self._as_run_error():
            self._replica.write(arrays)

    async def _apply(self, result: BatchResult, slot: UpdateSlot) -> None:
        await self._wait_for_updates(slot.updates)
        with self._as_run_error():
            self._replica.update(result, slot.step)
        async with self._changed:
            self._updates += 1
            self._changed.notify_all()

    async def _wait_for_updates(self, updates: int) -> None:
        """Wait until ``updates`` updates are applied; the scheduler's answers may come out of order."""
        async with self._changed:
            await self._changed.wait_for(lambda: self._updates >= updates)

    async def _close_when_released(self) -> None:
        await self._wait_until_released()
        await self._scheduler.close()

"""A worker group of parameter-server training: it reads batches and computes their gradients."""

import asyncio
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.compiler.runtime import managed_runtime
from singax.distributed.parameter_server.actor import GroupActor
from singax.distributed.parameter_server.messages import BatchResult, BatchTask, HostArrays
from singax.distributed.parameter_server.serialized_job import SerializedJob
from singax.kernels.weak import weak
from singax.layers.layer import Arrays
from singax.prepare import PreparedJob
from singax.training.loader import Loader, gather_batch
from singax.training.state import TrainState, abstract_state, trainable
from singax.training.step import (
    Gradients,
    augment_batch,
    compute_gradients,
    loss_counts,
    split_batch,
)

_EMPTY_STATE = TrainState._make([None] * len(TrainState._fields))._replace(carry={})


class GradientComputer:
    """Computes the gradients that a `BatchTask` asks for, on a worker group's devices.

    Dropout and augmentation are seeded by the batch's index, as in synchronous training.
    """

    def __init__(self, prepared: PreparedJob, frozen: HostArrays) -> None:
        self._prepared, self._train = prepared, prepared.job.train
        self._loader = Loader(prepared)
        self._frozen = prepared.placement.put(frozen)
        template = abstract_state(prepared)
        parts = trainable(prepared.net, template.params), template.state, template.loss_scale
        self._shardings = prepared.placement.shardings(parts)
        self._whole, self._split = (
            jax.jit(weak(self._whole_batch)),
            jax.jit(weak(self._split_batch)),
        )
        self._add = jax.jit(weak(self._add_part), donate_argnums=1)
        # Compile now, and not while the others may be waiting for this group's first batch.
        self(BatchTask(0, *jax.tree.map(lambda spec: np.ones(spec.shape, spec.dtype), parts)))

    def __call__(self, task: BatchTask) -> BatchResult:
        started = time.perf_counter()
        batch = self._loader.read(self._loader.row_numbers(task.batch))
        waited = time.perf_counter() - started
        parts = task.params, task.statistics, task.loss_scale
        params, statistics, scale = jax.device_put(parts, self._shardings)
        number: Any = np.int32(task.batch)
        state = _EMPTY_STATE._replace(
            step=number,
            params={**params, **self._frozen},
            state=statistics,
            loss_scale=scale,
        )
        compute = self._whole if self._train.accumulate == 1 else self._accumulated
        statistics, (gradients, sums) = jax.device_get(compute(state, batch))
        return BatchResult(gradients, sums, statistics, waited)

    def _whole_batch(self, state: TrainState, batch: Arrays) -> tuple[Arrays, Gradients]:
        batch = gather_batch(self._prepared.placement, batch, {})
        ((batch, rows),) = split_batch(self._prepared, state.step, batch, 1)
        return self._add_part(state, None, batch, rows, None)

    def _accumulated(self, state: TrainState, batch: Arrays) -> tuple[Arrays, Any]:
        (parts, counts), total = self._split(state, batch), None
        for part, rows in parts:
            statistics, total = self._add(state, total, part, rows, counts)
            state = state._replace(state=statistics)
        return state.state, total

    def _split_batch(self, state: TrainState, batch: Arrays) -> tuple[Any, Arrays]:
        prepared, batch = self._prepared, gather_batch(self._prepared.placement, batch, {})
        parts = split_batch(prepared, state.step, batch, self._train.accumulate)
        return parts, loss_counts(prepared, state, augment_batch(prepared, state.step, batch))

    def _add_part(
        self,
        state: TrainState,
        total: Gradients | None,
        part: Arrays,
        rows: Array,
        counts: Arrays | None,
    ) -> tuple[Arrays, Gradients]:
        state, found = compute_gradients(self._prepared, state, part, rows, counts)
        return state.state, found if total is None else jax.tree.map(jnp.add, total, found)


class WorkerGroup(GroupActor):
    """The Dask actor of a worker group, which computes gradients for one parameter server."""

    async def start(self, job: SerializedJob, frozen: HostArrays) -> None:
        """Open the training data, and compile the gradient computation."""
        with self._as_run_error(), managed_runtime():
            self._gradients = await asyncio.to_thread(
                lambda: GradientComputer(job.for_worker(), frozen)
            )

    async def work(self, group: int, server: Any) -> None:
        """Exchange gradients for fresh parameters with the server, until the run is over."""
        tasks = (
            asyncio.create_task(self._train(group, server)),
            asyncio.create_task(self._wait_until_released()),
        )
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        done.pop().result()

    async def _train(self, group: int, server: Any) -> None:
        result = None
        while task := await server.exchange(group, result):
            with self._as_run_error():
                result = await asyncio.to_thread(self._gradients, task)

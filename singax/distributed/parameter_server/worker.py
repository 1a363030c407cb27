"""A worker group: it reads the batches that it is lent, and computes their gradients."""

import asyncio
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.compiler.runtime import managed_runtime
from singax.data.batches import train_rows
from singax.distributed.parameter_server.actor import Member
from singax.distributed.parameter_server.messages import Delivery, HostArrays, Order
from singax.distributed.parameter_server.serialized_job import Recipe
from singax.layers.layer import Arrays
from singax.prepare import PreparedJob
from singax.training.state import TrainState
from singax.training.step import Part, TrainStep

_UNREAD = TrainState._make([None] * len(TrainState._fields))._replace(carry={})


class Gradients:
    """Fills orders. Dropout and augmentation go by the batch's number, as they do in one group."""

    def __init__(self, prepared: PreparedJob, frozen: HostArrays) -> None:
        self._prepared, self._train, self._step = prepared, prepared.job.train, TrainStep(prepared)
        self._fields = self._train.algorithm.fields(prepared.net)
        self._frozen = prepared.placement.put(frozen)
        template = self._step.template()
        parts = self._step.trained(template), template.state, template.loss_scale
        self._shardings = prepared.placement.variables(parts)
        self._whole, self._split = jax.jit(self._whole_batch), jax.jit(self._split_batch)
        self._add = jax.jit(self._add_part, donate_argnums=1)
        # Compile now, and not while the others may be waiting for this group's first batch.
        self(Order(0, *jax.tree.map(lambda spec: np.ones(spec.shape, spec.dtype), parts)))

    def __call__(self, order: Order) -> Delivery:
        asked = time.perf_counter()
        batch = self._read(order.batch)
        waited = time.perf_counter() - asked
        parts = order.params, order.statistics, order.loss_scale
        params, statistics, scale = jax.device_put(parts, self._shardings)
        number: Any = np.int32(order.batch)
        state = _UNREAD._replace(
            step=number,
            params={**params, **self._frozen},
            state=statistics,
            loss_scale=scale,
        )
        compute = self._whole if self._train.accumulate == 1 else self._accumulated
        statistics, (gradients, sums) = jax.device_get(compute(state, batch))
        return Delivery(gradients, sums, statistics, waited)

    def _read(self, number: int) -> Any:
        dataset, train = self._prepared.data.train, self._train
        rows = train_rows(
            number,
            len(dataset),
            batch_size=train.batch_size,
            seed=train.seed,
            shuffle=train.shuffles,
            wrap_around=train.wrap_around,
        )
        return dataset.take(rows, self._fields)

    def _whole_batch(self, state: TrainState, batch: Arrays) -> tuple[Arrays, Part]:
        ((batch, rows),) = self._step.split(state.step, batch, {}, 1)
        return self._add_part(state, None, batch, rows, None)

    def _accumulated(self, state: TrainState, batch: Arrays) -> tuple[Arrays, Any]:
        (parts, counts), total = self._split(state, batch), None
        for part, rows in parts:
            statistics, total = self._add(state, total, part, rows, counts)
            state = state._replace(state=statistics)
        return state.state, total

    def _split_batch(self, state: TrainState, batch: Arrays) -> tuple[Any, Arrays]:
        parts = self._step.split(state.step, batch, {}, self._train.accumulate)
        return parts, self._step.counts(state, self._step.augmented(state, batch))

    def _add_part(
        self,
        state: TrainState,
        total: Part | None,
        part: Arrays,
        rows: Array,
        counts: Arrays | None,
    ) -> tuple[Arrays, Part]:
        state, found = self._step.gradients(state, part, rows, counts)
        return state.state, found if total is None else jax.tree.map(jnp.add, total, found)


class WorkerGroup(Member):
    async def start(self, recipe: Recipe, frozen: HostArrays) -> None:
        with self._reporting(), managed_runtime():
            self._gradients = await asyncio.to_thread(
                lambda: Gradients(recipe.for_worker(), frozen)
            )

    async def work(self, group: int, server: Any) -> None:
        """Trade gradients for parameters with the server, until the run is over."""
        tasks = (
            asyncio.create_task(self._trade(group, server)),
            asyncio.create_task(self._dismissal()),
        )
        done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        for task in pending:
            task.cancel()
        done.pop().result()

    async def _trade(self, group: int, server: Any) -> None:
        delivery = None
        while order := await server.exchange(group, delivery):
            with self._reporting():
                delivery = await asyncio.to_thread(self._gradients, order)

"""The training step, compiled and fed."""

import functools
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.data import Dataset, prefetch, train_batches
from singax.data.batches import train_rows
from singax.data.encodings.base import Numbers
from singax.data.rows import Rows
from singax.layers import Dense
from singax.layers.layer import Arrays, Spec
from singax.prepare import PreparedJob
from singax.sharding.mesh import memory_bytes
from singax.training.pipeline import Pipeline
from singax.training.state import TrainState
from singax.training.step import ROW, Part, TrainStep

_STEPS_PER_DISPATCH = 16
_SHORT_STEP_FLOPS = (1e7, 3e8)
"""Of the forward pass. A toy below this trains in moments, and is better watched step by step."""


class CompiledStep:
    """Advances a `TrainState`, whose buffers are donated. Nothing here waits for the device."""

    def __init__(self, prepared: PreparedJob) -> None:
        self.prepared, self._train, self._placement = (
            prepared,
            prepared.job.train,
            prepared.placement,
        )
        self.step = TrainStep(prepared)
        self.template = self.step.template()
        self._shardings = self._placement.variables(self.template)
        self._fields = self._train.algorithm.fields(prepared.net)
        self._accelerated = self._placement.mesh.devices.flat[0].platform != "cpu"
        self._order: dict[str, Any] = {
            "batch_size": self._train.batch_size,
            "seed": self._train.seed,
            "shuffle": self._train.shuffles,
            "continuous": self._train.algorithm.continuous,
            "wrap_around": self._train.wrap_around,
        }
        self._alone = self._placement.everywhere.is_fully_addressable
        self._pipeline = Pipeline(prepared, self.step) if len(self._placement.stages) > 1 else None
        options: dict[str, Any] = {"donate_argnums": 0, "out_shardings": self._shardings}
        self._one = jax.jit(self._one_step, **options)
        self._several = jax.jit(self._several_steps, **options)
        self._update = jax.jit(self.step.update, **options)
        self._split = jax.jit(self._split_batch)
        self.rate = jax.jit(self.step.rate)
        self._add = jax.jit(
            self._add_part, donate_argnums=(0, 1), out_shardings=(self._shardings, None)
        )

    def initial(self, given: Mapping[str, np.ndarray]) -> TrainState:
        weights = self.step.first_weights(given)
        if self._pipeline:
            return self._pipeline.initial(*weights)
        return jax.jit(self.step.initial, out_shardings=self._shardings)(*weights)

    def place(self, state: TrainState) -> TrainState:
        return self._placement.put(state)

    def lowered(self) -> jax.stages.Lowered:
        """One step of one stage over a whole batch, from shapes alone: nothing is allocated."""
        size, raw = self._train.batch_size, self.prepared.data.schema.raw
        state = jax.tree.map(
            lambda x, to: Spec(x.shape, x.dtype, sharding=to), self.template, self._shardings
        )
        rows = self._placement.rows(size)
        batch = {k: Spec((size, *raw[k].shape), raw[k].dtype, sharding=rows) for k in self._fields}
        return self._one.lower(state, batch, {})

    @contextmanager
    def feed(self, start: int) -> Iterator[Iterator[Arrays]]:
        """This process's share of the batches from step ``start`` on.

        They hold just row numbers if the device has the data.
        """
        dataset, names, size = self.prepared.data.train, self._fields, self._train.batch_size
        if self._table:
            numbers = Rows({ROW: np.arange(len(dataset), dtype=np.int32)}, dataset.rows.origin)
            dataset, names = Dataset(numbers, {ROW: Numbers(shape=(), dtype="int32")}), [ROW]
        own = self._placement.own_rows(size)
        batches: Iterator[Any] = train_batches(
            dataset, names, start=start, places=own, **self._order
        )
        depth = min(max(2**26 // (self._row_bytes() * size), 2), 32)
        if (self._accelerated or not self._alone) and self.steps_per_dispatch == 1:
            batches = (self._placement.put_rows(batch, size) for batch in batches)
        with prefetch(batches, depth) as ready:
            yield ready

    def batch(self, number: int) -> tuple[Arrays, np.ndarray]:
        """One batch on its devices, and the data set's numbers of its rows."""
        dataset, size = self.prepared.data.train, self._train.batch_size
        rows = train_rows(number, len(dataset), **self._order)
        own = dataset.take(rows[self._placement.own_rows(size)], self._fields)
        return self._placement.put_rows(own, size), rows

    def advance(self, state: TrainState, batches: list[Arrays]) -> TrainState:
        """One step for each of up to `steps_per_dispatch` batches."""
        if self._pipeline:
            return self._pipeline.advance(state, batches[0], self._table)
        if self._train.accumulate > 1:
            return self._accumulated(state, batches[0])
        if self.steps_per_dispatch == 1:
            return self._one(state, batches[0], self._table)
        padded = batches + batches[-1:] * (self.steps_per_dispatch - len(batches))
        stacked = {name: np.stack([batch[name] for batch in padded]) for name in batches[0]}
        if not self._alone:
            stacked = self._placement.put_rows(stacked, self._train.batch_size, axis=1)
        return self._several(state, stacked, len(batches), self._table)

    def _one_step(self, state: TrainState, batch: Arrays, table: Arrays) -> TrainState:
        return self.step(state, self.step.gathered(batch, table))

    def _several_steps(
        self, state: TrainState, batches: Arrays, count: Array, table: Arrays
    ) -> TrainState:
        def body(index: Array, state: TrainState) -> TrainState:
            return self._one_step(state, {k: v[index] for k, v in batches.items()}, table)

        # The count is a value, so one program serves however near the next interval is.
        return jax.lax.fori_loop(0, count, body, state)

    def _accumulated(self, state: TrainState, batch: Arrays) -> TrainState:
        # The host drives this loop: inside lax.scan, XLA's CPU conv gradient is ten times slower.
        total, parts, counts = self._split(state, batch, self._table)
        for part, rows in parts:
            state, total = self._add(state, total, part, rows, counts)
        return self._update(state, total)

    def _split_batch(
        self, state: TrainState, batch: Arrays, table: Arrays
    ) -> tuple[Part, list[tuple[Arrays, Array]], Arrays]:
        parts = self.step.split(state.step, batch, table, self._train.accumulate)
        batch = jax.tree.map(lambda *pieces: jnp.concatenate(pieces), *(p for p, _ in parts))
        zeros = jax.tree.map(jnp.zeros_like, (self.step.trained(state), state.window))
        return self._placed(zeros), parts, self.step.counts(state, batch)

    def _add_part(
        self, state: TrainState, total: Part, part: Arrays, rows: Array, counts: Arrays
    ) -> tuple[TrainState, Part]:
        state, found = self.step.gradients(state, part, rows, counts)
        return state, self._placed(jax.tree.map(jnp.add, total, found))

    def _placed(self, total: Part) -> Part:
        return jax.lax.with_sharding_constraint(total, self._placement.variables(total))

    def _row_bytes(self) -> int:
        raw = self.prepared.data.schema.raw
        return sum(4 * math.prod(raw[name].shape) for name in self._fields) or 1

    @functools.cached_property
    def _table(self) -> Arrays:
        dataset, mesh, wanted = (
            self.prepared.data.train,
            self._placement.mesh,
            self._train.data_on_device,
        )
        if wanted == "auto":
            fits = len(dataset) * self._row_bytes() <= min(
                memory_bytes(mesh) / mesh.size / 4, 2**33
            )
            wanted = self._accelerated and self._alone and fits
        if not wanted:
            return {}
        table = dataset.take(np.arange(len(dataset)), self._fields)
        return self._placement.put(table, stage=0)

    @functools.cached_property
    def steps_per_dispatch(self) -> int:
        if self._train.steps_per_dispatch != "auto":
            return self._train.steps_per_dispatch
        pays = bool(self._table) if self._accelerated else self._is_short_and_dense()
        return (
            _STEPS_PER_DISPATCH
            if pays and self._train.accumulate == 1 and not self._pipeline
            else 1
        )

    def _is_short_and_dense(self) -> bool:
        """Whether a loop of steps pays on the CPU, where it saves up to 0.5 ms for each.

        Convolutions are left out: XLA's own gradient of one is ten times slower inside a loop.
        """
        net = self.prepared.net
        flops = {
            name: found.flops for name, found in net.signatures["train"].items() if found.flops
        }
        dense = all(type(net.phases["train"].by_name[name].layer) is Dense for name in flops)
        least, most = _SHORT_STEP_FLOPS
        return dense and least <= sum(flops.values()) <= most and self._placement.mesh.size == 1

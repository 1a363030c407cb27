"""The training step, compiled for a job's devices, and the runner that feeds it batches."""

import functools
import itertools
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.kernels.memory import MemoryKeepingJit
from singax.kernels.weak import weak
from singax.layers import Dense
from singax.layers.layer import Arrays, Spec
from singax.prepare import PreparedJob
from singax.training.loader import Loader, gather_batch, in_one_process, on_accelerator
from singax.training.pipeline import Pipeline
from singax.training.state import (
    TrainState,
    abstract_state,
    from_arrays,
    init_state,
    init_weights,
    trainable,
)
from singax.training.step import (
    Gradients,
    apply_gradients,
    compute_gradients,
    loss_counts,
    native_library,
    split_batch,
    train_step,
)

_SECONDS_QUEUED = 1
_STEPS_PER_DISPATCH = 16
_SHORT_STEP_FLOPS = (1e7, 3e8)
"""The forward FLOPs of a step that is worth grouping; a smaller net trains in moments anyway."""


class CompiledStep:
    """`train_step` under ``jax.jit``: alone, several to a call, accumulated, or as a pipeline.

    Every call donates the state's buffers, and none waits for the device.

    Attributes:
        abstract_state: The shapes and types of the state.
        steps_per_dispatch: The most steps that one call of `advance` makes.
    """

    def __init__(self, prepared: PreparedJob) -> None:
        self.prepared, self._train, self._placement = (
            prepared,
            prepared.job.train,
            prepared.placement,
        )
        self.loader = Loader(prepared)
        self.abstract_state = abstract_state(prepared)
        self.steps_per_dispatch = _steps_per_dispatch(prepared, self.loader.data_on_device)
        self._shardings = self._placement.shardings(self.abstract_state)
        pipelined = len(self._placement.stages) > 1
        self._pipeline = Pipeline(prepared, self.abstract_state) if pipelined else None
        options: dict[str, Any] = {"donate_argnums": (0,), "out_shardings": self._shardings}
        library = native_library(prepared)
        self._one = MemoryKeepingJit(weak(self._one_step), library, **options)
        self._several = jax.jit(weak(self._several_steps), **options)
        self._update = jax.jit(functools.partial(apply_gradients, prepared), **options)
        self._split = jax.jit(weak(self._split_batch))
        self._add = MemoryKeepingJit(
            weak(self._add_part),
            library,
            donate_argnums=(0, 1),
            out_shardings=(self._shardings, None),
        )

    def initialize(self, given: dict[str, np.ndarray]) -> TrainState:
        """The state at step 0, on the devices. It takes initial weights out of ``given``."""
        weights = init_weights(self.prepared, given)
        if self._pipeline:
            return self._pipeline.initialize(*weights)
        initialize = functools.partial(init_state, self.prepared)
        return jax.jit(initialize, donate_argnums=(0, 1), out_shardings=self._shardings)(*weights)

    def restore(self, arrays: dict[str, np.ndarray]) -> TrainState:
        """Move the state that a checkpoint's arrays hold to the devices, and empty ``arrays``."""
        leaves, tree = jax.tree.flatten(from_arrays(arrays, self.abstract_state))
        arrays.clear()
        for index, sharding in enumerate(jax.tree.leaves(self._shardings)):
            leaves[index] = self._placement.put_as(leaves[index], sharding)  # frees the host's
        return jax.tree.unflatten(tree, leaves)

    def lowered(self) -> jax.stages.Lowered:
        """One step over a whole batch, without stages, lowered from shapes alone."""
        state = jax.tree.map(
            lambda x, to: Spec(x.shape, x.dtype, sharding=to), self.abstract_state, self._shardings
        )
        return self._one.plain.lower(state, self.loader.abstract_batch(), {})

    def advance(self, state: TrainState, batches: list[Arrays]) -> TrainState:
        """Make one step for each of the loader's ``batches``, at most `steps_per_dispatch`."""
        device_data = self.loader.device_data
        if self._pipeline:
            return self._pipeline.advance(state, batches[0], device_data)
        if self._train.accumulate > 1:
            return self._accumulate(state, batches[0], device_data)
        if self.steps_per_dispatch == 1:
            if self.prepared.buckets and not self._one.is_sized:
                self._one.size_for(state, self.loader.at_longest(batches[0]), device_data)
            return self._one(state, batches[0], device_data)
        for _, alike in itertools.groupby(batches, lambda batch: [x.shape for x in batch.values()]):
            state = self._in_one_call(state, list(alike), device_data)
        return state

    def _in_one_call(
        self, state: TrainState, batches: list[Arrays], device_data: Arrays
    ) -> TrainState:
        padded = batches + batches[-1:] * (self.steps_per_dispatch - len(batches))
        stacked = {name: np.stack([batch[name] for batch in padded]) for name in batches[0]}
        if not in_one_process(self._placement):
            stacked = self._placement.put_rows(stacked, self._train.batch_size, axis=1)
        return self._several(state, stacked, len(batches), device_data)

    def release_memory(self) -> None:
        """Free the scratch memory that steps keep, so that an evaluation does not add to it."""
        self._one.release()
        self._add.release()

    def _one_step(self, state: TrainState, batch: Arrays, device_data: Arrays) -> TrainState:
        return train_step(self.prepared, state, gather_batch(self._placement, batch, device_data))

    def _several_steps(
        self, state: TrainState, batches: Arrays, count: Array, device_data: Arrays
    ) -> TrainState:
        def body(index: Array, state: TrainState) -> TrainState:
            return self._one_step(state, {k: v[index] for k, v in batches.items()}, device_data)

        # The count is traced, so one program also serves the short group before a log or a save.
        return jax.lax.fori_loop(0, count, body, state)

    def _accumulate(self, state: TrainState, batch: Arrays, device_data: Arrays) -> TrainState:
        # The host drives this loop: inside lax.scan, XLA's CPU conv gradient is ten times slower.
        total, parts, counts = self._split(state, batch, device_data)
        for part, rows in parts:
            if self.prepared.buckets and not self._add.is_sized:
                self._add.size_for(state, total, self.loader.at_longest(part), rows, counts)
            state, total = self._add(state, total, part, rows, counts)
        return self._update(state, total)

    def _split_batch(
        self, state: TrainState, batch: Arrays, device_data: Arrays
    ) -> tuple[Gradients, list[tuple[Arrays, Array]], Arrays]:
        """Begin gradient accumulation: zero gradients, the batch's parts and its `loss_counts`."""
        batch = gather_batch(self._placement, batch, device_data)
        parts = split_batch(self.prepared, state.step, batch, self._train.accumulate)
        batch = jax.tree.map(lambda *pieces: jnp.concatenate(pieces), *(p for p, _ in parts))
        like = Gradients(trainable(self.prepared.net, state.params), state.metric_sums())
        zeros = self._sharded(jax.tree.map(jnp.zeros_like, like))
        return zeros, parts, loss_counts(self.prepared, state, batch)

    def _add_part(
        self, state: TrainState, total: Gradients, part: Arrays, rows: Array, counts: Arrays
    ) -> tuple[TrainState, Gradients]:
        state, found = compute_gradients(self.prepared, state, part, rows, counts)
        return state, self._sharded(jax.tree.map(jnp.add, total, found))

    def _sharded(self, total: Gradients) -> Gradients:
        return jax.lax.with_sharding_constraint(total, self._placement.shardings(total))


class SynchronousRunner:
    """The loop's `StepRunner` for ordinary training, in which all devices make each step together.

    JAX queues dozens of calls without waiting, and a save must wait for all of them. So the runner
    waits for the devices about once a second, which bounds the delay after a stop signal.
    """

    def __init__(self, step: CompiledStep, state: TrainState, batches: Iterator[Arrays]) -> None:
        self._step, self._batches = step, batches
        self.state, self.waited = state, 0.0
        self._queued, self._most_queued, self._idle_at = 0, 1, time.perf_counter()
        # There `auto` groups steps of any length. Several processes must all group theirs alike.
        placement, grouping = step.prepared.placement, step.prepared.job.train.steps_per_dispatch
        self._shortens = (
            grouping == "auto" and on_accelerator(placement) and in_one_process(placement)
        )

    def advance(self, limit: int) -> int:
        if self._shortens:
            limit = min(limit, self._most_queued)
        asked = time.perf_counter()
        batches = [next(self._batches) for _ in range(min(self._step.steps_per_dispatch, limit))]
        self.waited += time.perf_counter() - asked
        self.state = self._step.advance(self.state, batches)
        self._queued += len(batches)
        if self._queued >= self._most_queued:
            self._wait_for_devices()
        return len(batches)

    def _wait_for_devices(self) -> None:
        jax.block_until_ready(self.state)
        now = time.perf_counter()
        self._most_queued = max(int(_SECONDS_QUEUED * self._queued / (now - self._idle_at)), 1)
        self._queued, self._idle_at = 0, now

    def assign(self, **fields: Any) -> None:
        self.state = self.state._replace(**self._step.prepared.placement.put(fields))


@contextmanager
def synchronous(step: CompiledStep, state: TrainState) -> Iterator[SynchronousRunner]:
    """Start loading the batches that follow ``state``, and yield a runner that trains on them."""
    with step.loader.batches(int(state.step), transfer=step.steps_per_dispatch == 1) as batches:
        yield SynchronousRunner(step, state, batches)


def _steps_per_dispatch(prepared: PreparedJob, data_on_device: bool) -> int:
    train = prepared.job.train
    if train.steps_per_dispatch != "auto":
        return train.steps_per_dispatch
    if train.accumulate > 1 or len(prepared.placement.stages) > 1:
        return 1
    pays = data_on_device if on_accelerator(prepared.placement) else _is_short_and_dense(prepared)
    return _STEPS_PER_DISPATCH if pays else 1


def _is_short_and_dense(prepared: PreparedJob) -> bool:
    """Whether grouping steps into one call pays on the CPU, where it saves up to 0.5 ms a step.

    Convolutions are left out: XLA's own gradient of one is ten times slower inside a loop.
    """
    net = prepared.net
    flops = {name: found.flops for name, found in net.signatures["train"].items() if found.flops}
    dense = all(type(net.phases["train"].by_name[name].layer) is Dense for name in flops)
    least, most = _SHORT_STEP_FLOPS
    return dense and least <= sum(flops.values()) <= most and prepared.placement.mesh.size == 1

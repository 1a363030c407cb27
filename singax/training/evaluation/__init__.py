"""Evaluation and prediction over whole data sets. Every row counts once, whatever the batch size."""

import functools
import math
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from singax.compiler import Net
from singax.compiler.hoisting import Hoisted, Weights
from singax.compiler.net import merge_adapters, warn_of_one_row, with_fixed_weights
from singax.data import DataSection, Dataset, Schema, augment, prefetch
from singax.data.batches import eval_batch
from singax.data.buckets import cut_batch
from singax.graph.node import producer
from singax.kernels.weak import weak
from singax.layers import Attention, BatchNorm
from singax.layers.layer import Arrays, Phase
from singax.layers.measure import is_custom
from singax.prepare.batch_sizes import size_chooser
from singax.prepare.buckets import evaluation_buckets
from singax.sharding import Placement
from singax.sharding.stages import Segment, apply_staged, split_into_segments
from singax.training.evaluation.batches import (
    BATCHES_PER_FETCH,
    OBSERVED_FIELD,
    Observer,
    PlannedBatch,
    aligned,
    fetched,
    join_outputs,
    observed,
    one_ahead,
    padded_indices,
    row_numbers,
    unsort_outputs,
)

_MAX_PACKED_PARAMETERS = 1 << 27  # 512 MiB


class _Wanted(NamedTuple):
    """What one compiled program returns: the outputs of some layers, and perhaps a data field."""

    phase: Phase
    layers: tuple[str, ...]
    field: str | None = None


class Window(NamedTuple):
    """Where a data set lies in an input that is run part by part: its first row, of how many."""

    first: int
    total: int


def _packs_ahead(net: Net) -> bool:
    """Whether a trained net keeps a packed copy of its weights.

    A large transformer does not. Its weights come from main memory in either form and serve many
    tokens, so the copy would double its size to save a fifth of the time on one short text.
    """
    count = sum(math.prod(parameter.shape) for parameter in net.parameters.values())
    return count <= _MAX_PACKED_PARAMETERS or not any(
        isinstance(node.layer, Attention) for node in net.graph
    )


class Evaluator:
    """Runs a net over whole data sets, in batches of a few sizes, so that it is seldom traced.

    Rows of different lengths are sorted, and their batches are cut to a few lengths.

    Args:
        batch_size: The size for metrics, and the largest for outputs.
        trained: Whether the weights stay the same from call to call. On one device, the work on
            the weights alone is then done only once.
        calibrate: Changes the output of an edge, given its name. No loss or metric sees the change.

    Attributes:
        device: The device, if there is only one and the weights are trained.
        takes_arrays: Whether `outputs_of_arrays` can be used.
    """

    def __init__(
        self,
        net: Net,
        section: DataSection,
        schema: Schema,
        placement: Placement,
        batch_size: int,
        *,
        trained: bool = False,
        calibrate: Callable[[str, Array], Array] | None = None,
    ) -> None:
        self._calibrate = calibrate
        device, hoisted = placement.mesh.devices.flat[0], trained and placement.mesh.size == 1
        self._net = with_fixed_weights(net) if hoisted and _packs_ahead(net) else net
        self._section, self._schema = section, schema
        self._placement, self._batch_size = placement, batch_size
        self._size_for = functools.cache(
            lambda length: size_chooser(net.at_length(length), batch_size, device.platform)
        )
        self._graph = functools.cache(net.optimized_graph)
        self._jit_preprocess = jax.jit(weak(self._preprocess))
        # Where there are other processes, each needs all of the results.
        alone = placement.replicated.is_fully_addressable
        whole: dict[str, Any] = {} if alone else {"out_shardings": placement.replicated}
        self._run: Callable[..., dict[str, Any]] = (
            Hoisted(weak(self._outputs), device, net.kernels.single_device_library())
            if hoisted
            else jax.jit(weak(self._outputs), static_argnums=0, **whole)
        )
        self._segments: dict[tuple[Phase, tuple[str, ...]], list[Segment]] = {}
        self._has_batch_statistics = any(
            isinstance(node.layer, BatchNorm) and node.layer.batch_statistics for node in net.graph
        )
        self.device = device if hoisted else None
        self.takes_arrays = hoisted and not (net.graph.mixes_rows or net.lengths.padded)

    def calibrated_by(self, calibrate: Callable[[str, Array], Array] | None) -> "Evaluator":
        """An evaluator of the same trained net, with another calibration or with none."""
        if calibrate is self._calibrate:
            return self
        settings = self._section, self._schema, self._placement, self._batch_size
        return Evaluator(self._net, *settings, trained=True, calibrate=calibrate)

    def metrics(
        self,
        weights: Weights,
        dataset: Dataset,
        phase: Phase,
        limit: int | None = None,
        check_stop: Callable[[], None] = lambda: None,
        observer: Observer | None = None,
    ) -> dict[str, float]:
        """Compute a phase's losses and metrics on a data set, or on its first ``limit`` batches.

        Args:
            weights: The parameters and the batch statistics.
            check_stop: Called every few batches, alike in every process. It may raise to give up.
            observer: Is shown the same rows, in the same pass unless that would change the results.
        """
        layers = self._net.metrics(phase)
        rows = len(dataset) if limit is None else min(len(dataset), limit * self._batch_size)
        if observer and not self._computes_anyway(phase, observer.layer):
            self.observe(weights, dataset, observer, rows)
            observer = None
        if not layers:
            return {}
        parts = []
        # A custom loss or metric may compare the rows of a batch, which sorting would make alike.
        keep_order = any(map(is_custom, layers.values()))
        plan = self._plan(dataset, rows, lambda *_: self._batch_size, keep_order=keep_order)
        batches = self._batches(weights, dataset, phase, tuple(layers), plan, observer=observer)
        with closing(batches):
            for part in batches:
                parts.append(part)
                if len(parts) % BATCHES_PER_FETCH == 0:
                    check_stop()
        sums = {name: layer.merge([part[name] for part in parts]) for name, layer in layers.items()}
        return self._net.results(sums, phase)

    def observe(
        self, weights: Weights, dataset: Dataset, observer: Observer, limit: int | None = None
    ) -> None:
        """Show an observer a data set, or ``limit`` evenly spread rows of it."""
        rows = min(len(dataset), limit or len(dataset))
        plan = self._plan(dataset, rows, lambda *_: self._batch_size)
        with closing(self._batches(weights, dataset, "test", (), plan, observer=observer)) as parts:
            for _ in parts:
                pass

    def _computes_anyway(self, phase: Phase, layer: str) -> bool:
        """Whether a phase's metrics compute a test-phase output, which a fused loss may not."""
        test, metrics = self._net.phases["test"], tuple(self._net.metrics(phase))
        if self._net.phases[phase] != test or not metrics:
            return False
        return producer(test.resolve(layer)) in self._graph("test", metrics).by_name

    def outputs(
        self,
        weights: Weights,
        dataset: Dataset,
        layers: tuple[str, ...],
        window: Window | None = None,
    ) -> dict[str, np.ndarray]:
        """Run the net in the test phase, and return the outputs of ``layers`` for every row.

        For padded rows, an output with a value for each position is as long as `Dataset.width`.

        Args:
            window: For a part of an input, which must fit in memory. Its rows get the batch size
                and the noise that they have in the whole.
        """
        if window and self.takes_arrays and not dataset.padded:
            fields = dataset.take(np.arange(len(dataset)), self._graph("test", layers).fields)
            return self.outputs_of_arrays(weights, fields, layers, window)
        first, total = window or Window(0, len(dataset))
        by_length = dataset.padded and self._net.lengths.padded
        plan = self._plan(
            dataset, len(dataset), lambda cut, n: self._size_for(cut)(n if by_length else total)
        )
        parts = self._batches(weights, dataset, "test", layers, plan, first)
        if dataset.padded and not self._net.graph.mixes_rows:
            sequences = [name for name in layers if self._net.lengths.is_sequence("test", name)]
            found = unsort_outputs(
                parts, plan, len(dataset), dict.fromkeys(sequences, dataset.width)
            )
            return {name: found[name] for name in layers}
        if not self._net.graph.mixes_rows:
            return join_outputs(parts, layers, len(dataset))
        whole = list(parts)  # not padded, since padding would reach the real rows
        return {k: np.concatenate([np.atleast_1d(part[k]) for part in whole]) for k in layers}

    def batch_size_for(self, rows: int) -> int:
        """The size of the batches that `outputs` cuts this many rows of full length into."""
        return self._shared_out(self._size_for(self._net.length)(rows))

    def _shared_out(self, size: int) -> int:
        """A batch size, rounded up to a multiple of the number of devices."""
        return size if self._net.graph.mixes_rows else size + -size % self._placement.stages[0].size

    def outputs_of_arrays(
        self,
        weights: Weights,
        fields: Mapping[str, np.ndarray],
        layers: tuple[str, ...],
        window: Window | None = None,
    ) -> dict[str, np.ndarray]:
        """Like `outputs`, for encoded fields in memory. It starts no thread and copies no input."""
        rows = len(next(iter(fields.values())))
        start, total = window or (0, rows)
        size = self._size_for(0)(total)
        self._check_last_batch("test", rows, size)
        wanted = _Wanted("test", layers)
        if rows == size:
            batch = {name: aligned(array) for name, array in fields.items()}
            found = self._run(wanted, weights, (batch, row_numbers(start, size, size)))
            return {name: np.array(found[name]) for name in layers}

        def run(first: int) -> dict[str, Any]:
            count = min(size, rows - first)
            taken = (
                slice(first, first + size) if count == size else padded_indices(first, count, size)
            )
            batch = {name: aligned(array[taken]) for name, array in fields.items()}
            return self._run(wanted, weights, (batch, row_numbers(start + first, count, size)))

        return join_outputs(one_ahead(map(run, range(0, rows, size))), layers, rows)

    def _plan(
        self,
        dataset: Dataset,
        rows: int,
        size_for: Callable[[int, int], int],
        *,
        keep_order: bool = False,
    ) -> list[PlannedBatch]:
        """Share out ``rows`` evenly spread rows among batches, the longest of which come first.

        Args:
            size_for: The size of the batches, from their length and the number of their rows.
        """
        net, order, lengths = self._net, np.arange(rows), np.full(rows, self._net.length)
        if dataset.padded and net.lengths.padded:
            buckets = evaluation_buckets(net, dataset.lengths[order * len(dataset) // rows])
            lengths = buckets.of_rows(order)
            if keep_order or self._has_batch_statistics or net.graph.mixes_rows:
                lengths[:] = lengths.max()
            order = np.argsort(-lengths, kind="stable")
        counts = zip(*(a.tolist() for a in np.unique(lengths, return_counts=True)), strict=True)
        sizes = {length: size_for(length, count) for length, count in counts}
        plan, first = [], 0
        while first < rows:
            size = self._shared_out(sizes[length := int(lengths[order[first]])])
            plan.append(PlannedBatch(order[first : first + size], size, length))
            first += size
        return plan

    def _batches(
        self,
        weights: Weights,
        dataset: Dataset,
        phase: Phase,
        layers: tuple[str, ...],
        plan: list[PlannedBatch],
        first: int = 0,
        observer: Observer | None = None,
    ) -> Generator[Mapping[str, Any], None, None]:
        """Yield the outputs of ``layers`` on the host, one batch of the plan at a time."""
        if self._net.phases[phase] == self._net.phases["test"]:
            phase = "test"  # so that validation and test share one program
        self._check_last_batch(phase, len(plan[-1].rows), plan[-1].size)
        wanted = _Wanted(phase, layers)
        if observer:
            wanted = _Wanted(phase, (*layers, observer.layer), observer.field)
        graph = self._graph(phase, wanted.layers)
        fields = tuple(dict.fromkeys([*graph.fields, *filter(None, [wanted.field])]))
        run = self._run if len(self._placement.stages) == 1 else self._run_staged
        # A custom loss or metric may count padding rows, or compare them with the real ones.
        pad = not any(is_custom(node.layer) for node in graph)
        loaded = self._load_batches(dataset, fields, plan, first, pad=pad)
        with prefetch(loaded, 4) as batches:
            parts = fetched(run(wanted, weights, batch) for batch in batches)
            yield from observed(parts, plan, observer) if observer else parts

    def _run_staged(
        self, wanted: _Wanted, weights: Weights, given: tuple[Arrays, Array]
    ) -> dict[str, Any]:
        """`_outputs` for a pipeline, whose stages are separate programs."""
        key = wanted.phase, wanted.layers
        graph, inputs = self._graph(*key), self._jit_preprocess(*given)
        if key not in self._segments:
            self._segments[key] = split_into_segments(self._net, self._placement, key[0], graph)
        found = apply_staged(self._segments[key], *weights, *inputs)
        outputs = (self._net.output(found[edge]) for edge in graph.outputs)
        return self._finished(wanted, dict(zip(wanted.layers, outputs, strict=True)), inputs[0])

    def _check_last_batch(self, phase: Phase, rows: int, size: int) -> None:
        if self._has_batch_statistics and (rows - 1) % size == 0:
            hint = "the last batch has one row; change train.eval_batch_size or batch_statistics"
            warn_of_one_row(self._net, phase, hint)

    def _load_batches(
        self,
        dataset: Dataset,
        fields: tuple[str, ...],
        plan: list[PlannedBatch],
        first: int,
        *,
        pad: bool,
    ) -> Iterator[Any]:
        """Yield this process's share of each batch, with its rows' numbers; -1 is padding.

        Args:
            first: The number of the data set's first row.
            pad: Whether to fill up the last batch. If not, every process gets all of its rows.
        """
        placement, mixes_rows = self._placement, self._net.graph.mixes_rows
        count, local_rows = sum(len(b.rows) for b in plan), functools.cache(placement.local_rows)
        for rows, size, length in plan:
            real, own = len(rows), local_rows(size)
            whole = mixes_rows or (real < size and not pad)
            places = np.arange(real) if whole else own
            numbers = rows[np.minimum(places, real - 1)]
            batch = eval_batch(dataset, fields, numbers, count)
            batch = cut_batch(batch, self._net.lengths.of_fields(length))
            share = batch, np.where(places < real, first + numbers, -1).astype(np.int32)
            if whole:
                yield placement.put(share, 0)
            else:
                yield share if len(own) == size else placement.put_rows(share, size)

    def _preprocess(self, batch: Arrays, rows: Array) -> tuple[Arrays, Array, Array]:
        """The transformed batch, its rows' numbers, and their weights, which are 0 for padding."""
        if self._placement.mesh.size > 1:
            batch = self._placement.constrain_batch(batch)
        batch = augment(self._section, self._schema, batch, rows=rows, training=False)
        return batch, rows, (rows >= 0).astype(np.float32)

    def _outputs(
        self, wanted: _Wanted, weights: Weights, given: tuple[Arrays, Array]
    ) -> dict[str, Any]:
        (phase, layers, _), (batch, rows, counted) = wanted, self._preprocess(*given)
        key = jax.random.key(0)
        net, (params, state) = self._net, weights
        if self.device:  # only then is the merge done once, rather than for each batch
            net, params = merge_adapters(net, params)
        outputs, _ = net.apply(
            params, state, batch, phase=phase, layers=layers, key=key, rows=rows, weights=counted
        )
        return self._finished(wanted, outputs, batch)

    def _finished(self, wanted: _Wanted, outputs: dict[str, Any], batch: Arrays) -> dict[str, Any]:
        """The net's outputs after calibration, with the field that an observer wants."""
        if self._calibrate:
            resolve = self._net.phases[wanted.phase].resolve
            outputs = {name: self._calibrate(resolve(name), y) for name, y in outputs.items()}
        return outputs | ({OBSERVED_FIELD: batch[wanted.field]} if wanted.field else {})

"""Evaluation and prediction over whole data sets. Every row counts once, whatever the batch size."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from singax.compiler import Net
from singax.compiler.net import widened
from singax.data import DataSection, Dataset, Schema, augment, eval_batches, prefetch
from singax.layers.layer import Arrays, Phase
from singax.sharding import Placement
from singax.sharding.stages import Segment, apply_staged, split_into_segments

_BATCHES_PER_FETCH = 32


class Evaluator:
    """Runs a net over whole data sets, in batches of one size, so that it is traced once."""

    def __init__(
        self, net: Net, section: DataSection, schema: Schema, placement: Placement, batch_size: int
    ) -> None:
        self._net, self._section, self._schema = net, section, schema
        self._placement, self._batch_size = placement, batch_size
        self._jit_preprocess = jax.jit(self._preprocess)
        # Where there are other processes, each needs all of the results.
        alone = placement.replicated.is_fully_addressable
        whole: dict[str, Any] = {} if alone else {"out_shardings": placement.replicated}
        self._run = jax.jit(self._outputs, static_argnums=(0, 1), **whole)
        self._segments: dict[tuple[Phase, tuple[str, ...]], list[Segment]] = {}

    def metrics(
        self,
        weights: tuple[Arrays, Arrays],
        dataset: Dataset,
        phase: Phase,
        limit: int | None = None,
    ) -> dict[str, float]:
        """Compute a phase's losses and metrics on a data set, or on its first ``limit`` batches.

        Args:
            weights: The parameters and the batch statistics.
        """
        layers = self._net.metrics(phase)
        if not layers:
            return {}
        parts = list(self._batches(weights, dataset, phase, tuple(layers), self._batch_size, limit))
        sums = {name: layer.merge([part[name] for part in parts]) for name, layer in layers.items()}
        return self._net.results(sums, phase)

    def outputs(
        self, weights: tuple[Arrays, Arrays], dataset: Dataset, layers: tuple[str, ...]
    ) -> dict[str, np.ndarray]:
        """Run the net in the test phase, and return the outputs of ``layers`` for every row."""
        if self._net.graph.mixes_rows:  # padding would reach the real rows
            parts = list(self._batches(weights, dataset, "test", layers, self._batch_size, None))
            return {k: np.concatenate([np.atleast_1d(part[k]) for part in parts]) for k in layers}
        # A few rows need no full batch; powers of two keep the number of programs small.
        size = min(self._batch_size, 1 << (len(dataset) - 1).bit_length())
        parts = list(self._batches(weights, dataset, "test", layers, size, None))
        return {k: np.concatenate([part[k] for part in parts])[: len(dataset)] for k in layers}

    def _batches(
        self,
        weights: tuple[Arrays, Arrays],
        dataset: Dataset,
        phase: Phase,
        layers: tuple[str, ...],
        size: int,
        limit: int | None,
    ) -> Iterator[Mapping[str, Any]]:
        """Yield the outputs of ``layers`` on the host, one batch of ``size`` rows at a time."""
        if self._net.phases[phase] == self._net.phases["test"]:
            phase = "test"  # so that validation and test share one program
        graph, staged = self._net.optimized_graph(phase, layers), len(self._placement.stages) > 1
        if staged and (phase, layers) not in self._segments:
            self._segments[phase, layers] = split_into_segments(
                self._net, self._placement, phase, graph
            )

        def run(batch: Arrays, counted: Array) -> Mapping[str, Any]:
            if not staged:
                return self._run(phase, layers, *weights, batch, counted)
            found = apply_staged(
                self._segments[phase, layers], *weights, self._jit_preprocess(batch), counted
            )
            return {k: widened(found[e].array) for k, e in zip(layers, graph.outputs, strict=True)}

        with prefetch(self._load_batches(dataset, graph.fields, size, limit), 4) as batches:
            while queued := [run(*b) for b in itertools.islice(batches, _BATCHES_PER_FETCH)]:
                yield from jax.device_get(queued)

    def _load_batches(
        self, dataset: Dataset, fields: tuple[str, ...], size: int, limit: int | None
    ) -> Iterator[Any]:
        """Yield this process's share of each batch, with row weights that are 0 for the padding."""
        placement = self._placement
        rows = len(dataset) if limit is None else min(len(dataset), limit * size)
        if self._net.graph.mixes_rows:
            for batch, counted in eval_batches(dataset, fields, batch_size=size, rows=rows):
                real = np.count_nonzero(counted)
                yield placement.put(jax.tree.map(lambda x, n=real: x[:n], (batch, counted)), 0)
            return
        size += -size % placement.stages[0].size
        own = placement.local_rows(size)
        for share in eval_batches(dataset, fields, batch_size=size, rows=rows, places=own):
            yield share if len(own) == size else placement.put_rows(share, size)

    def _preprocess(self, batch: Arrays) -> Arrays:
        batch = self._placement.constrain_batch(batch)
        return augment(self._section, self._schema, batch, training=False)

    def _outputs(
        self,
        phase: Phase,
        layers: tuple[str, ...],
        params: Arrays,
        state: Arrays,
        batch: Arrays,
        weights: Array,
    ) -> dict[str, Any]:
        batch = self._preprocess(batch)
        outputs, _ = self._net.apply(
            params, state, batch, phase=phase, layers=layers, weights=weights, key=jax.random.key(0)
        )
        return outputs

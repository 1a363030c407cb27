"""Evaluation: every row counts once, whatever the batch size."""

import functools
import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from jax import Array

from singax.compiler import Net
from singax.data import DataSection, Dataset, Schema, augment, eval_batches, prefetch
from singax.layers.layer import Arrays, Phase
from singax.partition import Placement

_BATCHES_PER_FETCH = 32


class Evaluator:
    """Runs a net over whole data sets, in batches of one size, so that it is traced once."""

    def __init__(
        self, net: Net, section: DataSection, schema: Schema, placement: Placement, batch_size: int
    ) -> None:
        self._net, self._section, self._schema = net, section, schema
        self._placement, self._batch_size = placement, batch_size
        self._run = jax.jit(self._outputs, static_argnums=(0, 1))

    def metrics(
        self,
        weights: tuple[Arrays, Arrays],
        dataset: Dataset,
        phase: Phase,
        limit: int | None = None,
    ) -> dict[str, float]:
        """The results of a phase's losses and metrics over the set, or ``limit`` batches of it."""
        layers = self._net.metrics(phase)
        if not layers:
            return {}
        parts = list(self._batches(weights, dataset, phase, tuple(layers), self._batch_size, limit))
        sums = {name: layer.merge([part[name] for part in parts]) for name, layer in layers.items()}
        return self._net.results(sums, phase)

    def outputs(
        self, weights: tuple[Arrays, Arrays], dataset: Dataset, layers: tuple[str, ...]
    ) -> dict[str, np.ndarray]:
        """The outputs of ``layers`` in the test phase, with a row for each row of the set."""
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
        if self._net.phases[phase] == self._net.phases["test"]:
            phase = "test"  # so that validation and test share one program
        fields = self._net.program(phase, layers).fields
        run = functools.partial(self._run, phase, layers, *weights)
        with prefetch(eval_batches(dataset, fields, batch_size=size, limit=limit), 4) as batches:
            while queued := [run(*b) for b in itertools.islice(batches, _BATCHES_PER_FETCH)]:
                yield from jax.device_get(queued)

    def _outputs(
        self,
        phase: Phase,
        layers: tuple[str, ...],
        params: Arrays,
        state: Arrays,
        batch: Arrays,
        weights: Array,
    ) -> dict[str, Any]:
        batch = jax.lax.with_sharding_constraint(batch, self._placement.rows())
        batch = augment(self._section, self._schema, batch, training=False)
        outputs, _ = self._net.apply(
            params, state, batch, phase=phase, layers=layers, weights=weights, key=jax.random.key(0)
        )
        return outputs

"""A trained model in memory, whichever kind of folder it was read from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np

from singax.base.errors import InputError
from singax.compiler import Net
from singax.data import DataSection, Dataset, Schema
from singax.inference.heads import Head, head_of
from singax.job import Job
from singax.layers import Indices
from singax.layers.layer import Arrays, Phase
from singax.training.evaluation import Evaluator


@dataclass(frozen=True)
class TrainingData:
    """The data sets that a run was trained with, kept to notice when their files change.

    Attributes:
        section: The job's ``data`` section at the time, without later overrides.
        fingerprints: A digest of each data set's content, by the set's name.
    """

    section: DataSection
    fingerprints: Mapping[str, str]


class OutputSet(NamedTuple):
    """Some outputs of a net, with all that a prediction needs to know of them.

    Attributes:
        names: The layers.
        heads: What each one predicts.
        fields: The data fields that they read.
        indices: The valid range of those that are read as labels or tokens.
    """

    names: tuple[str, ...]
    heads: dict[str, Head]
    fields: tuple[str, ...]
    indices: list[tuple[str, Indices]]


@dataclass(frozen=True, eq=False, repr=False)
class SavedModel:
    """A net with its trained weights and preprocessing, ready to run on this process's devices.

    Attributes:
        path: The folder that it was read from, or that folder's URL.
        job: The stored job, with the user's overrides.
        schema: The encodings and statistics that were fitted on the training data.
        params: The parameters by name; their EMA, if training kept one.
        state: Non-trainable arrays by name, such as batch norm's running statistics.
        step: The training step of the weights; 0 for a converted model.
        checkpoint: Which weights these are: ``best``, ``last``, ``chosen`` or ``converted``.
        evaluator: Runs the net over a data set in batches, and keeps the compiled programs.
        training_data: None for a model that was trained elsewhere.
    """

    path: Path | str
    job: Job
    schema: Schema
    net: Net
    params: Arrays
    state: Arrays
    step: int
    checkpoint: str
    evaluator: Evaluator
    training_data: TrainingData | None
    _output_sets: dict[tuple[str, ...] | None, OutputSet] = field(default_factory=dict)

    @property
    def weights(self) -> tuple[Arrays, Arrays]:
        """The pair ``(params, state)`` that `Net.apply` takes."""
        return self.params, self.state

    def metrics(self, dataset: Dataset, phase: Phase) -> dict[str, float]:
        """The value of each of a phase's losses and metrics over a whole data set."""
        return self.evaluator.metrics(self.weights, dataset, phase)

    def outputs(self, dataset: Dataset, layers: tuple[str, ...]) -> dict[str, np.ndarray]:
        """The raw test-phase outputs of ``layers``, each of shape ``[len(dataset), ...]``."""
        return self.evaluator.outputs(self.weights, dataset, layers)

    def output_set(self, layers: Sequence[str] | None) -> OutputSet:
        """Describe ``layers``, or else the predictions. It takes the compiler's passes only once."""
        key = ((layers,) if isinstance(layers, str) else tuple(layers)) if layers else None
        if key not in self._output_sets:
            names = self.output_names(key)
            fields = self.net.optimized_graph("test", names).fields
            heads = {name: head_of(self.net, name) for name in names}
            indices = [pair for pair in self.net.index_fields("test") if pair[0] in fields]
            self._output_sets[key] = OutputSet(names, heads, fields, indices)
        return self._output_sets[key]

    def output_names(self, layers: Sequence[str] | None = None) -> tuple[str, ...]:
        """The layers to predict with: ``layers`` without repeats, or else the net's predictions.

        Raises:
            InputError: There are none, or one is a loss or a metric.
        """
        if layers is None:
            layers = self.net.predictions()
        names = tuple(dict.fromkeys([layers] if isinstance(layers, str) else layers))
        if not names:
            raise InputError("the net has no layer to predict with in the test phase")
        graph, metrics = self.net.phases["test"], self.net.metrics("test")
        for name in names:
            if graph.resolve(name) in metrics:
                raise InputError(f'"{name}" is a loss or metric, which has no value for each row')
        return names

"""A trained model in memory, whichever kind of folder it was read from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from singax.base.errors import InputError
from singax.compiler import Net
from singax.data import DataSection, Dataset, Schema
from singax.job import Job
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

"""The rows that a report evaluates a model on, and the model's outputs for them."""

import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from singax.base.errors import InputError
from singax.data import Dataset, augment
from singax.graph.node import producer
from singax.inference import SavedModel
from singax.inference.evaluation import phase_of, reopen_split
from singax.report.run_view import RunView

MAX_OUTPUT_VALUES = 2**26
"""The most numbers of one layer's output, over all rows, that a report holds in memory."""


@dataclass(frozen=True)
class EvalSubset:
    """A model with one of its data sets, or with a seeded random subset of that set.

    Attributes:
        name: The data set's name, such as ``test``.
        total: How many rows the whole set has.
    """

    model: SavedModel
    name: str
    dataset: Dataset
    total: int

    def __str__(self) -> str:
        count = len(self.dataset)
        part = f"all {count:,}" if count == self.total else f"{count:,} of the {self.total:,}"
        rows = {"train": "training", "test": "test", "validation": "validation"}.get(self.name)
        return f"{part} {rows} rows" if rows else f'{part} rows of the test set "{self.name}"'

    def at_most(self, count: int) -> "EvalSubset":
        """A seeded random subset of at most ``count`` rows, in their original order."""
        if (size := len(self.dataset)) <= count:
            return self
        keep = np.zeros(size, bool)
        keep[np.random.default_rng(0).choice(size, max(count, 1), replace=False)] = True
        return replace(self, dataset=Dataset(self.dataset.rows.where(keep), self.dataset.encodings))

    def small_enough_for(self, edge: str) -> "EvalSubset":
        """A subset for which the output ``edge`` has at most `MAX_OUTPUT_VALUES` numbers."""
        return self.at_most(MAX_OUTPUT_VALUES // math.prod(row_shape(self.model, edge)))

    def metrics(self) -> dict[str, float]:
        """The model's losses and metrics on these rows."""
        return self.model.metrics(self.dataset, phase_of(self.name))

    def field(self, name: str) -> np.ndarray:
        """The values of a data field, before the job's transforms."""
        return self.dataset.take(np.arange(len(self.dataset)), [name])[name]

    def edge(self, name: str) -> np.ndarray:
        """The output of a layer, or the values of a data field after the job's transforms."""
        model = self.model
        if name not in model.net.phases["test"].by_name and name in model.schema.fields:
            batch = {name: self.field(name)}
            return np.asarray(augment(model.job.data, model.schema, batch, training=False)[name])
        explicit = name if ":" in name else f"{name}:0"  # the layer, not an alias of its name
        return model.outputs(self.dataset, (explicit,))[explicit]


def row_shape(model: SavedModel, edge: str) -> tuple[int, ...]:
    """The shape of a layer output or data field without its batch axis; ``()`` if it is absent."""
    signature = model.net.signatures["test"].get(layer := producer(edge))
    if signature is None:
        return tuple(model.net.fields[edge].shape[1:]) if edge in model.net.fields else ()
    return tuple(signature.outputs[int(edge[len(layer) + 1 :] or 0)].shape[1:])


def choose_subset(run: RunView, rows: int) -> EvalSubset:
    """Up to ``rows`` rows of the first test set that opens, else of validation, else of training."""
    model = run.model
    if model.job.lacks_data:
        raise InputError("the job has no data")
    names = sorted(model.job.data.splits.keys() - {"train"}, key=lambda n: (n == "validation", n))
    *preferred, last = names or ["train"]
    for name in preferred:
        if found := run.attempt(f"the {name} data", partial(_whole_set, model, name)):
            return found.at_most(rows)
    return _whole_set(model, last).at_most(rows)


def _whole_set(model: SavedModel, name: str) -> EvalSubset:
    dataset = reopen_split(model, name)
    return EvalSubset(model, name, dataset, len(dataset))

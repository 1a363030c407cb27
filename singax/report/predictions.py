"""The rows that a page judges a model on, and the model's answers for them."""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from singax.base.errors import InputError
from singax.data import Dataset, augment
from singax.graph.node import producer
from singax.inference import Run
from singax.report.run_view import Subject

MAX_VALUES = 2**26
"""In all the rows of one output."""


@dataclass(frozen=True)
class Sample:
    """``dataset`` is the set ``name``, or a seeded draw from its ``total`` rows."""

    run: Run
    name: str
    dataset: Dataset
    total: int

    def __str__(self) -> str:
        count = len(self.dataset)
        part = f"all {count:,}" if count == self.total else f"{count:,} of the {self.total:,}"
        rows = {"train": "training", "test": "test", "validation": "validation"}.get(self.name)
        return f"{part} {rows} rows" if rows else f'{part} rows of the test set "{self.name}"'

    def at_most(self, count: int) -> "Sample":
        if (size := len(self.dataset)) <= count:
            return self
        keep = np.zeros(size, bool)
        keep[np.random.default_rng(0).choice(size, max(count, 1), replace=False)] = True
        part = Dataset(self.dataset.rows.where(keep), self.dataset.encodings)
        return Sample(self.run, self.name, part, self.total)

    def sized_for(self, edge: str) -> "Sample":
        """With no more rows than leave the output of ``edge`` within bounds."""
        return self.at_most(MAX_VALUES // math.prod(row_shape(self.run, edge)))

    def metrics(self) -> dict[str, float]:
        weights, validating = (self.run.params, self.run.state), self.name == "validation"
        return self.run._evaluator.metrics(
            weights, self.dataset, "validation" if validating else "test"
        )

    def field(self, name: str) -> np.ndarray:
        """As it is before the transforms."""
        return self.dataset.take(np.arange(len(self.dataset)), [name])[name]

    def edge(self, name: str) -> np.ndarray:
        """A layer's output, or a field as the net receives it."""
        run = self.run
        if name not in run.net.phases["test"].by_name and name in run.schema.fields:
            batch = {name: self.field(name)}
            return np.asarray(augment(run.job.data, run.schema, batch, training=False)[name])
        plain = name if ":" in name else f"{name}:0"  # not an alias of the same name
        return run._evaluator.outputs((run.params, run.state), self.dataset, (plain,))[plain]


def row_shape(run: Run, edge: str) -> tuple[int, ...]:
    """Of one row of an edge in the test phase; a layer that is not there has none."""
    signature = run.net.signatures["test"].get(layer := producer(edge))
    if signature is None:
        return tuple(run.net.fields[edge].shape[1:]) if edge in run.net.fields else ()
    return tuple(signature.outputs[int(edge[len(layer) + 1 :] or 0)].shape[1:])


def draw_sample(subject: Subject, rows: int) -> Sample:
    """From the first test set that can be opened, else the validation set, else the training set."""
    run = subject.run
    if run.job.lacks_data:
        raise InputError("the job has no data")
    names = sorted(run.job.data.splits.keys() - {"train"}, key=lambda n: (n == "validation", n))
    *preferred, last = names or ["train"]
    for name in preferred:
        if found := subject.attempt(f"the {name} data", partial(_opened, run, name)):
            return found.at_most(rows)
    return _opened(run, last).at_most(rows)


def _opened(run: Run, name: str) -> Sample:
    dataset = run._split(name)
    return Sample(run, name, dataset, len(dataset))

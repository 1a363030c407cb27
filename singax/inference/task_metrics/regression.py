"""The usual metrics of a regression, in its labels' own units."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from singax.data import Schema, Transform
from singax.data.transforms.pipeline import apply_transforms
from singax.inference.task_metrics.classification import by_name
from singax.prepare.heads import Supervised


class ErrorTally:
    """Sums of the errors of a model, and of always predicting the training rows' mean."""

    def __init__(self, output: Supervised, schema: Schema, transforms: Sequence[Transform]) -> None:
        self.output, self.schema = output, schema
        self.rows, self.first = 0, np.zeros(len(output.names))
        self.sums = np.zeros((3, 3, len(output.names)))
        self.mean = None
        target = output.target
        if summary := schema.summaries.get(target):
            mean: Any = {target: np.reshape(summary.mean, (1, *schema.raw[target].shape))}
            if target in schema.transformed:
                mean = apply_transforms(
                    transforms, schema, mean, key=None, rows=None, training=False
                )
            self.mean = self._in_units(np.asarray(mean[target]))

    def _in_units(self, values: np.ndarray) -> np.ndarray:
        restored = self.schema.restore(self.output.target, values.reshape(len(values), -1))
        return restored.astype(np.float64)

    def add(self, rows: np.ndarray, estimates: np.ndarray, targets: np.ndarray) -> None:
        true = self._in_units(targets)
        # The variance is summed around one of the labels, so that a large mean costs no digits.
        self.first = self.first if self.rows else true[0]
        mean = self.first if self.mean is None else self.mean
        errors = np.stack([true - self._in_units(estimates), true - mean, true - self.first])
        self.sums += np.stack([errors.sum(1), np.abs(errors).sum(1), np.square(errors).sum(1)], 1)
        self.rows += len(true)

    def results(self) -> dict[str, Any]:
        own, trivial, (shift, _, spread) = self.sums / self.rows
        each, baseline = (_errors(means, spread - shift**2) for means in (own, trivial))
        found: dict[str, Any] = _overall(each)
        if self.output.target in self.schema.transformed:
            found["transformed"] = True
        if self.mean is not None:
            found["baseline"] = _overall(baseline)
        if len(self.output.names) > 1:
            found["per_label"] = by_name(self.output.names, each)
        return found


def _errors(means: np.ndarray, variance: np.ndarray) -> dict[str, np.ndarray]:
    _, absolute, squared = means
    explained = np.where(variance > 0, 1 - squared / variance, np.nan)
    return {"rmse": np.sqrt(squared), "mae": absolute, "r2": explained}


def _overall(each: Mapping[str, np.ndarray]) -> dict[str, float]:
    return {name: float(values.mean()) for name, values in each.items()}

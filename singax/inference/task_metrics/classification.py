"""The usual metrics of classes, of several yes-or-no labels, and of masks."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from singax.data import Schema
from singax.inference.task_metrics.ranking import Ranking
from singax.prepare.heads import Calibration, Supervised

_LEAST_PROBABILITY = np.finfo(np.float64).eps  # as scikit-learn's `log_loss` clips


class Counts:
    """The diagonal and the margins of a confusion matrix, which is all that the metrics need.

    Attributes:
        hits: For each class or label, how often it was rightly predicted.
        predicted: How often it was predicted.
        support: How often it was true.
    """

    def __init__(self, size: int) -> None:
        self.hits, self.predicted, self.support = np.zeros((3, size), np.int64)

    def add_classes(self, predicted: np.ndarray, true: np.ndarray) -> None:
        self.hits += np.bincount(true[predicted == true], minlength=len(self.hits))
        self.predicted += np.bincount(predicted, minlength=len(self.hits))
        self.support += np.bincount(true, minlength=len(self.hits))

    def add_labels(self, predicted: np.ndarray, true: np.ndarray, counted: np.ndarray) -> None:
        self.hits += (predicted & true & counted).sum(0)
        self.predicted += (predicted & counted).sum(0)
        self.support += (true & counted).sum(0)

    def constant(self, predicted: np.ndarray) -> "Counts":
        """The counts of a model that predicts each class or label always or never, this often."""
        counts = Counts(len(self.hits))
        counts.hits, counts.predicted = np.where(predicted, self.support, 0), predicted
        counts.support = self.support
        return counts

    def scores(self) -> dict[str, np.ndarray]:
        """Each one's precision, recall and F1, with 0 for 0 / 0."""
        wholes = {
            "precision": self.predicted,
            "recall": self.support,
            "f1": (self.predicted + self.support) / 2,
        }
        return {name: self.hits / np.maximum(whole, 0.5) for name, whole in wholes.items()}

    def overlaps(self) -> dict[str, np.ndarray]:
        """Each one's IoU and Dice score, with NaN where it is neither true nor predicted."""
        both = self.predicted + self.support
        return {"iou": self.hits / (both - self.hits), "dice": 2 * self.hits / both}


class _Tally:
    """Base class for sums over the batches of a data set of ``rows`` rows."""

    def __init__(self, output: Supervised, schema: Schema, rule: Calibration, rows: int) -> None:
        self.output, self.rule, self.size = output, rule, len(output.names)
        self.training = schema.summaries.get(output.target)
        self.counts = Counts(self.size)

    def add(self, rows: np.ndarray, probabilities: np.ndarray, targets: np.ndarray) -> None:
        raise NotImplementedError

    def results(self) -> dict[str, Any]:
        raise NotImplementedError

    def majority_counts(self) -> Counts:
        """The counts of always predicting the training rows' commonest class, or else this set's."""
        support, training = self.counts.support, self.training
        majority = int(support.argmax())
        if training and training.is_one_hot and len(training.mean) == self.size:
            majority = int(np.argmax(training.mean))
        elif training and training.majority is not None and len(training.mean) == 1:
            majority = training.majority if training.majority < self.size else majority
        return self.counts.constant((np.arange(self.size) == majority) * support.sum())


class ClassTally(_Tally):
    """Sums for one class a row."""

    def __init__(self, output: Supervised, schema: Schema, rule: Calibration, rows: int) -> None:
        super().__init__(output, schema, rule, rows)
        self.ranked = np.array([rule.positive]) if self.size == 2 else np.arange(self.size)
        self.ranking, self.loss = Ranking(rows, len(self.ranked)), 0.0

    def add(self, rows: np.ndarray, probabilities: np.ndarray, targets: np.ndarray) -> None:
        chances, true, counted = self.output.pair(probabilities, targets)
        chances = _both_classes(chances)
        self.ranking.add(
            rows, chances[:, self.ranked], true[:, None] == self.ranked, counted[:, None]
        )
        chances, true = chances[counted], true[counted]
        self.counts.add_classes(self.rule.classes(chances), true)
        self.loss += _surprise(chances[np.arange(len(true)), true]).sum()

    def results(self) -> dict[str, Any]:
        support, names, ranks = self.counts.support, self.output.names, self.ranking.results()
        shares = support / support.sum()
        entropy = (shares * _surprise(shares)).sum()
        trivial = {name: each[self.ranked] for name, each in _trivial_ranks(shares).items()}
        each = self.counts.scores() | (ranks if self.size > 2 else {}) | {"support": support}
        return {
            **({"positive": names[self.rule.positive]} if self.size == 2 else {}),
            **self._overall(self.counts, self.loss / support.sum(), ranks),
            **self.ranking.remark(),
            "baseline": self._overall(self.majority_counts(), entropy, trivial),
            "per_class": by_name(names, each),
        }

    def _overall(
        self, counts: Counts, log_loss: float, ranks: Mapping[str, np.ndarray]
    ) -> dict[str, float]:
        scores = counts.scores()
        averaged = self.ranked if self.size == 2 else counts.support + counts.predicted > 0
        return {
            "accuracy": float(counts.hits.sum() / counts.support.sum()),
            "balanced_accuracy": _mean(scores["recall"][counts.support > 0]),
            "log_loss": float(log_loss),
            **{name: _mean(each) for name, each in ranks.items()},
            **{name: _mean(each[averaged]) for name, each in scores.items()},
        }


class LabelTally(_Tally):
    """Sums for several yes-or-no labels a row."""

    def __init__(self, output: Supervised, schema: Schema, rule: Calibration, rows: int) -> None:
        super().__init__(output, schema, rule, rows)
        self.ranking, self.losses = Ranking(rows, self.size), np.zeros(self.size)
        self.known = np.zeros(self.size, np.int64)
        shares = (self.training.positives or self.training.mean) if self.training else ()
        self.usual = np.array(shares if len(shares) == self.size else [0] * self.size) > 0.5
        self.rows = self.all_right = self.all_usual = 0

    def add(self, rows: np.ndarray, probabilities: np.ndarray, targets: np.ndarray) -> None:
        chances, true, counted = self.output.pair(probabilities, targets)
        predicted, labelled = self.rule.labels(chances), counted.any(1)
        self.ranking.add(rows, chances, true, counted)
        self.counts.add_labels(predicted, true, counted)
        self.losses += (_surprise(np.where(true, chances, 1 - chances)) * counted).sum(0)
        self.known += counted.sum(0)
        self.rows += labelled.sum()
        self.all_right += (labelled & ((predicted == true) | ~counted).all(1)).sum()
        self.all_usual += (labelled & ((self.usual == true) | ~counted).all(1)).sum()

    def results(self) -> dict[str, Any]:
        shares, usual = self.counts.support / self.known, self.usual * self.known
        entropy = shares * _surprise(shares) + (1 - shares) * _surprise(1 - shares)
        each = self._each(self.counts, self.losses / self.known, self.ranking.results())
        trivial = self._each(self.counts.constant(usual), entropy, _trivial_ranks(shares))
        return {
            **self._overall(each, self.all_right),
            **self.ranking.remark(),
            "baseline": self._overall(trivial, self.all_usual),
            "per_label": by_name(self.output.names, each | {"support": self.counts.support}),
        }

    def _each(
        self, counts: Counts, log_loss: np.ndarray, ranks: dict[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        negatives = self.known - counts.support
        rejected = negatives - (counts.predicted - counts.hits)
        recalls = np.stack([counts.hits / counts.support, rejected / negatives], 1)
        return {
            "accuracy": (counts.hits + rejected) / self.known,
            "balanced_accuracy": np.array([_mean(pair) for pair in recalls]),
            "log_loss": log_loss,
            **ranks,
            **counts.scores(),
        }

    def _overall(self, each: Mapping[str, np.ndarray], right: int) -> dict[str, float]:
        means = {name: _mean(values) for name, values in each.items()}
        return means | {"accuracy": float(np.divide(right, self.rows))}


class MaskTally(_Tally):
    """Sums for a class, or several yes-or-no labels, at each pixel."""

    def add(self, rows: np.ndarray, probabilities: np.ndarray, targets: np.ndarray) -> None:
        chances, true, counted = self.output.pair(probabilities, targets)
        if true.ndim > 1:
            self.counts.add_labels(self.rule.labels(chances), true, counted)
        else:
            self.counts.add_classes(_both_classes(chances).argmax(1)[counted], true[counted])

    def results(self) -> dict[str, Any]:
        each = self.counts.overlaps() | {"support": self.counts.support}
        if self.output.head.task == "multilabel":
            means = {name: _mean(values) for name, values in self.counts.overlaps().items()}
            return means | {"per_label": by_name(self.output.names, each)}
        return {
            **({"positive": self.output.names[1]} if self.size == 2 else {}),
            **self._overall(self.counts),
            "baseline": self._overall(self.majority_counts()),
            "per_class": by_name(self.output.names, each),
        }

    def _overall(self, counts: Counts) -> dict[str, float]:
        first = 1 if self.size == 2 else 0
        means = {name: _mean(each[first:]) for name, each in counts.overlaps().items()}
        return means | {"accuracy": float(counts.hits.sum() / counts.support.sum())}


def by_name(names: Sequence[str], columns: Mapping[str, np.ndarray]) -> dict[str, dict[str, float]]:
    """Turn an array for each metric into the metrics of each name."""
    return {n: {k: each[i].item() for k, each in columns.items()} for i, n in enumerate(names)}


def _both_classes(chances: np.ndarray) -> np.ndarray:
    return np.hstack([1 - chances, chances]) if chances.shape[1] == 1 else chances


def _surprise(chances: np.ndarray) -> np.ndarray:
    return np.asarray(0 - np.log(np.maximum(chances.astype(np.float64), _LEAST_PROBABILITY)))


def _trivial_ranks(shares: np.ndarray) -> dict[str, np.ndarray]:
    """The results of `Ranking` for a constant probability, from the shares of true labels."""
    return {
        "auc": np.where((shares > 0) & (shares < 1), 0.5, np.nan),
        "average_precision": np.where(shares > 0, shares, np.nan),
    }


def _mean(values: np.ndarray) -> float:
    """The mean of the values that are defined."""
    defined = values[~np.isnan(values)]
    return float(defined.mean()) if len(defined) else math.nan

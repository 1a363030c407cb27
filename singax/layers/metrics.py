"""Classification and regression metrics, each exact over a data set at any batch size."""

import math
from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.base.errors import InputError
from singax.base.options import Count, Integer, Natural
from singax.layers import targets
from singax.layers.layer import Context, Indices, Inputs, Spec, register_layer
from singax.layers.measure import Metric, Sums, counted, mean_of


class _ClassMetric(Metric):
    """Base class for metrics that compare class scores with labels."""

    ignore: Integer | None = None
    """A label value to leave out of the metric."""

    def check(self, *inputs: Spec) -> None:
        targets.check_labels(*inputs)

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        return targets.label_indices(inputs[0], inputs[1], self.ignore)


class _DecisionMetric(_ClassMetric):
    """Base class for metrics of the predicted class, with a threshold for binary classification."""

    threshold: float = 0.0
    """The decision threshold for a single score, above which class 1 is predicted: 0 for a logit,
    0.5 for a probability.
    """

    higher_is_better: ClassVar = True

    def check(self, *inputs: Spec) -> None:
        super().check(*inputs)
        if self.threshold and not targets.is_binary(inputs[0]):
            raise InputError(
                f"threshold is for a single score, and there are {inputs[0].shape[-1]}",
                hint="remove it: among several scores the highest wins",
            )

    def _classified(self, inputs: Inputs, context: Context) -> tuple[Array, Array, Array]:
        return targets.classified((inputs[0] - self.threshold, inputs[1]), context, self.ignore)


@register_layer("accuracy")
class Accuracy(_DecisionMetric):
    """Top-k accuracy: the fraction of labels that are among the ``top_k`` highest scores.

    Scores are ``[batch, ..., classes]``, and each position of a sequence counts as one example.
    """

    top_k: Count = 1
    """A prediction is correct if the label is among this many highest scores."""
    ties: Literal["first", "last"] = "first"
    """Which class wins among equal scores: the lowest index (``first``) or the highest (``last``)."""

    def check(self, *inputs: Spec) -> None:
        super().check(*inputs)
        classes = targets.class_count(inputs[0])
        if self.top_k > classes:
            raise InputError(
                f"top_k is {self.top_k}, and there are {classes} classes", hint="lower top_k"
            )

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        scores, numbers, counts = self._classified(inputs, context)
        own = jnp.take_along_axis(scores, numbers[..., None], -1)
        distance = jnp.arange(scores.shape[-1]) - numbers[..., None]
        preferred = distance < 0 if self.ties == "first" else distance > 0
        # Negated comparisons, so that a NaN on either side ranks ahead of the label.
        ahead = ~jnp.where(preferred, scores < own, scores <= own)
        return mean_of((ahead.sum(-1) < self.top_k) & ~jnp.isnan(own[..., 0]), context, counts)


class _PrecisionRecall(_DecisionMetric):
    """Base class for precision, recall and F1.

    Each is a ratio of three per-class counts: the true positives (``hits``), the ``predicted``
    examples and the ``actual`` ones.
    """

    average: Literal["binary", "macro", "micro"] | None = None
    """How the per-class results are averaged. ``binary`` reports the ``positive`` class alone,
    ``macro`` is the mean over the classes that occur or are predicted, and ``micro`` pools their
    counts. By default ``binary`` for two classes, and otherwise ``macro``.
    """
    positive: Natural = 1
    """The index of the positive class, for ``average: binary``."""

    def _average(self, classes: int) -> str:
        return self.average or ("binary" if classes == 2 else "macro")

    def check(self, *inputs: Spec) -> None:
        super().check(*inputs)
        classes = targets.class_count(inputs[0])
        if self.positive >= classes:
            raise InputError(
                f"positive is {self.positive}, and there are {classes} classes",
                hint="classes are numbered from 0",
            )
        if self.positive != 1 and self._average(classes) != "binary":
            raise InputError(
                f"positive has no effect on a {self._average(classes)} average",
                hint="set average: binary to score that class alone",
            )

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        scores, numbers, counts = self._classified(inputs, context)
        return self.tallies(scores.argmax(-1), numbers, counts, scores.shape[-1], context)

    def tallies(
        self, predictions: Array, numbers: Array, counts: Array, classes: int, context: Context
    ) -> Sums:
        """The three counts for each class, from the predicted and the true class indices."""
        weights = counted(numbers.shape, context, counts)

        def tally(indices: Array, weights: Array) -> Array:
            return jnp.zeros(classes, weights.dtype).at[indices].add(weights)

        return {
            "hits": tally(numbers, weights * (predictions == numbers)),
            "predicted": tally(predictions, weights),
            "actual": tally(numbers, weights),
        }

    def value(self, sums: Sums) -> float:
        hits, predicted, actual = (
            np.asarray(sums[k], float) for k in ("hits", "predicted", "actual")
        )
        denominators = self._denominators(predicted, actual)
        average = self._average(len(hits))
        if average == "micro":
            return float(_ratio(hits.sum(), denominators.sum()))
        scores, seen = _ratio(hits, denominators), predicted + actual > 0
        if average == "binary":
            return float(scores[self.positive])
        return float(_ratio(scores.sum(), seen.sum()))

    def _denominators(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        """The per-class count by which this metric divides the true positives."""
        raise NotImplementedError


@register_layer("precision")
class Precision(_PrecisionRecall):
    """Precision: ``TP / (TP + FP)``, the fraction of a class's predictions that are correct.

    It is 0 for a class that is never predicted.
    """

    def _denominators(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return predicted


@register_layer("recall")
class Recall(_PrecisionRecall):
    """Recall: ``TP / (TP + FN)``, the fraction of a class's examples that are predicted as it.

    It is 0 for a class that never occurs.
    """

    def _denominators(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return actual


@register_layer("f1")
class F1(_PrecisionRecall):
    """F1 score, the harmonic mean of precision and recall: ``2 * TP / (2 * TP + FP + FN)``."""

    def _denominators(self, predicted: np.ndarray, actual: np.ndarray) -> np.ndarray:
        return (predicted + actual) / 2


@register_layer("auc")
class Auc(_ClassMetric):
    """Area under the ROC curve: the chance that a positive example outscores a negative one.

    Ties count half. With more than two classes the scores must be logits, and the result is the
    mean one-vs-rest AUC of the probabilities, over the classes that occur. If only one class occurs
    it is NaN. It needs all scores at once, so it is not logged for training batches.
    """

    additive: ClassVar = False
    higher_is_better: ClassVar = True

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        scores, numbers, counts = targets.classified(inputs, context, self.ignore)
        return {
            "scores": scores.reshape(-1, scores.shape[-1]),
            "labels": numbers.ravel(),
            "weights": counted(numbers.shape, context, counts).ravel(),
        }

    def merge(self, parts: list[Sums]) -> Sums:
        joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        return {key: array[joined["weights"] > 0] for key, array in joined.items()}

    def value(self, sums: Sums) -> float:
        sums = self.merge([sums])
        scores, weights = sums["scores"].astype(float), sums["weights"].astype(float)
        present = np.unique(sums["labels"])
        if len(present) < 2 or np.isnan(scores).any():
            return math.nan
        if scores.shape[-1] == 2:
            return _roc_auc(scores[:, 1] - scores[:, 0], sums["labels"] == 1, weights)
        ranks = scores - np.logaddexp.reduce(scores, -1, keepdims=True)
        per_class = [_roc_auc(ranks[:, c], sums["labels"] == c, weights) for c in present]
        return float(np.mean(per_class))


def _roc_auc(scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> float:
    """The weighted ROC AUC of one score per example, where ``positive`` marks class 1."""
    _, level = np.unique(scores, return_inverse=True)
    ones, zeros = np.bincount(level, weights * positive), np.bincount(level, weights * ~positive)
    return float(ones @ (zeros.cumsum() - zeros / 2) / (ones.sum() * zeros.sum()))


@register_layer("perplexity")
class Perplexity(_ClassMetric):
    """Perplexity: ``exp`` of the logits' mean cross-entropy over all examples and positions."""

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        logits, numbers, counts = targets.classified(inputs, context, self.ignore)
        neg_log_probs = -jax.nn.log_softmax(logits)
        if targets.is_distribution(*inputs):
            entropies = (neg_log_probs * inputs[1]).sum(-1, where=inputs[1] > 0)
            return mean_of(entropies, context, counts)
        own = jnp.take_along_axis(neg_log_probs, numbers[..., None], -1)
        return mean_of(own[..., 0], context, counts)

    def value(self, sums: Sums) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(super().value(sums)))


class _ValueMetric(Metric):
    """Base class for regression metrics, whose prediction and target have the same shape."""

    def check(self, *inputs: Spec) -> None:
        targets.check_targets(*inputs)


@register_layer("mae")
class Mae(_ValueMetric):
    """Mean absolute error: ``abs(prediction - target)``, averaged over all values."""

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        return mean_of(jnp.abs(targets.errors(inputs, context)), context)


@register_layer("r2")
class R2(_ValueMetric):
    """Coefficient of determination (R squared), for regression:

        1 - sum((prediction - target) ** 2) / sum((target - mean(target)) ** 2)

    With several outputs (the last axis), the result is the mean of their scores. A constant target
    scores 1 if it is predicted exactly, and otherwise 0. It is not logged for training batches.
    """

    # Sums of the targets and of their squares would be additive, but they cancel catastrophically
    # when the mean is large. So each batch gives its squared deviations from its own mean.
    additive: ClassVar = False
    higher_is_better: ClassVar = True

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        errors = targets.errors(inputs, context)
        positions = [mask.shape for mask in context.masks if mask is not None]
        one_output = errors.ndim == 1 or errors.shape in positions
        columns = (-1, 1 if one_output else errors.shape[-1])
        target = inputs[1].reshape(columns)
        weights = counted(errors.shape, context).reshape(columns)
        count = weights.sum(0)
        origin = jnp.where(count > 0, target[weights[:, 0].argmax()], 0)
        shifted = jnp.where(weights > 0, target - origin, 0)
        mean = (weights * shifted).sum(0) / jnp.where(count > 0, count, 1)
        return {
            "count": count,
            "origin": origin,
            "mean": mean,  # measured from the origin
            "spread": (weights * jnp.square(shifted - mean)).sum(0),
            "error": (weights * jnp.square(errors.reshape(columns))).sum(0),
        }

    def merge(self, parts: list[Sums]) -> Sums:
        each = {key: np.array([part[key] for part in parts], float) for key in parts[0]}
        counts = each["count"]
        origin = each["origin"][counts[:, 0].argmax()]
        means = each["origin"] - origin + each["mean"]
        mean = _ratio((counts * means).sum(0), counts.sum(0))
        return {
            "count": counts.sum(0),
            "origin": origin,
            "mean": mean,
            "spread": (each["spread"] + counts * np.square(means - mean)).sum(0),
            "error": each["error"].sum(0),
        }

    def value(self, sums: Sums) -> float:
        count, error, spread = (np.asarray(sums[k], float) for k in ("count", "error", "spread"))
        met = (error == 0) & (count > 0)
        return float(np.where(spread == 0, met, 1 - _ratio(error, spread)).mean())


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Divide ``part`` by ``whole`` elementwise, with ``0 / 0`` taken as 0."""
    return part / np.where(whole == 0, 1, whole)

"""Classification and regression metrics, each exact over a data set at any batch size."""

import math
from typing import Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.base.errors import InputError
from singax.base.options import Count, Integer, Natural
from singax.layers import targets
from singax.layers.layer import Context, Indices, Inputs, Spec, register_layer
from singax.layers.measure import Metric, Sums, counted, mean_of

_EXACT_FLOAT32_COUNT = 2**24
_LEAST_PROBABILITY = 1e-20


class ClassMetric(Metric):
    """Base class for metrics that compare class scores with labels."""

    ignore: Integer | None = None
    """A label value to leave out of the metric."""
    task: Literal["binary", "multiclass", "multilabel"] | None = None
    """What the scores on the last axis are: classes of which one is right (``multiclass``), labels
    that are each true or false (``multilabel``), or separate examples, such as pixels (``binary``).
    By default it follows the loss.
    """
    probabilities: bool | None = None
    """Whether the scores are probabilities, and not logits. By default they are after a ``softmax``
    or ``sigmoid`` layer, and where a regression loss fits them to the labels.
    """

    @property
    def single_label_only(self) -> str | None:
        """What in this metric has no meaning if a row has several labels, if anything."""
        return None

    def check(self, *inputs: Spec) -> None:
        if self.task in (None, "multiclass"):
            return targets.check_labels(*inputs)
        targets.check_targets(*inputs)
        if self._is_multilabel(inputs[0]) and self.single_label_only:
            raise InputError(f"{self.single_label_only} has no meaning for task: multilabel")

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        if self._is_multilabel(inputs[0]):
            return targets.yes_or_no_indices(inputs[1], self.ignore)
        if self.task == "binary":
            return {1: Indices(2, self.ignore)}
        return targets.label_indices(inputs[0], inputs[1], self.ignore)

    def _is_multilabel(self, scores: Spec | Array) -> bool:
        return self.task == "multilabel" and not targets.is_binary(scores)

    def _class_count(self, scores: Spec) -> int:
        return 2 if self.task == "binary" else targets.class_count(scores)

    def _classified(
        self, scores: Array, labels: Array, context: Context
    ) -> tuple[Array, Array, Array]:
        if self.task == "binary" and not targets.is_binary(scores):
            scores = scores[..., None]
        return targets.classified((scores, labels), context, self.ignore)

    def _is_multiclass(self, scores: Spec | Array) -> bool:
        return self.task in (None, "multiclass") and not targets.is_binary(scores)


class _DecisionMetric(ClassMetric):
    """Base class for metrics of the predicted class, or of each label's yes or no."""

    threshold: float = 0.0
    """The decision threshold of a binary or multi-label score, above which it predicts 1. The
    default, 0, is for logits, and stands for 0.5 if the scores are probabilities.
    """

    higher_is_better: ClassVar = True

    def check(self, *inputs: Spec) -> None:
        super().check(*inputs)
        if self.threshold and self._is_multiclass(inputs[0]):
            raise InputError(
                f"threshold is for a single score, and there are {inputs[0].shape[-1]}",
                hint="remove it: among several scores the highest wins",
            )

    def _margins(self, scores: Array) -> Array:
        """The scores less the threshold, if they have one."""
        halfway = self.probabilities and not self._is_multiclass(scores)
        return scores - (self.threshold or (0.5 if halfway else 0.0))


@register_layer("accuracy")
class Accuracy(_DecisionMetric):
    """Top-k accuracy: the fraction of labels that are among the ``top_k`` highest scores.

    Scores are ``[batch, ..., classes]``, and each position of a sequence counts as one example.
    With several labels it is subset accuracy: the fraction of examples whose labels are all right.
    """

    top_k: Count = 1
    """A prediction is correct if the label is among this many highest scores."""
    ties: Literal["first", "last"] = "first"
    """Which class wins among equal scores: the lowest index (``first``) or the highest (``last``)."""

    @property
    def single_label_only(self) -> str | None:
        return "top_k" if self.top_k > 1 else None

    def check(self, *inputs: Spec) -> None:
        super().check(*inputs)
        classes = self._class_count(inputs[0])
        if self.top_k > classes:
            raise InputError(
                f"top_k is {self.top_k}, and there are {classes} classes", hint="lower top_k"
            )

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        if self._is_multilabel(inputs[0]):
            return self._multilabel_sums(inputs, context)
        scores, numbers, counts = self._classified(self._margins(inputs[0]), inputs[1], context)
        own = jnp.take_along_axis(scores, numbers[..., None], -1)
        distance = jnp.arange(scores.shape[-1]) - numbers[..., None]
        preferred = distance < 0 if self.ties == "first" else distance > 0
        # Negated comparisons, so that a NaN on either side ranks ahead of the label.
        ahead = ~jnp.where(preferred, scores < own, scores <= own)
        return mean_of((ahead.sum(-1) < self.top_k) & ~jnp.isnan(own[..., 0]), context, counts)

    def _multilabel_sums(self, inputs: Inputs, context: Context) -> Sums:
        truth, weights = targets.multilabel(inputs, context, self.ignore)
        margins = self._margins(inputs[0])
        said = margins > 0 if self.ties == "first" else margins >= 0
        right = ((said == truth) & ~jnp.isnan(margins)) | (weights == 0)
        examples = weights.max(-1)
        # Keys of their own, so that a resumed run does not add these to sums of top-1 accuracy.
        return {"all_right": (right.all(-1) * examples).sum(), "examples": examples.sum()}

    def value(self, sums: Sums) -> float:
        if "all_right" in sums:
            return super().value({"total": sums["all_right"], "count": sums["examples"]})
        return super().value(sums)


class _PrecisionRecall(_DecisionMetric):
    """Base class for precision, recall, F1 and IoU.

    Each is a ratio of three counts for each class or label: the true positives (``hits``), the
    ``predicted`` examples and the ``actual`` ones.
    """

    average: Literal["binary", "macro", "micro", "weighted", "samples"] | None = None
    """How the results are averaged, as in scikit-learn. ``binary`` reports the ``positive`` class
    or label alone. ``macro`` is the mean over all labels, or over the classes that occur or are
    predicted, and ``weighted`` weights each by how often it occurs. ``micro`` pools their counts.
    ``samples`` is the mean over examples that have several labels each. By default ``binary`` for
    two classes, and otherwise ``macro``.
    """
    positive: Natural = 1
    """The index of the positive class or label, for ``average: binary``."""

    def _average(self, classes: int, multilabel: bool) -> str:
        return self.average or ("binary" if classes == 2 and not multilabel else "macro")

    def check(self, *inputs: Spec) -> None:
        super().check(*inputs)
        classes, multilabel = self._class_count(inputs[0]), self._is_multilabel(inputs[0])
        if self.positive >= classes:
            raise InputError(
                f"positive is {self.positive}, and there are {classes} classes",
                hint="classes are numbered from 0",
            )
        if self.positive != 1 and self._average(classes, False) != "binary":
            raise InputError(
                f"positive has no effect on a {self._average(classes, multilabel)} average",
                hint="set average: binary to score that class alone",
            )
        if self.average == "samples" and not multilabel:
            raise InputError(
                "average: samples is for examples that have several labels each",
                hint="choose macro, micro or weighted",
            )

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        if self._is_multilabel(inputs[0]):
            return self._multilabel_sums(inputs, context)
        scores, numbers, counts = self._classified(self._margins(inputs[0]), inputs[1], context)
        return self.tallies(scores.argmax(-1), numbers, counts, scores.shape[-1], context)

    def _multilabel_sums(self, inputs: Inputs, context: Context) -> Sums:
        truth, weights = targets.multilabel(inputs, context, self.ignore)
        said = self._margins(inputs[0]) > 0
        tallies = jnp.stack([said & truth, said, truth]) * weights
        if self.average != "samples":
            return {"by_label": tallies.reshape(3, -1, truth.shape[-1]).sum(1)}
        hits, predicted, actual = tallies.sum(-1)
        denominators, examples = self._denominators(hits, predicted, actual), weights.max(-1)
        scores = hits / jnp.where(denominators > 0, denominators, 1)
        return {"total": (scores * examples).sum(), "count": examples.sum()}

    def tallies(
        self, predictions: Array, numbers: Array, counts: Array, classes: int, context: Context
    ) -> Sums:
        """The three counts for each class, from the predicted and the true class indices."""
        weights = counted(numbers.shape, context, counts)

        def tally(indices: Array, weights: Array) -> Array:
            if indices.size > _EXACT_FLOAT32_COUNT and indices.ndim > 1:  # or adding 1 adds nothing
                return jax.vmap(tally)(indices, weights).sum(0)
            return jnp.zeros(classes, weights.dtype).at[indices].add(weights)

        return {
            "hits": tally(numbers, weights * (predictions == numbers)),
            "predicted": tally(predictions, weights),
            "actual": tally(numbers, weights),
        }

    def value(self, sums: Sums) -> float:
        if self.average == "samples":
            return super().value(sums)
        multilabel = "by_label" in sums
        found = (
            sums["by_label"] if multilabel else [sums[k] for k in ("hits", "predicted", "actual")]
        )
        hits, predicted, actual = np.asarray(found, float)
        denominators = self._denominators(hits, predicted, actual)
        # Of two classes or labels, to name a positive one is to ask for it alone.
        average = self._average(len(hits), multilabel and self.positive == 1)
        if average == "micro":
            return float(_ratio(hits.sum(), denominators.sum()))
        scores = _ratio(hits, denominators)
        if average == "binary":
            return float(scores[self.positive])
        shares = actual if average == "weighted" else (predicted + actual > 0) | multilabel
        return float(_ratio(scores @ shares, shares.sum()))

    def _denominators(self, hits: Any, predicted: Any, actual: Any) -> Any:
        """The per-class count by which this metric divides the true positives."""
        raise NotImplementedError


@register_layer("precision")
class Precision(_PrecisionRecall):
    """Precision: ``TP / (TP + FP)``, the fraction of a class's predictions that are correct.

    It is 0 for a class that is never predicted.
    """

    def _denominators(self, hits: Any, predicted: Any, actual: Any) -> Any:
        return predicted


@register_layer("recall")
class Recall(_PrecisionRecall):
    """Recall: ``TP / (TP + FN)``, the fraction of a class's examples that are predicted as it.

    It is 0 for a class that never occurs.
    """

    def _denominators(self, hits: Any, predicted: Any, actual: Any) -> Any:
        return actual


@register_layer("f1")
class F1(_PrecisionRecall):
    """F1 score, the harmonic mean of precision and recall: ``2 * TP / (2 * TP + FP + FN)``."""

    def _denominators(self, hits: Any, predicted: Any, actual: Any) -> Any:
        return (predicted + actual) / 2


@register_layer("iou")
class Iou(_PrecisionRecall):
    """Intersection over union (Jaccard index): ``TP / (TP + FP + FN)``.

    For masks, the pixels of the whole data set are counted together. By default it is the IoU of
    class 1 if there are two classes, and otherwise the mean IoU. The Dice score is ``f1``.
    """

    def _denominators(self, hits: Any, predicted: Any, actual: Any) -> Any:
        return predicted + actual - hits


@register_layer("auc")
class Auc(ClassMetric):
    """Area under the ROC curve: the chance that a positive example outscores a negative one.

    Ties count half. With more than two classes it is the mean one-vs-rest AUC of the probabilities,
    over the classes that occur. With several labels it is the mean over those that are both true
    and false in the data. It is NaN if there is nothing to tell apart. It needs all scores at once,
    so it is not logged for training batches.
    """

    additive: ClassVar = False
    higher_is_better: ClassVar = True

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        if self._is_multilabel(inputs[0]):
            truth, weights = targets.multilabel(inputs, context, self.ignore)
            found = {"scores": inputs[0], "labels": truth, "weights": weights}
            return {key: array.reshape(-1, truth.shape[-1]) for key, array in found.items()}
        scores, numbers, counts = self._classified(inputs[0], inputs[1], context)
        return {
            "scores": scores.reshape(-1, scores.shape[-1]),
            "labels": numbers.ravel(),
            "weights": counted(numbers.shape, context, counts).ravel(),
        }

    def merge(self, parts: list[Sums]) -> Sums:
        joined = {key: np.concatenate([part[key] for part in parts]) for key in parts[0]}
        counts = joined["weights"] > 0
        kept = counts.any(1) if counts.ndim == 2 else counts
        return {key: array[kept] for key, array in joined.items()}

    def value(self, sums: Sums) -> float:
        sums = self.merge([sums])
        scores, weights = sums["scores"].astype(float), sums["weights"].astype(float)
        if weights.ndim == 2:
            return _multilabel_auc(scores, sums["labels"], weights)
        present = np.unique(sums["labels"])
        if len(present) < 2 or np.isnan(scores).any():
            return math.nan
        if scores.shape[-1] == 2:
            return _roc_auc(scores[:, 1] - scores[:, 0], sums["labels"] == 1, weights)
        if not self.probabilities:
            scores -= np.logaddexp.reduce(scores, -1, keepdims=True)
        per_class = [_roc_auc(scores[:, c], sums["labels"] == c, weights) for c in present]
        return float(np.mean(per_class))


def _multilabel_auc(scores: np.ndarray, truth: np.ndarray, weights: np.ndarray) -> float:
    """The mean ROC AUC of the columns of ``[examples, labels]`` that are both true and false."""
    both = (weights * truth).any(0) & (weights * ~truth).any(0)
    if not both.any() or np.isnan(scores).any():
        return math.nan
    each = [_roc_auc(scores[:, c], truth[:, c], weights[:, c]) for c in np.flatnonzero(both)]
    return float(np.mean(each))


def _roc_auc(scores: np.ndarray, positive: np.ndarray, weights: np.ndarray) -> float:
    """The weighted ROC AUC of one score per example, where ``positive`` marks class 1."""
    _, level = np.unique(scores, return_inverse=True)
    ones, zeros = np.bincount(level, weights * positive), np.bincount(level, weights * ~positive)
    return float(ones @ (zeros.cumsum() - zeros / 2) / (ones.sum() * zeros.sum()))


@register_layer("perplexity")
class Perplexity(ClassMetric):
    """Perplexity: ``exp`` of the mean cross-entropy over all examples and positions."""

    higher_is_better: ClassVar = False

    @property
    def single_label_only(self) -> str | None:
        return "perplexity"

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        logits, numbers, counts = self._classified(inputs[0], inputs[1], context)
        binary = self.task == "binary" or targets.is_binary(inputs[0])
        if self.probabilities:
            chances = logits.at[..., 0].set(1 - logits[..., 1]) if binary else logits
            logits = jnp.log(jnp.maximum(chances, _LEAST_PROBABILITY))
        neg_log_probs = -jax.nn.log_softmax(logits)
        if not binary and targets.is_distribution(*inputs):
            entropies = (neg_log_probs * inputs[1]).sum(-1, where=inputs[1] > 0)
            return mean_of(entropies, context, counts)
        own = jnp.take_along_axis(neg_log_probs, numbers[..., None], -1)
        return mean_of(own[..., 0], context, counts)

    def value(self, sums: Sums) -> float:
        with np.errstate(over="ignore"):
            return float(np.exp(super().value(sums)))


class _ValueMetric(Metric):
    """Base class for regression metrics, whose prediction and target have the same shape."""

    higher_is_better: ClassVar = False

    def check(self, *inputs: Spec) -> None:
        targets.check_targets(*inputs)


@register_layer("mae")
class Mae(_ValueMetric):
    """Mean absolute error: ``abs(prediction - target)``, averaged over all values."""

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        return mean_of(jnp.abs(targets.errors(inputs, context)), context)


@register_layer("rmse")
class Rmse(_ValueMetric):
    """Root mean squared error: ``sqrt(mean((prediction - target) ** 2))``.

    With several outputs (the last axis), the result is the mean of theirs.
    """

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        errors = targets.errors(inputs, context)
        columns = _by_output(errors, context)
        weights = counted(errors.shape, context).reshape(columns)
        squares = weights * jnp.square(errors.reshape(columns))
        return {"total": squares.sum(0), "count": weights.sum(0)}

    def value(self, sums: Sums) -> float:
        total, count = (np.asarray(sums[key], float) for key in ("total", "count"))
        return float(np.sqrt(_ratio(total, count)).mean())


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
        columns = _by_output(errors, context)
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


def _by_output(errors: Array, context: Context) -> tuple[int, int]:
    """The shape ``[examples, outputs]``. The outputs are the last axis, unless that is time."""
    positions = [mask.shape for mask in context.masks if mask is not None]
    return -1, 1 if errors.ndim == 1 or errors.shape in positions else errors.shape[-1]


def _ratio(part: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """Divide ``part`` by ``whole`` elementwise, with ``0 / 0`` taken as 0."""
    return part / np.where(whole == 0, 1, whole)

"""Loss layers for classification, regression and metric learning."""

from typing import ClassVar, Literal

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import DTypeLike

from singax.base.errors import InputError
from singax.base.options import Fraction, Integer, NonNegative, Positive
from singax.kernels import extrema
from singax.kernels.operations import softmax_loss
from singax.layers import moments, targets
from singax.layers.layer import Context, Indices, Inputs, Spec, register_layer
from singax.layers.measure import Loss, Sums, counted, mean_of


class _ClassLoss(Loss):
    """Base class for losses that compare class scores with labels."""

    ignore: Integer | None = None
    """A label value to leave out of the loss, like PyTorch's ``ignore_index``."""

    def check(self, *inputs: Spec) -> None:
        targets.check_labels(*inputs)

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        return targets.label_indices(inputs[0], inputs[1], self.ignore)


class _Averaged(Loss):
    """Base class for losses with a choice of denominator and a constant factor."""

    average_over: Literal["counted", "all", "rows"] = "counted"
    """The denominator of the mean: the terms that are not ignored (``counted``), all terms
    (``all``), or the examples in the batch (``rows``).
    """
    scale: Positive = 1.0
    """A factor on the loss. Unlike ``weight``, it also changes the reported value."""

    def _averaged(self, sums: Sums, terms: tuple[int, ...], context: Context) -> Sums:
        """Apply ``scale`` and ``average_over`` to the sums of an array of shape ``terms``."""
        shape = terms[:1] if self.average_over == "rows" else terms
        count = sums["count"] if self.average_over == "counted" else counted(shape, context).sum()
        return {"total": self.scale * sums["total"], "count": count}


class _CrossEntropy(_Averaged, _ClassLoss):
    """Base class for cross-entropy losses over two or more classes."""

    predicts: ClassVar = "probabilities"

    def check(self, *inputs: Spec) -> None:
        targets.check_classes(inputs[0])
        super().check(*inputs)

    def readout(self, prediction: Array) -> Array:
        return jax.nn.softmax(prediction)

    def _label_distributions(self, inputs: Inputs, context: Context) -> tuple[Array, Array]:
        """The labels as distributions over the classes, and a mask of those not ignored."""
        logits, numbers, counts = targets.classified(inputs, context, self.ignore)
        if targets.is_distribution(*inputs):
            return inputs[1], counts
        return jax.nn.one_hot(numbers, logits.shape[-1], dtype=logits.dtype), counts


def _cross_entropy(logits: Array, target_probs: Array) -> Array:
    neg_log_probs = -jax.nn.log_softmax(logits)
    # A class that is ruled out by a logit of minus infinity must not give 0 * inf.
    ruled_out = (target_probs == 0) & jnp.isinf(neg_log_probs)
    return (jnp.where(ruled_out, 0, neg_log_probs) * target_probs).sum(-1)


@register_layer("softmax_loss")
class SoftmaxLoss(_CrossEntropy):
    """Softmax cross-entropy loss on logits of shape ``[batch, ..., classes]``.

    The loss is ``-sum(target * log_softmax(logits))``, averaged over examples and positions. The
    labels are class indices ``[batch, ...]``, or probabilities of the same shape as the logits.
    """

    label_smoothing: Fraction = 0.0
    """Label smoothing: the fraction of each label's probability that is spread evenly over all
    classes.
    """
    class_weights: tuple[NonNegative, ...] | None = None
    """A loss weight for each class. As in PyTorch, the mean divides by the sum of the labels'
    weights.
    """

    def check(self, *inputs: Spec) -> None:
        super().check(*inputs)
        classes = inputs[0].shape[-1]
        if self.class_weights is not None and len(self.class_weights) != classes:
            raise InputError(
                f"it has {len(self.class_weights)} weights for {classes} classes",
                hint="list one weight for each class, in the order of the class numbers",
            )

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        logits, labels, counts = targets.classified(inputs, context, self.ignore)
        classes, weights = logits.shape[-1], self.weight_of_classes(logits.dtype)
        if not targets.is_distribution(*inputs):
            costs = softmax_loss.cross_entropy(logits, labels, weights, self.label_smoothing)
            total = mean_of(costs, context, counts)["total"]
            return self.sums_with_total(total, labels, counts, classes, context)
        smoothed = inputs[1] * (1 - self.label_smoothing) + self.label_smoothing / classes
        if weights is None:
            sums = mean_of(_cross_entropy(logits, smoothed), context, counts)
        else:
            costs = _cross_entropy(logits, smoothed * weights)
            shares = (inputs[1] * weights).sum(-1)
            total, count = (mean_of(terms, context, counts)["total"] for terms in (costs, shares))
            sums = {"total": total, "count": count}
        return self._averaged(sums, counts.shape, context)

    def weight_of_classes(self, dtype: DTypeLike) -> Array | None:
        """``class_weights`` as an array."""
        return None if self.class_weights is None else jnp.asarray(self.class_weights, dtype)

    def sums_with_total(
        self, total: Array, labels: Array, counts: Array, classes: int, context: Context
    ) -> Sums:
        """The loss's sums for class indices, given the total cost of the rows in ``counts``."""
        shares = counted(labels.shape, context, counts)
        if (weights := self.weight_of_classes(total.dtype)) is not None:
            shares *= softmax_loss.label_weights(labels, classes, weights)
        return self._averaged({"total": total, "count": shares.sum()}, labels.shape, context)


@register_layer("infogain_loss")
class InfogainLoss(_CrossEntropy):
    """Caffe's information gain loss: ``-sum(matrix[label] * log_softmax(logits))``.

    It is averaged over examples and positions. With the identity matrix it equals ``softmax_loss``.
    """

    matrix: tuple[tuple[float, ...], ...] | None = None
    """The ``[classes, classes]`` gain matrix: row ``i`` weights each class's log-probability when
    the label is ``i``. A third input, with one matrix for the whole batch, can replace it.
    """

    arity: ClassVar = (2, 3)

    def check(self, *inputs: Spec) -> None:
        super().check(*inputs[:2])
        classes = inputs[0].shape[-1]
        if (self.matrix is None) == (len(inputs) == 2):
            raise InputError("it needs either matrix or a third input", hint="give one of them")
        if self.matrix is None:
            square = inputs[2].size == classes**2
        else:
            square = [len(row) for row in self.matrix] == [classes] * classes
        if not square:
            raise InputError(
                f"its matrix is not {classes} by {classes}",
                hint="give it a row for each class, and each row a number for each class",
            )

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        logits, (target_probs, counts) = inputs[0], self._label_distributions(inputs[:2], context)
        matrix = jnp.asarray(inputs[2] if self.matrix is None else self.matrix, logits.dtype)
        gains = jnp.matmul(target_probs, matrix.reshape(-1, logits.shape[-1]), precision="highest")
        sums = mean_of(_cross_entropy(logits, gains), context, counts)
        return self._averaged(sums, counts.shape, context)


@register_layer("nll_loss")
class NllLoss(_CrossEntropy):
    """Negative log-likelihood loss on probabilities: the mean of ``-log(p[label])``.

    It follows a ``softmax`` layer, and clips ``p`` to at least 1e-20. ``softmax_loss`` does both
    steps on logits, and is more accurate.
    """

    def readout(self, prediction: Array) -> Array:
        return prediction

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        target_probs, counts = self._label_distributions(inputs, context)
        costs = -(target_probs * jnp.log(extrema.maximum(inputs[0], 1e-20))).sum(-1)
        return self._averaged(mean_of(costs, context, counts), counts.shape, context)


@register_layer("hinge_loss")
class HingeLoss(_ClassLoss):
    """One-vs-all hinge (SVM) loss, as in Caffe: ``sum(max(0, 1 - sign * score))``.

    ``sign`` is 1 for the label's class and -1 for the others. The sum is over the classes, and is
    averaged over examples and positions. A single score stands for class 1, with labels 0 and 1.
    """

    norm: Literal["l1", "l2"] = "l1"
    """``l1`` gives the plain hinge loss, and ``l2`` the squared hinge loss."""

    predicts: ClassVar = "scores"

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        scores, numbers, counts = targets.classified(inputs, context, self.ignore)
        own = numbers[..., None] == jnp.arange(scores.shape[-1])
        violations = jax.nn.relu(1 - jnp.where(own, scores, -scores))
        costs = jnp.square(violations) if self.norm == "l2" else violations
        cost = costs[..., 1] if targets.is_binary(inputs[0]) else costs.sum(-1)
        return mean_of(cost, context, counts)


class _ValueLoss(Loss):
    """Base class for losses whose prediction and target have the same shape."""

    def check(self, *inputs: Spec) -> None:
        targets.check_targets(*inputs)


@register_layer("sigmoid_loss")
class SigmoidLoss(_Averaged, _ValueLoss):
    """Binary cross-entropy loss on logits, for binary and multi-label classification.

    With ``p = sigmoid(logit)`` and a target ``t`` of 0, 1 or a probability, the loss is the mean
    over all values of ``-(positive_weight * t * log(p) + (1 - t) * log(1 - p))``.
    """

    positive_weight: NonNegative = 1.0
    """The weight of positive targets in the loss, like PyTorch's ``pos_weight``."""
    ignore: Integer | None = None
    """A target value to leave out of the loss."""

    predicts: ClassVar = "probabilities"

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        whole = jnp.issubdtype(inputs[1].dtype, jnp.integer)
        return {1: Indices(2, self.ignore)} if whole else {}

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        logits, target = inputs[0], inputs[1].reshape(inputs[0].shape)
        counts = None if self.ignore is None else target != self.ignore
        wanted = target.astype(logits.dtype)
        missed = self.positive_weight * wanted * jax.nn.softplus(-logits)
        sums = mean_of(missed + (1 - wanted) * jax.nn.softplus(logits), context, counts)
        return self._averaged(sums, logits.shape, context)

    def readout(self, prediction: Array) -> Array:
        return jax.nn.sigmoid(prediction)


@register_layer("mse_loss")
class MseLoss(_ValueLoss):
    """Mean squared error loss: ``(prediction - target) ** 2``, averaged over all values."""

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        return mean_of(jnp.square(targets.errors(inputs, context)), context)


@register_layer("euclidean_loss")
class EuclideanLoss(_ValueLoss):
    """Caffe's Euclidean loss: ``sum((prediction - target) ** 2) / 2``, averaged over examples.

    Unlike ``mse_loss``, it grows with the number of values in an example.
    """

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        return mean_of(_squared_distance(inputs, context) / 2, context)


@register_layer("huber_loss")
class HuberLoss(_ValueLoss):
    """Huber loss: quadratic for small errors and linear for large ones.

    With ``e = abs(prediction - target)``, it is the mean over all values of ``e ** 2 / 2`` where
    ``e <= delta``, and ``delta * (e - delta / 2)`` elsewhere.
    """

    delta: Positive = 1.0
    """The absolute error at which the loss turns from quadratic to linear."""

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        size = jnp.abs(targets.errors(inputs, context))
        near = jnp.minimum(size, self.delta)
        return mean_of(near * (size - near / 2), context)


@register_layer("mean_loss")
class MeanLoss(_Averaged):
    """Uses the mean of its one input as a loss, so that any layer's output can be minimized."""

    arity: ClassVar = (1, 1)

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        values = jnp.atleast_1d(inputs[0])
        return self._averaged(mean_of(values, context), values.shape, context)


@register_layer("contrastive_loss")
class ContrastiveLoss(Loss):
    """Contrastive loss for Siamese nets, on two embeddings and a label for each pair.

    With ``d`` the Euclidean distance between the embeddings, a similar pair (label 1) costs
    ``d ** 2 / 2``, and a dissimilar pair (label 0) ``max(margin - d, 0) ** 2 / 2``. The loss is the
    mean over pairs.
    """

    margin: Positive = 1.0
    """The distance beyond which a dissimilar pair costs nothing."""
    legacy: bool = False
    """A dissimilar pair costs ``max(margin - d ** 2, 0) / 2``, as in Caffe's ``legacy_version``."""
    eps: NonNegative = 0.0
    """Added to the distance ``d`` where the gradient divides by it. Caffe adds 1e-4."""

    arity: ClassVar = (3, 3)

    def check(self, *inputs: Spec) -> None:
        first, second, labels = inputs
        hint = "list two embeddings of one shape and then the label, as in from: [left, right, y]"
        if first.shape != second.shape:
            raise InputError("its two embeddings differ in shape", hint=hint)
        if labels.shape[1:] not in ((), (1,)):
            raise InputError("its third input should be one label for each pair", hint=hint)

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        return {2: Indices(2)}

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        squared = _squared_distance(inputs, context)
        if self.legacy:
            apart = jax.nn.relu(self.margin - squared)
        else:
            apart = jnp.square(jax.nn.relu(self.margin - self._distance(squared)))
        return mean_of(jnp.where(inputs[2].ravel() != 0, squared, apart) / 2, context)

    def _distance(self, squared: Array) -> Array:
        """``sqrt(squared)``, with ``eps`` added to the denominator of its gradient only."""
        if not self.eps:
            return moments.root(squared)
        distance = jax.lax.stop_gradient(jnp.sqrt(squared))
        return distance + (squared - jax.lax.stop_gradient(squared)) / (2 * (distance + self.eps))


def _squared_distance(inputs: Inputs, context: Context) -> Array:
    errors = targets.errors(inputs, context)
    return jnp.square(errors).sum(tuple(range(1, errors.ndim)))

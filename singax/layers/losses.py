"""Losses."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from singax.base.errors import InputError
from singax.base.options import Fraction, Integer, NonNegative
from singax.layers import targets
from singax.layers.layer import Context, Indices, Inputs, Spec, register_layer
from singax.layers.measure import Loss, Sums, mean_of


@register_layer("softmax_loss")
class SoftmaxLoss(Loss):
    """The mean cross-entropy of logits ``[batch, ..., classes]``, over rows and positions.

    The labels are class numbers ``[batch, ...]``, or probabilities of the logits' shape.
    """

    label_smoothing: Fraction = 0.0
    """The share of each label that is spread evenly over all classes."""
    class_weights: tuple[NonNegative, ...] | None = None
    """A weight for each class. As in PyTorch, the mean divides by the sum of the labels' weights."""
    ignore: Integer | None = None
    """A label whose rows do not count."""

    predicts: ClassVar = "probabilities"

    def check(self, *inputs: Spec) -> None:
        targets.check_labels(*inputs)
        classes = inputs[0].shape[-1]
        if self.class_weights is not None and len(self.class_weights) != classes:
            raise InputError(f"it has {len(self.class_weights)} weights for {classes} classes")

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        return targets.label_indices(inputs[0], inputs[1], self.ignore)

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        logits, labels = inputs
        classes = logits.shape[-1]
        numbers, counts = targets.class_numbers(logits, labels, self.ignore)
        soft = targets.is_distribution(logits, labels)
        wanted = labels if soft else jax.nn.one_hot(numbers, classes, dtype=logits.dtype)
        smoothed = wanted * (1 - self.label_smoothing) + self.label_smoothing / classes
        # A class that is ruled out by a logit of minus infinity must not give 0 * inf.
        costs = jnp.where(smoothed > 0, -jax.nn.log_softmax(logits), 0) * smoothed
        if self.class_weights is None:
            return mean_of(costs.sum(-1), context, counts)
        weights = jnp.asarray(self.class_weights)
        return {
            "total": mean_of(costs @ weights, context, counts)["total"],
            "count": mean_of(wanted @ weights, context, counts)["total"],
        }

    def readout(self, prediction: Array) -> Array:
        return jax.nn.softmax(prediction)


@register_layer("mse_loss")
class MseLoss(Loss):
    """The mean of ``(prediction - target) ** 2`` over all values."""

    def check(self, *inputs: Spec) -> None:
        targets.check_targets(*inputs)

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        prediction, target = inputs
        return mean_of(jnp.square(prediction - target.reshape(prediction.shape)), context)

"""The Dice loss, for segmentation."""

from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from singax.base.errors import InputError
from singax.base.options import Integer, Positive
from singax.layers import targets
from singax.layers.layer import Context, Inputs, Spec, register_layer
from singax.layers.measure import Loss, Sums, counted
from singax.layers.metrics import ClassMetric


@register_layer("dice_loss")
class DiceLoss(Loss, ClassMetric):
    """Soft Dice loss on logits ``[batch, *sizes, classes]`` and a mask ``[batch, *sizes]``.

    With ``p`` a class's probabilities, ``t`` its one-hot targets, and sums over one example's
    pixels, it is the mean over examples and classes of:

        1 - (2 * sum(p * t) + smooth) / (sum(p) + sum(t) + smooth)

    A small class thus counts as much as a large one. ``p`` is the softmax of the logits. For a
    single logit it is the sigmoid, and only class 1 is scored. The mask may also hold probabilities
    in the shape of the logits. Use it beside ``softmax_loss`` or ``sigmoid_loss``.
    """

    ignore: Integer | None = None
    """A label value whose pixels are left out of the loss."""
    smooth: Positive = 1.0
    """Added to both sides of the ratio, so that a class that is rightly absent costs nothing."""

    predicts: ClassVar = "probabilities"

    def check(self, *inputs: Spec) -> None:
        if inputs[0].ndim < 3:
            raise InputError(
                "its first input needs scores for each pixel, as [batch, height, width, classes]",
                hint="for one class an example, use softmax_loss or sigmoid_loss",
            )
        super().check(*inputs)

    def readout(self, prediction: Array) -> Array:
        if self.probabilities:
            return prediction
        exclusive = self._is_multiclass(prediction)
        return jax.nn.softmax(prediction) if exclusive else jax.nn.sigmoid(prediction)

    def _targets(self, scores: Array, labels: Array, context: Context) -> tuple[Array, Array]:
        """The target of each score, and weights that broadcast against them."""
        if not self._is_multiclass(scores):
            labels = labels.reshape(scores.shape)
            return labels, counted(scores.shape, context, targets.not_ignored(labels, self.ignore))
        _, numbers, counts = targets.classified((scores, labels), context, self.ignore)
        if not targets.is_distribution(scores, labels):
            labels = jax.nn.one_hot(numbers, scores.shape[-1])
        return labels, counted(numbers.shape, context, counts)[..., None]

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        scores, labels = inputs
        if self.task == "binary" and not targets.is_binary(scores):
            scores = scores[..., None]
        wanted, weights = self._targets(scores, labels, context)
        chances, pixels = self.readout(scores), tuple(range(1, scores.ndim - 1))

        def total(values: Array) -> Array:
            return jnp.where(weights > 0, values, 0).sum(pixels, dtype=weights.dtype)

        overlap, both = total(chances * wanted), total(chances) + total(wanted)
        dice = (2 * overlap + self.smooth) / (both + self.smooth)
        terms = jnp.broadcast_to(weights.max(pixels), dice.shape)
        return {"total": ((1 - dice) * terms).sum(), "count": terms.sum()}

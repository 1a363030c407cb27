"""Metrics. Each is exact over the whole data set, whatever the batch size."""

from typing import ClassVar

import jax.numpy as jnp

from singax.base.errors import InputError
from singax.base.options import Count, Integer
from singax.layers import targets
from singax.layers.layer import Context, Indices, Inputs, Spec, register_layer
from singax.layers.measure import Metric, Sums, mean_of


@register_layer("accuracy")
class Accuracy(Metric):
    """The share of rows or positions whose label is among the ``top_k`` highest scores.

    Among equal scores the lower class number ranks first, as in ``argmax``.
    """

    top_k: Count = 1
    ignore: Integer | None = None
    """A label whose rows do not count."""

    higher_is_better: ClassVar = True

    def check(self, *inputs: Spec) -> None:
        targets.check_labels(*inputs)
        if self.top_k > inputs[0].shape[-1]:
            raise InputError(f"top_k is {self.top_k}, and there are {inputs[0].shape[-1]} classes")

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        return targets.label_indices(inputs[0], inputs[1], self.ignore)

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        scores, labels = inputs
        numbers, counts = targets.class_numbers(scores, labels, self.ignore)
        own = jnp.take_along_axis(scores, numbers[..., None], -1)
        earlier = jnp.arange(scores.shape[-1]) < numbers[..., None]
        # Phrased so that a NaN on either side ranks ahead of the label.
        ahead = ~jnp.where(earlier, scores < own, scores <= own)
        return mean_of((ahead.sum(-1) < self.top_k) & ~jnp.isnan(own[..., 0]), context, counts)

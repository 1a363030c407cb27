"""The contract of losses and metrics: they give sums that can be merged, never means."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.base.options import NonNegative
from singax.layers import masks
from singax.layers.layer import Arrays, Context, Inputs, Layer, Result

Sums: TypeAlias = Mapping[str, Any]


class Metric(Layer):
    """A layer whose output is a number for the whole data set, computed from sums over batches."""

    arity: ClassVar[tuple[int, int | None]] = (2, 2)
    additive: ClassVar[bool] = True
    """Whether `merge` adds. Only additive metrics are shown for the training batches."""
    higher_is_better: ClassVar[bool] = False

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        """One batch's share, which `value` reads; by default ``total`` and ``count``."""
        raise NotImplementedError

    def merge(self, parts: list[Sums]) -> Sums:
        """Join the sums of several batches, on the host."""
        return {key: np.sum([part[key] for part in parts], 0, np.float64) for key in parts[0]}

    def value(self, sums: Sums) -> float:
        """The number that the sums of one batch, or merged sums, stand for."""
        return float(sums["total"] / sums["count"]) if sums["count"] else 0.0

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return (self.sums(inputs, context),), state


class Loss(Metric):
    """A metric that training lowers. Its sums are ``total`` and ``count``.

    Its first input is a prediction of the net, and its second the target of that prediction.
    """

    weight: NonNegative = 1.0
    """Its share of the objective. The reported value is not weighted."""

    predicts: ClassVar[Literal["probabilities", "scores", "values"]] = "values"
    """What `readout` gives. The highest of ``scores`` names the class; a single one, its sign."""

    def readout(self, prediction: Array) -> Array:
        """The first input in the form that `predicts` names."""
        return prediction


def counted(shape: tuple[int, ...], context: Context, weights: Array | None = None) -> Array:
    """How much each element of ``[batch, ...]`` counts: nothing where it is padding or masked."""
    result = jnp.ones(shape) if weights is None else weights.astype(jnp.result_type(float))
    mask = masks.intersection(m for m in context.masks if m is not None and m.shape == shape[:2])
    rows = context.weights
    if rows is not None and len(rows) != shape[0]:
        rows = rows.min()  # The rows were regrouped, so a batch with padding cannot be told apart.
    for factor in (rows, mask):
        if factor is not None:
            result = result * masks.against(factor, result)
    return result


def mean_of(values: Array, context: Context, weights: Array | None = None) -> Sums:
    """The sums behind the weighted mean of ``values``, which are ``[batch, ...]``."""
    weights = counted(values.shape, context, weights)
    return {"total": jnp.where(weights > 0, values * weights, 0).sum(), "count": weights.sum()}

"""The base classes of losses and metrics.

Both return sums instead of means. Sums merge exactly across batches and devices, so a result over a
data set does not depend on the batch size.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.base.errors import InputError
from singax.base.options import NonNegative
from singax.layers import masks
from singax.layers.layer import Arrays, Context, Inputs, Layer, Result

Sums: TypeAlias = Mapping[str, Any]
"""The partial sums of a loss or metric over some examples, usually ``total`` and ``count``."""

MEAN_OF_HINT = (
    "end sums with: return singax.layers.mean_of(values, context), of values [batch, ...]"
)


class Metric(Layer):
    """Base class for metrics: layers that reduce a whole data set to one number.

    `sums` runs on the device for each batch, `merge` combines the batches, and `value` gives the
    number. For a mean, define only `sums`, with `mean_of`.
    """

    arity: ClassVar[tuple[int, int | None]] = (2, 2)
    additive: ClassVar[bool] = True
    """Whether batches are merged by adding their sums. Only such metrics are logged for the
    training batches.
    """
    higher_is_better: ClassVar[bool | None] = None
    """Whether a higher value is an improvement. A metric that ``train.monitor`` names must set it."""

    def sums(self, inputs: Inputs, context: Context) -> Sums:
        """Compute one batch's partial sums: by default, ``total`` and ``count`` are expected."""
        raise NotImplementedError

    def merge(self, parts: list[Sums]) -> Sums:
        """Combine the partial sums of several batches, on the host."""
        return {key: np.sum([part[key] for part in parts], 0, np.float64) for key in parts[0]}

    def value(self, sums: Sums) -> float:
        """Compute the metric's value from the sums of one batch, or from merged sums."""
        return float(sums["total"] / sums["count"]) if sums["count"] else 0.0

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        sums = jax.tree.map(_as_array, self.sums(inputs, context))
        if isinstance(self, Loss) or type(self).value is Metric.value:
            _check_total_and_count(sums)
            sums = {**sums, "total": sums["total"].squeeze(), "count": sums["count"].squeeze()}
        return (sums,), state


def is_custom(layer: Layer) -> bool:
    """Whether a layer is a loss or metric whose sums a user has written."""
    if not isinstance(layer, Metric):
        return False
    methods = type(layer).sums, type(layer).__call__
    return not all(method.__module__.startswith("singax.") for method in methods)


def _as_array(entry: Any) -> Array:
    return jnp.asarray(entry, float) if isinstance(entry, int | float) else jnp.asarray(entry)


def _check_total_and_count(sums: Any) -> None:
    for key in ("total", "count"):
        if not isinstance(sums, Mapping) or key not in sums:
            raise InputError(f'its sums should be a dictionary with a "{key}"', hint=MEAN_OF_HINT)
        if sums[key].size != 1:
            raise InputError(f'the "{key}" of its sums should be one number', hint=MEAN_OF_HINT)


class Loss(Metric):
    """Base class for losses: metrics that training minimizes.

    The first input is the net's prediction and the second its target. `sums` must return ``total``
    and ``count``, and the loss is their quotient.
    """

    weight: NonNegative = 1.0
    """The weight of this loss in the total training loss. Its own reported value is not weighted."""

    higher_is_better: ClassVar[bool | None] = False
    predicts: ClassVar[Literal["probabilities", "scores", "values"]] = "values"
    """The kind of prediction that `readout` returns. With ``scores``, the predicted class is the
    highest score's, or is given by the sign of a single score.
    """

    def readout(self, prediction: Array) -> Array:
        """Convert the net's output to the prediction that users see, such as logits to probabilities."""
        return prediction


def counted(shape: tuple[int, ...], context: Context, weights: Array | None = None) -> Array:
    """The weight of each element of a ``[batch, ...]`` array in a loss or metric.

    It is 0 at masked positions and in the examples that pad an evaluation batch. Elsewhere it is
    ``weights``, or 1.
    """
    result = jnp.ones(shape) if weights is None else weights.astype(jnp.result_type(float))
    mask = masks.intersection(m for m in context.masks if m is not None and m.shape == shape[:2])
    rows = context.weights
    if rows is not None and len(rows) != shape[0]:
        rows = rows.min()  # axis 0 is no longer the batch, so any padding voids all of it
    for factor in (rows, mask):
        if factor is not None:
            result = result * masks.against(factor, result)
    return result


def mean_of(values: Array, context: Context, weights: Array | None = None) -> Sums:
    """The ``total`` and ``count`` of the weighted mean of ``values``, for `Metric.sums`.

    ``values`` is ``[batch, ...]``. Masked positions, and the examples that pad an evaluation batch,
    are left out.
    """
    weights = counted(values.shape, context, weights)
    return {"total": jnp.where(weights > 0, values * weights, 0).sum(), "count": weights.sum()}

"""Layers that reduce an axis to a sum, mean, extreme or argmax, leaving out masked positions."""

from typing import Literal

import jax.numpy as jnp
from jax import Array, lax

from singax.base.errors import InputError
from singax.base.options import Count, Integer
from singax.kernels import extrema
from singax.layers import moments
from singax.layers.layer import Arrays, Context, Inputs, Layer, Result, Spec, register_layer
from singax.layers.shapes import Axes, feature_axes, feature_axis


@register_layer("reduction")
class Reduction(Layer):
    """Reduces one or more axes to their sum, mean, maximum or minimum.

    Masked positions are left out, and the result is 0 where all are masked.
    """

    operation: Literal["sum", "mean", "max", "min", "abs_sum", "square_sum"] = "sum"
    """The reduction to apply. ``abs_sum`` sums ``abs(x)``, and ``square_sum`` sums ``x ** 2``."""
    axis: Axes | None = None
    """The axis or axes to reduce. By default all but the batch."""
    keep_dims: bool = False
    """Keep the reduced axes in the output, with size 1."""

    def _axes(self, x: Spec | Array) -> tuple[int, ...]:
        return tuple(range(1, x.ndim)) if self.axis is None else feature_axes(self.axis, x)

    def check(self, *inputs: Spec) -> None:
        self._axes(inputs[0])

    def _reduced(self, x: Array, context: Context) -> Array:
        axes, valid = self._axes(x), context.valid(x)
        if self.operation == "mean":
            return moments.mean(x, axes, valid)
        if self.operation in ("max", "min"):
            sign = 1 if self.operation == "max" else -1
            y = sign * extrema.amax(context.filled(sign * x, -jnp.inf), axes, keepdims=True)
            return y if valid is None else jnp.where(valid.any(axes, keepdims=True), y, 0)
        x = context.filled(x)
        terms = {"sum": x, "abs_sum": jnp.abs(x), "square_sum": jnp.square(x)}
        return terms[self.operation].sum(axes, keepdims=True)

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        y = self._reduced(moments.widened(x), context).astype(x.dtype)
        return (y if self.keep_dims else y.squeeze(self._axes(x)),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return None if 1 in self._axes(inputs[0]) else context.masks[0]


@register_layer("argmax")
class Argmax(Layer):
    """Argmax or top-k: the index of the largest value along one axis.

    A second output, ``<name>:1``, holds the value itself.
    """

    axis: Integer = -1
    """The axis to search. It is dropped from the output, unless ``top_k`` is given."""
    top_k: Count | None = None
    """Return the indices of this many largest values, in descending order of value."""
    ties: Literal["first", "last"] = "first"
    """Which index wins among equal values. Caffe takes the last."""

    def check(self, *inputs: Spec) -> None:
        size = inputs[0].shape[feature_axis(self.axis, inputs[0])]
        if self.top_k is not None and self.top_k > size:
            raise InputError(
                f"top_k is {self.top_k}, and axis {self.axis} has {size} values", hint="lower top_k"
            )

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        x = context.filled(inputs[0], float(jnp.finfo(inputs[0].dtype).min))
        if self.ties == "last":
            x = jnp.flip(x, self.axis)
        if self.top_k is None:
            where, largest = x.argmax(self.axis), extrema.amax(x, (self.axis,))
        else:
            largest, where = lax.top_k(x, self.top_k, axis=self.axis)
        if self.ties == "last":
            where = x.shape[self.axis] - 1 - where
        found = largest != jnp.finfo(x.dtype).min
        return (where.astype(jnp.int32), jnp.where(found, largest, 0)), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        mask = context.masks[0]
        if mask is None or feature_axis(self.axis, inputs[0]) != 1:
            return mask
        return None if self.top_k is None else jnp.arange(self.top_k) < mask.sum(1, keepdims=True)

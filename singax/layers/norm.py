"""Normalisation."""

import math
from typing import Annotated, Literal, Self

import jax
import jax.numpy as jnp
from jax import Array, lax
from pydantic import Field, model_validator

from singax.base.errors import InputError
from singax.base.options import Count, NonNegative, Positive
from singax.layers import masks, moments
from singax.layers.initializers import Constant
from singax.layers.layer import (
    Arrays,
    Context,
    Fusable,
    Inputs,
    Layer,
    Param,
    Result,
    Spec,
    State,
    register_layer,
)
from singax.layers.shapes import check_features, spatial


@register_layer("batch_norm")
class BatchNorm(Fusable):
    """``(x - mean) / sqrt(var + eps) * scale + bias`` for each channel (the last axis).

    Training uses the statistics of the batch, masked positions aside, and keeps their moving
    averages in ``mean`` and ``var`` (unbiased, as in PyTorch). Other phases, and a frozen layer,
    use those averages.
    """

    momentum: Annotated[float, Field(ge=0, le=1)] = 0.9
    """The share of the old average that is kept. PyTorch's ``momentum`` is one minus this."""
    eps: Positive = 1e-5
    """Added to the variance."""
    scale: bool = True
    """Whether to multiply by a learned ``scale``."""
    bias: bool = True
    """Whether to add a learned ``bias``."""
    debias: bool = False
    """Average over the batches seen and no starting value, as Caffe does. ``count`` holds the sum
    of their weights.
    """
    batch_statistics: bool = False
    """Use the batch's own statistics outside training too."""

    @model_validator(mode="after")
    def _moves(self) -> Self:
        if self.momentum == 1 and not self.debias:
            raise ValueError("a momentum of 1 would keep the starting values; it needs debias")
        return self

    def check(self, *inputs: Spec) -> None:
        check_features(inputs[0])

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return _scale_and_bias(inputs[0], self.scale, self.bias)

    def state(self, *inputs: Spec) -> dict[str, State]:
        channels = inputs[0].shape[-1:]
        if self.debias:
            return {"mean": State(channels), "var": State(channels), "count": State((1,))}
        return {"mean": State(channels), "var": State(channels, fill=1)}

    def affine(self, params: Arrays, statistics: Arrays) -> tuple[Array, Array]:
        """The gain and offset that the layer amounts to under fixed statistics."""
        gain = params.get("scale", 1) * lax.rsqrt(statistics["var"] + self.eps)
        return gain, params.get("bias", 0) - statistics["mean"] * gain

    def forward(
        self,
        params: Arrays,
        state: Arrays,
        x: Array,
        context: Context,
        *,
        residual: Array | None = None,
        relu: bool = False,
    ) -> tuple[Array, Arrays]:
        valid, axes = context.valid(x), tuple(range(x.ndim - 1))
        scale = params["scale"] if self.scale else jnp.ones(x.shape[-1], x.dtype)
        bias = params["bias"] if self.bias else jnp.zeros(x.shape[-1], x.dtype)
        if self.batch_statistics and not (context.training or context.frozen):
            centred, _, var = moments.centre(x, axes, _real(x, context))
        elif not context.training or context.frozen:
            centred, var = x - state["mean"], state["var"]
        elif valid is None:
            y, mean, var = context.kernels.batch_norm(
                x, scale, bias, eps=self.eps, residual=residual, relu=relu
            )
            return y, self._averaged(state, mean, var, math.prod(x.shape[:-1]))
        else:
            centred, mean, var = moments.centre(x, axes, valid)
            count = jnp.broadcast_to(valid, x.shape).sum(axes)
            moved = lax.stop_gradient(self._averaged(state, mean.ravel(), var.ravel(), count))
            state = {k: jnp.where(count[: len(v)] > 0, v, state[k]) for k, v in moved.items()}
        y = (centred * (scale * lax.rsqrt(var + self.eps)) + bias).astype(x.dtype)
        y = y if residual is None else y + residual
        return jax.nn.relu(y) if relu else y, state

    def _averaged(self, state: Arrays, mean: Array, var: Array, count: Array | int) -> Arrays:
        batch = {"mean": mean, "var": var * (count / jnp.maximum(count - 1, 1))}
        if not self.debias:
            return {k: self.momentum * state[k] + (1 - self.momentum) * batch[k] for k in batch}
        seen = self.momentum * state["count"] + 1
        return {k: state[k] + (batch[k] - state[k]) / seen for k in batch} | {"count": seen}


def _real(x: Array, context: Context) -> Array | None:
    """Which values are neither masked nor in a row that pads the batch."""
    rows = context.weights
    kept = masks.against(rows > 0, x) if rows is not None and rows.shape == x.shape[:1] else None
    return masks.intersection([context.valid(x), kept])


def _scale_and_bias(x: Spec, scale: bool, bias: bool) -> dict[str, Param]:
    starts = {"scale": (scale, 1.0), "bias": (bias, 0.0)}
    return {k: Param(x.shape[-1:], Constant(value=v)) for k, (kept, v) in starts.items() if kept}


class _RowNorm(Layer):
    """A norm whose statistics come from one row alone, so that it is the same in every phase."""

    eps: Positive = 1e-5
    """Added under the square root."""
    scale: bool = True
    """Whether to multiply by a learned ``scale`` for each channel."""
    bias: bool = True
    """Whether to add a learned ``bias`` for each channel."""

    def check(self, *inputs: Spec) -> None:
        check_features(inputs[0])

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return _scale_and_bias(inputs[0], self.scale, self.bias)

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        y = self._normalised(x, context.valid(x))
        y = y * params["scale"] if self.scale else y
        y = y + params["bias"] if self.bias else y
        return (y.astype(x.dtype),), state

    def _normalised(self, x: Array, valid: Array | None) -> Array:
        raise NotImplementedError


@register_layer("layer_norm")
class LayerNorm(_RowNorm):
    """``(x - mean) / sqrt(var + eps) * scale + bias``, with the statistics of the last axis."""

    def _normalised(self, x: Array, valid: Array | None) -> Array:
        centred, _, var = moments.centre(x, (-1,), valid)
        return centred * lax.rsqrt(var + self.eps)


@register_layer("rms_norm")
class RmsNorm(_RowNorm):
    """``x / sqrt(mean(x ** 2) + eps) * scale``, with the mean over the last axis."""

    bias: bool = False
    """Whether to add a learned ``bias`` for each channel."""

    def _normalised(self, x: Array, valid: Array | None) -> Array:
        x = moments.widened(x)
        return x * lax.rsqrt(moments.mean(jnp.square(x), (-1,), valid) + self.eps)


@register_layer("group_norm")
class GroupNorm(_RowNorm):
    """As ``layer_norm``, with the statistics of a group of channels over all of a row's positions.

    As many groups as channels is instance normalisation.
    """

    groups: Count
    """The number of groups of neighbouring channels."""

    def check(self, *inputs: Spec) -> None:
        super().check(*inputs)
        channels = inputs[0].shape[-1]
        if channels % self.groups:
            raise InputError(
                f"its {self.groups} groups do not divide its {channels} channels",
                hint=f"groups: {math.gcd(channels, self.groups)} would",
            )

    def _normalised(self, x: Array, valid: Array | None) -> Array:
        grouped = (*x.shape[:-1], self.groups, x.shape[-1] // self.groups)
        if valid is not None:
            valid = jnp.broadcast_to(valid, x.shape).reshape(grouped)
        centred, _, var = moments.centre(x.reshape(grouped), (*range(1, x.ndim - 1), -1), valid)
        return (centred * lax.rsqrt(var + self.eps)).reshape(x.shape)


@register_layer("mvn")
class Mvn(Layer):
    """Mean-variance normalisation: ``(x - mean) / (std + eps)`` over the positions of each row."""

    across_channels: bool = False
    """One mean and deviation for the whole row, rather than one for each channel."""
    normalize_variance: bool = True
    """If false, only the mean is subtracted."""
    eps: Positive = 1e-9
    """Added to the deviation, not to the variance, as in Caffe."""

    def check(self, *inputs: Spec) -> None:
        check_features(inputs[0])
        if inputs[0].ndim == 2 and not self.across_channels:
            raise InputError(
                "each channel has a single value, so the output would be all zeros",
                hint="set across_channels: true",
            )

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        axes = tuple(range(1, x.ndim if self.across_channels else x.ndim - 1))
        y, _, var = moments.centre(x, axes, context.valid(x))
        y = y / (moments.root(var) + self.eps) if self.normalize_variance else y
        return (y.astype(x.dtype),), state


@register_layer("lrn")
class Lrn(Layer):
    """Local response normalisation: ``x / (k + alpha * mean(x ** 2)) ** beta``.

    The mean is over a window centred on each value; cells outside the input count as zeros.
    """

    size: Count = 5
    """The width of the window, an odd number."""
    alpha: NonNegative = 1e-4
    """Multiplies the mean square. Caffe's and SINGA's default is 1."""
    beta: float = 0.75
    """The exponent."""
    k: Positive = 1.0
    """Added before the power is taken."""
    region: Literal["across_channels", "within_channel"] = "across_channels"
    """Whether the window spans neighbouring channels, or ``size`` positions on each spatial axis."""

    def check(self, *inputs: Spec) -> None:
        check_features(inputs[0])
        if self.region == "within_channel":
            spatial(inputs[0])
        if self.size % 2 == 0:
            raise InputError(
                f"a window of size {self.size} has no centre", hint=f"use size: {self.size + 1}"
            )

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        x = moments.widened(context.filled(inputs[0]))
        axes = [x.ndim - 1] if self.region == "across_channels" else range(1, x.ndim - 1)
        window = [self.size if axis in axes else 1 for axis in range(x.ndim)]
        sums = lax.reduce_window(jnp.square(x), 0.0, lax.add, window, (1,) * x.ndim, "SAME")
        y = x * (self.k + self.alpha / math.prod(window) * sums) ** -self.beta
        return (y.astype(inputs[0].dtype),), state

"""Normalisation."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
from jax import Array, lax

from singax.base.errors import InputError
from singax.base.options import Count, Fraction, NonNegative, Positive
from singax.layers import moments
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

    momentum: Fraction = 0.9
    """The share of the old average that is kept. PyTorch's ``momentum`` is one minus this."""
    eps: Positive = 1e-5
    """Added to the variance."""

    def check(self, *inputs: Spec) -> None:
        check_features(inputs[0])

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        channels = inputs[0].shape[-1:]
        return {"scale": Param(channels, Constant(value=1)), "bias": Param(channels, Constant())}

    def state(self, *inputs: Spec) -> dict[str, State]:
        channels = inputs[0].shape[-1:]
        return {"mean": State(channels), "var": State(channels, fill=1)}

    def affine(self, params: Arrays, statistics: Arrays) -> tuple[Array, Array]:
        """The gain and offset that the layer amounts to under fixed statistics."""
        gain = params["scale"] * lax.rsqrt(statistics["var"] + self.eps)
        return gain, params["bias"] - statistics["mean"] * gain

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
        if not context.training or context.frozen:
            centred, var = x - state["mean"], state["var"]
        elif valid is None:
            y, mean, var = context.kernels.batch_norm(
                x, params["scale"], params["bias"], eps=self.eps, residual=residual, relu=relu
            )
            return y, self._averaged(state, mean, var, math.prod(x.shape[:-1]))
        else:
            centred, mean, var = moments.centre(x, axes, valid)
            count = jnp.broadcast_to(valid, x.shape).sum(axes)
            moved = lax.stop_gradient(self._averaged(state, mean.ravel(), var.ravel(), count))
            state = {name: jnp.where(count > 0, moved[name], state[name]) for name in moved}
        gain = params["scale"] * lax.rsqrt(var + self.eps)
        y = (centred * gain + params["bias"]).astype(x.dtype)
        y = y if residual is None else y + residual
        return jax.nn.relu(y) if relu else y, state

    def _averaged(self, state: Arrays, mean: Array, var: Array, count: Array | int) -> Arrays:
        batch = {"mean": mean, "var": var * (count / jnp.maximum(count - 1, 1))}
        return {k: self.momentum * state[k] + (1 - self.momentum) * batch[k] for k in batch}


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
        channels = inputs[0].shape[-1:]
        scale = {"scale": Param(channels, Constant(value=1))} if self.scale else {}
        return scale | ({"bias": Param(channels, Constant())} if self.bias else {})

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

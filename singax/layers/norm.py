"""Normalisation layers: batch, layer, RMS, group, mean-variance and local response."""

import math
from collections.abc import Callable
from functools import partial
from typing import Annotated, Any, ClassVar, Literal, Self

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
    Inputs,
    KernelLayer,
    Layer,
    Param,
    Result,
    Spec,
    State,
    register_layer,
)
from singax.layers.shapes import check_features, spatial


@register_layer("batch_norm")
class BatchNorm(KernelLayer):
    """Batch normalisation: ``(x - mean) / sqrt(var + eps) * scale + bias`` for each channel.

    The channels are the last axis. Training normalises with the batch's statistics, leaving out
    masked positions, and keeps their moving averages in ``mean`` and ``var`` (unbiased, as in
    PyTorch). Validation, testing and a frozen layer use those running statistics. ``scale`` starts
    at 1 and ``bias`` at 0. After a dense layer it needs batches of several rows, and singax warns
    of batches of one.
    """

    momentum: Annotated[float, Field(ge=0, le=1)] = 0.9
    """The decay of the running statistics: ``new = momentum * old + (1 - momentum) * batch``.
    PyTorch's ``momentum`` is one minus this.
    """
    eps: Positive = 1e-5
    """Added to the variance, for numerical stability."""
    scale: bool = True
    """Whether to multiply each channel by a learned ``scale`` (gamma)."""
    bias: bool = True
    """Whether to add a learned ``bias`` (beta) to each channel."""
    debias: bool = False
    """Bias-correct the running statistics as Caffe does, so that their initial values have no
    weight. The extra state ``count`` holds the total weight of the batches seen.
    """
    batch_statistics: bool = False
    """Normalise with the batch's own statistics in validation and testing too. A row's result then
    depends on the other rows of its batch, and so on ``train.eval_batch_size``.
    """

    @model_validator(mode="after")
    def _statistics_can_change(self) -> Self:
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
        """The per-channel ``gain`` and ``offset`` for which the layer is ``x * gain + offset``.

        This holds while the statistics are fixed, and lets the compiler fold the layer away.
        """
        gain = params.get("scale", 1) * lax.rsqrt(statistics["var"] + self.eps)
        return gain, params.get("bias", 0) - statistics["mean"] * gain

    def has_kernel(self, x: Array, context: Context) -> bool:
        """Whether a kernel computes this call: in training, with no padding to leave out."""
        return context.training and not context.frozen and context.valid(x) is None

    def bind(self, params: Arrays, state: Arrays, x: Array, context: Context) -> Callable[..., Any]:
        return partial(context.kernels.batch_norm, x, *_gain_and_shift(params, x), eps=self.eps)

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        if self.has_kernel(x, context):
            y, mean, var = self.bind(params, state, x, context)()
            return (y,), self.updated_statistics(state, mean, var, math.prod(x.shape[:-1]))
        valid, axes = context.valid(x), tuple(range(x.ndim - 1))
        if self.batch_statistics and not (context.training or context.frozen):
            centred, _, var = moments.centre(x, axes, _unpadded(x, context))
        elif valid is None or not context.training or context.frozen:
            centred, var = x - state["mean"], state["var"]
        else:
            centred, mean, var = moments.centre(x, axes, valid)
            count = jnp.broadcast_to(valid, x.shape).sum(axes)
            moved = lax.stop_gradient(
                self.updated_statistics(state, mean.ravel(), var.ravel(), count)
            )
            state = {k: jnp.where(count[: len(v)] > 0, v, state[k]) for k, v in moved.items()}
        gain = params.get("scale", 1) * lax.rsqrt(var + self.eps)
        return ((centred * gain + params.get("bias", 0)).astype(x.dtype),), state

    def updated_statistics(
        self, state: Arrays, mean: Array, var: Array, count: Array | int
    ) -> Arrays:
        """The running statistics after a batch with ``count`` values in each channel."""
        batch = {"mean": mean, "var": var * (count / jnp.maximum(count - 1, 1))}
        if not self.debias:
            return {k: self.momentum * state[k] + (1 - self.momentum) * batch[k] for k in batch}
        seen = self.momentum * state["count"] + 1
        return {k: state[k] + (batch[k] - state[k]) / seen for k in batch} | {"count": seen}


def _unpadded(x: Array, context: Context) -> Array | None:
    """A mask of ``x`` without sequence padding and the examples that pad an evaluation batch."""
    rows = context.weights
    kept = masks.against(rows > 0, x) if rows is not None and rows.shape == x.shape[:1] else None
    return masks.intersection([context.valid(x), kept])


def _scale_and_bias(x: Spec, scale: bool, bias: bool) -> dict[str, Param]:
    params = {}
    if scale:
        params["scale"] = Param(x.shape[-1:], Constant(value=1.0))
    if bias:
        params["bias"] = Param(x.shape[-1:], Constant(value=0.0))
    return params


def _gain_and_shift(params: Arrays, x: Array) -> tuple[Array, Array]:
    """A norm's ``scale`` and ``bias``, with ones or zeros in place of one that it lacks."""
    scale = params["scale"] if "scale" in params else jnp.ones(x.shape[-1], x.dtype)
    return scale, params["bias"] if "bias" in params else jnp.zeros(x.shape[-1], x.dtype)


class _PerExampleNorm(KernelLayer):
    """Base class for norms that use per-example statistics, and so act alike in every phase."""

    eps: Positive = 1e-5
    """Added under the square root, for numerical stability."""
    scale: bool = True
    """Whether to multiply by a learned ``scale`` for each channel."""
    bias: bool = True
    """Whether to add a learned ``bias`` for each channel."""

    def check(self, *inputs: Spec) -> None:
        check_features(inputs[0])

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return _scale_and_bias(inputs[0], self.scale, self.bias)

    def has_kernel(self, x: Array, context: Context) -> bool:
        """Whether a kernel computes this call: when no statistic must leave out padding."""
        return context.valid(x) is None

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        valid = context.valid(x)
        if valid is None or self.has_kernel(x, context):
            return super().__call__(params, state, inputs, context)
        scale, bias = _gain_and_shift(params, x)
        return ((self._normalised(x, valid) * scale + bias).astype(x.dtype),), state

    def _normalised(self, x: Array, valid: Array) -> Array:
        """The normalised input, with statistics of the ``valid`` values alone."""
        raise NotImplementedError


class _LastAxisNorm(_PerExampleNorm):
    """Base class for norms whose statistics are over the last axis."""

    _centred: ClassVar[bool]

    def has_kernel(self, x: Array, context: Context) -> bool:
        return context.masks[0] is None or context.masks[0].ndim < x.ndim

    def bind(self, params: Arrays, state: Arrays, x: Array, context: Context) -> Callable[..., Any]:
        valid = context.valid(x)
        if valid is not None:
            valid = jnp.broadcast_to(valid[..., 0], x.shape[:-1])
        kernel = partial(context.kernels.layer_norm, x, *_gain_and_shift(params, x))
        return partial(kernel, eps=self.eps, centred=self._centred, valid=valid)


@register_layer("layer_norm")
class LayerNorm(_LastAxisNorm):
    """Layer normalisation over the last axis: ``(x - mean) / sqrt(var + eps) * scale + bias``.

    ``scale`` starts at 1 and ``bias`` at 0.
    """

    _centred: ClassVar = True

    def _normalised(self, x: Array, valid: Array) -> Array:
        centred, _, var = moments.centre(x, (-1,), valid)
        return centred * lax.rsqrt(var + self.eps)


@register_layer("rms_norm")
class RmsNorm(_LastAxisNorm):
    """RMS normalisation over the last axis: ``x / sqrt(mean(x ** 2) + eps) * scale``.

    ``scale`` starts at 1.
    """

    bias: bool = False
    """Whether to add a learned ``bias`` for each channel."""

    _centred: ClassVar = False

    def _normalised(self, x: Array, valid: Array) -> Array:
        x = moments.widened(x)
        return x * lax.rsqrt(moments.mean(jnp.square(x), (-1,), valid) + self.eps)


@register_layer("group_norm")
class GroupNorm(_PerExampleNorm):
    """Group normalisation: ``(x - mean) / sqrt(var + eps) * scale + bias``.

    The statistics are taken over a group of channels and all positions of one example. With one
    group for each channel this is instance normalisation. ``scale`` and ``bias`` are per channel,
    and start at 1 and 0.
    """

    groups: Count
    """The number of groups of adjacent channels. It must divide the number of channels."""

    def check(self, *inputs: Spec) -> None:
        super().check(*inputs)
        channels = inputs[0].shape[-1]
        if channels % self.groups:
            raise InputError(
                f"its {self.groups} groups do not divide its {channels} channels",
                hint=f"groups: {math.gcd(channels, self.groups)} would",
            )

    def bind(self, params: Arrays, state: Arrays, x: Array, context: Context) -> Callable[..., Any]:
        kernel = partial(context.kernels.group_norm, x, *_gain_and_shift(params, x))
        return partial(kernel, groups=self.groups, eps=self.eps)

    def _normalised(self, x: Array, valid: Array) -> Array:
        grouped = (*x.shape[:-1], self.groups, x.shape[-1] // self.groups)
        valid = jnp.broadcast_to(valid, x.shape).reshape(grouped)
        centred, _, var = moments.centre(x.reshape(grouped), (*range(1, x.ndim - 1), -1), valid)
        return (centred * lax.rsqrt(var + self.eps)).reshape(x.shape)


@register_layer("mvn")
class Mvn(Layer):
    """Mean-variance normalisation: ``(x - mean) / (std + eps)`` over each example's positions."""

    across_channels: bool = False
    """Use one mean and standard deviation for all channels of an example, instead of one for each."""
    normalize_variance: bool = True
    """Whether to divide by the standard deviation. If false, only the mean is subtracted."""
    eps: Positive = 1e-9
    """Added to the standard deviation, not to the variance, as in Caffe."""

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
    """Local response normalisation, as in AlexNet: ``x / (k + alpha * mean(x ** 2)) ** beta``.

    The mean is over a window centred on each value, with zero padding at the borders.
    """

    size: Count = 5
    """The width of the normalisation window, an odd number."""
    alpha: NonNegative = 1e-4
    """The factor on the window's mean square. Caffe's and SINGA's default is 1."""
    beta: float = 0.75
    """The exponent of the denominator."""
    k: Positive = 1.0
    """The constant added to the scaled mean square in the denominator."""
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

"""Activations: functions that keep the shape of their input."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import model_validator

from singax.base.options import Integer, Positive
from singax.layers.initializers import Constant
from singax.layers.layer import Arrays, Context, Inputs, Layer, Param, Result, Spec, register_layer
from singax.layers.shapes import check_features, feature_axis


class Activation(Layer):
    """A layer of one input, one output and no parameters."""

    def function(self, x: Array) -> Array:
        raise NotImplementedError

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return (self.function(inputs[0]),), state


@register_layer("relu")
class Relu(Activation):
    """``max(x, 0)``, with a gradient of 0 at 0."""

    def function(self, x: Array) -> Array:
        return jax.nn.relu(x)


@register_layer("leaky_relu")
class LeakyRelu(Activation):
    """``x`` above 0, and ``negative_slope * x`` elsewhere."""

    negative_slope: float = 0.01
    """The slope below 0."""

    def function(self, x: Array) -> Array:
        return jnp.where(x > 0, x, self.negative_slope * x)


@register_layer("prelu")
class Prelu(Layer):
    """``x`` above 0, and a learned ``slope * x`` elsewhere."""

    shared: bool = False
    """One slope for all channels, rather than one for each."""

    def check(self, *inputs: Spec) -> None:
        check_features(inputs[0])

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        shape = (1,) if self.shared else inputs[0].shape[-1:]
        return {"slope": Param(shape, Constant(value=0.25))}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        return (jnp.where(x > 0, x, params["slope"] * x),), state


@register_layer("elu")
class Elu(Activation):
    """``x`` above 0, and ``alpha * (exp(x) - 1)`` elsewhere."""

    alpha: float = 1.0
    """How far below 0 it levels off."""

    def function(self, x: Array) -> Array:
        return jax.nn.elu(x, self.alpha)


@register_layer("gelu")
class Gelu(Activation):
    """``x`` times the standard normal distribution function of ``x``."""

    approximate: bool = False
    """Use the tanh formula, as GPT-2 does and as ``jax.nn.gelu`` does by default."""

    def function(self, x: Array) -> Array:
        return jax.nn.gelu(x, self.approximate)


@register_layer("silu")
class Silu(Activation):
    """``x * sigmoid(x)``, also known as swish."""

    def function(self, x: Array) -> Array:
        return jax.nn.silu(x)


@register_layer("softplus")
class Softplus(Activation):
    """``log(1 + exp(x))``, which Caffe calls BNLL."""

    def function(self, x: Array) -> Array:
        return jax.nn.softplus(x)


@register_layer("tanh")
class Tanh(Activation):
    """The hyperbolic tangent."""

    def function(self, x: Array) -> Array:
        return jnp.tanh(x)


@register_layer("scaled_tanh")
class ScaledTanh(Activation):
    """``scale * tanh(slope * x)``. The defaults are LeCun's and SINGA's, and take 1 to about 1."""

    scale: float = 1.7159047
    """Multiplies the output."""
    slope: float = 0.66666667
    """Multiplies the input."""

    def function(self, x: Array) -> Array:
        return self.scale * jnp.tanh(self.slope * x)


@register_layer("sigmoid")
class Sigmoid(Activation):
    """``1 / (1 + exp(-x))``."""

    def function(self, x: Array) -> Array:
        return jax.nn.sigmoid(x)


@register_layer("softmax")
class Softmax(Layer):
    """``exp(x) / sum(exp(x))`` along one axis. Give ``softmax_loss`` the logits, not this.

    Along time, masked positions get 0.
    """

    axis: Integer = -1
    """The axis that sums to 1; 0 is the batch."""

    def check(self, *inputs: Spec) -> None:
        feature_axis(self.axis, inputs[0])

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        # The lowest finite number, since a row of nothing but minus infinity would give NaN.
        lowest = float(jnp.finfo(x.dtype).min)
        return (context.filled(jax.nn.softmax(context.filled(x, lowest), self.axis)),), state


@register_layer("abs")
class Abs(Activation):
    """The absolute value, with a gradient of 0 at 0."""

    def function(self, x: Array) -> Array:
        return x * jnp.sign(x)


@register_layer("threshold")
class Threshold(Activation):
    """1 where ``x`` is above ``threshold``, and 0 elsewhere. No gradient passes."""

    threshold: float = 0.0
    """The largest input that gives 0."""

    def function(self, x: Array) -> Array:
        return (x > self.threshold).astype(x.dtype)


@register_layer("identity")
class Identity(Activation):
    """``x`` itself, under another name."""

    def function(self, x: Array) -> Array:
        return x


@register_layer("stop_gradient")
class StopGradient(Activation):
    """``x`` itself, and no gradient passes."""

    def function(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)


@register_layer("clamp")
class Clamp(Activation):
    """``x`` held between ``min`` and ``max``. From 0 to 6 it is ReLU6."""

    min: float | None = None
    """The lowest output, if there is one."""
    max: float | None = None
    """The highest output, if there is one."""

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("it needs min, max or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max")
        return self

    def function(self, x: Array) -> Array:
        return jnp.clip(x, self.min, self.max)


class _Shifted(Layer):
    """A function of ``scale * x + shift``."""

    scale: float = 1.0
    """Multiplies the input."""
    shift: float = 0.0
    """Added after that."""

    def _outer(self, inner: Array) -> Array:
        raise NotImplementedError

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        # Padding may lie outside the function's domain, and a NaN there would reach the gradients.
        return (self._outer(context.filled(self.scale * inputs[0] + self.shift, 1)),), state


@register_layer("exp")
class Exp(_Shifted):
    """``base ** (scale * x + shift)``."""

    base: Positive | None = None
    """By default e."""

    def _outer(self, inner: Array) -> Array:
        return jnp.exp(inner if self.base is None else math.log(self.base) * inner)


@register_layer("log")
class Log(_Shifted):
    """The logarithm of ``scale * x + shift``."""

    base: Positive | None = None
    """By default e."""

    @model_validator(mode="after")
    def _has_logarithms(self) -> Self:
        if self.base == 1:
            raise ValueError("there is no logarithm to base 1")
        return self

    def _outer(self, inner: Array) -> Array:
        return jnp.log(inner) if self.base is None else jnp.log(inner) / math.log(self.base)


@register_layer("power")
class Power(_Shifted):
    """``(scale * x + shift) ** power``. With the default power it scales and shifts by constants."""

    power: float = 1.0
    """The exponent. Only a whole one takes negative numbers."""

    def _outer(self, inner: Array) -> Array:
        return inner ** (int(self.power) if self.power.is_integer() else self.power)

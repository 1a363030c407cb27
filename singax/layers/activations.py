"""Activation functions, and other layers that keep the shape of their input."""

import math
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import model_validator

from singax.base.options import Integer, Positive
from singax.kernels import extrema
from singax.layers.initializers import Constant
from singax.layers.layer import Arrays, Context, Inputs, Layer, Param, Result, Spec, register_layer
from singax.layers.shapes import check_features, feature_axis


class Activation(Layer):
    """Base class for activation functions: one input, one output and no parameters.

    A subclass defines only `function`.
    """

    def function(self, x: Array) -> Array:
        """Apply the activation to ``x``, keeping its shape."""
        raise NotImplementedError

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return (self.function(inputs[0]),), state


@register_layer("relu")
class Relu(Activation):
    """Rectified linear unit: ``max(x, 0)``, with a gradient of 0 at 0."""

    def function(self, x: Array) -> Array:
        return jax.nn.relu(x)


@register_layer("leaky_relu")
class LeakyRelu(Activation):
    """Leaky ReLU: ``x`` where ``x > 0``, and ``negative_slope * x`` elsewhere."""

    negative_slope: float = 0.01
    """The slope for negative inputs."""

    def function(self, x: Array) -> Array:
        return jnp.where(x > 0, x, self.negative_slope * x)


@register_layer("prelu")
class Prelu(Layer):
    """Parametric ReLU: ``x`` where ``x > 0``, and ``slope * x`` elsewhere.

    ``slope`` is learned for each channel (the last axis), and starts at 0.25.
    """

    shared: bool = False
    """Learn a single slope for all channels, instead of one for each."""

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
    """Exponential linear unit: ``x`` where ``x > 0``, and ``alpha * (exp(x) - 1)`` elsewhere."""

    alpha: float = 1.0
    """The output tends to ``-alpha`` for large negative inputs."""

    def function(self, x: Array) -> Array:
        return jax.nn.elu(x, self.alpha)


@register_layer("gelu")
class Gelu(Activation):
    """Gaussian error linear unit: ``x * Phi(x)``, where ``Phi`` is the standard normal CDF."""

    approximate: bool = False
    """Use the tanh approximation of GELU, as GPT-2 does and as ``jax.nn.gelu`` does by default."""

    def function(self, x: Array) -> Array:
        return jax.nn.gelu(x, self.approximate)


@register_layer("silu")
class Silu(Activation):
    """Sigmoid linear unit, also known as swish: ``x * sigmoid(x)``."""

    def function(self, x: Array) -> Array:
        return jax.nn.silu(x)


@register_layer("softplus")
class Softplus(Activation):
    """Softplus activation: ``log(1 + exp(x))``. Caffe calls it BNLL."""

    def function(self, x: Array) -> Array:
        return jax.nn.softplus(x)


@register_layer("tanh")
class Tanh(Activation):
    """Hyperbolic tangent activation: ``tanh(x)``."""

    def function(self, x: Array) -> Array:
        return jnp.tanh(x)


@register_layer("scaled_tanh")
class ScaledTanh(Activation):
    """LeCun's scaled hyperbolic tangent: ``scale * tanh(slope * x)``.

    The defaults, which are also SINGA's, map 1 to about 1.
    """

    scale: float = 1.7159047
    """The factor applied to the output of ``tanh``."""
    slope: float = 0.66666667
    """The factor applied to the input of ``tanh``."""

    def function(self, x: Array) -> Array:
        return self.scale * jnp.tanh(self.slope * x)


@register_layer("sigmoid")
class Sigmoid(Activation):
    """Logistic sigmoid activation: ``1 / (1 + exp(-x))``."""

    def function(self, x: Array) -> Array:
        return jax.nn.sigmoid(x)


@register_layer("softmax")
class Softmax(Layer):
    """Softmax along one axis: ``exp(x) / sum(exp(x))``.

    Masked positions of a padded sequence get 0. Do not put this layer before ``softmax_loss``,
    which takes logits.
    """

    axis: Integer = -1
    """The axis along which the outputs sum to 1. Axis 0 is the batch."""

    def check(self, *inputs: Spec) -> None:
        feature_axis(self.axis, inputs[0])

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        # The lowest finite number, since a row of nothing but minus infinity would give NaN.
        lowest = float(jnp.finfo(x.dtype).min)
        return (context.filled(jax.nn.softmax(context.filled(x, lowest), self.axis)),), state


@register_layer("abs")
class Abs(Activation):
    """Absolute value: ``abs(x)``, with a gradient of 0 at 0."""

    def function(self, x: Array) -> Array:
        return x * jnp.sign(x)


@register_layer("threshold")
class Threshold(Activation):
    """Step function: 1 where ``x > threshold``, and 0 elsewhere. Its gradient is 0."""

    threshold: float = 0.0
    """Inputs above this value give 1, and all others 0."""

    def function(self, x: Array) -> Array:
        return (x > self.threshold).astype(x.dtype)


@register_layer("identity")
class Identity(Activation):
    """Identity layer: returns its input unchanged, which gives that array another name."""

    def function(self, x: Array) -> Array:
        return x


@register_layer("stop_gradient")
class StopGradient(Activation):
    """Returns its input unchanged and blocks its gradient, like ``jax.lax.stop_gradient``."""

    def function(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x)


@register_layer("clamp")
class Clamp(Activation):
    """Clips each value to the range from ``min`` to ``max``. From 0 to 6 it is ReLU6."""

    min: float | None = None
    """The lower bound of the output. By default there is none."""
    max: float | None = None
    """The upper bound of the output. By default there is none."""

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("it needs min, max or both")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max")
        return self

    def function(self, x: Array) -> Array:
        return extrema.clip(x, self.min, self.max)


class _ScaleAndShift(Layer):
    """Base class for layers that apply an elementwise function to ``scale * x + shift``."""

    scale: float = 1.0
    """The factor by which the input is multiplied first."""
    shift: float = 0.0
    """The constant that is added to the scaled input."""

    def _outer(self, inner: Array) -> Array:
        raise NotImplementedError

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        # Padding may lie outside the function's domain, and a NaN there would reach the gradients.
        return (self._outer(context.filled(self.scale * inputs[0] + self.shift, 1)),), state


@register_layer("exp")
class Exp(_ScaleAndShift):
    """Elementwise exponential: ``base ** (scale * x + shift)``."""

    base: Positive | None = None
    """The base of the exponential. By default e."""

    def _outer(self, inner: Array) -> Array:
        return jnp.exp(inner if self.base is None else math.log(self.base) * inner)


@register_layer("log")
class Log(_ScaleAndShift):
    """Elementwise logarithm: ``log(scale * x + shift) / log(base)``."""

    base: Positive | None = None
    """The base of the logarithm. By default e."""

    @model_validator(mode="after")
    def _has_logarithms(self) -> Self:
        if self.base == 1:
            raise ValueError("there is no logarithm to base 1")
        return self

    def _outer(self, inner: Array) -> Array:
        return jnp.log(inner) if self.base is None else jnp.log(inner) / math.log(self.base)


@register_layer("power")
class Power(_ScaleAndShift):
    """Elementwise power: ``(scale * x + shift) ** power``.

    With the default power of 1, it scales and shifts by constants.
    """

    power: float = 1.0
    """The exponent. A fractional exponent gives NaN for a negative base."""

    def _outer(self, inner: Array) -> Array:
        return inner ** (int(self.power) if self.power.is_integer() else self.power)

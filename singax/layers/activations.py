"""Activations: functions that keep the shape of their input."""

import jax
import jax.numpy as jnp
from jax import Array

from singax.base.options import Integer
from singax.layers.layer import Arrays, Context, Inputs, Layer, Result, Spec, register_layer
from singax.layers.shapes import feature_axis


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


@register_layer("tanh")
class Tanh(Activation):
    """The hyperbolic tangent."""

    def function(self, x: Array) -> Array:
        return jnp.tanh(x)


@register_layer("sigmoid")
class Sigmoid(Activation):
    """``1 / (1 + exp(-x))``."""

    def function(self, x: Array) -> Array:
        return jax.nn.sigmoid(x)


@register_layer("softmax")
class Softmax(Activation):
    """``exp(x) / sum(exp(x))`` along one axis. Give ``softmax_loss`` the logits, not this."""

    axis: Integer = -1

    def check(self, *inputs: Spec) -> None:
        feature_axis(self.axis, inputs[0])

    def function(self, x: Array) -> Array:
        return jax.nn.softmax(x, self.axis)

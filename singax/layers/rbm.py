"""Restricted Boltzmann machines."""

from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from singax.base.errors import InputError
from singax.base.options import Count
from singax.layers.initializers import Constant, Gaussian
from singax.layers.layer import Arrays, Context, Inputs, Layer, Param, Result, Spec, register_layer

Units: TypeAlias = Literal["binary", "gaussian"]


@register_layer("rbm")
class Rbm(Layer):
    """``[batch, features]`` to the means of the hidden units, ``[batch, units]``.

    Its second output, ``<name>:1``, is the input as those means reconstruct it. The algorithm
    ``cd`` trains it. ``weight`` and ``bias`` are laid out as in ``dense``, so a dense layer of the
    same name can start from them.
    """

    units: Count
    """How many hidden units there are."""
    visible: Units = "binary"
    """Gaussian units are linear with noise of variance 1, so standardise their inputs."""
    hidden: Units = "binary"
    """Gaussian hidden units give a linear code."""

    def check(self, *inputs: Spec) -> None:
        if inputs[0].ndim != 2:
            raise InputError("it needs [batch, features]", hint="put a flatten layer before it")

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        features = inputs[0].shape[-1]
        return {
            "weight": Param((features, self.units), Gaussian(std=0.01)),
            "bias": Param((self.units,), Constant()),
            "visible_bias": Param((features,), Constant()),
        }

    def up(self, params: Arrays, visible: Array) -> Array:
        """The means of the hidden units."""
        return _mean(self.hidden, visible @ params["weight"] + params["bias"])

    def down(self, params: Arrays, hidden: Array) -> Array:
        """The means of the visible units."""
        return _mean(self.visible, hidden @ params["weight"].T + params["visible_bias"])

    def noise(self, key: Array, rounds: int) -> Array:
        """One row's random numbers for `sample`, ``[rounds, units]``."""
        draw = jax.random.uniform if self.hidden == "binary" else jax.random.normal
        return draw(key, (rounds, self.units), jnp.float32)

    def sample(self, mean: Array, noise: Array) -> Array:
        """States of the hidden units."""
        return (noise < mean).astype(mean.dtype) if self.hidden == "binary" else mean + noise

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        hidden = self.up(params, inputs[0])
        return (hidden, self.down(params, hidden)), state


def _mean(units: Units, activation: Array) -> Array:
    return jax.nn.sigmoid(activation) if units == "binary" else activation

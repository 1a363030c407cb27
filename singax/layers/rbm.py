"""The restricted Boltzmann machine layer."""

from typing import Literal, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from singax.base.options import Count
from singax.layers.initializers import Constant, Gaussian
from singax.layers.layer import Arrays, Context, Inputs, Layer, Param, Result, Spec, register_layer
from singax.layers.shapes import check_vectors

Units: TypeAlias = Literal["binary", "gaussian"]


@register_layer("rbm")
class Rbm(Layer):
    """Restricted Boltzmann machine: ``[batch, features]`` to hidden means ``[batch, units]``.

    With binary units, the output is ``h = sigmoid(x @ weight + bias)``. A second output,
    ``<name>:1``, is the reconstruction ``sigmoid(h @ weight.T + visible_bias)``. Gaussian units
    leave out the sigmoid. ``weight`` starts normal with standard deviation 0.01, and the biases at
    0.

    Train it with ``algorithm: cd`` (contrastive divergence). ``weight`` and ``bias`` are laid out
    as in ``dense``, so a dense layer of the same name can start from them.
    """

    units: Count
    """The number of hidden units."""
    visible: Units = "binary"
    """The type of the visible units. Gaussian units are linear with noise of variance 1, so
    standardise their inputs.
    """
    hidden: Units = "binary"
    """The type of the hidden units. Gaussian ones give a linear code."""

    def check(self, *inputs: Spec) -> None:
        check_vectors(inputs[0])

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        features = inputs[0].shape[-1]
        return {
            "weight": Param((features, self.units), Gaussian(std=0.01)),
            "bias": Param((self.units,), Constant()),
            "visible_bias": Param((features,), Constant()),
        }

    def up(self, params: Arrays, visible: Array) -> Array:
        """The means of the hidden units, given the visible ones."""
        return _mean(self.hidden, visible @ params["weight"] + params["bias"])

    def down(self, params: Arrays, hidden: Array) -> Array:
        """The means of the visible units, given the hidden ones."""
        return _mean(self.visible, hidden @ params["weight"].T + params["visible_bias"])

    def noise(self, key: Array, rounds: int) -> Array:
        """Draw one example's random numbers for Gibbs sampling, ``[rounds, units]``."""
        draw = jax.random.uniform if self.hidden == "binary" else jax.random.normal
        return draw(key, (rounds, self.units), jnp.float32)

    def sample(self, mean: Array, noise: Array) -> Array:
        """Sample the hidden units from their means, using random numbers from `noise`."""
        return (noise < mean).astype(mean.dtype) if self.hidden == "binary" else mean + noise

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        hidden = self.up(params, inputs[0])
        return (hidden, self.down(params, hidden)), state


def _mean(units: Units, activation: Array) -> Array:
    return jax.nn.sigmoid(activation) if units == "binary" else activation

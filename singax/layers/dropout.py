"""Dropout of single values, and of whole residual branches."""

import jax
import jax.numpy as jnp
from jax import Array

from singax.base.options import Fraction
from singax.layers.layer import Arrays, Context, Inputs, Layer, Result, register_layer


@register_layer("dropout")
class Dropout(Layer):
    """Inverted dropout: in training, zeroes each value with probability ``rate``.

    The remaining values are divided by ``1 - rate``. In validation and testing the layer is the
    identity.
    """

    rate: Fraction = 0.5
    """The probability that a value is dropped."""

    def kept(self, x: Array, context: Context) -> Array | None:
        """Draw which values of ``x`` stay, or return None if the layer is the identity."""
        if not context.training or self.rate == 0:
            return None
        keys = context.random(lambda key: key, len(x))
        return context.kernels.bernoulli(keys, 1 - self.rate, x.size // len(x)).reshape(x.shape)

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        kept = self.kept(x, context)
        return (x if kept is None else jnp.where(kept, x / (1 - self.rate), 0),), state


@register_layer("stochastic_depth")
class StochasticDepth(Layer):
    """Stochastic depth (drop path): in training, zeroes each example with probability ``rate``.

    Put it at the end of a residual branch, before the ``add``, so that some examples skip the
    branch. The other examples are divided by ``1 - rate``. In validation and testing the layer is
    the identity.
    """

    rate: Fraction = 0.1
    """The probability that an example is dropped. In a repeated block it can rise with depth, as in
    ``"${0.2 * (repeat_index + 1) / depth}"``.
    """

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        if not context.training or self.rate == 0:
            return (x,), state
        kept = context.random(lambda key: jax.random.bernoulli(key, 1 - self.rate), len(x))
        return (jnp.where(kept.reshape(-1, *[1] * (x.ndim - 1)), x / (1 - self.rate), 0),), state

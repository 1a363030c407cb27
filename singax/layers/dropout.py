"""The dropout layer."""

import jax
import jax.numpy as jnp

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

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        if not context.training or self.rate == 0:
            return (x,), state
        # A flat random array compiles several times as fast as one of the input's shape.
        keep, flat = jnp.float32(1 - self.rate), (x.size // len(x),)
        kept = context.random(lambda key: jax.random.bernoulli(key, keep, flat), len(x))
        return (jnp.where(kept.reshape(x.shape), x / (1 - self.rate), 0),), state

"""Layers that rearrange values."""

from singax.layers.layer import Arrays, Context, Inputs, Layer, Result, register_layer


@register_layer("flatten")
class Flatten(Layer):
    """``[batch, ...]`` to ``[batch, features]``, with the channels varying fastest."""

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        return (x.reshape(len(x), -1),), state

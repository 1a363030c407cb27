"""Embeddings."""

import jax.numpy as jnp
from jax import Array

from singax.base.options import Count, Integer
from singax.layers.initializers import Gaussian
from singax.layers.layer import (
    Arrays,
    Context,
    Indices,
    Inputs,
    Layer,
    Param,
    Result,
    Spec,
    register_layer,
)


@register_layer("embed")
class Embed(Layer):
    """Looks tokens up in ``weight``, ``[vocab, units]``: ``[batch, ...]`` gains an axis of units."""

    vocab: Count
    units: Count
    padding: Integer | None = None
    """The token that pads short sequences. Its positions are masked in the layers that follow."""

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return {"weight": Param((self.vocab, self.units), Gaussian())}

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        return {0: Indices(self.vocab, self.padding)}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        tokens = inputs[0].astype(jnp.int32)
        if self.padding is None:
            return (_rows(params["weight"], tokens),), state
        real = tokens != self.padding
        vectors = _rows(params["weight"], jnp.where(real, tokens, 0))
        return (jnp.where(real[..., None], vectors, 0),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        if self.padding is None or inputs[0].ndim != 2:
            return super().mask(output, inputs, context)
        return inputs[0] != self.padding


def _rows(table: Array, tokens: Array) -> Array:
    # A token that no data check has seen and that is out of range gives NaN, not another's row.
    return table.at[tokens].get(mode="fill", wrap_negative_indices=False)

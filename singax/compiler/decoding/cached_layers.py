"""Layers that continue a sequence: what they need of its earlier positions is their carried state.

Each is given the next few positions of one sequence, which may be followed by filler. Filler is
masked as padding is. A layer that must tell the two apart also reads the tokens, whose mask is false
in the filler alone.
"""

from dataclasses import replace
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax
from pydantic import InstanceOf

from singax.kernels.operations.attention.cached import PAGE, KeyValueCache, cache_shapes
from singax.layers import Attention, Conv, PositionEmbed
from singax.layers.layer import Arrays, Context, Inputs, Layer, Param, Result, Spec, State

COUNTER = "length"
"""The name of the int32 state in which a layer counts the positions so far."""


class CachedAttention(Layer):
    """Causal attention between its projections: the inputs are the queries, keys and values."""

    arity: ClassVar = (3, 3)
    attention: InstanceOf[Attention]
    capacity: int

    def state(self, *inputs: Spec) -> dict[str, State]:
        size = inputs[0].shape[-1] // self.attention.heads
        shapes = cache_shapes(inputs[1].shape[-1] // size, size, self.capacity)
        return {name: State(shape, carry=True) for name, shape in shapes.items()}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        query, key, value = inputs
        cache = KeyValueCache(state["keys"], state["values"], state[COUNTER].astype(jnp.int32))
        _, pages, size, _ = cache.keys.shape
        rotation = self.attention.rotation(pages * PAGE, size)
        y, cache = context.kernels.cached_attention(
            query, key, value, cache, mask=context.masks[0], rotation=rotation
        )
        return (y,), cache._asdict()


class CachedPositions(Layer):
    """A position embedding that goes on counting. ``layer`` has its ``max_length`` set."""

    layer: InstanceOf[PositionEmbed]
    capacity: int

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return self.layer.parameters(*inputs)

    def state(self, *inputs: Spec) -> dict[str, State]:
        return {COUNTER: State((), carry=True)}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,), mask = inputs, context.masks[0]
        zeros = jnp.zeros((1, self.capacity, x.shape[-1]), x.dtype)
        (table,), _ = self.layer(params, {}, (zeros,), Context())
        valid = jnp.ones(x.shape[1], bool) if mask is None else mask[0]
        seen = state[COUNTER].astype(jnp.int32) + valid.cumsum(dtype=jnp.int32)
        return (x + table[0, (seen - 1).clip(0)],), {COUNTER: seen[-1]}


class CachedConv(Layer):
    """A causal convolution. ``conv`` has no padding, and the ``reach`` last inputs take its place."""

    arity: ClassVar = (2, 2)
    conv: InstanceOf[Conv]
    reach: int

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return self.conv.parameters(inputs[0])

    def state(self, *inputs: Spec) -> dict[str, State]:
        return {"recent": State((1, self.reach, inputs[0].shape[-1]), carry=True)}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        x = jnp.concatenate([state["recent"].astype(inputs[0].dtype), context.filled(inputs[0])], 1)
        recent = lax.dynamic_slice_in_dim(x, _token_count(inputs, context), self.reach, 1)
        outputs, _ = self.conv(params, {}, (x,), replace(_packing_once(context), masks=(None,)))
        return outputs, {"recent": recent}


class CachedRecurrent(Layer):
    """A recurrent layer, which carries its own state."""

    layer: InstanceOf[Layer]

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return self.layer.parameters(*inputs)

    def state(self, *inputs: Spec) -> dict[str, State]:
        return self.layer.state(*inputs)

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return self.layer(params, state, inputs, _packing_once(context))


class LastToken(Layer):
    """The position before the filler, as a sequence of length 1."""

    arity: ClassVar = (2, 2)
    moves_only: ClassVar = True

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return (self._last(inputs[0], inputs, context),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        mask = context.masks[0]
        return None if mask is None else self._last(mask, inputs, context)

    def _last(self, x: Array, inputs: Inputs, context: Context) -> Array:
        return lax.dynamic_slice_in_dim(x, _token_count(inputs, context) - 1, 1, 1)


def _token_count(inputs: Inputs, context: Context) -> Array | int:
    """The number of positions before the filler, for a layer whose second input is the tokens."""
    return inputs[1].shape[1] if context.masks[1] is None else context.masks[1].sum()


def _packing_once(context: Context) -> Context:
    """A context for the kernels that read only packed weights, in which `Hoisted` can pack them."""
    return replace(context, kernels=context.kernels.with_fixed_weights())

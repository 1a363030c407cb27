"""Multi-head self-attention and cross-attention."""

import functools
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from singax.base.errors import InputError
from singax.base.options import Count
from singax.layers import masks
from singax.layers.initializers import Constant, Xavier
from singax.layers.layer import Arrays, Context, Inputs, Layer, Param, Result, Spec, register_layer
from singax.layers.shapes import check_sequence


@register_layer("attention")
class Attention(Layer):
    """Multi-head attention: ``[batch, time, features]`` to ``[batch, time, units]``.

    Each head computes ``softmax(query @ key.T / sqrt(head_units)) @ value``. The heads are
    concatenated and projected to ``units``.

    With one input this is self-attention. With two it is cross-attention: the first input supplies
    the queries, and the second, of any length and width, the keys and values. Masked keys get no
    attention. The four projection weights start uniform with variance ``1 / fan_in``, and their
    biases at 0.
    """

    heads: Count = 1
    """The number of attention heads."""
    causal: bool = False
    """Apply a causal mask, so that a position attends only to itself and to earlier positions."""
    units: Count | None = None
    """The number of output features. By default the same as the first input's."""
    head_units: Count | None = None
    """The size of one head's queries, keys and values. By default ``units / heads``."""
    bias: bool = True
    """Whether the query, key, value and output projections each add a learned bias."""

    arity: ClassVar = (1, 2)

    def check(self, *inputs: Spec) -> None:
        for x in inputs:
            check_sequence(x)
        units = self.units or inputs[0].shape[-1]
        if self.head_units is None and units % self.heads:
            raise InputError(
                f"its {self.heads} heads do not divide its {units} units",
                hint="change heads, or set head_units",
            )
        if self.causal and inputs[0].shape[1] != inputs[-1].shape[1]:
            raise InputError(
                "it is causal, and its inputs differ in length",
                hint="attention to another sequence, such as an encoder's, is not causal",
            )

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        own, other = inputs[0].shape[-1], inputs[-1].shape[-1]
        units = self.units or own
        inner = self.heads * self.head_units if self.head_units else units
        shapes = {
            "query": (own, inner),
            "key": (other, inner),
            "value": (other, inner),
            "output": (inner, units),
        }
        weights = {f"{name}_weight": Param(shape, Xavier()) for name, shape in shapes.items()}
        biases = {f"{name}_bias": Param(shape[1:], Constant()) for name, shape in shapes.items()}
        return weights | biases if self.bias else weights

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        def project(name: str, x: Array) -> Array:
            return context.kernels.dense(x, params[f"{name}_weight"], params.get(f"{name}_bias"))

        def by_head(name: str, x: Array) -> Array:
            return project(name, x).reshape(*x.shape[:2], self.heads, -1)

        x, source, key_mask = inputs[0], inputs[-1], context.masks[-1]
        attended = _attend(
            by_head("query", x),
            by_head("key", source),
            # If every key is masked the softmax is uniform, and the output must still be zero.
            masks.fill(by_head("value", source), key_mask),
            mask=None if key_mask is None else key_mask[:, None, None, :],
            causal=self.causal,
        )
        return (project("output", attended.reshape(*x.shape[:2], -1)),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return context.masks[0]


def _attend(query: Array, key: Array, value: Array, *, mask: Array | None, causal: bool) -> Array:
    """Scaled dot-product attention on arrays of shape ``[batch, time, heads, head_units]``."""
    attend = functools.partial(jax.nn.dot_product_attention, mask=mask, is_causal=causal)
    if query.dtype != jnp.float16:
        return attend(query, key, value)

    def in_float32(*arrays: Array) -> Array:
        return attend(*(x.astype(jnp.float32) for x in arrays)).astype(jnp.float16)

    # For float16, JAX asks for a dot algorithm that XLA does not implement on the CPU.
    return jax.lax.platform_dependent(query, key, value, cpu=in_float32, default=attend)

"""Attention."""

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

    Each head gives ``softmax(query @ key.T / sqrt(head_units)) @ value``, and the heads are joined
    and projected. The first input supplies the queries. It supplies the keys and values too, unless
    there is a second input, of any length and width. Masked keys get no attention.
    """

    heads: Count = 1
    """The number of heads."""
    causal: bool = False
    """A position sees only itself and those before it."""
    units: Count | None = None
    """The number of outputs. By default the first input's features."""
    head_units: Count | None = None
    """The size of one head's queries, keys and values. By default ``units / heads``."""
    bias: bool = True
    """Whether the four projections each add a learned bias."""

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

        x, source, seen = inputs[0], inputs[-1], context.masks[-1]
        attended = _attend(
            by_head("query", x),
            by_head("key", source),
            # A query that may see nothing attends to everything evenly, and must then get zeros.
            masks.fill(by_head("value", source), seen),
            mask=None if seen is None else seen[:, None, None, :],
            causal=self.causal,
        )
        return (project("output", attended.reshape(*x.shape[:2], -1)),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return context.masks[0]


def _attend(query: Array, key: Array, value: Array, *, mask: Array | None, causal: bool) -> Array:
    attend = functools.partial(jax.nn.dot_product_attention, mask=mask, is_causal=causal)
    if query.dtype != jnp.float16:
        return attend(query, key, value)

    def widened(*arrays: Array) -> Array:
        return attend(*(x.astype(jnp.float32) for x in arrays)).astype(jnp.float16)

    # For float16, JAX asks for a kind of product that XLA lacks on the CPU.
    return jax.lax.platform_dependent(query, key, value, cpu=widened, default=attend)

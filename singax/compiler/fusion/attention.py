"""Joining the query, key and value projections of self-attention into one product."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import jax.numpy as jnp
from jax import Array
from pydantic import InstanceOf

from singax.compiler.fusion.rewrite import tied_to
from singax.graph import Graph, Node
from singax.layers import Attention
from singax.layers.layer import Arrays, Context, Inputs, KernelLayer, Param, Spec

_JOINED = "query", "key", "value"
_PARAMETERS = [f"{name}_{kind}" for name in (*_JOINED, "output") for kind in ("weight", "bias")]


class JoinedAttention(KernelLayer):
    """Self-attention with one product before it. Its output projection takes an epilogue."""

    attention: InstanceOf[Attention]

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return self.attention.parameters(*inputs)

    def bind(self, params: Arrays, state: Arrays, x: Array, context: Context) -> Callable[..., Any]:
        def joined(kind: str) -> Array:
            return jnp.concatenate([params[f"{name}_{kind}"] for name in _JOINED], -1)

        dense = context.kernels.dense
        projected = dense(x, joined("weight"), joined("bias") if self.attention.bias else None)
        attended = self.attention.attend(x, (projected,), context.masks[0], context)
        return partial(dense, attended, params["output_weight"], params.get("output_bias"))

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return self.attention.mask(output, inputs, context)


def join_projections(graph: Graph, *, frozen: bool = True) -> Graph:
    """Replace each self-attention layer with a `JoinedAttention`.

    Args:
        frozen: Whether to join frozen layers too. The backward pass keeps the joined weights, which
            matters where, as with LoRA, the weights take most of the memory.
    """

    def join(node: Node) -> Node:
        # Under tensor parallelism each weight is split by head, and joining would exchange them.
        if type(node.layer) is not Attention or len(node.inputs) > 1 or node.partition == "model":
            return node
        if node.frozen and not frozen:
            return node
        layer = JoinedAttention(attention=node.layer)
        return replace(node, layer=layer, params=tied_to(node, _PARAMETERS))

    return replace(graph, nodes=tuple(map(join, graph)))

"""Fusing the sigmoid of squeeze-and-excitation into the scaling that it gates."""

from dataclasses import replace
from typing import ClassVar

from singax.compiler.fusion.rewrite import merge, rewrite_pairs
from singax.graph import Graph, Node
from singax.layers import Scale, Sigmoid
from singax.layers.layer import Arrays, Context, Inputs, Layer, Result


class Excitation(Layer):
    """``x * sigmoid(logits)``, with a logit for each channel of each example.

    Unlike the two layers apart, it need not keep ``x`` for the backward pass.
    """

    arity: ClassVar = (2, 2)

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        x, logits = inputs
        return (context.kernels.scale(x, logits.reshape(len(x), -1), sigmoid=True),), state


def fuse_excitation(graph: Graph) -> Graph:
    """Fuse a sigmoid into the ``scale`` layer whose factors it makes."""

    def fuse(first: Node, second: Node) -> list[Node] | None:
        scale = second.layer
        if type(first.layer) is not Sigmoid or type(scale) is not Scale:
            return None
        if scale.axis != -1 or scale.bias or second.inputs[1:] != (first.name,):
            return None
        fused = merge(first, second, Excitation(), {})
        return [replace(fused, inputs=(second.inputs[0], *first.inputs))]

    return rewrite_pairs(graph, fuse)

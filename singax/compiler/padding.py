"""Skipping the padding of sequences in dense and attention layers, where nothing reads it."""

from dataclasses import replace
from typing import ClassVar

from jax import Array
from pydantic import InstanceOf

from singax import layers
from singax.compiler.slicing import FirstPosition
from singax.graph import Graph, Node
from singax.graph.node import producer
from singax.layers import Attention, Dense, Embed, Mask
from singax.layers.layer import Arrays, Context, Inputs, Layer, Param, Result, Spec, State

# What these make of a masked position stays masked, and is finite for zeros, as is its gradient.
_PASS_PADDING_ON = (
    *(Attention, Dense, layers.Add, layers.Eltwise, layers.Dropout, layers.Slice, layers.Identity),
    *(layers.LayerNorm, layers.RmsNorm, layers.PositionEmbed, layers.StochasticDepth),
    *(layers.Relu, layers.Gelu, layers.Silu, layers.Sigmoid, layers.Tanh),
)
_IGNORE_PADDING = (
    FirstPosition,
    *(layers.Flatten, layers.First, layers.Last, layers.GlobalAvgPool, layers.GlobalMaxPool),
    *(layers.SoftmaxLoss, layers.SigmoidLoss, layers.MseLoss, layers.HuberLoss),
    *(layers.Accuracy, layers.Perplexity, layers.F1, layers.Precision, layers.Recall, layers.Mae),
)


class SkipsPadding(Layer):
    """A layer whose kernels may leave out the positions that are masked in its first input."""

    arity: ClassVar = (1, None)
    layer: InstanceOf[Layer]

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return self.layer.parameters(*inputs)

    def state(self, *inputs: Spec) -> dict[str, State]:
        return self.layer.state(*inputs)

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        kernels = context.kernels.skipping(context.masks[0])
        return self.layer(params, state, inputs, replace(context, kernels=kernels))

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return self.layer.mask(output, inputs, context)


def skip_padding(graph: Graph, unfused: Graph) -> Graph:
    """Wrap each product whose padding nothing reads. ``unfused`` is the graph before any fusion."""
    if not any(map(_makes_mask, unfused)):
        return graph
    read = _padding_is_read(unfused)
    # The rows of cross-attention's second input have another mask.
    products = {n.name for n in unfused if type(n.layer) in (Dense, Attention) and not n.inputs[1:]}

    def wrap(node: Node) -> Node:
        skips = products.intersection(node.covers) and not (node.name in read or node.measures)
        return replace(node, layer=SkipsPadding(layer=node.layer)) if skips else node

    return replace(graph, nodes=tuple(map(wrap, graph)))


def _makes_mask(node: Node) -> bool:
    layer = node.layer
    return type(layer) is Mask or (type(layer) is Embed and layer.padding is not None)


def _padding_is_read(graph: Graph) -> set[str]:
    """The layers whose values at masked positions may affect an output of the graph."""
    read = set(map(producer, graph.outputs))
    for node in reversed(graph.nodes):
        kind = type(node.layer)
        if kind in _IGNORE_PADDING:
            inputs = node.inputs[1:]
        elif kind in _PASS_PADDING_ON and node.name not in read:
            inputs = ()
        else:
            inputs = node.inputs[:1] if kind is Attention else node.inputs
        read.update(map(producer, inputs))
    return read

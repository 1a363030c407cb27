"""Moving a slice of a sequence's first positions above the layers that would compute all of them.

A transformer that is read only at its class token then runs its last block for that token alone.
"""

from dataclasses import replace
from typing import ClassVar

from jax import Array

from singax import layers
from singax.graph import Graph, Node
from singax.graph.node import producer
from singax.kernels.operations import bernoulli
from singax.layers import Attention, Dropout, First, Identity, Slice
from singax.layers.layer import Arrays, Context, Inputs, Layer, Result

_BY_POSITION = (
    *(layers.Dense, layers.Add, layers.Eltwise, layers.LayerNorm, layers.RmsNorm, Dropout),
    layers.StochasticDepth,
    *(layers.Relu, layers.Gelu, layers.Silu, layers.Sigmoid, layers.Tanh),
)


class FirstPosition(Layer):
    """A ``first`` layer that keeps the time axis, as a sequence of length 1."""

    moves_only: ClassVar = True

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (y,), state = First()(params, state, inputs, context)
        return (y[:, None],), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return None if (mask := context.masks[0]) is None else mask.any(1, keepdims=True)


def slice_early(graph: Graph) -> Graph:
    """Move each ``first`` or slice ``x[:, :stop]`` that follows attention as far up as it can go.

    Behind left padding, the first valid position then gets the dropout noise of position 0.
    """
    for name in [node.name for node in graph if _takes_first_positions(node)]:
        graph = _moved(graph, graph.by_name[name])
    return graph


def _takes_first_positions(node: Node) -> bool:
    layer = node.layer
    return type(layer) is First or (
        type(layer) is Slice
        and (layer.axis, layer.start, layer.step) == (1, 0, 1)
        and (layer.stop or 0) > 0
    )


def _moved(graph: Graph, cut: Node) -> Graph:
    narrowed = _read_only_through(graph, cut)
    sources = {producer(name) for node in narrowed.values() for name in node.inputs}
    # Attention shows that axis 1 is time, and not the features of the other layers.
    if not any(
        type(n.layer) is Attention for n in graph if n.name in sources or n.name in narrowed
    ):
        return graph
    first = type(cut.layer) is First
    if first and not _share_a_mask(graph, cut, narrowed):
        return graph
    nodes: dict[str, Node] = {}
    early = replace(cut, layer=FirstPosition()) if first else cut

    def sliced(name: str, reader: Node) -> str:
        if name in narrowed:
            return name
        new = f"{name.replace(':', '^')}^{cut.name}"
        nodes.setdefault(
            new, replace(early, name=new, inputs=(name,), remat=reader.remat, aliases=())
        )
        return new

    for node in graph:
        if node is cut:
            node = cut if first else replace(cut, layer=Identity())
        elif node.name in narrowed and type(node.layer) is Attention:
            node = replace(node, inputs=(sliced(node.inputs[0], node), node.inputs[-1]))
        elif node.name in narrowed:
            node = replace(node, inputs=tuple(sliced(name, node) for name in node.inputs))
        nodes[node.name] = node
    return replace(graph, nodes=tuple(nodes.values()))


def _share_a_mask(graph: Graph, cut: Node, narrowed: dict[str, Node]) -> bool:
    """Whether every sequence that would be cut has its first valid position where ``cut``'s has."""
    origins: dict[str, set[str]] = {}  # the edges whose masks make up each edge's own

    def masked_by(node: Node) -> list[set[str]]:
        inputs = node.inputs[:1] if type(node.layer) is Attention else node.inputs
        return [origins.get(name, {name}) for name in inputs]

    for node in graph:
        if type(node.layer) in (*_BY_POSITION, Attention):
            origins[node.name] = set().union(*masked_by(node))
    (wanted,) = masked_by(cut)
    return all(each == wanted for node in narrowed.values() for each in masked_by(node))


def _read_only_through(graph: Graph, cut: Node) -> dict[str, Node]:
    """The layers of which only the positions that ``cut`` takes are needed."""
    narrowed: dict[str, Node] = {}
    reads = list(cut.inputs)
    for node in reversed(graph.nodes):
        alike = (node.stage, node.partition) == (cut.stage, cut.partition)
        if alike and reads.count(node.name) == graph.uses[node.name] and _narrows(node):
            narrowed[node.name] = node
            # Attention still needs every position of its last input, for the keys.
            reads += node.inputs[:-1] if type(node.layer) is Attention else node.inputs
    return narrowed


def _narrows(node: Node) -> bool:
    """Whether a layer's first positions follow from those of its inputs, its keys aside."""
    layer = node.layer
    same_masks = bernoulli.partitionable()
    if node.lora and node.lora.dropout and not same_masks:
        return False
    if type(layer) is Attention:
        return not (layer.causal or layer.rotary) and (same_masks or not layer.dropout)
    return type(layer) in _BY_POSITION and (same_masks or type(layer) is not Dropout)

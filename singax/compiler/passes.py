"""Graph optimization passes. Each maps a wired graph to one with equal outputs and gradients.

Passes match exact layer types, because a user's subclass may compute something else.
"""

from dataclasses import replace

from singax.compiler.fusion.attention import join_projections
from singax.compiler.fusion.embedding import fuse_embedding
from singax.compiler.fusion.epilogue import fuse_activation, fuse_gate, fuse_residual
from singax.compiler.fusion.excitation import fuse_excitation
from singax.compiler.fusion.folding import absorb_scale, fold_batch_norm, fold_scale, fold_transpose
from singax.compiler.fusion.loss import fuse_loss
from singax.compiler.fusion.norms import fuse_norms
from singax.compiler.fusion.rewrite import rewrite_pairs, tied_to
from singax.compiler.padding import skip_padding
from singax.compiler.slicing import slice_early
from singax.graph import Graph, Node
from singax.graph.node import producer
from singax.layers import Dropout, MaxPool, Relu, StochasticDepth
from singax.layers.layer import Layer, Phase
from singax.layers.lora import adapted, parameter_names


def optimize(graph: Graph, phase: Phase, *, native: bool = True) -> Graph:
    """Apply every optimization pass that is valid in this phase, in order.

    ``native`` says that the net computes in float32 on a CPU, where some fusions alone pay.
    """
    graph = remove_dead_layers(graph)
    if phase != "train":
        graph = remove_dropout(graph)
    unfused = slice_early(graph)
    trains_adapters = phase == "train" and any(node.lora for node in graph)
    graph = join_projections(attach_adapters(unfused), frozen=not trains_adapters)
    graph = fold_batch_norm(absorb_scale(graph), only_frozen=phase == "train")
    if phase != "train":
        graph = fold_scale(graph)
    graph = fold_transpose(graph)
    if native:
        graph = fuse_embedding(fuse_loss(graph))
    if native and phase == "train":
        graph = fuse_excitation(graph)
    if phase != "train":  # with no gradient to take, a ReLU is free in the kernel before the pool
        graph = fuse_activation(fuse_residual(relu_before_pool(graph)))
    graph = fuse_gate(fuse_activation(fuse_residual(pool_before_relu(graph))))
    return skip_padding(fuse_norms(graph), unfused)


def remove_dead_layers(graph: Graph) -> Graph:
    """Dead code elimination: drop the layers, and so the data fields, that no output needs."""
    live = set(map(producer, graph.outputs))
    for node in reversed(graph.nodes):
        if node.name in live:
            live.update(map(producer, node.inputs))
    return replace(graph, nodes=tuple(node for node in graph if node.name in live))


def attach_adapters(graph: Graph) -> Graph:
    """Replace each layer that has LoRA settings with one that computes its adapters too."""

    def attach(node: Node) -> Node:
        if node.lora is None:
            return node
        names = tied_to(node, parameter_names(node.layer))
        return replace(node, layer=adapted(node.layer, node.lora), params=names, lora=None)

    return replace(graph, nodes=tuple(map(attach, graph)))


def remove_dropout(graph: Graph) -> Graph:
    """Remove dropout layers, which outside training are the identity and would prevent fusion."""
    source: dict[str, str] = {}
    nodes = []
    for node in graph:
        inputs = tuple(source.get(name, name) for name in node.inputs)
        if type(node.layer) in (Dropout, StochasticDepth) and node.name not in graph.outputs:
            source[node.name] = inputs[0]
        else:
            nodes.append(replace(node, inputs=inputs))
    return replace(graph, nodes=tuple(nodes))


def pool_before_relu(graph: Graph) -> Graph:
    """Move a ReLU after the max pool that follows it: they commute, and fewer values remain."""
    return _swap_pairs(graph, Relu, MaxPool)


def relu_before_pool(graph: Graph) -> Graph:
    """Move a ReLU ahead of the max pool before it, where it may fuse with the pool's producer."""
    return _swap_pairs(graph, MaxPool, Relu)


def _swap_pairs(graph: Graph, earlier: type[Layer], later: type[Layer]) -> Graph:
    def swap(first: Node, second: Node) -> list[Node] | None:
        if type(first.layer) is not earlier or type(second.layer) is not later:
            return None
        return [
            replace(second, name=first.name, inputs=first.inputs, stage=first.stage),
            replace(first, name=second.name, inputs=(first.name,), remat=second.remat),
        ]

    return rewrite_pairs(graph, swap)

"""Graph optimization passes. Each maps a wired graph to one with equal outputs and gradients.

Passes match exact layer types, because a user's subclass may compute something else.
"""

from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import TypeGuard

from singax.compiler.fused import NORM, Folded, Fused
from singax.graph import Graph, Node, ParamOptions
from singax.graph.node import producer
from singax.layers import Add, BatchNorm, Conv, Dense, Dropout, Layer, MaxPool, Relu, Scale
from singax.layers.layer import Fusable, Phase

Rule = Callable[[Node, Node], list[Node] | None]

_STATISTICS = ("mean", "var", "count")


def optimize(graph: Graph, phase: Phase) -> Graph:
    """Apply every optimization pass that is valid in this phase, in order."""
    graph = remove_dead_layers(graph)
    if phase != "train":
        graph = remove_dropout(graph)
    graph = fold_batch_norm(absorb_scale(graph), only_frozen=phase == "train")
    return fuse_relu(fuse_residual(pool_before_relu(graph)))


def remove_dead_layers(graph: Graph) -> Graph:
    """Dead code elimination: drop the layers, and so the data fields, that no output needs."""
    live = set(map(producer, graph.outputs))
    for node in reversed(graph.nodes):
        if node.name in live:
            live.update(map(producer, node.inputs))
    return replace(graph, nodes=tuple(node for node in graph if node.name in live))


def remove_dropout(graph: Graph) -> Graph:
    """Remove dropout layers, which outside training are the identity and would prevent fusion."""
    source: dict[str, str] = {}
    nodes = []
    for node in graph:
        inputs = tuple(source.get(name, name) for name in node.inputs)
        if type(node.layer) is Dropout and node.name not in graph.outputs:
            source[node.name] = inputs[0]
        else:
            nodes.append(replace(node, inputs=inputs))
    return replace(graph, nodes=tuple(nodes))


def absorb_scale(graph: Graph) -> Graph:
    """Merge a parameter-free batch norm and the scale layer after it, as Caffe nets have them."""

    def absorb(first: Node, second: Node) -> list[Node] | None:
        norm, scale = first.layer, second.layer
        if type(norm) is not BatchNorm or type(scale) is not Scale or norm.scale or norm.bias:
            return None
        if scale.axis != -1 or len(second.inputs) > 1:
            return None
        whole = norm.model_copy(update={"scale": True, "bias": scale.bias})
        names = _tied_to(first, _STATISTICS) | _tied_to(second, ["scale", "bias"])
        return [_merge(first, second, whole, names)]

    return _rewrite_pairs(graph, absorb)


def fold_batch_norm(graph: Graph, *, only_frozen: bool = False) -> Graph:
    """Fold each batch norm that has fixed statistics into the conv or dense layer before it."""

    def fold(first: Node, second: Node) -> list[Node] | None:
        linear, norm = first.layer, second.layer
        if not (type(linear) is Conv or type(linear) is Dense) or type(norm) is not BatchNorm:
            return None
        if (only_frozen or norm.batch_statistics) and not second.frozen:
            return None
        names = _tied_to(first, ["weight", "bias"]) | _tied_to(second, _STATISTICS)
        names |= {NORM + k: v for k, v in _tied_to(second, ["scale", "bias"]).items()}
        return [_merge(first, second, Folded(linear=linear, norm=norm), names)]

    return _rewrite_pairs(graph, fold)


def pool_before_relu(graph: Graph) -> Graph:
    """Move a ReLU after the max pool that follows it: they commute, and fewer values remain."""

    def swap(first: Node, second: Node) -> list[Node] | None:
        if type(first.layer) is not Relu or type(second.layer) is not MaxPool:
            return None
        return [
            replace(second, name=first.name, inputs=first.inputs, stage=first.stage),
            replace(first, name=second.name, inputs=(first.name,), remat=second.remat),
        ]

    return _rewrite_pairs(graph, swap)


def fuse_residual(graph: Graph) -> Graph:
    """Fuse a two-input ``add`` into the conv, dense or batch norm layer that makes one input."""

    def fuse(first: Node, second: Node) -> list[Node] | None:
        if type(second.layer) is not Add or len(second.inputs) != 2 or not _fusable(first.layer):
            return None
        residual = tuple(name for name in second.inputs if name != first.name)
        fused = _merge(first, second, Fused(first=first.layer), _tied_to_all(first))
        return [replace(fused, inputs=first.inputs + residual)]

    return _rewrite_pairs(graph, fuse)


def fuse_relu(graph: Graph) -> Graph:
    """Fuse a ReLU into the conv, dense or batch norm layer before it."""

    def fuse(first: Node, second: Node) -> list[Node] | None:
        inner = first.layer.first if isinstance(first.layer, Fused) else first.layer
        if type(second.layer) is not Relu or not _fusable(inner):
            return None
        return [_merge(first, second, Fused(first=inner, relu=True), _tied_to_all(first))]

    return _rewrite_pairs(graph, fuse)


def _rewrite_pairs(graph: Graph, rule: Rule) -> Graph:
    """Rewrite producer-consumer pairs with ``rule(producer, consumer)``, which may return None.

    A pair qualifies if nothing else reads the producer and both are placed on the same devices.
    """
    done: dict[str, Node] = {}
    for node in graph:
        result = [node]
        for name in node.inputs:
            alone = name in done and graph.uses[name] == 1
            if alone and _same_placement(done[name], node) and (new := rule(done[name], node)):
                del done[name]
                result = new
                break
        done.update((made.name, made) for made in result)
    return replace(graph, nodes=tuple(done.values()))


def _same_placement(first: Node, second: Node) -> bool:
    return second.stage in (None, first.stage) and second.partition in (None, first.partition)


def _fusable(layer: Layer) -> TypeGuard[Fusable]:
    return type(layer) in (Conv, Dense, BatchNorm, Folded)


def _merge(first: Node, second: Node, layer: Layer, names: dict[str, ParamOptions]) -> Node:
    """One node that runs ``layer`` in place of ``first`` and ``second``, under the second's name."""
    covers = first.covers + second.covers
    return replace(
        first, name=second.name, layer=layer, params=names, remat=second.remat, covers=covers
    )


def _tied_to(node: Node, short_names: Iterable[str]) -> dict[str, ParamOptions]:
    """Parameter settings that tie a merged node to the arrays that ``node`` has in checkpoints."""
    return {
        name: ParamOptions(share=node.stored_name(name), transpose=node.options(name).transpose)
        for name in short_names
    }


def _tied_to_all(node: Node) -> dict[str, ParamOptions]:
    return _tied_to(node, {"weight", "scale", "bias", *_STATISTICS, *node.params})

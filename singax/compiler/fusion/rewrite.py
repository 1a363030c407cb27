"""What the passes share: finding pairs of nodes, and merging them without renaming any array."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from singax.graph import Graph, Node, ParamOptions
from singax.layers.layer import Layer

Rule = Callable[[Node, Node], list[Node] | None]

STATISTICS = ("mean", "var", "count")


def rewrite_pairs(graph: Graph, rule: Rule) -> Graph:
    """Rewrite producer-consumer pairs with ``rule(producer, consumer)``, which may return None.

    A pair qualifies if nothing else reads the producer and both are placed on the same devices.
    """
    done: dict[str, Node] = {}
    for node in graph:
        result = [node]
        for name in node.inputs:
            alone = name in done and graph.uses[name] == 1
            if alone and same_placement(done[name], node) and (new := rule(done[name], node)):
                del done[name]
                result = new
                break
        done.update((made.name, made) for made in result)
    return replace(graph, nodes=tuple(done.values()))


def same_placement(first: Node, second: Node) -> bool:
    return second.stage in (None, first.stage) and second.partition in (None, first.partition)


def merge(first: Node, second: Node, layer: Layer, names: dict[str, ParamOptions]) -> Node:
    """One node that runs ``layer`` in place of ``first`` and ``second``, under the second's name."""
    covers = first.covers + second.covers
    return replace(
        first, name=second.name, layer=layer, params=names, remat=second.remat, covers=covers
    )


def tied_to(node: Node, short_names: Iterable[str]) -> dict[str, ParamOptions]:
    """Parameter settings that tie a merged node to the arrays that ``node`` has in checkpoints."""
    return {
        name: ParamOptions(share=node.stored_name(name), transpose=node.options(name).transpose)
        for name in short_names
    }


def tied_to_all(node: Node) -> dict[str, ParamOptions]:
    return tied_to(node, {"weight", "scale", "bias", *STATISTICS, *node.params})

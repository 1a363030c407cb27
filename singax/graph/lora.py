"""The LoRA pass over a declared graph: which layers get adapters, and how those merge again."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax.numpy as jnp

from singax.base.errors import InputError, Problems, suggest
from singax.base.position import Position
from singax.graph.graph import Graph
from singax.graph.node import Node, Unreadable
from singax.layers import Attention, Dense, Embed
from singax.layers.lora import PROJECTIONS, Lora, is_adapter


class LoraEntry(NamedTuple):
    """An entry of ``net`` that has ``lora``, and the indices of the nodes that it expands to."""

    name: str
    lora: Lora
    nodes: range
    position: Position | None


class Adapter(NamedTuple):
    """The stored names of one weight's adapter, and the factor on their product."""

    a: str
    b: str
    scale: float


def add_adapters(graph: Graph, entries: Sequence[LoraEntry], problems: Problems) -> Graph:
    """Freeze the layers of each entry, and set `Node.lora` on those that it adapts.

    An entry inside another comes first in ``entries``, and keeps its own settings.
    """
    nodes, tied, settled = list(graph), _tied_weights(graph), set[int]()
    for entry in entries:
        inside = {index: nodes[index] for index in entry.nodes if index not in settled}
        nested = len(inside) < len(entry.nodes)
        settled.update(inside)
        chosen = {}
        with problems.gather(entry.position, f'layer "{entry.name}"'):
            if not any(isinstance(node.layer, Unreadable) for node in inside.values()):
                chosen = _choose(entry, inside, tied, may_be_empty=nested)
        for index, node in inside.items():
            nodes[index] = replace(node, frozen=True, lora=chosen.get(index))
    return _shared_alike(nodes, problems) if entries else graph


def _tied_weights(graph: Graph) -> set[str]:
    """The stored names of tied parameters. Merging an adapter into one would change all its uses."""
    return {each.share for node in graph for each in node.params.values() if each.share}


def _choose(
    entry: LoraEntry, nodes: Mapping[int, Node], tied: set[str], *, may_be_empty: bool
) -> dict[int, Lora]:
    """The settings of each node that an entry adapts. On attention they list its projections."""
    targets, head = entry.lora.targets, _language_model_head(list(nodes.values()))
    matrices = {
        (index, projection): ".".join(filter(None, [node.name[len(entry.name) + 1 :], projection]))
        for index, node in nodes.items()
        for projection in _projections(node)
    }
    for target in targets or ():
        if not any(_matches(target, path) for path in matrices.values()):
            words = {word for path in matrices.values() for word in re.split(r"[./]", path)}
            hint = suggest(target, sorted(word for word in words if word and not word.isdecimal()))
            raise InputError(f'lora\'s target "{target}" is no dense or attention layer', hint=hint)
    found: dict[int, list[str]] = {}
    for (index, projection), path in matrices.items():
        weight = nodes[index].stored_name(f"{projection}_weight" if projection else "weight")
        if targets is None:
            wanted = weight not in tied and nodes[index] is not head
        elif (wanted := any(_matches(target, path) for target in targets)) and weight in tied:
            hint = "leave it out of lora's targets, or untie it"
            raise InputError(f"lora cannot adapt {weight}, which is a tied weight", hint=hint)
        if wanted:
            found.setdefault(index, []).append(projection)
    if not found and not may_be_empty:
        detail = "it adapts dense and attention layers whose weights are not tied"
        hint = "to leave the layer as it is, write frozen: true"
        raise InputError("lora has nothing to adapt", detail=detail, hint=hint)
    return {index: _for_node(entry.lora, names) for index, names in found.items()}


def _for_node(lora: Lora, projections: list[str]) -> Lora:
    whole = projections in ([""], list(PROJECTIONS))
    settings = {"alpha": lora.alpha or float(lora.rank)}
    return lora.model_copy(update=settings | {"targets": None if whole else tuple(projections)})


def _projections(node: Node) -> tuple[str, ...]:
    """The names of a layer's matrices that can be adapted. That of a dense layer has none."""
    if type(node.layer) is Attention:
        return PROJECTIONS
    return ("",) if type(node.layer) is Dense else ()


def _matches(target: str, path: str) -> bool:
    """Whether a glob matches some whole parts of a path such as ``3/attention.query``."""
    expression = ".*".join(map(re.escape, re.split(r"\*+", target)))
    return re.fullmatch(f"(.*[./])?{expression}([./].*)?", path) is not None


def _language_model_head(nodes: Sequence[Node]) -> Node | None:
    """The last layer, if it scores an embedding's tokens. Adapted, it could not fuse with a loss."""
    vocabularies = {node.layer.vocab for node in nodes if isinstance(node.layer, Embed)}
    last = next((node for node in reversed(nodes) if not node.measures), None)
    return last if last and type(last.layer) is Dense and last.layer.units in vocabularies else None


def _shared_alike(nodes: list[Node], problems: Problems) -> Graph:
    """Give the layers that share their parameters, by ``share`` or by name, the same adapters."""
    owners: dict[str, Node] = {}
    for node in nodes:
        if not node.share:
            owners.setdefault(node.name, node)
    for index, node in enumerate(nodes):
        owner = owners.get(node.share or node.name, node)
        if node.lora is None and owner.lora and type(node.layer) is type(owner.layer):
            nodes[index] = replace(node, frozen=True, lora=owner.lora)
        elif node.lora != owner.lora and not isinstance(node.layer, Unreadable):
            cause = f'it shares the parameters of "{owner.name}", which has other lora settings'
            problems.add(f"{node.subject}: {cause}", node.position, hint="give lora there alone")
            break
    return Graph(tuple(nodes))


def adapters(graph: Graph) -> dict[str, Adapter]:
    """The adapter of each adapted weight, by the weight's stored name."""
    return {
        node.stored_name(f"{prefix}weight"): Adapter(
            node.stored_name(f"{prefix}lora_a"), node.stored_name(f"{prefix}lora_b"), lora.scale
        )
        for node in graph
        if (lora := node.lora)
        for prefix in lora.prefixes(node.layer)
    }


def without_adapters(graph: Graph) -> Graph:
    """The graph of plain layers that computes the same with `merged_weights`."""

    def plain(node: Node) -> Node:
        params = {name: options for name, options in node.params.items() if not is_adapter(name)}
        return replace(node, lora=None, params=params) if node.lora else node

    return replace(graph, nodes=tuple(map(plain, graph)))


def merged_weights(arrays: Mapping[str, Any], merged: Mapping[str, Adapter]) -> dict[str, Any]:
    """``arrays`` with each adapter of ``merged`` added to its weight, and then left out."""
    gone = {name for adapter in merged.values() for name in (adapter.a, adapter.b)}
    result = {name: array for name, array in arrays.items() if name not in gone}
    for name, (a, b, scale) in merged.items():
        result[name] = arrays[name] + jnp.matmul(arrays[a] * scale, arrays[b], precision="highest")
    return result

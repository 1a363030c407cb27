"""A net as data."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from singax.graph.node import Node, blocks_around, producer


@dataclass(frozen=True)
class Graph:
    """An immutable sequence of nodes, and the edges that its user wants computed.

    A declared graph lists its nodes as the file does, for all phases, and has no ``outputs``.
    `select_phase` turns it into a wired graph: names are unique, every input is spelled out and
    comes before its readers. Passes take and return wired graphs.
    """

    nodes: tuple[Node, ...]
    outputs: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        object.__setattr__(self, "nodes", tuple(self.nodes))

    def __iter__(self) -> Iterator[Node]:
        return iter(self.nodes)

    @cached_property
    def by_name(self) -> dict[str, Node]:
        return {node.name: node for node in self.nodes}

    @cached_property
    def uses(self) -> Counter[str]:
        """How often each layer or field is read, by a node or as an output."""
        edges = [*self.outputs, *(edge for node in self.nodes for edge in node.inputs)]
        return Counter(map(producer, edges))

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """The data fields that it reads."""
        return tuple(name for name in self.uses if name not in self.by_name)

    @cached_property
    def _block_ends(self) -> dict[str, str]:
        layers = [node.name for node in self.nodes if not node.measures]
        return {block: name for name in layers for block in blocks_around(name)}

    def resolve(self, edge: str) -> str:
        """The edge in its plain form. A block's name means the last layer in it."""
        edge = edge.removesuffix(":0")
        name = producer(edge)
        return (
            edge if name in self.by_name else self._block_ends.get(name, name) + edge[len(name) :]
        )

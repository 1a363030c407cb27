"""A net as data."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from singax.graph.node import Node, blocks_around, edge, producer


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
        edges = [*self.outputs, *(name for node in self.nodes for name in node.inputs)]
        return Counter(map(producer, edges))

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """The data fields that it reads."""
        return tuple(name for name in self.uses if name not in self.by_name)

    @cached_property
    def mixes_rows(self) -> bool:
        """Whether axis 0 of some array is not the batch, so that rows cannot be added or dropped."""
        return any(node.whole_batch for node in self.nodes)

    @cached_property
    def _aliases(self) -> dict[str, str]:
        pairs = ((node, pair) for node in self.nodes for pair in enumerate(node.aliases))
        return {alias: edge(node.name, index) for node, (index, alias) in pairs if alias}

    @cached_property
    def _block_ends(self) -> dict[str, str]:
        layers = [node.name for node in self.nodes if not node.measures]
        return {block: name for name in layers for block in blocks_around(name)}

    def resolve(self, name: str) -> str:
        """The edge that a user asks for. An alias wins over a layer's name, unless ``:0`` follows."""
        return self._aliases.get(name) or self.plain(name)

    def plain(self, name: str) -> str:
        """An edge in its plain form. A block's name means the last layer in it."""
        name = name.removesuffix(":0")
        source = producer(name)
        if source in self.by_name:
            return name
        return self._block_ends.get(source, source) + name[len(source) :]

"""The `Graph` class: a net as an immutable sequence of nodes."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from singax.graph.node import Node, blocks_around, edge, producer


@dataclass(frozen=True)
class Graph:
    """A net as an immutable sequence of nodes, with the names of the outputs to compute.

    An edge is the name of an array: a data field, a layer, or ``layer:1`` for a second output. A
    *declared* graph lists its nodes as the job file does, for all phases, and has no ``outputs``.
    `select_phase` turns it into a *wired* graph, in which names are unique, every input is explicit
    and the nodes are in topological order. Compiler passes take and return wired graphs.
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
        """How often each layer or data field is read, by a node or as an output of the graph."""
        edges = [*self.outputs, *(name for node in self.nodes for name in node.inputs)]
        return Counter(map(producer, edges))

    @cached_property
    def fields(self) -> tuple[str, ...]:
        """The names of the data fields that the graph reads."""
        return tuple(name for name in self.uses if name not in self.by_name)

    @cached_property
    def mixes_rows(self) -> bool:
        """Whether a ``whole_batch`` layer mixes examples, so that a batch cannot be padded or cut."""
        return any(node.whole_batch for node in self.nodes)

    @cached_property
    def _aliases(self) -> dict[str, str]:
        pairs = ((node, pair) for node in self.nodes for pair in enumerate(node.aliases))
        return {alias: edge(node.name, index) for node, (index, alias) in pairs if alias}

    @cached_property
    def _block_ends(self) -> dict[str, str]:
        """The name of the last layer, losses and metrics aside, in each use of a block."""
        layers = [node.name for node in self.nodes if not node.measures]
        return {block: name for name in layers for block in blocks_around(name)}

    def resolve(self, name: str) -> str:
        """The edge that a user means by a layer name, block name or alias.

        An alias takes precedence over a layer of the same name, unless ``:0`` follows the name.
        """
        return self._aliases.get(name) or self.plain(name)

    def plain(self, name: str) -> str:
        """Normalise an edge's name: drop ``:0``, and replace a block's name with its last layer's."""
        name = name.removesuffix(":0")
        source = producer(name)
        if source in self.by_name:
            return name
        return self._block_ends.get(source, source) + name[len(source) :]

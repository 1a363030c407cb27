"""Nets that read padded fields: masking their -1, and finding the lengths that a batch may have."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from singax import layers
from singax.base.errors import InputError, Problems
from singax.graph.graph import Graph
from singax.graph.node import Node, edge
from singax.graph.shapes import ShapeInference, Signature
from singax.layers.layer import Layer, Phase, Spec
from singax.layers.masks import PADDING

Signatures = Mapping[str, Signature]


def mask_padding(graph: Graph, padded: Collection[str]) -> Graph:
    """Tell each embedding, loss and metric that reads one of the ``padded`` fields to skip its -1."""
    edges = _padded_edges(graph, padded)

    def bound(node: Node) -> Node:
        option = _padding_option(node.layer)
        slot = 1 if node.measures else 0
        if option and edges.intersection(node.inputs[slot : slot + 1]):
            return _with_default(node, option, PADDING)
        return node

    return replace(graph, nodes=tuple(map(bound, graph))) if padded else graph


def with_position_limits(graph: Graph, signatures: Signatures) -> Graph:
    """Fix the size of each learned position table, so that it does not follow a batch's length."""

    def bound(node: Node) -> Node:
        found = signatures.get(node.name)
        if found and isinstance(node.layer, layers.PositionEmbed) and found.parameters:
            return _with_default(node, "max_length", found.inputs[0].shape[1])
        return node

    return replace(graph, nodes=tuple(map(bound, graph)))


def check_readers(
    graph: Graph, signatures: Signatures, padded: Collection[str], problems: Problems
) -> None:
    """Refuse each layer that would take the -1 of a padded field for a number."""
    edges = _padded_edges(graph, padded)
    for node in graph:
        if node.name not in signatures or _moves_padding(node) or _reads_no_values(node):
            continue
        for slot, name in enumerate(node.inputs):
            indices = signatures[node.name].indices.get(slot)
            if name in edges and not (indices and indices.ignore == PADDING):
                with problems.gather(node.position, node.subject):
                    cause = f"it would read the padding of {name}, which is {PADDING}, as a number"
                    raise InputError(cause, hint=_remedy(node))


def _remedy(node: Node) -> str:
    option = _padding_option(node.layer)
    if option and getattr(node.layer, option) not in (None, PADDING):
        return f"remove {option}: the padding is left out without it"
    if node.measures:
        return "use a loss or metric that has the key ignore, such as softmax_loss"
    return "put an embed layer first: it masks the padding for all the layers after it"


def _padding_option(layer: Layer) -> str | None:
    """The name of the option that holds the value that a layer skips, if it has one."""
    if isinstance(layer, layers.Embed):
        return "padding"
    ignores = isinstance(layer, layers.Metric) and "ignore" in type(layer).model_fields
    return "ignore" if ignores else None


def _with_default(node: Node, option: str, value: int) -> Node:
    if getattr(node.layer, option) is not None:
        return node
    return replace(node, layer=node.layer.model_copy(update={option: value}))


def _moves_padding(node: Node) -> bool:
    return node.layer.moves_only and not isinstance(node.layer, layers.Mask)


def _reads_no_values(node: Node) -> bool:
    return isinstance(node.layer, layers.Learned)


def _counts_positions(layer: Layer) -> bool:
    if isinstance(layer, layers.Conv | layers.MaxPool | layers.AvgPool):
        return (layer.stride or layer.kernel) not in (1, (1,))
    if isinstance(layer, layers.Slice):
        return layer.axis == 1
    return isinstance(layer, layers.Flatten)


def _padded_edges(graph: Graph, padded: Collection[str]) -> set[str]:
    """The padded fields, and what layers such as ``slice`` make of them."""
    edges, read = set(padded), {name for node in graph for name in node.inputs}
    for node in graph:
        if _moves_padding(node) and edges.intersection(node.inputs):
            edges |= {name for name in read if node.name in (name, name.rpartition(":")[0])}
    return edges


@dataclass(frozen=True)
class Cut:
    """A net's shapes when its padded fields are cut to one length.

    Attributes:
        obstacle: The first layer that would fail, or give another result than at the full length.
    """

    fields: dict[str, Spec]
    signatures: dict[Phase, dict[str, Signature]]
    obstacle: Node | None


@dataclass(frozen=True)
class Lengths:
    """The lengths that a net's batches can be cut to without changing its results.

    Attributes:
        fields: The data fields at their full length, which is where ``signatures`` were inferred.
        padded: The names of the padded ones.
    """

    phases: Mapping[Phase, Graph]
    signatures: Mapping[Phase, Signatures]
    fields: Mapping[str, Spec]
    padded: tuple[str, ...]
    _cuts: dict[int, Cut] = field(default_factory=dict)

    @property
    def limit(self) -> int:
        """The full length; 0 if no field is padded."""
        return max((self.fields[name].shape[1] for name in self.padded), default=0)

    def of_fields(self, length: int) -> dict[str, int]:
        """The length of each padded field in a batch of this length."""
        return {name: min(length, self.fields[name].shape[1]) for name in self.padded}

    def at_least(self, length: int) -> int:
        """``length`` if the net can take it, or else a longer one that it can."""
        while length < self.limit and self.cut(length).obstacle:
            length *= 2
        return min(length, self.limit)

    def cut(self, length: int) -> Cut:
        """Infer the shapes for batches of this length."""
        if length not in self._cuts:
            fields = dict(self.fields)
            for name, own in self.of_fields(length).items():
                fields[name] = Spec((fields[name].shape[0], own), fields[name].dtype)
            infer = ShapeInference(fields)
            found = {phase: infer(graph, phase, Problems()) for phase, graph in self.phases.items()}
            obstacles = (
                node
                for phase, graph in self.phases.items()
                for node in graph
                if not self._agrees(node, self.signatures[phase][node.name], found[phase])
            )
            self._cuts[length] = Cut(fields, found, next(obstacles, None))
        return self._cuts[length]

    def _agrees(self, node: Node, full: Signature, signatures: Signatures) -> bool:
        """Whether a layer computes the same on shorter inputs, apart from its masked positions."""
        cut = signatures.get(node.name)
        if cut is None or (cut.parameters, cut.state) != (full.parameters, full.state):
            return False
        if cut.inputs == full.inputs:
            return True
        # Only our own layers are known to respect a mask, and ids have none before they are embedded.
        if not type(node.layer).__module__.startswith("singax.layers."):
            return False
        if _moves_padding(node) and any(name in self.padded for name in node.inputs):
            return False
        return node.measures or all(
            short.shape == long.shape or (mask is not None and short.shape[2:] == long.shape[2:])
            for short, long, mask in zip(cut.outputs, full.outputs, cut.masks, strict=True)
        )

    def counting_layer(self, phase: Phase) -> Node | None:
        """The first layer that counts positions from a row's start, and so sees padding there."""
        counting = (node for node in self.phases[phase] if _counts_positions(node.layer))
        return next((node for node in counting if self.is_sequence(phase, node.inputs[0])), None)

    def is_sequence(self, phase: Phase, name: str) -> bool:
        """Whether a layer's output has a time axis with padding."""
        graph = self.phases[phase]
        masked = {
            edge(layer, index)
            for layer, signature in self.signatures[phase].items()
            for index, mask in enumerate(signature.masks)
            if mask is not None
        }
        return bool(self.padded) and graph.resolve(name) in masked

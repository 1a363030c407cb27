"""The content of a net's drawing: a box for each field and layer, with blocks open or folded."""

import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, TypeVar

from singax.compiler import Net
from singax.compiler.sharding import spell_out_placement
from singax.graph import Node
from singax.graph.node import producer
from singax.graph.shapes import Signature
from singax.layers.layer import Phase

T = TypeVar("T")
Kind: TypeAlias = Literal["field", "layer", "metric", "block"]


@dataclass(frozen=True)
class Box:
    """One node of a drawing: a data field, a layer or a folded block.

    Attributes:
        inputs: The IDs of the boxes that it reads.
        shapes: The shapes of its outputs, without the batch axis.
        layers: The types of the layers that it stands for.
        options: A layer's keys that differ from their defaults.
        parameters: How many parameters it owns.
        shares: The layers whose parameters it is tied to.
        partition: How it is sharded; ``mixed`` for a block whose layers differ.
        stages: The pipeline stages that it runs on.
    """

    id: str
    kind: Kind
    inputs: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]
    layers: tuple[str, ...] = ()
    options: tuple[tuple[str, Any], ...] = ()
    parameters: int = 0
    shares: tuple[str, ...] = ()
    partition: str | None = None
    stages: tuple[int, ...] = ()


@dataclass(frozen=True)
class Frame:
    """An open block of a drawing with its boxes and inner blocks; unnamed, the whole net."""

    name: str
    members: Sequence["Box | Frame"]

    def boxes(self) -> Iterator[Box]:
        """Yield every box in the frame, those of inner frames included."""
        for member in self.members:
            yield from member.boxes() if isinstance(member, Frame) else [member]


def net_boxes(net: Net, phase: Phase) -> list[Box]:
    """A box for each data field and layer of one phase of a net, in topological order."""
    signatures = net.signatures[phase]
    graph = spell_out_placement(net.phases[phase], signatures)
    fields = [Box(name, "field", (), (net.fields[name].shape[1:],)) for name in graph.fields]
    return fields + [_layer_box(node, signatures[node.name]) for node in graph]


def _layer_box(node: Node, signature: Signature) -> Box:
    tied = {name: node.options(name).share for name in signature.parameters}
    own = [param for name, param in signature.parameters.items() if not tied[name]]
    options = node.layer.model_dump(mode="json", exclude_defaults=True)
    if node.lora:
        options["lora"] = node.lora.rank
    return Box(
        node.name,
        "metric" if node.measures else "layer",
        inputs=_distinct(map(producer, node.inputs)),
        shapes=() if node.measures else tuple(y.shape[1:] for y in signature.outputs),
        layers=(node.layer.type_name,),
        options=tuple(item for item in options.items() if item[0] != "type"),
        parameters=sum(math.prod(param.shape) for param in own),
        shares=_distinct(name.rpartition(".")[0] for name in tied.values() if name),
        partition=node.partition or "data",
        stages=(node.stage or 0,),
    )


def fold(boxes: Sequence[Box], depth: int) -> Frame:
    """Group boxes by block: ``depth`` levels as open frames, and each deeper block as one box."""
    return _BlockFolder(boxes).frame("", boxes, depth)


class _BlockFolder:
    """Folds blocks in topological order, redirecting edges to the boxes that replace layers."""

    def __init__(self, boxes: Sequence[Box]) -> None:
        self._name_counts = Counter(box.id for box in boxes)
        self._folded_into: dict[str, str] = {}

    def frame(self, prefix: str, boxes: Sequence[Box], depth: int) -> Frame:
        def block(box: Box) -> str:
            name, slash, _ = box.id.removeprefix(prefix).partition("/")
            return name + slash if box.kind != "field" and slash else ""

        members: list[Box | Frame] = []
        # Only adjacent layers are grouped, so that folding cannot create a cycle.
        for name, found in itertools.groupby(boxes, block):
            group = list(found)
            if not name or len(group) == 1:
                members += (replace(box, inputs=self._sources([box])) for box in group)
            elif depth:
                members.append(self.frame(prefix + name, group, depth - 1))
            else:
                members.append(self._fold_into_box(prefix + name[:-1], group))
        return Frame(prefix[:-1], members)

    def _sources(self, boxes: Sequence[Box]) -> tuple[str, ...]:
        return _distinct(self._folded_into.get(name, name) for box in boxes for name in box.inputs)

    def _fold_into_box(self, name: str, group: Sequence[Box]) -> Box:
        self._name_counts[name] += 1
        if self._name_counts[name] > 1:
            name += f" ({self._name_counts[name]})"
        self._folded_into |= {box.id: name for box in group}
        weighted = [box for box in group if box.parameters or box.shares] or group
        partitions, own = {box.partition for box in weighted}, {box.id for box in group}
        owners = (owner for box in group for owner in box.shares if owner not in own)
        return Box(
            name,
            "block",
            inputs=tuple(source for source in self._sources(group) if source != name),
            shapes=next((box.shapes for box in reversed(group) if box.shapes), ()),
            layers=tuple(kind for box in group for kind in box.layers),
            parameters=sum(box.parameters for box in group),
            shares=_distinct(self._folded_into.get(owner, owner) for owner in owners),
            partition=partitions.pop() if len(partitions) == 1 else "mixed",
            stages=tuple(sorted({stage for box in group for stage in box.stages})),
        )


def _distinct(items: Iterable[T]) -> tuple[T, ...]:
    return tuple(dict.fromkeys(items))

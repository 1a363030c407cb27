"""One Caffe layer while it is translated: what it reads, and the entries that it becomes."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax.numpy as jnp

from singax.base.errors import InputError, Problems
from singax.graph import Node
from singax.graph.node import edge
from singax.graph.shapes import ShapeInference, Signature
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest, Shape, table
from singax.job.document import Table
from singax.job.sections.net import read_net
from singax.layers.layer import Phase, Spec


class UnknownShape(Exception):
    """A layer above has a mistake, or the data is missing, so this one can only be proofread."""


@dataclass(frozen=True)
class Value:
    """A blob at one moment: the edge that carries it, and its shape if that is known."""

    edge: str
    known: Shape | None = None

    @property
    def shape(self) -> Shape:
        if self.known is None:
            raise UnknownShape
        return self.known

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def axis(self, axis: int) -> int:
        """``axis`` counted from the front."""
        if not -self.ndim <= axis < self.ndim:
            raise InputError(f"axis {axis} is not an axis of {self.edge}, {list(self.shape)}")
        return axis % self.ndim


@dataclass
class EmittedNode:
    """One entry of the job, with what is known of it."""

    entry: Table
    node: Node
    signature: Signature
    fillers: Mapping[str, Message] = field(default_factory=dict)
    transposed: bool = False


@dataclass
class LayerContext:
    """What a rule gets. It adds pieces, and returns a value for each top.

    Attributes:
        kind: The type that it is translated as: its own, unless the user mapped it to another.
        name: The name of the piece that gives the first top.
        fresh_name: Gives an unused name that is like the one passed.
        any_field: Some data field, for a layer that has no bottom.
    """

    layer: Message
    kind: str
    name: str
    bottoms: Sequence[Value]
    phase: Phase
    request: ImportRequest
    infer: ShapeInference
    fresh_name: Callable[[str], str]
    any_field: Value
    nodes: list[EmittedNode] = field(default_factory=list)

    @property
    def x(self) -> Value:
        return self.bottoms[0]

    @property
    def training(self) -> bool:
        """Whether it acts as in training. A layer's own ``phase`` overrides the net's."""
        return self.layer.phase == "TRAIN" if self.layer.has("phase") else self.phase == "train"

    @property
    def subject(self) -> str:
        return f'layer "{self.layer.name}" ({self.layer.type})'

    def add(
        self, kind: str, /, *inputs: Value, role: str | None = None, **options: Any
    ) -> tuple[Value, ...]:
        """Add an entry, by default on all bottoms. One with a ``role`` only helps the named one."""
        inputs = inputs or tuple(self.bottoms)
        name = self.fresh_name(f"{self.name}_{role}") if role else self.name
        specs = tuple(Spec(value.shape, jnp.float32) for value in inputs)
        entry = table(self.layer.position, **{"name": name, "type": kind, **options})
        entry["from"] = [value.edge for value in inputs]
        problems = Problems()
        (node,) = read_net([entry], {}, entry.position, problems)
        problems.check()
        fewest, most = node.layer.arity
        if not fewest <= len(inputs) <= (most or len(inputs)):
            raise InputError(f"{kind} cannot take {len(inputs)} bottom(s)")
        signature = self.infer.signature(node, specs, self.phase)
        self.nodes.append(EmittedNode(entry, node, signature))
        shapes = (getattr(y, "shape", None) for y in signature.outputs)
        return tuple(Value(edge(name, index), shape) for index, shape in enumerate(shapes))

    def fill(self, **fillers: Message) -> None:
        """Say how the parameters of the last piece start."""
        self.nodes[-1].fillers = fillers

    def reshaped(self, value: Value, shape: Sequence[int], role: str | None = "reshape") -> Value:
        """``value`` in another shape, in which one size may be -1."""
        count = math.prod(value.shape)
        sizes = tuple(count // -math.prod(shape) if size == -1 else size for size in shape)
        if sizes == value.shape and role:
            return value
        if not sizes or sizes[:1] != value.shape[:1]:
            return self.add("reshape", value, role=role, shape=list(shape), whole_batch=True)[0]
        if len(sizes) == 2:
            return self.add("flatten", value, role=role and "flatten")[0]
        return self.add("reshape", value, role=role, shape=list(shape[1:]))[0]

    def required(self, within: Message, name: str) -> Any:
        if not within[name]:
            self.refuse(f"it needs {name}" + " above 0" * within.has(name), within, name)
        return within[name]

    def note(self, message: str, within: Message | None = None, name: str = "") -> None:
        self.request.note(f"{self.subject}: {message}", (within or self.layer).at(name))

    def refuse(self, message: str, within: Message, name: str, hint: str | None = None) -> NoReturn:
        raise InputError(f"{self.subject}: {message}", within.at(name), hint=hint)


def along(value: Value, axis: int) -> dict[str, Any]:
    """The keys that make a layer work along one of Caffe's axes, which include the batch."""
    axis = value.axis(axis)
    if axis == 0:
        return {"axis": 1, "whole_batch": True}
    return {"axis": -1 if axis == value.ndim - 1 else axis}


def channels(value: Value) -> dict[str, Any]:
    """The key that tells a layer where Caffe keeps the channels, if that makes a difference."""
    return {"channels": "first"} if value.ndim > 2 else {}


def one_or_each(sizes: Sequence[int]) -> int | list[int]:
    return sizes[0] if len(set(sizes)) == 1 else list(sizes)

"""One Caffe layer while it is translated: what it reads, and the entries that it becomes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import jax.numpy as jnp

from singax.base.errors import InputError
from singax.graph.node import edge
from singax.importers.builder import EmittedNode, InputCountError, NetBuilder, table
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest, Shape
from singax.layers.layer import Phase, Spec


class UnknownShape(Exception):
    """A layer above has a mistake, or the data is missing, so this one can only be proofread."""


@dataclass(frozen=True)
class Value:
    """A blob at one moment: the edge that carries it, and its shape if that is known."""

    edge: str
    known_shape: Shape | None = None

    @property
    def shape(self) -> Shape:
        if self.known_shape is None:
            raise UnknownShape
        return self.known_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def axis(self, axis: int) -> int:
        """``axis`` counted from the front."""
        if not -self.ndim <= axis < self.ndim:
            raise InputError(f"axis {axis} is not an axis of {self.edge}, {list(self.shape)}")
        return axis % self.ndim


@dataclass
class LayerContext:
    """One Caffe layer while its rule translates it: its bottoms, and the nodes emitted so far.

    Attributes:
        layer: The ``LayerParameter`` message.
        kind: The type that it is translated as: its own, unless ``--map-layer`` gave another.
        name: The name of the node that gives the first top.
        any_field: Some data field, as the input of a layer that has no bottom.
        nodes: The nodes that `add` has emitted.
        fillers: The filler of each parameter, by the node's name and then the parameter's.
        transposed: Whether Caffe stores the layer's dense weight as ``[in, out]``.
    """

    layer: Message
    kind: str
    name: str
    phase: Phase
    request: ImportRequest
    builder: NetBuilder
    any_field: Value
    bottoms: Sequence[Value] = ()
    nodes: list[EmittedNode] = field(default_factory=list)
    fillers: dict[str, Mapping[str, Message]] = field(default_factory=dict)
    transposed: bool = False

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
        name = self.builder.unique_name(f"{self.name}_{role}") if role else self.name
        specs = [Spec(value.shape, jnp.float32) for value in inputs]
        edges, at = [value.edge for value in inputs], self.layer.position
        entry = self.builder.add(name, table(at, type=kind, **options), edges, at)
        try:
            emitted = self.builder.infer(entry, specs, self.phase)
        except InputCountError:
            raise InputError(f"{kind} cannot take {len(inputs)} bottom(s)") from None
        self.nodes.append(emitted)
        shapes = (getattr(y, "shape", None) for y in emitted.signature.outputs)
        return tuple(Value(edge(name, index), shape) for index, shape in enumerate(shapes))

    def fill(self, **fillers: Message) -> None:
        """Say how the parameters of the last piece start."""
        self.fillers[self.nodes[-1].name] = fillers

    def reshaped(self, value: Value, shape: Sequence[int], role: str | None = "reshape") -> Value:
        """``value`` in another shape, in which one size may be -1."""
        count = math.prod(value.shape)
        sizes = tuple(count // -math.prod(shape) if size == -1 else size for size in shape)
        if sizes == value.shape and role:
            return value
        if not sizes or sizes[:1] != value.shape[:1]:
            return self.add("reshape", value, role=role, shape=list(shape), whole_batch=True)[0]
        if len(sizes) == 2:
            return self.add("flatten", value, role="flatten" if role else None)[0]
        return self.add("reshape", value, role=role, shape=list(shape[1:]))[0]

    def required(self, message: Message, name: str) -> Any:
        if not message[name]:
            cause = f"it needs {name} above 0" if message.has(name) else f"it needs {name}"
            self.refuse(cause, message, name)
        return message[name]

    def note(self, text: str, message: Message | None = None, name: str = "") -> None:
        self.request.note(f"{self.subject}: {text}", (message or self.layer).at(name))

    def refuse(self, text: str, message: Message, name: str, hint: str | None = None) -> NoReturn:
        raise InputError(f"{self.subject}: {text}", message.at(name), hint=hint)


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

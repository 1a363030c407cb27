"""`LayerContext`, through which a rule reads a Caffe layer and emits the job entries for it."""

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
    """A bottom's shape is unknown after an earlier mistake, so the layer cannot be translated."""


@dataclass(frozen=True)
class Value:
    """A Caffe blob's content at one point of the net: its graph edge, and its shape with the batch."""

    edge: str
    known_shape: Shape | None = None

    @property
    def shape(self) -> Shape:
        """The blob's shape. Raises `UnknownShape` if an earlier mistake left it unknown."""
        if self.known_shape is None:
            raise UnknownShape
        return self.known_shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def axis(self, axis: int) -> int:
        """Check a possibly negative axis against the blob's shape, and count it from the front."""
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
        """The layer's first bottom."""
        return self.bottoms[0]

    @property
    def training(self) -> bool:
        """Whether the layer acts as in training. Its own ``phase`` overrides the net's."""
        return self.layer.phase == "TRAIN" if self.layer.has("phase") else self.phase == "train"

    @property
    def subject(self) -> str:
        """How an error message refers to the layer."""
        return f'layer "{self.layer.name}" ({self.layer.type})'

    def add(
        self, kind: str, /, *inputs: Value, role: str | None = None, **options: Any
    ) -> tuple[Value, ...]:
        """Emit a job entry of the singax type ``kind``, and return its outputs.

        Args:
            inputs: What it reads; by default all of the layer's bottoms.
            role: For an extra entry, the suffix of its name. The entry without one has the layer's name.
        """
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
        """Set the Caffe filler of each parameter of the entry that was emitted last."""
        self.fillers[self.nodes[-1].name] = fillers

    def reshaped(self, value: Value, shape: Sequence[int], role: str | None = "reshape") -> Value:
        """Emit a reshape of ``value`` to ``shape``, in which one size may be -1.

        Nothing is emitted for an extra entry, one with a ``role``, that would change nothing.
        """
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
        """The value of a message's field. Raises `InputError` if it is unset or 0."""
        if not message[name]:
            cause = f"it needs {name} above 0" if message.has(name) else f"it needs {name}"
            self.refuse(cause, message, name)
        return message[name]

    def note(self, text: str, message: Message | None = None, name: str = "") -> None:
        """Add a note about the layer, at the line of the field ``name`` of ``message``."""
        self.request.note(f"{self.subject}: {text}", (message or self.layer).at(name))

    def refuse(self, text: str, message: Message, name: str, hint: str | None = None) -> NoReturn:
        """Raise an `InputError` about the layer, at the line of a message's field."""
        raise InputError(f"{self.subject}: {text}", message.at(name), hint=hint)


def along(value: Value, axis: int) -> dict[str, Any]:
    """The options that make a singax layer work along a Caffe axis, where axis 0 is the batch."""
    axis = value.axis(axis)
    if axis == 0:
        return {"axis": 1, "whole_batch": True}
    return {"axis": -1 if axis == value.ndim - 1 else axis}


def channels(value: Value) -> dict[str, Any]:
    """The ``channels: first`` option, for a blob that has spatial axes."""
    return {"channels": "first"} if value.ndim > 2 else {}


def one_or_each(sizes: Sequence[int]) -> int | list[int]:
    """Per-axis sizes as a job writes them: one number if they are all equal, or else a list."""
    return sizes[0] if len(set(sizes)) == 1 else list(sizes)

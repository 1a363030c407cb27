"""Writing one phase's entries, and following the shapes that some of their options depend on."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import jax.numpy as jnp
import pydantic

from singax.base.errors import InputError
from singax.graph import Node
from singax.graph.shapes import ShapeInference, Signature
from singax.importers.protobuf.fields import with_type
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest, Shape, table
from singax.importers.singa.params import ParamTranslator
from singax.job.document import Table
from singax.job.sections.net import ENTRY_KEYS
from singax.layers import LAYERS
from singax.layers.layer import Spec


@dataclass(frozen=True)
class Value:
    """What a SINGA layer gives to those that list it as a source.

    Attributes:
        edge: Its name in our net.
        shape: One row; None after a mistake.
        steps: If above 1, it stands for so many unrolled copies, and its first axis counts them.
        label: The labels that an input layer gives beside its values.
    """

    edge: str
    shape: Shape | None
    steps: int = 1
    label: "Value | None" = None

    @property
    def time_axes(self) -> int:
        return int(self.steps > 1)


@dataclass(frozen=True)
class NetContext:
    """What the phases of a net have in common.

    Attributes:
        names: All that are taken by its layers and data fields.
        early: The file is in one of the dialects before SINGA 0.1's.
        contrastive: It is trained by contrastive divergence.
        vocabulary: The number of different tokens, where the data tells.
    """

    request: ImportRequest
    params: ParamTranslator
    names: Collection[str]
    early_dialect: bool
    contrastive: bool
    vocabulary: int | None
    inference: ShapeInference


class LayerContext:
    """The entries of one phase. ``layer`` is the one being translated."""

    def __init__(self, shared: NetContext, layer: Message) -> None:
        self.shared, self.request = shared, shared.request
        self.layer = layer
        self.entries: dict[str, Table] = {}

    def add(self, options: Table, *sources: Value, images: bool = False) -> Value:
        """The entry that is the layer itself, with its params. It has the copies of its first source."""
        name = self.layer.name
        found = self._put(name, options, sources, images)
        shapes = {k: p.shape for k, p in found.parameters.items()} if found else {}
        if params := self.shared.params.settings(self.layer, shapes):
            self.entries[name].put("params", params, params.position)
        return Value(name, _row(found), sources[0].steps)

    def helper(self, name: str, kind: str, *sources: Value, **options: object) -> Value:
        """An entry for what SINGA does within a layer."""
        while name in self.shared.names:
            name += "_"
        found = self._put(name, self.options(kind, **options), sources, False)
        return Value(name, _row(found), sources[0].steps)

    def options(self, kind: str, **options: object) -> Table:
        return with_type(kind, table(self.layer.position, **options))

    def flat(self, x: Value) -> Value:
        """``x`` with one axis of features, in each copy."""
        if x.shape is None or len(x.shape) == 1 + x.time_axes:
            return x
        name = f"{_stem(x)}_flat"
        if x.time_axes:
            return self.helper(name, "reshape", x, shape=[0, -1])
        return self.helper(name, "flatten", x)

    def last(self, x: Value) -> Value:
        """The last of the unrolled copies."""
        return replace(self.helper(f"{_stem(x)}_last", "last", x), steps=1)

    def repeated(self, x: Value, steps: int) -> Value:
        """``x`` as a sequence, which is the same at each step."""
        once = self.helper(f"{_stem(x)}_step", "reshape", x, shape=[1, *(x.shape or ())])
        if steps == 1:
            return once
        tiled = self.helper(f"{_stem(x)}_{steps}_steps", "tile", once, repeats=steps, axis=1)
        return replace(tiled, steps=steps)

    def _put(
        self, name: str, options: Table, sources: tuple[Value, ...], images: bool
    ) -> Signature | None:
        entry = table(self.layer.position, name=name)
        entry.update(options, name=name)
        entry.positions.update(options.positions)
        entry.put("from", [x.edge for x in sources], self.layer.at("srclayers"))
        if images:
            entry["channels"] = "first"
        self.entries[name] = entry
        specs = tuple(Spec((2, *x.shape), jnp.float32) for x in sources if x.shape is not None)
        try:
            layer = LAYERS.parse({k: v for k, v in options.items() if k not in ENTRY_KEYS})
            node = Node(name, layer, entry["from"], channels=entry.get("channels", "last"))
            fewest, most = layer.arity
            if node.measures or not fewest <= len(specs) == len(sources) <= (most or len(specs)):
                return None
            return self.shared.inference.signature(node, specs, "test")
        except (InputError, pydantic.ValidationError):
            return None  # loading the job says what is wrong, at the same line


def _row(found: Signature | None) -> Shape | None:
    return tuple(found.outputs[0].shape[1:]) if found else None


def _stem(x: Value) -> str:
    return x.edge.replace(":", "_")

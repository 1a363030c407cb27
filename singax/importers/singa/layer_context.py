"""`LayerContext`, through which a rule emits the job entries for a SINGA layer."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import jax.numpy as jnp

from singax.base.errors import InputError
from singax.graph.shapes import Signature
from singax.importers.builder import NetBuilder, table, with_type
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest, Shape
from singax.importers.singa.params import ParamTranslator
from singax.job.document import Table
from singax.layers.layer import Spec

_ANY_BATCH = 2


@dataclass(frozen=True)
class Value:
    """The output of a SINGA layer, as seen by the layers that list it in ``srclayers``.

    Attributes:
        edge: Its name in the translated net.
        shape: The shape of one example; None after a mistake.
        steps: If above 1, it stands for so many unrolled copies, and its first axis counts them.
        label: The labels that an input layer gives beside its values.
    """

    edge: str
    shape: Shape | None
    steps: int = 1
    label: "Value | None" = None

    @property
    def time_axes(self) -> int:
        return 1 if self.steps > 1 else 0


@dataclass(frozen=True)
class NetContext:
    """What the translation of every layer of a SINGA net needs, in every phase.

    Attributes:
        early_dialect: The file is in one of the dialects before SINGA 0.1's.
        contrastive: The net is trained by contrastive divergence.
        vocabulary: The number of different tokens, where the data tells.
    """

    request: ImportRequest
    builder: NetBuilder
    params: ParamTranslator
    early_dialect: bool
    contrastive: bool
    vocabulary: int | None


class LayerContext:
    """One SINGA layer while its rule translates it, with the means to emit job entries for it."""

    def __init__(self, net: NetContext, layer: Message) -> None:
        self.net, self.layer = net, layer
        self.request, self.builder = net.request, net.builder

    def add(self, options: Table, *sources: Value, images: bool = False) -> Value:
        """Emit the layer's own entry, with its name and its params, and return its output.

        Args:
            sources: The inputs. The output is unrolled as the first of them is.
            images: Whether the layer takes channel-first images.
        """
        name = self.layer.name
        signature = self._emit(name, options, sources, images=images)
        shapes = {k: p.shape for k, p in signature.parameters.items()} if signature else {}
        if params := self.net.params.settings(self.layer, shapes):
            self.builder.entries[name].put("params", params, params.position)
        return Value(name, _example_shape(signature), sources[0].steps)

    def add_extra(self, stem: str, kind: str, *sources: Value, **options: object) -> Value:
        """Emit an entry for a step that SINGA takes inside a layer, such as flattening its input."""
        name = self.builder.reusable_name(stem)
        signature = self._emit(name, self.options(kind, **options), sources)
        return Value(name, _example_shape(signature), sources[0].steps)

    def options(self, kind: str, **options: object) -> Table:
        """The options ``{type: kind, ...}`` of an entry, at the layer's line."""
        return with_type(kind, table(self.layer.position, **options))

    def flat(self, x: Value) -> Value:
        """Flatten ``x`` to one feature axis, in each unrolled step, unless it is flat already."""
        if x.shape is None or len(x.shape) == 1 + x.time_axes:
            return x
        name = f"{_stem(x)}_flat"
        if x.time_axes:
            return self.add_extra(name, "reshape", x, shape=[0, -1])
        return self.add_extra(name, "flatten", x)

    def last(self, x: Value) -> Value:
        """Emit an entry that takes the last step of the unrolled ``x``."""
        return replace(self.add_extra(f"{_stem(x)}_last", "last", x), steps=1)

    def repeated(self, x: Value, steps: int) -> Value:
        """Emit entries that repeat ``x`` as a sequence of ``steps`` equal steps."""
        once = self.add_extra(f"{_stem(x)}_step", "reshape", x, shape=[1, *(x.shape or ())])
        if steps == 1:
            return once
        tiled = self.add_extra(f"{_stem(x)}_{steps}_steps", "tile", once, repeats=steps, axis=1)
        return replace(tiled, steps=steps)

    def _emit(
        self, name: str, options: Table, sources: Sequence[Value], *, images: bool = False
    ) -> Signature | None:
        """Add an entry and infer its shapes. Returns None for a loss or metric, or after a mistake."""
        entry = self.builder.add(name, options, [x.edge for x in sources], self.layer.position)
        entry.positions["from"] = self.layer.at("srclayers")
        if images:
            entry["channels"] = "first"
        specs = [Spec((_ANY_BATCH, *x.shape), jnp.float32) for x in sources if x.shape is not None]
        if len(specs) < len(sources):
            return None
        try:
            emitted = self.builder.infer(entry, specs, "test")
        except InputError:
            return None  # loading the job reports the mistake, at the same line
        return None if emitted.node.measures else emitted.signature


def _example_shape(signature: Signature | None) -> Shape | None:
    return tuple(signature.outputs[0].shape[1:]) if signature else None


def _stem(x: Value) -> str:
    return x.edge.replace(":", "_")

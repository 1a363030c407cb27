"""One variant of a net, layer by layer: from blobs that are overwritten to edges that are not."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from singax.base.errors import InputError, Problems, suggest
from singax.graph.node import producer
from singax.graph.shapes import ShapeInference
from singax.importers.caffe.layer_context import EmittedNode, LayerContext, UnknownShape, Value
from singax.importers.caffe.mapped_layers import find_rule
from singax.importers.caffe.params import ParamTranslator
from singax.importers.caffe.prototxt import is_data
from singax.importers.caffe.rules import Rule
from singax.importers.caffe.unused_fields import check_unused_fields
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest, Shape
from singax.layers.layer import Phase


@dataclass(frozen=True)
class PhaseNet:
    """The layers of one phase, and the shape of each data top with its batch, if that is known.

    Inputs that differ in their first size have no rows in common. Then the data is ``whole``: its
    batch is one row, which holds Caffe's whole blob.
    """

    layers: Sequence[Message]
    shapes: Mapping[str, Shape] | None
    single_row: bool = False


class NetTranslator:
    """Translates the layers of a variant in their order.

    Attributes:
        pieces: The entries so far.
        names: Caffe's layer name for each piece that keeps blobs under another name.
        fields: The data tops.
    """

    def __init__(
        self,
        phase: Phase,
        request: ImportRequest,
        infer: ShapeInference,
        reserved: Collection[str],
        params: ParamTranslator,
        problems: Problems,
    ) -> None:
        """``reserved`` are the names that the file uses, which no made-up name may take."""
        self.nodes: list[EmittedNode] = []
        self.names: dict[str, str] = {}
        self.fields: dict[str, Value] = {}
        self._phase, self._reading, self._infer, self._problems = phase, request, infer, problems
        self._reserved, self._taken = reserved, set[str]()
        self._blobs: dict[str, Value] = {}
        self._results: set[str] = set()
        self._params = params

    def run(self, phase_net: PhaseNet) -> None:
        layers, shapes = phase_net.layers, phase_net.shapes
        read = {name for layer in layers for name in layer.bottom}
        for layer in layers:
            if is_data(layer, self._reading):
                self.fields |= {top: Value(top, (shapes or {}).get(top)) for top in layer.top}
        self._taken |= self.fields.keys()
        for layer in layers:
            if is_data(layer, self._reading):
                self._blobs |= {top: self.fields[top] for top in layer.top}
                if phase_net.single_row and shapes:
                    self._blobs |= {
                        top: self._unpacked(layer, top) for top in layer.top if top in read
                    }
                continue
            subject, tops = f'layer "{layer.name}" ({layer.type})', None
            with self._problems.gather(layer.at("type"), subject):
                tops = self._layer(layer)
            self._blobs |= {top: Value(top) for top in layer.top}
            self._blobs |= zip(layer.top, tops or (), strict=False)
        self._add_aliases()

    def _context(self, layer: Message, kind: str, name: str) -> LayerContext:
        field = next(iter(self.fields.values()), Value(""))
        return LayerContext(
            layer, kind, name, (), self._phase, self._reading, self._infer, self._fresh_name, field
        )

    def _unpacked(self, layer: Message, top: str) -> Value:
        ctx, row = (
            self._context(layer, layer.type, self._fresh_name(f"{top}_blob")),
            self.fields[top],
        )
        (blob,) = ctx.add("reshape", row, shape=list(row.shape[1:]), whole_batch=True)
        self.nodes += ctx.nodes
        return blob

    def _layer(self, layer: Message) -> Sequence[Value] | None:
        kind, rule = find_rule(layer, self._reading)
        ctx = self._context(layer, kind, self._name(layer, rule))
        tops = None
        try:
            ctx.bottoms = self._bottoms(ctx, rule)
            tops = self._translate(ctx, rule)
        except UnknownShape:
            pass
        finally:
            check_unused_fields(ctx, rule, self._problems, translated=tops is not None)
        return tops

    def _translate(self, ctx: LayerContext, rule: Rule) -> Sequence[Value]:
        tops = rule.translate(ctx)
        if len(tops) < len(ctx.layer.top):
            raise InputError(f"it has {len(ctx.layer.top)} tops, and {ctx.kind} gives {len(tops)}")
        self._params.add(ctx)
        for emitted in ctx.nodes:
            keeps = emitted.signature.parameters or emitted.signature.state
            if keeps and not emitted.node.share and emitted.node.name != ctx.layer.name:
                self._record_name(ctx, emitted)
        for top, value, weight in zip(ctx.layer.top, tops, ctx.layer.loss_weight, strict=False):
            if weight and value.known is not None:
                _add_loss(ctx, self._fresh_name(f"{top}_loss"), value, weight)
        self._results |= {emitted.node.name for emitted in ctx.nodes if emitted.node.measures}
        self.nodes += ctx.nodes
        return tops

    def _record_name(self, ctx: LayerContext, emitted: EmittedNode) -> None:
        name = ctx.layer.name
        holders = (p for p in self.nodes if p.signature.parameters or p.signature.state)
        if any(self.names.get(p.node.name, p.node.name) == name for p in holders):
            ctx.note(f'a layer above has its name, so its weights go by "{emitted.node.name}"')
        elif name:
            self.names[emitted.node.name] = name

    def _bottoms(self, ctx: LayerContext, rule: Rule) -> list[Value]:
        layer = ctx.layer
        _check_counts(layer, rule)
        values = []
        for index, name in enumerate(layer.bottom):
            if name not in self._blobs:
                cause = f'{ctx.subject}: it reads "{name}", which no layer above it gives'
                raise InputError(cause, layer.at("bottom", index), hint=suggest(name, self._blobs))
            values.append(self._blobs[name])
            if values[-1].edge in self._results and ctx.kind != "Silence":
                cause = f'it reads "{name}", the result of a loss or metric, which is not supported'
                raise InputError(cause, hint="loss_weight weighs a loss")
        for index, passes in enumerate(layer.propagate_down):
            value = values[index]
            if not passes and value.known is not None and value.edge not in self.fields:
                (values[index],) = ctx.add("stop_gradient", value, role="stop")
        return values

    def _name(self, layer: Message, rule: Rule) -> str:
        """A result goes by its top, as in Caffe's log, and any other layer by its name."""
        choices = [*layer.top[: rule.is_metric], layer.name, *layer.top, layer.type.lower()]
        wanted = next(name for name in choices if name.strip())
        if producer(wanted) != wanted or wanted.partition("/")[0] in self.fields:
            # Here `a:1` is an output of a, and `a` would mean the last of the layers `a/...`.
            return self._fresh_name(re.sub("[:/]", "_", wanted))
        if wanted in self._taken:
            return self._fresh_name(wanted)
        self._taken.add(wanted)
        return wanted

    def _fresh_name(self, stem: str) -> str:
        name, number = stem, 1
        while name in self._taken or name in self._reserved:
            number += 1
            name = f"{stem}_{number}"
        self._taken.add(name)
        return name

    def _add_aliases(self) -> None:
        """Each blob's name goes to the entry that gives its final value."""
        entries = {emitted.node.name: emitted.entry for emitted in self.nodes}
        for blob, value in self._blobs.items():
            name = producer(value.edge)
            if value.edge != blob and name in entries and not {name, blob} & self._results:
                index = int(value.edge[len(name) + 1 :] or 0)
                aliases = entries[name].setdefault("alias", [])
                aliases += [None] * (index + 1 - len(aliases))
                aliases[index] = blob


def _check_counts(layer: Message, rule: Rule) -> None:
    for what, (fewest, most) in {"bottom": rule.bottoms, "top": rule.tops}.items():
        count = len(layer[what])
        if count < fewest or (most is not None and count > most):
            wanted = f"{fewest}" + {fewest: "", None: " or more"}.get(most, f" to {most}")
            raise InputError(f"it takes {wanted} {what}(s), not {count}")
    for setting, what in {"loss_weight": "top", "propagate_down": "bottom"}.items():
        if len(layer[setting]) not in (0, len(layer[what]) or rule.is_metric):
            raise InputError(
                f"it has {len(layer[setting])} {setting} for {len(layer[what])} {what}(s)"
            )


def _add_loss(ctx: LayerContext, name: str, value: Value, weight: float) -> None:
    """Caffe adds the weighted sum of all values of any top to the objective."""
    rows = (*value.shape, 1)[0]
    ctx.name = name
    ctx.add("mean_loss", value, average_over="rows", scale=rows, weight=weight)

"""Translating one phase of a Caffe net, whose blobs can be overwritten, to immutable graph edges."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from singax.base.errors import InputError, Problems, suggest
from singax.graph.node import producer
from singax.importers.builder import EmittedNode, NetBuilder
from singax.importers.caffe.layer_context import LayerContext, UnknownShape, Value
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
    """The layers that a Caffe net has in one phase, and the shapes of its data.

    Attributes:
        shapes: The shape of each data top with its batch axis; None after a mistake in the data.
        single_row: The inputs share no batch size, so a batch is one example that holds each blob.
    """

    layers: Sequence[Message]
    shapes: Mapping[str, Shape] | None
    single_row: bool = False


class NetTranslator:
    """Translates the layers of one phase of a Caffe net, in the order of the file.

    Args:
        phases: The phases that the result serves. The layers act as in the last of them.

    Attributes:
        nodes: The nodes emitted so far.
    """

    def __init__(
        self,
        phases: Sequence[Phase],
        request: ImportRequest,
        builder: NetBuilder,
        params: ParamTranslator,
        problems: Problems,
    ) -> None:
        self.nodes: list[EmittedNode] = []
        self._phases, self._request, self._builder = phases, request, builder
        self._params, self._problems = params, problems
        self._fields: dict[str, Value] = {}
        self._blobs: dict[str, Value] = {}
        self._metrics: set[str] = set()
        self._weight_names: set[str] = set()

    def run(self, net: PhaseNet) -> None:
        """Translate every layer. One with a mistake is reported, and its tops get unknown shapes."""
        bottoms = {name for layer in net.layers for name in layer.bottom}
        tops = [top for layer in net.layers if is_data(layer, self._request) for top in layer.top]
        self._fields = {top: Value(top, (net.shapes or {}).get(top)) for top in tops}
        self._builder.begin_phases(self._phases, self._fields)
        for layer in net.layers:
            if is_data(layer, self._request):
                for top in layer.top:
                    unpack = net.single_row and net.shapes and top in bottoms
                    self._blobs[top] = self._unpack_row(layer, top) if unpack else self._fields[top]
                continue
            values = None
            with self._problems.gather(layer.at("type"), f'layer "{layer.name}" ({layer.type})'):
                values = self._translate_layer(layer)
            self._blobs |= {top: Value(top) for top in layer.top}
            self._blobs |= zip(layer.top, values or (), strict=False)
        self._add_aliases()

    def _context(self, layer: Message, kind: str, name: str) -> LayerContext:
        field = next(iter(self._fields.values()), Value(""))
        phase = self._phases[-1]
        return LayerContext(layer, kind, name, phase, self._request, self._builder, field)

    def _unpack_row(self, layer: Message, top: str) -> Value:
        """Reshape a batch of one example, ``[1, *blob]``, to the blob that the Caffe net reads."""
        ctx = self._context(layer, layer.type, self._builder.unique_name(f"{top}_blob"))
        row = self._fields[top]
        (blob,) = ctx.add("reshape", row, shape=list(row.shape[1:]), whole_batch=True)
        self.nodes += ctx.nodes
        return blob

    def _translate_layer(self, layer: Message) -> Sequence[Value] | None:
        """Translate a computing layer. Returns its tops, or None if a bottom's shape is unknown."""
        kind, rule = find_rule(layer, self._request)
        ctx = self._context(layer, kind, self._name(layer, rule))
        tops = None
        try:
            ctx.bottoms = self._bottoms(ctx, rule)
            tops = self._apply_rule(ctx, rule)
        except UnknownShape:
            pass
        finally:
            check_unused_fields(ctx, rule, self._problems, translated=tops is not None)
        return tops

    def _apply_rule(self, ctx: LayerContext, rule: Rule) -> Sequence[Value]:
        tops = rule.translate(ctx)
        if len(tops) < len(ctx.layer.top):
            raise InputError(f"it has {len(ctx.layer.top)} tops, and {ctx.kind} gives {len(tops)}")
        self._params.add(ctx)
        self._record_origin(ctx)
        for top, value, weight in zip(ctx.layer.top, tops, ctx.layer.loss_weight, strict=False):
            if weight and value.known_shape is not None:
                _add_loss(ctx, self._builder.unique_name(f"{top}_loss"), value, weight)
        self._metrics |= {emitted.name for emitted in ctx.nodes if emitted.node.measures}
        self.nodes += ctx.nodes
        return tops

    def _record_origin(self, ctx: LayerContext) -> None:
        """Record the name and the layout under which a ``.caffemodel`` has this layer's blobs."""
        caffe_name, claimed = ctx.layer.name, set()
        for emitted in ctx.nodes:
            if not emitted.has_weights:
                continue
            stored_as = emitted.name
            if ctx.transposed:
                self._builder.record_transposed(emitted.name)
            if emitted.name != caffe_name and not emitted.node.share:
                if caffe_name in self._weight_names:
                    ctx.note(f'a layer above has its name, so its weights go by "{emitted.name}"')
                elif caffe_name:
                    stored_as = caffe_name
                    self._builder.record_name(emitted.name, caffe_name)
            claimed.add(stored_as)
        self._weight_names |= claimed

    def _bottoms(self, ctx: LayerContext, rule: Rule) -> list[Value]:
        """Look up a layer's bottoms, with a ``stop_gradient`` where ``propagate_down`` is false."""
        layer = ctx.layer
        _check_counts(layer, rule)
        values = []
        for index, name in enumerate(layer.bottom):
            if name not in self._blobs:
                cause = f'{ctx.subject}: it reads "{name}", which no layer above it gives'
                raise InputError(cause, layer.at("bottom", index), hint=suggest(name, self._blobs))
            values.append(self._blobs[name])
            if values[-1].edge in self._metrics and ctx.kind != "Silence":
                cause = f'it reads "{name}", the result of a loss or metric, which is not supported'
                raise InputError(cause, hint="loss_weight weighs a loss")
        for index, propagates in enumerate(layer.propagate_down):
            value = values[index]
            if not propagates and value.known_shape is not None and value.edge not in self._fields:
                (values[index],) = ctx.add("stop_gradient", value, role="stop")
        return values

    def _name(self, layer: Message, rule: Rule) -> str:
        """Name a layer's entry: a loss or metric by its top, as Caffe's log does, others by name."""
        choices = [layer.name, *layer.top, layer.type.lower()]
        if rule.is_metric:
            choices = [*layer.top[:1], *choices]
        return self._builder.layer_name(next(name for name in choices if name.strip()))

    def _add_aliases(self) -> None:
        """Make each blob's name an alias of the entry that gives its final value."""
        entries = {emitted.name: emitted.entry for emitted in self.nodes}
        for blob, value in self._blobs.items():
            name = producer(value.edge)
            if value.edge != blob and name in entries and not {name, blob} & self._metrics:
                index = int(value.edge[len(name) + 1 :] or 0)
                aliases = entries[name].setdefault("alias", [])
                aliases += [None] * (index + 1 - len(aliases))
                aliases[index] = blob


def _check_counts(layer: Message, rule: Rule) -> None:
    """Check a layer's number of bottoms and tops, and of the settings given for each."""
    for what, (fewest, most) in {"bottom": rule.bottoms, "top": rule.tops}.items():
        count = len(layer[what])
        if count < fewest or (most is not None and count > most):
            wanted = str(fewest)
            if most is None:
                wanted += " or more"
            elif most != fewest:
                wanted += f" to {most}"
            raise InputError(f"it takes {wanted} {what}(s), not {count}")
    for setting, what in {"loss_weight": "top", "propagate_down": "bottom"}.items():
        # A loss that names no top still has one, which Caffe adds.
        expected = max(len(layer[what]), 1) if rule.is_metric else len(layer[what])
        if len(layer[setting]) not in (0, expected):
            raise InputError(
                f"it has {len(layer[setting])} {setting} for {len(layer[what])} {what}(s)"
            )


def _add_loss(ctx: LayerContext, name: str, value: Value, weight: float) -> None:
    """Emit the loss for a ``loss_weight`` on an ordinary top: the weighted sum of its values."""
    rows = value.shape[0] if value.shape else 1
    ctx.name = name
    ctx.add("mean_loss", value, average_over="rows", scale=rows, weight=weight)

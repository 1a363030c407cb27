"""Translating a SINGA ``neuralnet`` to a job's ``net``: connections, unrolling and placement."""

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from singax.base.errors import InputError, Problems, suggest
from singax.base.position import Position
from singax.graph.node import edge
from singax.importers.layer_map import parse_target
from singax.importers.protobuf.fields import note_ignored
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest
from singax.importers.singa.layer_context import LayerContext, NetContext, Value
from singax.importers.singa.layer_types import INPUTS, KINDS, LABELLED, kind_of, subject
from singax.importers.singa.layers import TRANSLATORS
from singax.importers.singa.schema import read_enum
from singax.job.document import Table
from singax.layers import LAYERS
from singax.layers.layer import Phase

_PARTITIONS = {0: "data", 1: "model", -1: "none"}
_CONNECTIONS = {name: name for name in ("kUnrollOneToOne", "kUnrollOneToAll", "kUnrollFirstToLast")}
_TOKEN_READERS = ("one_hot", "embed")


def translate_net(
    net: Message,
    phase_layers: Mapping[Phase, Sequence[Message]],
    inputs: Mapping[Phase, Mapping[str, Value]],
    fields: Sequence[str],
    context: NetContext,
    problems: Problems,
) -> list[Table]:
    """Translate each phase of a SINGA net, and merge them into job entries in the file's order.

    Args:
        inputs: For each phase, the output of each input layer by the layer's name.
        fields: The data fields that those outputs refer to.
    """
    for phase, layers in phase_layers.items():
        context.builder.begin_phases([phase], fields)
        computing = [layer for layer in layers if kind_of(layer) not in INPUTS]
        _PhaseTranslator(net, computing, inputs[phase], context, problems).run()
    return sorted((merged.entry for merged in context.builder.merge_phases()), key=_line)


def _line(entry: Table) -> int:
    return (entry.position and entry.position.line) or 0


class _PhaseTranslator:
    """Translates the computing layers of one phase of a SINGA net into the builder."""

    def __init__(
        self,
        net: Message,
        layers: Sequence[Message],
        inputs: Mapping[str, Value],
        context: NetContext,
        problems: Problems,
    ) -> None:
        self._net, self._context, self._problems = net, context, problems
        self._layers = {layer.name: layer for layer in layers}
        self._values: dict[str, Value | None] = dict(inputs)
        self._builder = context.builder
        self._readers: dict[str, list[tuple[str, int]]] = {}
        for layer in layers:
            for index, name in enumerate(layer.srclayers):
                self._readers.setdefault(name, []).append((layer.name, index))

    def run(self) -> None:
        for layer in self._topological_order():
            before = len(self._problems.found)
            steps = layer.unroll_len if layer.has("unroll_len") else self._net.unroll_len
            # A placeholder, so that after a mistake the layers that read this one are still checked.
            self._values[layer.name] = Value(layer.name, None, steps)
            with self._problems.gather(layer.position, subject(layer)):
                self._values[layer.name] = self._translate_layer(layer, steps)
            if len(self._problems.found) > before:
                layer.skip()

    def _topological_order(self) -> list[Message]:
        sources = {k: set(layer.srclayers) - {k} for k, layer in self._layers.items()}
        try:
            order = list(graphlib.TopologicalSorter(sources).static_order())
        except graphlib.CycleError as error:
            cycle, first = error.args[1], self._layers[error.args[1][0]]
            message = f"{subject(first)}: it is part of a cycle"
            hint = "of recurrent connections, only that within kGRU is supported"
            self._problems.add(message, first.position, detail=" -> ".join(cycle[:20]), hint=hint)
            for layer in self._layers.values():
                layer.skip()
            return []
        return [self._layers[name] for name in order if name in self._layers]

    def _translate_layer(self, layer: Message, steps: int) -> Value | None:
        ctx, kind, request = (
            LayerContext(self._context, layer),
            kind_of(layer),
            self._context.request,
        )
        before = len(self._builder.entries)
        mapped = _mapped_options(layer, request)
        if mapped is None and kind is None:
            raise _unsupported_error(layer)
        if steps < 1:
            raise InputError("unroll_len should be 1 or more")
        note_ignored(layer, ["share_src_blobs"], request, "XLA decides what shares memory")
        sources = self._sources(ctx, steps)
        if mapped is not None:
            if layer.pop("param"):
                request.note(
                    f"{subject(layer)} is mapped, so its params are ignored", layer.position
                )
            layer.skip()
            result: Value | None = ctx.add(mapped, *sources)
        else:
            translate, count = TRANSLATORS[str(kind)]
            if count not in (None, len(sources)):
                raise InputError(f"it takes {count} of srclayers, not {len(sources)}")
            if kind == "slice" and not layer.slice_conf.has("num_slices"):
                parts = max(len(self._readers.get(layer.name, ())), 1)
                layer.child("slice_conf").put("num_slices", parts, layer.position)
            result = translate(ctx, layer, *sources)
        self._add_placement(layer, list(self._builder.entries.values())[before:])
        return result

    def _sources(self, ctx: LayerContext, steps: int) -> list[Value]:
        """The inputs of the layer being translated, each unrolled to its number of ``steps``."""
        layer, kind, sources = ctx.layer, kind_of(ctx.layer), []
        layer.skip("unroll_conn_type", "shift")
        for index, name in enumerate(layer.srclayers):
            shift = layer.shift[index] if index < len(layer.shift) else 0
            if name == layer.name and kind == "gru" and shift == 1:
                continue
            if shift or name == layer.name:
                hint = "of connections between steps, only that within kGRU is supported"
                raise InputError(f'it reads another step of "{name}"', hint=hint)
            value = self._source(layer, index)
            if kind in LABELLED and index > 0:
                value = value.label or value
            sources.append(self._unrolled_source(ctx, index, value, steps))
        if not sources:
            raise InputError("it has no srclayers", hint="--data gives a net its input")
        return sources

    def _source(self, layer: Message, index: int) -> Value:
        """Look up the output of one of a layer's ``srclayers``."""
        name, at = layer.srclayers[index], layer.at("srclayers", index)
        name = f"{name}/{layer.datablob}" if f"{name}/{layer.datablob}" in self._values else name
        if name not in self._values:
            message = f'{subject(layer)}: there is no layer "{name}" in a phase that it is in'
            raise InputError(message, at, hint=suggest(name, [*self._values, *self._layers]))
        if (value := self._values[name]) is None:
            raise InputError(f'{subject(layer)}: "{name}" gives nothing that can be read', at)
        if not value.edge and not (kind_of(layer) in LABELLED and index):
            cause = f'{subject(layer)}: it reads "{name}" from before its preprocessing'
            raise InputError(cause, at, hint="read the layer that does the preprocessing")
        if (entry := self._builder.entries.get(name)) and entry["type"] == "split":
            # A slice gives its parts to its readers in their order.
            return replace(value, edge=edge(name, self._readers[name].index((layer.name, index))))
        return value

    def _unrolled_source(self, ctx: LayerContext, index: int, x: Value, steps: int) -> Value:
        """Connect a source to the ``steps`` unrolled copies of a layer, which become a sequence."""
        layer, how = ctx.layer, "kUnrollOneToOne"
        if index < len(layer.unroll_conn_type):
            how = read_enum(layer, "unroll_conn_type", _CONNECTIONS, index)
        in_step = how == "kUnrollOneToOne" or steps == 1 or kind_of(layer) in _TOKEN_READERS
        if x.steps == steps and in_step:
            return x
        if steps == 1 and how == "kUnrollFirstToLast":
            return ctx.last(x)
        if x.steps == 1 and how == "kUnrollOneToAll":
            return ctx.repeated(x, steps)
        raise InputError(
            f'{how} from the {x.steps} copies of "{layer.srclayers[index]}" to its own {steps} '
            "is not supported",
            hint="copies connect one to one, one to all copies, or the last to a single layer",
        )

    def _add_placement(self, layer: Message, entries: list[Table]) -> None:
        """Add a layer's ``partition`` and pipeline ``stage`` to the entries that it became.

        Under contrastive divergence, a layer with params is also frozen unless it is the RBM.
        """
        holder = layer if layer.has("partition_dim") else self._net
        if (partition := _PARTITIONS.get(holder.partition_dim)) is None:
            raise InputError("partition_dim should be 0, 1 or -1", holder.at("partition_dim"))
        location, at = layer.location, holder.at("partition_dim")
        for entry in entries:
            own = entry["name"] == layer.name and not entry["type"].endswith(("_loss", "accuracy"))
            if own and (holder is layer or partition != "data"):
                entry.put("partition", partition, at)
            if layer.has("location"):
                entry.put("stage", location, layer.at("location"))
            if self._context.contrastive and own and layer.param and entry["type"] != "rbm":
                entry["frozen"] = True


def _mapped_options(layer: Message, request: ImportRequest) -> Table | None:
    """The type and options that ``--map-layer`` puts in the place of a layer, if it names it."""
    mapping = request.layer_map.find((layer.name, layer.user_type, layer.type))
    if mapping is None:
        return None
    key, target = mapping
    origin = f"--map-layer {key}={target}"
    options, layer_class = parse_target(target, origin)
    if layer_class is None:
        kind = options.get("type")
        hint = f"{suggest(str(kind), LAYERS)} (--plugin FILE registers your own)"
        raise InputError(f'unknown layer type "{kind}"', Position(origin), hint=hint)
    return options


def _unsupported_error(layer: Message) -> InputError:
    """The error for a SINGA layer that has no rule, with a hint at how to go on."""
    if layer.type.lower() == "krnndummy":
        hint = "train or convert the training job, and sample with `singax generate`"
        return InputError("feeding the output back is not supported", hint=hint)
    mapping = f"--map-layer {layer.user_type or layer.name}=TYPE"
    hint = f"map it to one of our layers with {mapping}, or cut it off with --until"
    if not layer.srclayers:
        hint = "give other data with --data"
    if layer.type.lower() == "kuserlayer":
        return InputError("it is the user's own C++ code", hint=hint)
    near = suggest(layer.type, KINDS) or ""
    return InputError("unknown type", hint=near if near.startswith("did you") else hint)

"""A SINGA ``neuralnet`` as a job's ``net``: its phases, connections, unrolling and placement."""

import graphlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from singax.base.errors import InputError, Problems, suggest
from singax.graph.node import edge
from singax.importers.protobuf.fields import note_ignored
from singax.importers.protobuf.message import Message
from singax.importers.singa.layer_context import LayerContext, NetContext, Value
from singax.importers.singa.layer_types import INPUTS, LABELLED, kind_of, subject
from singax.importers.singa.layers import TRANSLATORS
from singax.importers.singa.mapping import mapped_layer, unsupported
from singax.importers.singa.schema import read_enum
from singax.job.document import Table
from singax.layers.layer import PHASES, Phase

_PARTITIONS = {0: "data", 1: "model", -1: "none"}
_CONNECTIONS = {name: name for name in ("kUnrollOneToOne", "kUnrollOneToAll", "kUnrollFirstToLast")}
_TOKEN_READERS = ("one_hot", "embed")


def translate_net(
    net: Message,
    phase_layers: Mapping[Phase, Sequence[Message]],
    inputs: Mapping[Phase, Mapping[str, Value]],
    shared: NetContext,
    problems: Problems,
) -> list[Table]:
    """The entries, from each phase's layers and from what the input layers give, by their names."""
    entries: dict[str, list[tuple[Table, list[Phase]]]] = {}
    for phase, layers in phase_layers.items():
        computing = [layer for layer in layers if kind_of(layer) not in INPUTS]
        translator = _PhaseTranslator(net, computing, inputs[phase], shared, problems)
        for name, entry in translator.entries().items():
            namesakes = entries.setdefault(name, [])
            if not any(entry == other for other, _ in namesakes):
                namesakes.append((entry, []))
            next(phases for other, phases in namesakes if other == entry).append(phase)
    merged = [pair for namesakes in entries.values() for pair in namesakes]
    for entry, phases in merged:
        if len(phases) < len(PHASES):
            entry["phases"] = [phase for phase in PHASES if phase in phases]
    return sorted((entry for entry, _ in merged), key=_line)


def _line(entry: Table) -> int:
    return (entry.position and entry.position.line) or 0


class _PhaseTranslator:
    """The layers of one phase."""

    def __init__(
        self,
        net: Message,
        layers: Sequence[Message],
        inputs: Mapping[str, Value],
        shared: NetContext,
        problems: Problems,
    ) -> None:
        self._net, self._shared, self._problems = net, shared, problems
        self._layers = {layer.name: layer for layer in layers}
        self._values: dict[str, Value | None] = dict(inputs)
        self._builder = LayerContext(shared, net)
        self._readers: dict[str, list[tuple[str, int]]] = {}
        for layer in layers:
            for index, name in enumerate(layer.srclayers):
                self._readers.setdefault(name, []).append((layer.name, index))

    def entries(self) -> dict[str, Table]:
        for layer in self._topological_order():
            before = len(self._problems.found)
            steps = layer.unroll_len if layer.has("unroll_len") else self._net.unroll_len
            # After a mistake, its readers are still checked.
            self._values[layer.name] = Value(layer.name, None, steps)
            with self._problems.gather(layer.position, subject(layer)):
                self._values[layer.name] = self._translate_layer(layer, steps)
            if len(self._problems.found) > before:
                layer.skip()
        return self._builder.entries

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
        net, kind, request = self._builder, kind_of(layer), self._shared.request
        net.layer, before = layer, len(net.entries)
        mapped = mapped_layer(layer, request)
        if mapped is None and kind is None:
            raise unsupported(layer)
        if steps < 1:
            raise InputError("unroll_len should be 1 or more")
        note_ignored(layer, ["share_src_blobs"], request, "XLA decides what shares memory")
        sources = self._sources(layer, steps)
        if mapped is not None:
            if layer.pop("param"):
                request.note(f"{subject(layer)} is mapped, so its params are ours", layer.position)
            layer.skip()
            result: Value | None = net.add(mapped, *sources)
        else:
            translate, count = TRANSLATORS[str(kind)]
            if count not in (None, len(sources)):
                raise InputError(f"it takes {count} of srclayers, not {len(sources)}")
            if kind == "slice" and not layer.slice_conf.has("num_slices"):
                parts = max(len(self._readers.get(layer.name, ())), 1)
                layer.child("slice_conf").put("num_slices", parts, layer.position)
            result = translate(net, layer, *sources)
        self._add_placement(layer, list(net.entries.values())[before:])
        return result

    def _sources(self, layer: Message, steps: int) -> list[Value]:
        kind, sources = kind_of(layer), []
        layer.skip("unroll_conn_type", "shift")
        for index, name in enumerate(layer.srclayers):
            shift = layer.shift[index] if index < len(layer.shift) else 0
            if name == layer.name and kind == "gru" and shift == 1:
                continue
            if shift or name == layer.name:
                hint = "of connections between steps, only that within kGRU is supported"
                raise InputError(f'it reads another step of "{name}"', hint=hint)
            value = self._source(layer, index)
            value = (value.label or value) if kind in LABELLED and index else value
            sources.append(self._unrolled_source(layer, index, value, steps))
        if not sources:
            raise InputError("it has no srclayers", hint="--data gives a net its input")
        return sources

    def _source(self, layer: Message, index: int) -> Value:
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

    def _unrolled_source(self, layer: Message, index: int, x: Value, steps: int) -> Value:
        """A source as the ``steps`` copies of a layer see it. A sequence stands for the copies."""
        how = "kUnrollOneToOne"
        if index < len(layer.unroll_conn_type):
            how = read_enum(layer, "unroll_conn_type", _CONNECTIONS, index)
        in_step = how == "kUnrollOneToOne" or steps == 1 or kind_of(layer) in _TOKEN_READERS
        if x.steps == steps and in_step:
            return x
        if steps == 1 and how == "kUnrollFirstToLast":
            return self._builder.last(x)
        if x.steps == 1 and how == "kUnrollOneToAll":
            return self._builder.repeated(x, steps)
        raise InputError(
            f'{how} from the {x.steps} copies of "{layer.srclayers[index]}" to its own {steps} '
            "is not supported",
            hint="copies connect one to one, one to all copies, or the last to a single layer",
        )

    def _add_placement(self, layer: Message, entries: list[Table]) -> None:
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
            if self._shared.contrastive and own and layer.param and entry["type"] != "rbm":
                entry["frozen"] = True

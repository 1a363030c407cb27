"""A Caffe net as the ``net`` section of a job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from singax.base.errors import Problems, suggest
from singax.base.position import Position
from singax.graph.shapes import ShapeInference
from singax.importers.caffe.layer_context import EmittedNode
from singax.importers.caffe.mapped_layers import mapping_keys
from singax.importers.caffe.params import ParamTranslator
from singax.importers.caffe.prototxt import is_data
from singax.importers.caffe.translator import NetTranslator, PhaseNet
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest, table
from singax.job.document import Table
from singax.job.sections.net import ENTRY_KEYS, MAX_LAYERS
from singax.layers.layer import PHASES, Phase

_TRAINING_KEYS = ("params", "frozen", "share")


@dataclass(frozen=True)
class TranslatedNet:
    """A job's ``net`` and ``origin``, the data fields that it reads, and those that hold classes."""

    entries: list[Table]
    origin: Table
    fields: tuple[str, ...]
    labels: tuple[str, ...]


@dataclass
class _Merged:
    emitted: EmittedNode
    entry: Table
    phases: list[Phase]


def translate_net(
    phase_nets: Mapping[Phase, PhaseNet], request: ImportRequest, problems: Problems
) -> TranslatedNet:
    """All variants as one list of entries. Validation uses the test variant, unless it has one."""
    layers = [layer for phase_net in phase_nets.values() for layer in phase_net.layers]
    _check_requests(layers, request, problems)
    reserved = {name for layer in layers for name in (layer.name, *layer.top)}
    infer, params, translators = ShapeInference({}), ParamTranslator(), dict[Phase, NetTranslator]()
    for phase in filter(phase_nets.__contains__, PHASES):
        needed = needed_layers(phase_nets[phase].layers, request)
        translators[phase] = NetTranslator(phase, request, infer, reserved, params, problems)
        if len(needed) > MAX_LAYERS:
            problems.add(
                f"the net has more than {MAX_LAYERS:,} layers", needed[MAX_LAYERS].position
            )
        else:
            translators[phase].run(replace(phase_nets[phase], layers=needed))
    merged = _merge(translators)
    fields = [name for translator in translators.values() for name in translator.fields]
    read = {name for one in merged for name in one.emitted.node.inputs}
    labels = {one.emitted.node.inputs[i] for one in merged for i in one.emitted.signature.indices}
    return TranslatedNet(
        _written(merged),
        _origin(translators, Position(request.file.name)),
        tuple(dict.fromkeys(name for name in fields if name in read)),
        tuple(dict.fromkeys(name for name in fields if name in labels)),
    )


def needed_layers(layers: Sequence[Message], request: ImportRequest) -> Sequence[Message]:
    """The data layers, and those that the blob (or else the layer) ``reading.until`` depends on."""
    if request.until is None:
        return layers
    ends = [layer for layer in layers if request.until in layer.top]
    last = (ends or [layer for layer in layers if layer.name == request.until])[-1:]
    kept, wanted = [], set[str]()
    for layer in reversed(layers):
        if layer in last or wanted & set(layer.top) or is_data(layer, request):
            kept.append(layer)
            wanted = wanted - set(layer.top) | set(layer.bottom)
    return kept[::-1]


def _check_requests(layers: Sequence[Message], request: ImportRequest, problems: Problems) -> None:
    computing = [layer for layer in layers if not is_data(layer, request)]
    names = {name for layer in computing for name in (layer.name, *layer.top)}
    if request.until is not None and request.until not in names:
        hint = suggest(request.until, names)
        problems.add(f'no layer computes "{request.until}"', Position("--until"), hint=hint)
    request.mapped.update(
        request.layers.keys() & {k for one in computing for k in mapping_keys(one)}
    )


def _merge(translators: Mapping[Phase, NetTranslator]) -> list[_Merged]:
    """As in Caffe, a layer has the weights of its namesake in training, whatever it says of them."""
    merged: list[_Merged] = []
    by_name: dict[str, list[_Merged]] = {}
    for phase, translator in translators.items():
        also: list[Phase] = ["validation"] * (phase == "test" and "validation" not in translators)
        after: dict[int, list[_Merged]] = {}
        previous = 0
        for emitted in translator.nodes:
            entry, namesakes = _shortened(emitted), by_name.setdefault(emitted.node.name, [])
            same = next((one for one in namesakes if _idle(one.entry) == _idle(entry)), None)
            if same is None:
                same = _Merged(
                    emitted, _like(namesakes[0].entry, entry) if namesakes else entry, []
                )
                namesakes.append(same)
                after.setdefault(previous, []).append(same)
            else:
                previous = id(same)
            same.phases += [*also, phase]
        merged = after.get(0, []) + [
            new for one in merged for new in (one, *after.get(id(one), ()))
        ]
    return merged


def _shortened(emitted: EmittedNode) -> Table:
    """The entry without what is the default anyway."""
    given = emitted.node.layer.model_dump(mode="json", exclude_defaults=True)
    params = {name: own for name, own in emitted.entry.get("params", {}).items() if own}
    entry = table(emitted.entry.position, name=emitted.node.name, type=emitted.node.layer.type_name)
    entry |= {key: _plain(given[key]) for key in given}
    settings = {key: value for key, value in emitted.entry.items() if key in ENTRY_KEYS}
    entry |= {key: _plain(value) for key, value in (settings | {"params": params}).items() if value}
    return entry


def _plain(value: Any) -> Any:
    """Whole numbers without a decimal point."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_plain, value))
    return (
        int(value)
        if isinstance(value, float) and value.is_integer() and abs(value) < 1e9
        else value
    )


def _idle(entry: Table) -> Table:
    """The entry without what it says of its weights."""
    return entry.pick(key for key in entry if key not in _TRAINING_KEYS)


def _like(first: Table, entry: Table) -> Table:
    """The entry with the weights of ``first``. Namesakes have those anyway, unless they are shared."""
    shared = {name: own for name, own in first.get("params", {}).items() if "share" in own}
    kept = _idle(entry)
    kept |= table(None, params=shared or None, share=first.get("share"))
    return kept


def _written(merged: Sequence[_Merged]) -> list[Table]:
    """Each entry with its phases, and without a ``from`` that names just the layer above."""
    above: dict[Phase, str] = {}
    for one in merged:
        entry, measures = one.entry, one.emitted.node.measures
        if not measures and all([above.get(phase)] == entry["from"] for phase in one.phases):
            del entry["from"]
        for key in ("from", "alias"):
            if len(entry.get(key, ())) == 1:
                (entry[key],) = entry[key]
        if len(one.phases) < len(PHASES):
            entry["phases"] = one.phases
        if not measures:
            above |= dict.fromkeys(one.phases, entry["name"])
    return [one.entry for one in merged]


def _origin(translators: Mapping[Phase, NetTranslator], position: Position) -> Table:
    names = {
        ours: theirs
        for translator in translators.values()
        for ours, theirs in translator.names.items()
    }
    nodes = (emitted for translator in translators.values() for emitted in translator.nodes)
    transposed = list(dict.fromkeys(emitted.node.name for emitted in nodes if emitted.transposed))
    return table(position, format="caffe", names=names or None, transposed=transposed or None)

"""A Caffe net as the ``net`` section of a job."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from singax.base.errors import Problems, suggest
from singax.base.position import Position
from singax.graph.shapes import ShapeInference
from singax.importers.caffe.description import is_data
from singax.importers.caffe.layer_context import Piece
from singax.importers.caffe.mapping import keys_of
from singax.importers.caffe.params import Params
from singax.importers.caffe.variant import Variant, Walk
from singax.importers.protobuf import Message
from singax.importers.translation import Reading, table
from singax.job.document import Table
from singax.job.sections.net import ENTRY_KEYS, MAX_LAYERS
from singax.layers.layer import PHASES, Phase

__all__ = ["Translated", "Variant", "translate_net"]

_TRAINING_KEYS = ("params", "frozen", "share")


@dataclass(frozen=True)
class Translated:
    """A job's ``net`` and ``origin``, the data fields that it reads, and those that hold classes."""

    entries: list[Table]
    origin: Table
    fields: tuple[str, ...]
    labels: tuple[str, ...]


@dataclass
class _Merged:
    piece: Piece
    entry: Table
    phases: list[Phase]


def translate_net(
    variants: Mapping[Phase, Variant], reading: Reading, problems: Problems
) -> Translated:
    """All variants as one list of entries. Validation uses the test variant, unless it has one."""
    layers = [layer for variant in variants.values() for layer in variant.layers]
    _check_requests(layers, reading, problems)
    reserved = {name for layer in layers for name in (layer.name, *layer.top)}
    infer, params, walks = ShapeInference({}), Params(), dict[Phase, Walk]()
    for phase in filter(variants.__contains__, PHASES):
        needed = needed_layers(variants[phase].layers, reading)
        walks[phase] = Walk(phase, reading, infer, reserved, params, problems)
        if len(needed) > MAX_LAYERS:
            problems.add(
                f"the net has more than {MAX_LAYERS:,} layers", needed[MAX_LAYERS].position
            )
        else:
            walks[phase].run(replace(variants[phase], layers=needed))
    merged = _merge(walks)
    fields = [name for walk in walks.values() for name in walk.fields]
    read = {name for one in merged for name in one.piece.node.inputs}
    labels = {one.piece.node.inputs[i] for one in merged for i in one.piece.signature.indices}
    return Translated(
        _written(merged),
        _origin(walks, Position(reading.file.name)),
        tuple(dict.fromkeys(name for name in fields if name in read)),
        tuple(dict.fromkeys(name for name in fields if name in labels)),
    )


def needed_layers(layers: Sequence[Message], reading: Reading) -> Sequence[Message]:
    """The data layers, and those that the blob (or else the layer) ``reading.until`` depends on."""
    if reading.until is None:
        return layers
    ends = [layer for layer in layers if reading.until in layer.top]
    last = (ends or [layer for layer in layers if layer.name == reading.until])[-1:]
    kept, wanted = [], set[str]()
    for layer in reversed(layers):
        if layer in last or wanted & set(layer.top) or is_data(layer, reading):
            kept.append(layer)
            wanted = wanted - set(layer.top) | set(layer.bottom)
    return kept[::-1]


def _check_requests(layers: Sequence[Message], reading: Reading, problems: Problems) -> None:
    computing = [layer for layer in layers if not is_data(layer, reading)]
    names = {name for layer in computing for name in (layer.name, *layer.top)}
    if reading.until is not None and reading.until not in names:
        hint = suggest(reading.until, names)
        problems.add(f'no layer computes "{reading.until}"', Position("--until"), hint=hint)
    reading.mapped.update(reading.layers.keys() & {k for one in computing for k in keys_of(one)})


def _merge(walks: Mapping[Phase, Walk]) -> list[_Merged]:
    """As in Caffe, a layer has the weights of its namesake in training, whatever it says of them."""
    merged: list[_Merged] = []
    by_name: dict[str, list[_Merged]] = {}
    for phase, walk in walks.items():
        also: list[Phase] = ["validation"] * (phase == "test" and "validation" not in walks)
        after: dict[int, list[_Merged]] = {}
        previous = 0
        for piece in walk.pieces:
            entry, namesakes = _shortened(piece), by_name.setdefault(piece.node.name, [])
            same = next((one for one in namesakes if _idle(one.entry) == _idle(entry)), None)
            if same is None:
                same = _Merged(piece, _like(namesakes[0].entry, entry) if namesakes else entry, [])
                namesakes.append(same)
                after.setdefault(previous, []).append(same)
            else:
                previous = id(same)
            same.phases += [*also, phase]
        merged = after.get(0, []) + [
            new for one in merged for new in (one, *after.get(id(one), ()))
        ]
    return merged


def _shortened(piece: Piece) -> Table:
    """The entry without what is the default anyway."""
    given = piece.node.layer.model_dump(mode="json", exclude_defaults=True)
    params = {name: own for name, own in piece.entry.get("params", {}).items() if own}
    entry = table(piece.entry.position, name=piece.node.name, type=piece.node.layer.type_name)
    entry |= {key: _plain(given[key]) for key in given}
    settings = {key: value for key, value in piece.entry.items() if key in ENTRY_KEYS}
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
        entry, measures = one.entry, one.piece.node.measures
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


def _origin(walks: Mapping[Phase, Walk], position: Position) -> Table:
    names = {ours: theirs for walk in walks.values() for ours, theirs in walk.names.items()}
    pieces = (piece for walk in walks.values() for piece in walk.pieces)
    transposed = list(dict.fromkeys(piece.node.name for piece in pieces if piece.transposed))
    return table(position, format="caffe", names=names or None, transposed=transposed or None)

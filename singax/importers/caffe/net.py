"""Translating a Caffe net, with all its phases, to the ``net`` and ``origin`` sections of a job."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from singax.base.errors import Problems, suggest
from singax.base.position import Position
from singax.importers.builder import EmittedNode, MergedEntry, NetBuilder, table
from singax.importers.caffe.mapped_layers import mapping_keys
from singax.importers.caffe.params import ParamTranslator
from singax.importers.caffe.prototxt import is_data
from singax.importers.caffe.translator import NetTranslator, PhaseNet
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest
from singax.job.document import Table
from singax.job.sections.net import MAX_LAYERS
from singax.layers import LAYERS, Metric
from singax.layers.layer import PHASES, Phase

_WEIGHT_KEYS = ("params", "frozen", "share")
"""As in Caffe, a test layer has the weights of the training layer of its name, whatever these say."""


@dataclass(frozen=True)
class TranslatedNet:
    """The ``net`` and ``origin`` sections of the job that a Caffe net becomes."""

    entries: list[Table]
    origin: Table


def translate_net(
    phase_nets: Mapping[Phase, PhaseNet], request: ImportRequest, problems: Problems
) -> TranslatedNet:
    """Translate each phase of a Caffe net, and merge them into one list of job entries.

    Validation uses the test net, unless it has its own. After a mistake there are no entries.
    """
    layers = [layer for net in phase_nets.values() for layer in net.layers]
    _check_options(layers, request, problems)
    builder = NetBuilder("caffe", (name for layer in layers for name in (layer.name, *layer.top)))
    params, nodes = ParamTranslator(), dict[Phase, list[EmittedNode]]()
    for phase in PHASES:
        if phase not in phase_nets:
            continue
        needed = _layers_until(phase_nets[phase].layers, request)
        if len(needed) > MAX_LAYERS:
            message = f"the net has more than {MAX_LAYERS:,} layers"
            problems.add(message, needed[MAX_LAYERS].position)
            continue
        phases: list[Phase] = [phase]
        if phase == "test" and "validation" not in phase_nets:
            phases = ["validation", "test"]
        translator = NetTranslator(phases, request, builder, params, problems)
        translator.run(replace(phase_nets[phase], layers=needed))
        nodes[phase] = translator.nodes
    entries = [] if problems.found else _merged_entries(builder, nodes)
    return TranslatedNet(entries, builder.origin(Position(request.file.name)))


def _layers_until(layers: Sequence[Message], request: ImportRequest) -> Sequence[Message]:
    """Apply ``--until``: keep the data layers, and those that its blob or layer depends on."""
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


def _check_options(layers: Sequence[Message], request: ImportRequest, problems: Problems) -> None:
    """Check that ``--until`` names a layer or blob, and mark each ``--map-layer`` that does."""
    computing = [layer for layer in layers if not is_data(layer, request)]
    names = {name for layer in computing for name in (layer.name, *layer.top)}
    if request.until is not None and request.until not in names:
        hint = suggest(request.until, names)
        problems.add(f'no layer computes "{request.until}"', Position("--until"), hint=hint)
    request.layer_map.mark_used(key for layer in computing for key in mapping_keys(layer))


def _merged_entries(
    builder: NetBuilder, nodes: Mapping[Phase, Sequence[EmittedNode]]
) -> list[Table]:
    """The entries of all phases as one list, in the short form that a person would write."""
    for emitted in itertools.chain(*nodes.values()):
        emitted.drop_defaults()
    merged = builder.merge_phases(ignored_keys=_WEIGHT_KEYS)
    first_by_name: dict[str, Table] = {}
    for one in merged:
        if (first := first_by_name.setdefault(one.entry["name"], one.entry)) is not one.entry:
            _use_weights_of(first, one.entry)
    ordered = _in_running_order(merged, nodes)
    _shorten_inputs(ordered)
    return [one.entry for one in ordered]


def _use_weights_of(first: Table, entry: Table) -> None:
    """Make ``entry`` use the weights of ``first``, an entry of the same name in an earlier phase.

    Equal names share their weights anyway, so only what ``first`` shares from others is copied.
    """
    shared = {name: own for name, own in first.get("params", {}).items() if "share" in own}
    for key in _WEIGHT_KEYS:
        entry.pop(key, None)
    entry.update(table(None, params=shared or None, share=first.get("share")))


def _in_running_order(
    merged: Sequence[MergedEntry], nodes: Mapping[Phase, Sequence[EmittedNode]]
) -> list[MergedEntry]:
    """Sort entries as the first phase runs them. Any other goes after the one before it in its phase."""
    by_key = {(phase, one.entry["name"]): one for one in merged for phase in one.phases}
    ordered: list[MergedEntry] = []
    for phase, emitted_nodes in nodes.items():
        placed, previous = set(ordered), None
        after: dict[MergedEntry | None, list[MergedEntry]] = defaultdict(list)
        for emitted in emitted_nodes:
            if (one := by_key[phase, emitted.name]) in placed:
                previous = one
            else:
                after[previous].append(one)
        ordered = after[None] + [new for one in ordered for new in (one, *after[one])]
    return ordered


def _shorten_inputs(ordered: Sequence[MergedEntry]) -> None:
    """Drop each ``from`` that names only the layer above, and unwrap lists of one name."""
    above: dict[Phase, str] = {}
    for one in ordered:
        entry = one.entry
        if not issubclass(LAYERS[entry["type"]], Metric):
            if all([above.get(phase)] == entry["from"] for phase in one.phases):
                del entry["from"]
            above |= dict.fromkeys(one.phases, entry["name"])
        for key in ("from", "alias"):
            if len(entry.get(key, ())) == 1:
                (entry[key],) = entry[key]

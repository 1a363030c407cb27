"""Selecting a SINGA net's layers for each phase, after applying ``--until`` and joining RBMs."""

from collections.abc import Sequence

from singax.base.errors import InputError, Problems, suggest
from singax.importers.protobuf.fields import note_ignored
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest
from singax.importers.singa.layer_types import STORES, kind_of, subject
from singax.importers.singa.schema import read_enum
from singax.layers.layer import Phase

_PHASES = {"kTrain": "train", "kVal": "validation", "kValidation": "validation", "kTest": "test"}
_PHASES |= dict.fromkeys(("kDeploy", "kPositive", "kNegative", "kLoss"), "other")


def usable_layers(net: Message, request: ImportRequest, problems: Problems) -> list[Message]:
    """A SINGA net's layers, without those that ``--until`` cuts and with each RBM joined."""
    layers = []
    for layer in net.layer:
        if not layer.name:
            problems.add("a layer needs a name", layer.position)
            layer.skip()
            continue
        if request.data and not layer.srclayers and kind_of(layer) not in (*STORES, "prefetch"):
            _replace_with_input(layer)
        layers.append(layer)
    for layer in layers:
        if kind_of(layer) == "visible":
            before = len(problems.found)
            with problems.gather(layer.position, subject(layer)):
                _merge_rbm_pair(layer, layers, request)
            if len(problems.found) > before:
                _bypass_rbm(layer, layers)
    return _layers_until(layers, request.until) if request.until else layers


def in_phase(layers: Sequence[Message], phase: Phase, problems: Problems) -> list[Message]:
    """The SINGA layers whose ``include`` and ``exclude`` rules admit ``phase``."""
    found: dict[str, Message] = {}
    for layer in layers:
        with problems.gather():
            included, excluded = (_phases(layer, rule) for rule in ("include", "exclude"))
            if included and excluded:
                raise InputError(
                    f"{subject(layer)}: it has both include and exclude", layer.position
                )
            if phase in excluded or (included and phase not in included):
                continue
            if (first := found.setdefault(layer.name, layer)) is not layer:
                raise InputError(
                    f'the layer name "{layer.name}" is used twice in one phase',
                    layer.position,
                    detail=f"it is first used at {first.position}",
                    hint="rename one, or give each its include",
                )
    return list(found.values())


def _phases(layer: Message, rule: str) -> set[str]:
    return {read_enum(layer, rule, _PHASES, index) for index in range(len(layer[rule]))}


def _replace_with_input(layer: Message) -> None:
    """Turn a layer without sources, such as a custom reader, into an input for ``--data``."""
    layer.skip()
    for name in ("store_conf", "user_type"):
        layer.pop(name)
    layer.put("type", "kRecordInput", layer.position)


def _layers_until(layers: list[Message], last: str) -> list[Message]:
    """The layers that the layer ``last`` depends on, itself included."""
    sources: dict[str, set[str]] = {}
    for layer in layers:
        sources.setdefault(layer.name, set()).update(layer.srclayers)
    if last not in sources:
        raise InputError(f'--until: the net has no layer "{last}"', hint=suggest(last, sources))
    needed, waiting = set(), [last]
    while waiting:
        if (name := waiting.pop()) not in needed:
            needed.add(name)
            waiting += sources.get(name, ())
    for layer in layers:
        if layer.name not in needed:
            layer.skip()
    return [layer for layer in layers if layer.name in needed]


def _bypass_rbm(visible: Message, layers: Sequence[Message]) -> None:
    """Make the layers of a faulty RBM pass their input on, so that no further errors follow."""
    hidden = [k for k in layers if kind_of(k) == "hidden" and visible.name in k.srclayers]
    for layer in (visible, *hidden):
        sources = [
            pair for pair in layer.pop("srclayers") if all(pair[0] != k.name for k in hidden)
        ]
        for pair in sources[:1]:
            layer.put("srclayers", *pair)
        layer.pop("param")
        layer.put("type", "kDummy", layer.position)
        layer.skip()


def _merge_rbm_pair(visible: Message, layers: Sequence[Message], request: ImportRequest) -> None:
    """Give an RBM's hidden layer all three params, and cut its edge back to the visible one."""
    partners = [
        layer for layer in layers if kind_of(layer) == "hidden" and layer.name in visible.srclayers
    ]
    if len(partners) != 1 or partners[0].srclayers != (visible.name,):
        raise InputError("it and one kRBMHid should list each other among their srclayers")
    (hidden,) = partners
    if len(visible.param) != 2 or len(hidden.param) != 2:
        raise InputError("it and its kRBMHid each take 2 of param: the weight and a bias")
    (weight, visible_bias), (copy, bias) = visible.param, hidden.param
    if copy.name and weight.share_from == copy.name:
        weight, copy = copy, weight
    elif not copy.share_from or copy.share_from != weight.name:
        hint = f'write share_from: "{weight.name}" in the first param of "{hidden.name}"'
        raise InputError("the two layers of an RBM should share their weight", hint=hint)
    if visible.rbm_conf.hdim != hidden.rbm_conf.hdim:
        raise InputError(f'its hdim differs from that of "{hidden.name}"')
    cause = "no effect on the visible layer, as in SINGA"
    note_ignored(visible.rbm_conf, ["gaussian", "bias_term"], request, cause)
    for layer in (visible, hidden):
        layer.pop("param")
    for param in (weight, visible_bias, bias):
        hidden.put("param", param, param.position)
    for name, at in visible.pop("srclayers"):
        if name != hidden.name:
            visible.put("srclayers", name, at)

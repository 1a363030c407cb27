"""Layers that Caffe 1.0 lacks, which the user maps to one of its types or to one of ours."""

from collections.abc import Sequence
from typing import Any

from singax.base.errors import InputError, Problems, suggest
from singax.base.options import Scalar
from singax.importers.caffe.layer_context import Site, Value, channels
from singax.importers.caffe.rules import RULES, Rule
from singax.importers.protobuf import Message
from singax.importers.translation import Reading
from singax.job.document import parse_value
from singax.layers import LAYERS, Loss, Metric

_REFUSED = {
    "Python": "it runs Python code of its own",
    "Filter": "its shape depends on the data",
    "WindowData": "windows are not read",
    "HDF5Output": "a net writes no files",
    "Im2col": "it is a part of Caffe's convolution",
    "LSTMUnit": "it is a part of Caffe's LSTM",
}
_WAYS_OUT = "map it with --map-layer {}=TYPE, or cut the net above it with --until BLOB"


def find_rule(layer: Message, reading: Reading) -> tuple[str, Rule]:
    """The type that a layer is translated as, and the rule for it."""
    target = next((reading.layers[key] for key in keys_of(layer) if key in reading.layers), None)
    kind = layer.type if target is None else target
    if kind in RULES:
        return kind, RULES[kind]
    if target is not None:
        return kind, _mapped(target)
    if not kind:
        raise InputError("it needs a type")
    key = layer.python_param.layer if kind == "Python" else kind
    hint = _WAYS_OUT.format(key or kind) if layer.has("bottom") else "give other data with --data"
    if kind in _REFUSED:
        raise InputError(f"this type is not supported: {_REFUSED[kind]}", hint=hint)
    near = suggest(kind, RULES) or ""
    raise InputError(
        "Caffe 1.0 has no such type", hint=f"{near} Else {hint}" if "?" in near else hint
    )


def keys_of(layer: Message) -> list[str]:
    """What a mapping may call the layer, the most particular first."""
    python = layer.python_param if layer.type == "Python" else None
    classes = [f"{python.module}.{python.layer}", python.layer] if python else []
    return [layer.name, *classes, layer.type]


def _mapped(target: str) -> Rule:
    problems = Problems()
    given = parse_value(target, f"--map-layer {target}", problems)
    problems.check()
    options = dict(given) if isinstance(given, dict) else {"type": given}
    kind = str(options.pop("type", ""))
    if (ours := LAYERS.find(kind)) is None:
        hint = suggest(kind, [*LAYERS, *RULES])
        raise InputError(f'it is mapped to "{kind}", which is no layer type', hint=hint)
    # Our layers look for the channels last, unless they are told of axes. A user's own port of a
    # Caffe layer gets the arrays as Caffe has them.
    positional = ours.model_fields.keys() & {"axis", "order", "shape"} or kind == "flatten"
    turned = ours.__module__.startswith("singax.") and not positional

    def translate(site: Site) -> Sequence[Value]:
        own = _own_settings(site, replaced=bool(options))
        if issubclass(ours, Loss) and site.layer.loss_weight:
            own["weight"] = site.layer.loss_weight[0]
        for key in sorted((own | options).keys() & {"name", "type", "from", "role"}):
            raise InputError(
                f'"{key}" cannot be one of its options', hint="give others in the mapping"
            )
        keys = channels(site.x) if turned and "whole_batch" not in options else {}
        return site.add(kind, **keys | own | options)

    return Rule(translate, (1, None), (0, None), issubclass(ours, Metric), foreign=True)


def _own_settings(site: Site, *, replaced: bool) -> dict[str, Any]:
    """What the file says of the layer becomes its options, unless the mapping gives options."""
    layer, settings = site.layer, dict[str, Any]()
    blocks = [entry for entry in layer.unknown if isinstance(entry.value, tuple)]
    text = layer.python_param.param_str
    layer.skip("python_param")
    if replaced:
        if blocks or text:
            site.note("the options of --map-layer take the place of its settings in the file")
        return settings
    for block in blocks:
        settings |= _plain(block.value)
    if text.strip():
        parsed = parse_value(text, f"{layer.python_param.at('param_str')}: param_str", Problems())
        if not isinstance(parsed, dict):
            hint = "give them in the mapping, as in {type: leaky_relu, negative_slope: 0.1}"
            site.refuse(
                "its param_str is not a mapping of options", layer.python_param, "param_str", hint
            )
        settings |= parsed
    return settings


def _plain(value: Any) -> Any:
    if not isinstance(value, tuple):
        return Scalar(value)
    found: dict[str, list[Any]] = {}
    for entry in value:
        found.setdefault(entry.name, []).append(_plain(entry.value))
    return {name: values if values[1:] else values[0] for name, values in found.items()}

"""Finding the rule for a Caffe layer: that of its type, or one made from a ``--map-layer`` option."""

from collections.abc import Sequence
from typing import Any

from singax.base.errors import InputError, Problems, suggest
from singax.base.options import Scalar
from singax.base.plugins import NEEDS_PLUGIN
from singax.importers.caffe.layer_context import LayerContext, Value, channels
from singax.importers.caffe.rules import RULES, Rule
from singax.importers.layer_map import parse_target
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest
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
_MAPPING_HINT = "map it with --map-layer {}=TYPE, or cut the net above it with --until BLOB"


def find_rule(layer: Message, request: ImportRequest) -> tuple[str, Rule]:
    """The type that a Caffe layer is translated as, and the rule for it.

    Raises:
        InputError: If the type is unknown or unsupported, and no ``--map-layer`` names the layer.
    """
    if mapping := request.layer_map.find(mapping_keys(layer)):
        _, target = mapping
        return target, RULES.get(target) or _rule_for_mapping(target)
    kind = layer.type
    if kind in RULES:
        return kind, RULES[kind]
    if not kind:
        raise InputError("it needs a type")
    key = layer.python_param.layer if kind == "Python" else kind
    hint = (
        _MAPPING_HINT.format(key or kind) if layer.has("bottom") else "give other data with --data"
    )
    if kind in _REFUSED:
        raise InputError(f"this type is not supported: {_REFUSED[kind]}", hint=hint)
    near = suggest(kind, RULES) or ""
    raise InputError(
        "Caffe 1.0 has no such type", hint=f"{near} Else {hint}" if "?" in near else hint
    )


def mapping_keys(layer: Message) -> list[str]:
    """The names by which ``--map-layer`` may refer to a Caffe layer, the most specific first."""
    python = layer.python_param if layer.type == "Python" else None
    classes = [f"{python.module}.{python.layer}", python.layer] if python else []
    return [layer.name, *classes, layer.type]


def _rule_for_mapping(target: str) -> Rule:
    """A rule that emits the singax layer which a ``--map-layer`` target names."""
    options, layer_class = parse_target(target, f"--map-layer {target}")
    kind = str(options.pop("type", ""))
    if layer_class is None:
        hint = suggest(kind, [*LAYERS, *RULES])
        raise InputError(
            f'it is mapped to "{kind}", which is no layer type', detail=NEEDS_PLUGIN, hint=hint
        )
    # Built-in layers expect channels last, unless they take explicit axes. A user's own port of a
    # Caffe layer gets the arrays channel-first, as in Caffe.
    positional = layer_class.model_fields.keys() & {"axis", "order", "shape"} or kind == "flatten"
    channels_last = layer_class.__module__.startswith("singax.") and not positional

    def translate(ctx: LayerContext) -> Sequence[Value]:
        own = _options_from_file(ctx, replaced=bool(options))
        if issubclass(layer_class, Loss) and ctx.layer.loss_weight:
            own["weight"] = ctx.layer.loss_weight[0]
        if reserved := (own | options).keys() & {"name", "type", "from", "role"}:
            message = f'"{min(reserved)}" cannot be one of its options'
            raise InputError(message, hint="give others in the mapping")
        keys = channels(ctx.x) if channels_last and "whole_batch" not in options else {}
        return ctx.add(kind, **keys | own | options)

    return Rule(translate, (1, None), (0, None), issubclass(layer_class, Metric), user_mapped=True)


def _options_from_file(ctx: LayerContext, *, replaced: bool) -> dict[str, Any]:
    """Read the options of a ``--map-layer`` layer from its custom blocks and its ``param_str``.

    Args:
        replaced: Whether ``--map-layer`` gives options too. If so, the file's are dropped with a note.
    """
    layer, settings = ctx.layer, dict[str, Any]()
    blocks = [entry for entry in layer.unknown if isinstance(entry.value, tuple)]
    text = layer.python_param.param_str
    layer.skip("python_param")
    if replaced:
        if blocks or text:
            ctx.note("the options of --map-layer take the place of its settings in the file")
        return settings
    for block in blocks:
        settings |= _as_options(block.value)
    if text.strip():
        parsed = parse_value(text, f"{layer.python_param.at('param_str')}: param_str", Problems())
        if not isinstance(parsed, dict):
            hint = "give them in the mapping, as in {type: leaky_relu, negative_slope: 0.1}"
            ctx.refuse(
                "its param_str is not a mapping of options", layer.python_param, "param_str", hint
            )
        settings |= parsed
    return settings


def _as_options(value: Any) -> Any:
    """Convert protobuf text entries to nested options. A field that repeats becomes a list."""
    if not isinstance(value, tuple):
        return Scalar(value)
    found: dict[str, list[Any]] = {}
    for entry in value:
        found.setdefault(entry.name, []).append(_as_options(entry.value))
    return {name: values if len(values) > 1 else values[0] for name, values in found.items()}

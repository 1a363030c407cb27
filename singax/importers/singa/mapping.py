"""Layers that SINGA lacks or that we do, which the user maps to one of ours."""

from singax.base.errors import InputError, Problems, suggest
from singax.base.position import Position
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest, table
from singax.importers.singa.layer_types import KINDS
from singax.job.document import Table, parse_value
from singax.layers import LAYERS


def mapped_layer(layer: Message, request: ImportRequest) -> Table | None:
    """The entry that the user put in the place of this layer."""
    keys = (layer.name, layer.user_type, layer.type)
    if (key := next((key for key in keys if key in request.layers), None)) is None:
        return None
    request.mapped.add(key)
    problems, origin = Problems(), f"--map-layer {key}={request.layers[key]}"
    given = parse_value(request.layers[key], origin, problems)
    problems.check()
    entry = given if isinstance(given, Table) else table(layer.position, type=given)
    if not isinstance(kind := entry.get("type"), str) or LAYERS.find(kind) is None:
        hint = f"{suggest(str(kind), LAYERS)} (--plugin FILE registers your own)"
        raise InputError(f'unknown layer type "{kind}"', Position(origin), hint=hint)
    entry.position = layer.position
    return entry


def unsupported(layer: Message) -> InputError:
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

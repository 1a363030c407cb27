"""Reporting the fields of a Caffe layer that its rule did not read, so that none is lost silently."""

from collections.abc import Iterator

from singax.base.errors import Problems
from singax.importers.caffe.layer_context import LayerContext
from singax.importers.caffe.rules import Rule
from singax.importers.protobuf.message import Message
from singax.importers.request import ImportRequest


def check_unused_fields(
    ctx: LayerContext, rule: Rule, problems: Problems, *, translated: bool
) -> None:
    """Refuse a layer's fields that Caffe 1.0 lacks, and note those that have no effect.

    Args:
        translated: Whether the rule ran to its end. If it did not, unread fields get no note.
    """
    layer, request = ctx.layer, ctx.request
    for message, block, name in _set_fields(layer, ""):
        unused = translated and name in message.unread()
        value, text = message[name], None
        if name == "engine":
            if value != "DEFAULT":
                text = "engine is only a hint; singax chooses its own kernels"
        elif unused:
            text = f"{block}{name} has no effect on this {layer.type} layer"
            text += " as it is mapped" if rule.user_mapped else ", in Caffe too"
            for inner in _messages(value):
                _mark_read(inner)
        # A large net repeats itself, so each note is made once, at its first place.
        if text and all(note.message != text for note in request.notes):
            request.note(text, message.at(name))
    unknown = layer.unknown
    if rule.user_mapped:  # its unknown blocks are its options, and the next phase needs them too
        layer.unknown = [entry for entry in unknown if not isinstance(entry.value, tuple)]
    layer.report_unread(problems, ctx.subject)
    layer.unknown = unknown


def note_unused_blocks(layer: Message, request: ImportRequest) -> None:
    """Note the blocks of a data layer that belong to other types of layer."""
    for name in layer.unread():
        # Caffe itself refuses to transform HDF5 data.
        if name.endswith("_param") and (layer.type, name) != ("HDF5Data", "transform_param"):
            _mark_read(layer[name])
            text = f"{name} has no effect on this {layer.type} layer, in Caffe too"
            request.note(text, layer.at(name))


def _set_fields(message: Message, block: str) -> Iterator[tuple[Message, str, str]]:
    """Yield each set field, nested ones too, as its message, its block's name and its name.

    Weights written in the text (``blobs``) are passed over, so they stay unread and are refused.
    """
    for name in message.given():
        if name != "blobs":
            yield message, block, name
            for inner in _messages(message[name]):
                yield from _set_fields(inner, f"{name}.")


def _messages(value: object) -> list[Message]:
    return [v for v in (value if isinstance(value, tuple) else (value,)) if isinstance(v, Message)]


def _mark_read(message: Message) -> None:
    for inner, _, name in _set_fields(message, ""):
        _ = inner[name]  # reading a field marks it

"""What is left of a layer after its rule has read it. None of that is dropped in silence."""

from collections.abc import Iterator

from singax.base.errors import Problems
from singax.importers.caffe.layer_context import LayerContext
from singax.importers.caffe.rules import Rule
from singax.importers.protobuf.message import Message


def check_unused_fields(
    ctx: LayerContext, rule: Rule, problems: Problems, *, translated: bool
) -> None:
    """Refuse what Caffe 1.0 does not know, and note what it knows but would not use here."""
    layer, request = ctx.layer, ctx.request
    for message, block, name in _fields(layer, ""):
        unused = translated and name in message.unread()
        value, note = message[name], None
        if name == "engine":
            note = "engine is only a hint; singax chooses its own kernels" * (value != "DEFAULT")
        elif unused:
            note = f"{block}{name} has no effect on this {layer.type} layer"
            note += " as it is mapped" if rule.user_mapped else ", in Caffe too"
            for inner in _messages(value):
                _read_all(inner)
        # A large net repeats itself, so each note is made once, at its first place.
        if note and all(note.message != note for note in request.notes):
            request.note(note, message.at(name))
    unknown = layer.unknown
    if rule.user_mapped:  # Its own blocks are its options, in the next phase too.
        layer.unknown = [entry for entry in unknown if not isinstance(entry.value, tuple)]
    layer.report_unread(problems, ctx.subject)
    layer.unknown = unknown


def _fields(message: Message, block: str) -> Iterator[tuple[Message, str, str]]:
    """Each field that is set, before those within it. Weights in a text stay unread, and refused."""
    for name in message.given():
        if name != "blobs":
            yield message, block, name
            for inner in _messages(message[name]):
                yield from _fields(inner, f"{name}.")


def _messages(value: object) -> list[Message]:
    return [v for v in (value if isinstance(value, tuple) else (value,)) if isinstance(v, Message)]


def _read_all(message: Message) -> None:
    for inner, _, name in _fields(message, ""):
        inner[name]

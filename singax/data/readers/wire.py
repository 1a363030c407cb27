"""Protobuf's wire format, for records: they need no schema, nor the runtime's time to import."""

from collections.abc import Iterator


def fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """The numbered fields of a protocol buffer. Raises `ValueError` for what is none."""
    at = 0
    while at < len(message):
        tag, at = varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, at = varint(message, at)
            yield number, value
            continue
        size, at = varint(message, at) if wire_type == 2 else ({1: 8, 5: 4}.get(wire_type, -1), at)
        if not 0 <= size <= len(message) - at:
            raise ValueError("it is cut off, or no protocol buffer")
        yield number, message[at : at + size]
        at += size


def varint(message: bytes, at: int) -> tuple[int, int]:
    """The number that starts at ``at``, and where it ends."""
    if at < len(message) and message[at] < 0x80:
        return message[at], at + 1
    value = 0
    for i, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value, at + i + 1
    raise ValueError("it is cut off, or no protocol buffer")


def varints(packed: int | bytes) -> Iterator[int]:
    """The numbers of a repeated field's entry, which is one of them or several packed together."""
    if isinstance(packed, int):
        yield packed
        return
    at = 0
    while at < len(packed):
        value, at = varint(packed, at)
        yield value

"""A decoder of protobuf's wire format, for Caffe's and SINGA's data records.

The records have a few fixed fields, and the protobuf runtime is slow to import.
"""

from collections.abc import Iterator

_FIXED_SIZES = {1: 8, 5: 4}
"""The bytes of a fixed-width value, by wire type."""


def fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """Yield the number and value of each field of a message. Raises `ValueError` if malformed."""
    at = 0
    while at < len(message):
        tag, at = varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, at = varint(message, at)
            yield number, value
            continue
        if wire_type == 2:
            size, at = varint(message, at)
        else:
            size = _FIXED_SIZES.get(wire_type, -1)
        if not 0 <= size <= len(message) - at:
            raise ValueError("it is cut off, or no protocol buffer")
        yield number, message[at : at + size]
        at += size


def varint(message: bytes, at: int) -> tuple[int, int]:
    """Decode the varint at offset ``at``. Returns its value and the offset after it."""
    if at < len(message) and message[at] < 0x80:
        return message[at], at + 1
    value = 0
    for i, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value, at + i + 1
    raise ValueError("it is cut off, or no protocol buffer")


def varints(packed: int | bytes) -> Iterator[int]:
    """Yield the integers of one entry of a repeated field, which may be packed or single."""
    if isinstance(packed, int):
        yield packed
        return
    at = 0
    while at < len(packed):
        value, at = varint(packed, at)
        yield value

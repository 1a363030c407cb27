"""NumPy's basic indexing, as a start and a cut for each axis."""

import operator
from typing import Any, NamedTuple

from singax.base.errors import InputError
from singax.layers.shapes import show


class Cut(NamedTuple):
    """How far the indices of an axis reach from the lowest, and their step; 0 drops the axis."""

    span: int
    step: int


def read_index(key: Any, shape: tuple[int, ...]) -> tuple[list[int], tuple[Cut, ...]]:
    parts = list(key) if isinstance(key, tuple) else [key]
    at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    del parts[at : at + 1]
    if len(parts) > len(shape):
        raise IndexError(f"{len(parts)} indices are too many for {show(shape)}")
    parts[at:at] = [slice(None)] * (len(shape) - len(parts))
    found = [_read_axis(part, size) for part, size in zip(parts, shape, strict=True)]
    return [start for start, _ in found], tuple(cut for _, cut in found)


def _read_axis(part: Any, size: int) -> tuple[int, Cut]:
    if isinstance(part, slice):
        if not (kept := range(size)[part]):
            return 0, Cut(0, 1)
        return min(kept[0], kept[-1]), Cut(abs(kept[-1] - kept[0]) + 1, kept.step)
    try:
        index = operator.index(part)
    except TypeError:
        kind = type(part).__name__
        raise InputError(f"an index is a whole number, a slice or ..., not {kind}") from None
    if not -size <= index < size:
        raise IndexError(f"index {index} is outside an axis of size {size}")
    return index % size, Cut(1, 0)

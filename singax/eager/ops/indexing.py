"""Parsing NumPy's basic indexing (integers, slices and ``...``) into a slice for each axis."""

import operator
from typing import Any, NamedTuple

from singax.base.errors import InputError
from singax.layers.shapes import show


class AxisSlice(NamedTuple):
    """A slice of one axis: ``span`` indices from its start, by ``step``. Step 0 drops the axis."""

    span: int
    step: int


def parse_index(key: Any, shape: tuple[int, ...]) -> tuple[list[int], tuple[AxisSlice, ...]]:
    """Parse the index ``key`` of an array of ``shape`` into each axis's lowest index and slice."""
    parts = list(key) if isinstance(key, tuple) else [key]
    at = next((i for i, part in enumerate(parts) if part is ...), len(parts))
    del parts[at : at + 1]
    if len(parts) > len(shape):
        raise IndexError(f"{len(parts)} indices are too many for {show(shape)}")
    parts[at:at] = [slice(None)] * (len(shape) - len(parts))
    found = [_parse_axis(part, size) for part, size in zip(parts, shape, strict=True)]
    return [start for start, _ in found], tuple(cut for _, cut in found)


def _parse_axis(part: Any, size: int) -> tuple[int, AxisSlice]:
    if isinstance(part, slice):
        if not (kept := range(size)[part]):
            return 0, AxisSlice(0, 1)
        return min(kept[0], kept[-1]), AxisSlice(abs(kept[-1] - kept[0]) + 1, kept.step)
    try:
        index = operator.index(part)
    except TypeError:
        kind = type(part).__name__
        raise InputError(f"an index is a whole number, a slice or ..., not {kind}") from None
    if not -size <= index < size:
        raise IndexError(f"index {index} is outside an axis of size {size}")
    return index % size, AxisSlice(1, 0)

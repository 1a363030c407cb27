"""Operations on Arrow arrays of strings without nulls, which do no Python work for each cell.

This module imports pyarrow, so others import it only when they need it.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from singax.data.table.spelling import (
    GROUPING,
    MINUS,
    MISSING_NUMBER,
    MISSING_TEXT,
    NUMBER,
    Decimal,
    trim_cell,
)

_ASCII_SPACES = "".join(filter(str.isspace, map(chr, range(128))))
_SWAPPED_MARKS = bytes.maketrans(b",.", b".,")
_USUAL_GAPS = ["NaN", *MISSING_NUMBER, *map(str.upper, MISSING_NUMBER), "None"]
_ZONE = re.compile(r"Z$|([+-])([01][0-9]):([0-5][0-9])$")
_DAY = 86_400
_CELLS_AT_ONCE = 1 << 16
_MAX_STRING_BYTES = 2**31 - 1


def as_strings(column: Any) -> Any:
    """An Arrow column of any type of strings as a chunked array of plain ones, with "" for null."""
    if not isinstance(column, pa.ChunkedArray):
        column = pa.chunked_array([column])
    large = pa.types.is_dictionary(column.type) or column.nbytes > _MAX_STRING_BYTES
    column = column.cast(pa.large_string() if large else pa.string())
    return column.fill_null("") if column.null_count else column


def pieces(column: Any) -> Iterator[Any]:
    """Cut a chunked array into arrays that fit a processor's cache, joining any small chunks."""
    for first in range(0, len(column), _CELLS_AT_ONCE):
        piece = column.slice(first, _CELLS_AT_ONCE)
        yield piece.chunk(0) if piece.num_chunks == 1 else pa.concat_arrays(piece.chunks)


def _offsets(cells: Any) -> np.ndarray:
    dtype = np.int64 if pa.types.is_large_string(cells.type) else np.int32
    return np.frombuffer(cells.buffers()[1], dtype, cells.offset + len(cells) + 1)[cells.offset :]


def content(cells: Any) -> np.ndarray:
    """The bytes of all the cells, as int8: those that are not ASCII are negative."""
    if not len(cells) or (data := cells.buffers()[2]) is None:
        return np.empty(0, np.int8)
    offsets = _offsets(cells)
    return np.frombuffer(data, np.int8)[offsets[0] : offsets[-1]]


def has_any(cells: Any, characters: bytes) -> bool:
    """Whether some cell has one of these ASCII characters."""
    return any(map(content(cells).tobytes().__contains__, characters))


def are_empty(cells: Any) -> np.ndarray:
    """A mask of the empty cells."""
    offsets = _offsets(cells)
    return np.asarray(offsets[1:] == offsets[:-1])


def to_numpy(array: Any) -> np.ndarray:
    """An Arrow array in NumPy, with strings as objects and NaN for a null number."""
    return np.asarray(array.to_numpy(zero_copy_only=False))


def _for_each_distinct(function: Callable[[str], str], cells: Any) -> Any:
    encoded = cells.dictionary_encode()
    results = pa.array(list(map(function, encoded.dictionary.to_pylist())), cells.type)
    return results.take(encoded.indices)


def trim(cells: Any) -> Any:
    """Apply `trim_cell` to each cell. The array itself is returned if it has no spaces."""
    lowest = content(cells).min(initial=127)
    if lowest > ord(" "):
        return cells
    if lowest < 0:
        return _for_each_distinct(trim_cell, cells)
    return pc.ascii_trim(cells, _ASCII_SPACES)


def are_clean(cells: Any) -> bool:
    """Whether all the cells are trimmed, and none is a word for a missing cell."""
    return bool(trim(cells).equals(cells)) and not _among(cells, MISSING_TEXT - {""}).any()


def _among(cells: Any, words: Iterable[str]) -> np.ndarray:
    return to_numpy(pc.is_in(pc.ascii_lower(cells), pa.array(list(words), cells.type)))


def dictionary(column: Any) -> tuple[Any, np.ndarray]:
    """A chunked array's different cells as an array, and each cell's index into them."""
    encoded = column.dictionary_encode().combine_chunks()
    return encoded.dictionary, to_numpy(encoded.indices)


def are_numbers(cells: Any, decimal: Decimal) -> np.ndarray:
    """A mask of the cells that `parse_number` reads."""
    return to_numpy(pc.match_substring_regex(cells, f"^{NUMBER[decimal].pattern}$"))


def parse(cells: Any, decimal: Decimal) -> tuple[np.ndarray, np.ndarray]:
    """Apply `parse_number` to each cell, with NaN for those that are no number.

    Returns:
        The values, and a mask of the cells that are neither a number nor missing.
    """
    wrong = np.zeros(len(cells), bool)
    if (values := _plain_numbers(cells, decimal)) is not None:
        return values, wrong
    values, numeric = np.full(len(cells), np.nan), are_numbers(cells, decimal)
    plain = cells.filter(numeric)
    present = content(plain).tobytes()
    changes = [*((mark, "") for mark in "+" + GROUPING[decimal]), (MINUS, "-"), (",", ".")]
    for old, new in changes:
        if old.encode() in present:
            plain = pc.replace_substring(plain, old, new)
    values[numeric] = to_numpy(plain.cast(pa.float64()))
    wrong[~numeric] = ~_among(cells.filter(~numeric), MISSING_NUMBER)
    return values, wrong


def _plain_numbers(cells: Any, decimal: Decimal) -> np.ndarray | None:
    """Parse by Arrow's cast, which is several times quicker. None if a cell needs more than that."""
    gaps = are_empty(cells)
    if content(cells).max(initial=0) > ord("9"):
        gaps = to_numpy(pc.is_in(cells, pa.array(_USUAL_GAPS, cells.type)))
    values = _cast(cells, gaps, pa.float64(), _SWAPPED_MARKS if decimal == "," else None)
    # Arrow also reads words, such as "inf".
    return values if values is not None and (np.isfinite(values) | gaps).all() else None


def _cast(cells: Any, gaps: np.ndarray, to: Any, swaps: bytes | None = None) -> np.ndarray | None:
    """Cast the cells that are not ``gaps``, after translating their bytes. None if any fails."""
    offsets, data = _offsets(cells), content(cells)
    if swaps:
        data = np.frombuffer(data.tobytes().translate(swaps), np.int8)
    buffers = (np.packbits(~gaps, bitorder="little"), offsets - offsets[0], data)
    nullable = pa.Array.from_buffers(cells.type, len(cells), list(map(pa.py_buffer, buffers)))
    with suppress(pa.ArrowInvalid):
        nullable[:100].cast(to)  # Each failure is slow, and a cast does not stop at one.
        return to_numpy(nullable.cast(to))
    return None


def iso_times(cells: Any) -> tuple[np.ndarray, np.ndarray] | None:
    """See `Table.iso_times`."""
    zones, gaps, shortest = np.full(len(cells), np.nan), are_empty(cells), len("2024-01-31")
    if zone := _ZONE.search(cells[int(gaps.argmin())].as_py()):
        ends = pc.utf8_slice_codeunits(cells, -len(zone[0])).dictionary_encode()
        found = np.array([_zone_seconds(end) for end in ends.dictionary.to_pylist()])
        zones, shortest = found[to_numpy(ends.indices)], len("2024-01-31 14:30")
        cells = pc.utf8_slice_codeunits(cells, 0, -len(zone[0]))
    lengths = np.diff(_offsets(cells))
    # Arrow also takes an hour without minutes, and the year 0.
    odd = (lengths < shortest) | (lengths == len("2024-01-31 14")) | (np.isnan(zones) & bool(zone))
    if (odd & ~gaps).any() or (times := _cast(cells, gaps, pa.timestamp("us"))) is None:
        return None
    if (times < np.datetime64("0001")).any():
        return None
    days, micro = np.divmod(times.view(np.int64), _DAY * 10**6)
    seconds = days * _DAY + (micro // 10**6 + micro % 10**6 / 10**6) - np.nan_to_num(zones)
    return np.where(gaps, np.nan, seconds), zones


def _zone_seconds(zone: str) -> float:
    if not (found := _ZONE.fullmatch(zone)):
        return np.nan
    sign, hours, minutes = found.groups("0")
    return (int(hours) * 3600 + int(minutes) * 60) * (-1 if sign == "-" else 1)


def digest(column: Any) -> bytes:
    """The hash of ``repr`` of the list of the cells, which is what runs store for a text column."""
    hashed, lead = hashlib.sha256(b"["), b""
    for cells in pieces(column):
        plain = content(cells).min(initial=127) >= ord(" ") and not has_any(cells, b"'\\\x7f")
        quote = b"'" if plain else b""
        shown = cells if plain else _for_each_distinct(repr, cells)
        separator = pa.scalar(quote + b", " + quote, shown.type)
        joined = pc.binary_join(pa.ListArray.from_arrays([0, len(shown)], shown), separator)
        for part in (lead, quote, content(joined).data, quote):
            hashed.update(part)
        lead = b", "
    hashed.update(b"]")
    return hashed.digest()

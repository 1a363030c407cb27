"""Columns: one field's values for every row, in memory or read on demand."""

import hashlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np

from singax.base.errors import MAX_PROBLEMS_SHOWN, InputError
from singax.base.files import display_path, reading
from singax.base.position import Position
from singax.data.index_cache import files_digest

IN_MEMORY_BYTES = 32 << 20
"""Arrays on disk that are larger than this are read row by row."""
_SAMPLED_ROWS = 64
_most_listed: ContextVar[int | None] = ContextVar("most_listed", default=MAX_PROBLEMS_SHOWN)


class Column(Protocol):
    """The values of one field: anything with a length that can be indexed by an array of rows."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: np.ndarray, /) -> Any: ...


class RowError(NamedTuple):
    """An error in one row. ``offset`` is its index among the rows that were requested."""

    offset: int
    message: str
    hint: str | None = None


class InvalidRows(Exception):
    """Errors in rows, raised by code that sees values but does not know their file.

    `Rows.locating_errors` turns it into an `InputError` with each row's file and line.
    """

    def __init__(self, errors: Sequence[RowError]) -> None:
        super().__init__(errors[0].message)
        self.errors = errors


def refuse_rows(values: np.ndarray, bad: np.ndarray, message: str, hint: str | None = None) -> None:
    """Raise `InvalidRows` if the mask ``bad`` is true anywhere.

    Args:
        values: ``[rows, ...]``, of the same shape as ``bad``.
        message: The error of each row. ``{}`` in it stands for the row's first bad value.
    """
    if not bad.any():
        return
    values, bad = values.reshape(len(bad), -1), bad.reshape(len(bad), -1)
    places = np.flatnonzero(bad.any(axis=1))[: _most_listed.get()].tolist()
    shown = (str(values[place][bad[place]][0]) for place in places)
    raise InvalidRows(
        [RowError(p, message.replace("{}", v, 1), hint) for p, v in zip(places, shown, strict=True)]
    )


@contextmanager
def listing_every_row() -> Iterator[None]:
    """Have errors name all the invalid rows, and not only as many as a message shows."""
    token = _most_listed.set(None)
    try:
        yield
    finally:
        _most_listed.reset(token)


def are_enough(errors: int) -> bool:
    """Whether a search for invalid rows can stop at this many errors."""
    return (most := _most_listed.get()) is not None and errors > most


class LazyColumn(ABC):
    """A column that computes or reads its rows when they are asked for."""

    @property
    def in_memory(self) -> bool:
        """Whether indexing the column reads no file, so that reading all of it is cheap."""
        return False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, rows: np.ndarray, /) -> Any: ...

    def digest(self) -> bytes:
        """Hash the column's content. The default hashes only a sample of the rows."""
        return _sampled_digest(self)


def in_memory(column: Column) -> bool:
    """Whether all of a column's values are already in memory."""
    return column.in_memory if isinstance(column, LazyColumn) else isinstance(column, np.ndarray)


def digest(column: Column) -> bytes:
    """Hash a column's content. Of a user's own streaming column, only a sample is hashed."""
    if isinstance(column, LazyColumn):
        return column.digest()
    if not isinstance(column, np.ndarray):
        return _sampled_digest(column)
    if column.dtype.kind in "OT":
        return hashlib.sha256(repr(column.tolist()).encode()).digest()
    array = np.ascontiguousarray(column)
    hashed = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    hashed.update(array.reshape(-1).view(np.uint8).data)
    return hashed.digest()


def sample_rows(count: int) -> np.ndarray:
    """Pick up to 64 row numbers, evenly spaced from 0 to ``count - 1``."""
    return np.linspace(0, count - 1, min(count, _SAMPLED_ROWS)).astype(np.int64)


def random_rows(count: int, most: int) -> np.ndarray:
    """Up to ``most`` row numbers in order, drawn at random but the same each time."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, most), replace=False))


def _sampled_digest(column: Column) -> bytes:
    return b"%d" % len(column) + digest(np.asarray(column[sample_rows(len(column))]))


def all_rows(column: Column) -> Any:
    """Read every row of a column into memory."""
    return column if isinstance(column, np.ndarray) else column[np.arange(len(column))]


def index_chunks(count: int, size: int) -> Iterator[np.ndarray]:
    """Yield the row numbers 0 to ``count - 1`` as arrays of at most ``size``."""
    return (np.arange(first, min(first + size, count)) for first in range(0, count, size))


@dataclass(frozen=True, eq=False)
class Subset(LazyColumn):
    """A view of selected rows of another column. Nothing is copied."""

    column: Column
    rows: np.ndarray | range

    @property
    def in_memory(self) -> bool:
        return in_memory(self.column)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray, /) -> Any:
        if isinstance(self.rows, range):
            return self.column[rows + self.rows.start]
        return self.column[self.rows[rows]]

    def digest(self) -> bytes:
        rows = self.rows
        chosen = np.array([rows.start, rows.stop]) if isinstance(rows, range) else rows
        return digest(self.column) + digest(chosen)


def whole_column(column: Column) -> Column:
    """The column that a `Subset` is a view of, or any other column itself."""
    return whole_column(column.column) if isinstance(column, Subset) else column


@dataclass(frozen=True, eq=False)
class ScaledPixels(LazyColumn):
    """A column of integer pixels, divided by ``white`` to float32 in [0, 1] when it is read.

    Bytes take a quarter of the memory of floats.
    """

    column: Column
    white: int = 255

    def __len__(self) -> int:
        return len(self.column)

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        return np.divide(self.column[rows], self.white, dtype=np.float32)

    def digest(self) -> bytes:
        return digest(self.column)


@dataclass(frozen=True, eq=False)
class FileArray(LazyColumn):
    """A C-ordered array that is stored in a file, starting at byte ``offset``.

    Rows are read, not memory-mapped: mapped pages count as the process's memory once they are
    touched, and an epoch touches them all.
    """

    path: Path
    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    offset: int = 0

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        size = math.prod(self.shape[1:]) * self.dtype.itemsize
        buffer = np.empty(len(rows) * size, np.uint8)
        view = buffer.data
        # Each run of consecutive rows is one read.
        firsts = np.flatnonzero(np.diff(rows, prepend=-2) != 1).tolist()
        with reading(self.path), self.path.open("rb", buffering=0) as file:
            for first, end in zip(firsts, [*firsts[1:], len(rows)], strict=False):
                wanted, at = view[first * size : end * size], self.offset + int(rows[first]) * size
                while len(wanted):
                    if not (got := os.preadv(file.fileno(), [wanted], at)):
                        raise InputError("the file is cut off", Position(display_path(self.path)))
                    wanted, at = wanted[got:], at + got
        return buffer.view(self.dtype).reshape(len(rows), *self.shape[1:])

    def digest(self) -> bytes:
        size = math.prod(self.shape) * self.dtype.itemsize
        form = f"{self.dtype.str}{self.shape}".encode()
        return form + files_digest(lambda: [self.path], self.offset, size)

    def loaded_if_small(self) -> Column:
        """Load the array into memory if it is at most `IN_MEMORY_BYTES`; else keep streaming."""
        small = math.prod(self.shape) * self.dtype.itemsize <= IN_MEMORY_BYTES
        return all_rows(self) if small else self


def windows(tokens: Column, length: int, origin: Position) -> dict[str, Column]:
    """Cut tokens into rows: x is ``length`` tokens, and y is x shifted by one token.

    The tokens after the last whole row are dropped.
    """
    count = (len(tokens) - 1) // length
    if count < 1:
        message = f"there are {len(tokens)} tokens, too few for one row of {length} and its label"
        raise InputError(message, origin, hint="lower `length`")
    if isinstance(tokens, FileArray):
        rows = replace(tokens, shape=(count, length))
        return {"x": rows, "y": replace(rows, offset=rows.offset + rows.dtype.itemsize)}
    flat = np.asarray(tokens)
    x, y = (flat[shift : shift + count * length].reshape(count, length) for shift in (0, 1))
    return {"x": x, "y": y}

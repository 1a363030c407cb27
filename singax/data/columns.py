"""Columns: one field's values for every row, in memory or read on demand."""

import hashlib
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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


class Column(Protocol):
    """Anything that has a length and, given an array of row numbers, returns those rows."""

    def __len__(self) -> int: ...

    def __getitem__(self, rows: np.ndarray, /) -> Any: ...


class Flaw(NamedTuple):
    """What is wrong with one row. ``place`` counts among the rows that were asked for."""

    place: int
    message: str
    hint: str | None = None


class FlawedRows(Exception):
    """Raised by code that sees values but not their file; the dataset adds the positions."""

    def __init__(self, flaws: Sequence[Flaw]) -> None:
        super().__init__(flaws[0].message)
        self.flaws = flaws


def refuse(values: np.ndarray, bad: np.ndarray, message: str, hint: str | None = None) -> None:
    """Raise for the rows in which ``bad`` holds. ``{}`` in ``message`` is the first such value."""
    if not bad.any():
        return
    values, bad = values.reshape(len(bad), -1), bad.reshape(len(bad), -1)
    places = np.flatnonzero(bad.any(axis=1))[:MAX_PROBLEMS_SHOWN].tolist()
    shown = (str(values[place][bad[place]][0]) for place in places)
    raise FlawedRows(
        [Flaw(p, message.replace("{}", v, 1), hint) for p, v in zip(places, shown, strict=True)]
    )


class LazyColumn(ABC):
    """A column that computes or reads its rows when they are asked for."""

    @property
    def in_memory(self) -> bool:
        return False

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def __getitem__(self, rows: np.ndarray, /) -> Any: ...

    def digest(self) -> bytes:
        return _sampled_digest(self)


def in_memory(column: Column) -> bool:
    return column.in_memory if isinstance(column, LazyColumn) else isinstance(column, np.ndarray)


def digest(column: Column) -> bytes:
    """A hash of the content; of a user's own column that streams, a hash of a sample."""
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
    """A few rows, evenly spread from the first to the last."""
    return np.linspace(0, count - 1, min(count, _SAMPLED_ROWS)).astype(np.int64)


def _sampled_digest(column: Column) -> bytes:
    return b"%d" % len(column) + digest(np.asarray(column[sample_rows(len(column))]))


def all_rows(column: Column) -> Any:
    """Every row of a column."""
    return column if isinstance(column, np.ndarray) else column[np.arange(len(column))]


def spans(count: int, size: int) -> Iterator[np.ndarray]:
    """The row numbers below ``count``, ``size`` at a time."""
    return (np.arange(first, min(first + size, count)) for first in range(0, count, size))


@dataclass(frozen=True, eq=False)
class Picked(LazyColumn):
    """Some rows of another column, without a copy."""

    column: Column
    rows: np.ndarray | range

    @property
    def in_memory(self) -> bool:
        return in_memory(self.column)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, rows: np.ndarray, /) -> Any:
        stretch = self.rows
        return self.column[rows + stretch.start if isinstance(stretch, range) else stretch[rows]]

    def digest(self) -> bytes:
        rows = self.rows
        chosen = np.array([rows.start, rows.stop]) if isinstance(rows, range) else rows
        return digest(self.column) + digest(chosen)


@dataclass(frozen=True, eq=False)
class Scaled(LazyColumn):
    """Integer pixels as floats in [0, 1]. They stay integers in memory, at a quarter the size."""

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
    """A C-ordered array that lies in a file from ``offset`` on.

    Rows are read, not mapped: mapped pages count as the process's memory once they are touched,
    and an epoch touches them all.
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
        small = math.prod(self.shape) * self.dtype.itemsize <= IN_MEMORY_BYTES
        return all_rows(self) if small else self

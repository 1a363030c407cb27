"""`Table`: named columns of text or numbers."""

import json
import os
import re
import unicodedata
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass
from decimal import Decimal as ExactNumber
from functools import partial
from typing import Any, TypeVar

import numpy as np

from singax.base.errors import InputError, suggest
from singax.data.columns import Column, LazyColumn, refuse_rows
from singax.data.table.cells import (
    ArrowColumn,
    Cells,
    Coded,
    NumpyColumn,
    OnStrings,
    StoredColumn,
    as_text,
)
from singax.data.table.spelling import (
    BOOLEANS,
    Decimal,
    plain_number,
)

T = TypeVar("T")
R = TypeVar("R")

_MAX_COLUMNS_SHOWN = 10
_ROWS_WORTH_THREADS = 50_000
_MAX_THREADS = 8


def find_column(name: str, names: Collection[str]) -> str:
    """Find the column ``name`` among ``names``, ignoring case and spaces versus underscores.

    Raises:
        InputError: No column matches, or several do.
    """
    if len(matches := _matches(name, names)) != 1:
        raise InputError(f'there is no column "{name}"', hint=suggest(name, names))
    return matches[0]


def _matches(name: str, names: Collection[str]) -> list[str]:
    if name in names:
        return [name]
    return [other for other in names if _normalised_name(other) == _normalised_name(name)]


def _normalised_name(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


class Table(LazyColumn):
    """A table of named columns of text or numbers, which serves as one field's `Column`.

    Taking rows or selecting columns copies no cells, and what is parsed is kept for all such views.

    Attributes:
        cells: Each column as a NumPy array, by heading. For text in Arrow, each look-up makes a
            Python string for every row, which the methods avoid.
    """

    def __init__(self, cells: Mapping[str, np.ndarray], count: int, decimal: Decimal = ".") -> None:
        if not isinstance(cells, Cells):
            cells = Cells({name: NumpyColumn(column) for name, column in cells.items()})
        self.cells: Cells = cells
        self.count = count
        self.decimal = decimal

    @classmethod
    def from_arrow(cls, columns: Mapping[str, Any], count: int, decimal: Decimal = ".") -> "Table":
        """A table of NumPy arrays and of Arrow arrays of strings, in which a null is ""."""
        stored = {
            name: NumpyColumn(column) if isinstance(column, np.ndarray) else ArrowColumn(column)
            for name, column in columns.items()
        }
        return cls(Cells(stored), count, decimal)

    @property
    def in_memory(self) -> bool:
        return True

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: np.ndarray, /) -> "Table":
        if len(rows) == self.count and (rows == np.arange(self.count)).all():
            return self
        stored = rows if self.cells.rows is None else self.cells.rows[rows]
        return Table(Cells(self.cells.columns, stored), len(rows), self.decimal)

    def start(self, function: Callable[[T], R], parts: Iterable[T]) -> Iterator[Callable[[], R]]:
        """Start a function for each column, or other part, on threads if the table is long.

        Yields:
            For each part in turn, a function that returns its result or raises its error.
        """
        if self.count < _ROWS_WORTH_THREADS:
            yield from (partial(function, part) for part in parts)
            return
        pool = ThreadPoolExecutor(min(os.cpu_count() or 1, _MAX_THREADS))
        try:
            futures = deque(pool.submit(copy_context().run, function, part) for part in parts)
            while futures:
                (future := futures.popleft()).exception()  # It is done before the pool can close.
                yield future.result
        finally:
            pool.shutdown(cancel_futures=True)

    def map(self, function: Callable[[T], R], parts: Iterable[T]) -> list[R]:
        """The results of `start`."""
        return [result() for result in self.start(function, parts)]

    def digest(self) -> bytes:
        return b"".join(self.map(lambda name: self.cells.taken(name).digest(), self.cells))

    def select(self, names: Iterable[str]) -> "Table":
        """A table of only the columns ``names``."""
        return self._with({name: self.cells.columns[name] for name in names})

    def trimmed(self, keep: Collection[str] = ()) -> "Table":
        """A table whose strings are trimmed, so that a stray space makes no class of its own.

        Args:
            keep: The columns to leave as they are.
        """
        return self._with(
            {k: c if k in keep else c.trimmed() for k, c in self.cells.columns.items()}
        )

    def _with(self, columns: Mapping[str, StoredColumn]) -> "Table":
        return Table(Cells(columns, self.cells.rows), self.count, self.decimal)

    def _stored(self, name: str) -> StoredColumn:
        return self.cells.columns[self.find(name)]

    def find(self, name: str) -> str:
        """The table's own spelling of the column ``name``. Raises `InputError` if it has none."""
        return find_column(name, self.cells)

    def find_all(self, names: Iterable[str]) -> list[str]:
        """The table's own spellings of the columns ``names``, leaving out any that it lacks."""
        return [found for name in names for found in _matches(name, self.cells)[:1]]

    def is_text(self, name: str) -> bool:
        """Whether a column is stored as text, as all of a CSV file's are, and not as numbers."""
        return self._stored(name).is_text

    def may_hold_objects(self, name: str) -> bool:
        """Whether a column's cells can be other than numbers and strings, such as lists."""
        stored = self._stored(name)
        return isinstance(stored, NumpyColumn) and stored.is_text

    def column(self, name: str) -> Column:
        """One column's cells as they are, which become an array only when rows are taken."""
        return _OneColumn(self, self.find(name))

    def text(self, name: str) -> np.ndarray:
        """Read a column as strings, with "" for missing cells."""
        cells, codes = self.distinct(name, trim=False)
        return np.asarray(cells[codes])

    def distinct(self, name: str, *, trim: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """A column's different cells as strings, by default trimmed, with "" for missing ones.

        Returns:
            The strings, in no particular order, and each row's index into them, as int32. Both may
            be read-only.
        """
        return self._stored(name).distinct(self.cells.rows, trim)

    def map_distinct(self, name: str, function: OnStrings) -> tuple[Coded, tuple[np.ndarray, ...]]:
        """The result of `distinct`, and that of a function of its strings, which all views share."""
        return self._stored(name).map_distinct(function, self.cells.rows)

    def parse(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Parse a column as float64, with NaN for cells that are missing or not numbers.

        Returns:
            The values, and a mask of the cells that hold something other than a number. Both may
            be read-only.
        """
        values, not_numbers = self._stored(name).numbers(self.decimal)
        rows = self.cells.rows
        if rows is None:
            return values, not_numbers
        return values[rows], not_numbers[rows] if not_numbers.any() else np.zeros(len(rows), bool)

    def iso_times(self, name: str) -> tuple[np.ndarray, np.ndarray] | None:
        """Parse a column quickly if all its cells are like ``2024-01-31 14:30``, or else give None.

        Returns:
            The seconds since 1970 in UTC, and those by which each cell's zone is ahead of UTC, with
            NaN where there is no time or no zone. Both may be read-only.
        """
        times, rows = self._stored(name).iso_times(), self.cells.rows
        return times if times is None or rows is None else (times[0][rows], times[1][rows])

    def with_booleans_as_numbers(self, name: str) -> "Table":
        """A table with 1 and 0 for true and false in a column. Its other cells stay as they are."""
        import pyarrow as pa

        if not self.parse(name)[1].any():
            return self
        cells, codes = self.cells.taken(self.find(name)).written()
        text = [str(BOOLEANS.get(cell.strip().lower(), cell.strip())) for cell in cells]
        column = pa.array(text, pa.large_string()).take(codes)
        return Table.from_arrow({name: column}, self.count, self.decimal)

    def holds_numbers(self, name: str) -> bool:
        """Whether a column is numeric: at least half of its filled cells are numbers.

        The other cells then count as mistakes, and not as categories.
        """
        if not self._stored(name).numbers(self.decimal)[1].any():
            return True
        values, not_numbers = self.parse(name)
        return bool(np.count_nonzero(~np.isnan(values)) >= np.count_nonzero(not_numbers))

    def sort_keys(self, name: str) -> np.ndarray:
        """Values that sort and compare as a column's cells do, even numbers too long for float64.

        They are text, with "" for missing cells, unless all cells are numbers; then NaN is missing.
        """
        values, not_numbers = self.parse(name)
        if not_numbers.any():
            return self.text(name)
        if not (np.abs(values) >= 2**53).any():
            return values
        values, known = values.copy(), ~np.isnan(values)
        cells = as_text(self.cells[self.find(name)][known])
        plain = (plain_number(cell, self.decimal) for cell in cells)
        values[known] = np.unique(list(map(ExactNumber, plain)), return_inverse=True)[1]
        return values

    def missing_cells(self, name: str) -> np.ndarray:
        """A mask of the missing cells of a column."""
        if not self.holds_numbers(name):
            return self.text(name) == ""
        values, not_numbers = self.parse(name)
        return np.isnan(values) & ~not_numbers

    def numbers(self, name: str, *, missing_ok: bool = False) -> np.ndarray:
        """Read a column as float64. A cell that is no finite float32 raises `InvalidRows`."""
        values, not_numbers = self.parse(name)
        too_large = np.abs(values) > np.finfo(np.float32).max
        if not_numbers.any() or too_large.any():
            cells = self.cells[self.find(name)]
            hint = "correct the cell; if the column holds categories, list it under `categorical`"
            refuse_rows(cells, not_numbers, f'"{{}}" is not a number, in column "{name}"', hint)
            refuse_rows(cells, too_large, f'{{}} is too large, in column "{name}"')
        if not missing_ok:
            refuse_missing(name, np.isnan(values))
        return values

    def matrix(self) -> np.ndarray:
        """Stack the columns as ``[rows, columns]``: int64 if all cells are whole, else float64."""
        columns = [self.numbers(name) for name in self.cells]
        values = np.stack(columns, axis=1) if columns else np.empty((self.count, 0))
        fits = (values == np.rint(values)).all() and (np.abs(values) < 2**31).all()
        return values.astype(np.int64) if fits else values


@dataclass(frozen=True, eq=False)
class _OneColumn(LazyColumn):
    table: Table
    name: str

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        return self.table[rows].cells[self.name]


def refuse_missing(name: str, missing: np.ndarray) -> None:
    """Raise `InvalidRows` for the rows in which column ``name`` has a ``missing`` cell."""
    hint = (
        "fill it in, or train with a rule: `missing: mean` or `median` fills in inputs, "
        "`missing: drop` leaves out such rows, and `unlabelled: drop` those without a label"
    )
    refuse_rows(missing, missing, f'column "{name}" is empty or NaN', hint)


def counts_by_column(counts: Mapping[str, int], examples: Mapping[str, str] | None = None) -> str:
    """Describe counts for a warning, the largest first: ``2 in "town" (such as "Bern"), ...``."""
    ordered = sorted(counts, key=lambda name: -counts[name])
    parts = []
    for name in ordered[:_MAX_COLUMNS_SHOWN]:
        parts.append(f'{counts[name]:,} in "{name}"')
        if examples and name in examples:
            parts[-1] += f" (such as {json.dumps(examples[name][:40], ensure_ascii=False)})"
    if rest := ordered[_MAX_COLUMNS_SHOWN:]:
        parts.append(f"{sum(counts[name] for name in rest):,} in {len(rest):,} more")
    return ", ".join(parts)

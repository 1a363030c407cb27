"""Matching the ``columns`` of a job to the headings of a table."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from singax.base.errors import InputError, Problems
from singax.data.columns import Column, LazyColumn, Subset
from singax.data.kinds.base import Kind
from singax.data.rows import Rows
from singax.data.table import Table, find_column


def kinds_by_heading(columns: Mapping[str, Kind], headings: Collection[str]) -> dict[str, Kind]:
    """The listed columns under a table's own spellings of their headings, all of which it must have."""
    found: dict[str, Kind] = {}
    problems = Problems()
    for name, kind in columns.items():
        with problems.gather():
            if (heading := find_column(name, headings)) in found:
                raise InputError(f'the column "{heading}" is listed twice under `columns`')
            found[heading] = kind
    problems.check()
    return found


@dataclass(frozen=True, eq=False)
class _SortKeys(LazyColumn):
    """A column's `Kind.sort_keys`, which are computed only if a split asks for them."""

    rows: Rows
    table: Table
    name: str
    kind: Kind

    @cached_property
    def _values(self) -> np.ndarray:
        with self.rows.locating_errors(self.name):
            return self.kind.sort_keys(self.table, self.name)

    def __len__(self) -> int:
        return len(self.table)

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        return self._values[rows]


def with_sort_keys(rows: Rows, table: Table, kinds: Mapping[str, Kind]) -> Rows:
    """Have splits read the columns by their kinds, so that no spelling changes the held-out rows."""
    keys = {name: _SortKeys(rows, table, name, kind) for name, kind in kinds.items()}
    return replace(rows, keys={**rows.keys, **keys})


def unsplit(column: Column) -> Any:
    """The column of which this one is some rows, or else itself."""
    return unsplit(column.column) if isinstance(column, Subset) else column


def kinds_of(rows: Rows, field: str) -> dict[str, Kind]:
    """The kind of each column of the raw x or y of rows that `with_sort_keys` gave."""
    if field not in rows.columns:
        return {}
    return {name: unsplit(rows.keys[name]).kind for name in unsplit(rows.columns[field]).cells}


def listed_label(rows: Rows) -> Kind | None:
    """The kind of the first label column, if the rows are those of a table with ``columns``."""
    table = unsplit(rows.columns["y"])
    keys = rows.keys.get(next(iter(table.cells))) if isinstance(table, Table) else None
    return found.kind if keys and isinstance(found := unsplit(keys), _SortKeys) else None

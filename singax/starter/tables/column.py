"""`Column`: what the guesses need to know about one column, each computed once and on demand."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from singax.data.columns import random_rows
from singax.data.kinds import Number
from singax.data.kinds.amounts import parse_amounts
from singax.data.kinds.boolean import parse_booleans
from singax.data.kinds.category import category_key
from singax.data.kinds.cells import is_missing
from singax.data.table import Table
from singax.starter.config import ColumnGuess, quoted
from singax.starter.tables.headings import Meaning, meaning

SAMPLED_CELLS = 500
_STRAY_SHARE = 0.05
_STRAY_WORDS = 3
_ENOUGH_VALUES = 10
"""With fewer different numbers than this, a word among them is one more category, as "3+" is."""


def ranks(values: np.ndarray) -> np.ndarray:
    """Each value's place in order, with equal values sharing their mean place, and NaN last."""
    _, codes, counts = np.unique(values, return_inverse=True, return_counts=True)
    return np.asarray((np.cumsum(counts) - counts / 2)[codes])


class Cells(NamedTuple):
    """Different cells, and the number of rows that have each."""

    values: np.ndarray
    counts: np.ndarray

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    def where(self, keep: np.ndarray) -> "Cells":
        return Cells(self.values[keep], self.counts[keep])

    def usual(self, most: int = 1) -> str:
        """The most frequent cells in quotes, with long ones cut."""
        some = self.where(np.argsort(-self.counts, kind="stable")[:SAMPLED_CELLS])
        ordered = sorted(zip(-some.counts, some.values, strict=True))[:most]
        return quoted([cell if len(cell) <= 30 else f"{cell[:27]}..." for _, cell in ordered])


@dataclass(frozen=True, eq=False)
class Column:
    """A table's column. Numbers are judged by value, so that the file's format does not matter."""

    table: Table
    name: str
    said_to_be_numbers: bool = False
    """Whether any minority of words counts as mistakes."""

    @cached_property
    def meaning(self) -> Meaning | None:
        return meaning(self.name)

    @cached_property
    def words(self) -> Cells:
        """The cells that are neither plain numbers nor missing."""
        values, others = self.table.parse(self.name)
        found = self._cells(np.flatnonzero(others))
        if len(found.values) == 1 and np.isnan(values).all():
            # Beside one other word, "-" is the opposite of "+", and "None" of "Mild".
            cells, codes = self.table.distinct(self.name)
            named = np.array([cell.lower() in ("-", "none") for cell in cells])
            return Cells(cells, np.bincount(codes)).where(named | ~is_missing(cells, marks=True))
        return found

    @cached_property
    def cells(self) -> Cells:
        """All the cells that are not missing. This is slow for a column of measurements."""
        return self._cells(np.arange(len(self.table))) if len(self._plain_values) else self.words

    @cached_property
    def sample(self) -> list[str]:
        """The cells of some rows that are not missing, as the file spells them."""
        values, others = self.table.parse(self.name)
        filled = np.flatnonzero(others | ~np.isnan(values))
        found = self._cells(filled[random_rows(len(filled), SAMPLED_CELLS)])
        return sorted(np.repeat(found.values, found.counts))

    def _cells(self, rows: np.ndarray) -> Cells:
        if not len(rows):
            return Cells(np.empty(0, object), np.empty(0, np.int64))
        values, codes = self.table.select([self.name])[rows].distinct(self.name)
        return Cells(values, np.bincount(codes)).where(~is_missing(values, marks=True))

    @cached_property
    def filled(self) -> int:
        """The number of rows in which the column is not missing."""
        return int(np.count_nonzero(~np.isnan(self.table.parse(self.name)[0]))) + self.words.rows

    @cached_property
    def distinct(self) -> int:
        """The number of different values."""
        words = self.words.values
        few = len(words) <= SAMPLED_CELLS  # Among more, a few spellings make no difference.
        return len(self._plain_values) + len(set(map(category_key, words)) if few else words)

    @cached_property
    def _plain_values(self) -> np.ndarray:
        values = self.table.parse(self.name)[0]
        if (np.abs(values) >= 2**53).any() and not self.words.rows:
            values = self.table.sort_keys(self.name)  # Long IDs are equal as floats.
        return np.unique(values[~np.isnan(values)])

    @property
    def is_unique(self) -> bool:
        """Whether the rows differ in this column, but for a few that may have been pasted twice."""
        return self.distinct >= 0.95 * self.filled

    @cached_property
    def holds_booleans(self) -> bool:
        """Whether every cell is a yes or a no."""
        return self.distinct <= _ENOUGH_VALUES and not parse_booleans(self.cells.values)[1].any()

    @property
    def is_boolean(self) -> bool:
        """Whether the cells are yes and no, and both occur."""
        return self.holds_booleans and len(set(parse_booleans(self.cells.values)[0])) == 2

    @cached_property
    def number_strays(self) -> Cells | None:
        """The few cells that are no numbers, or None if this is no column of numbers."""
        decimal = self.table.decimal
        return self.strays(lambda cells: parse_amounts(cells, decimal), self.words)

    @property
    def is_numeric(self) -> bool:
        return self.number_strays is not None

    @cached_property
    def numbers(self) -> np.ndarray:
        """Each row's value, or NaN."""
        if not self.words.rows:
            return self.table.parse(self.name)[0]
        return Number().values(self.table, self.name)

    @cached_property
    def unit(self) -> str:
        """The currency or percent sign of most of the cells that have one."""
        some = self.words.values[random_rows(len(self.words.values), SAMPLED_CELLS)]
        units = list(filter(None, parse_amounts(some, self.table.decimal).units))
        return max(sorted(set(units)), key=units.count, default="")

    @cached_property
    def is_whole(self) -> bool:
        """Whether the column holds whole numbers without a unit."""
        if not self.is_numeric or self.unit:
            return False
        known = self.numbers[~np.isnan(self.numbers)]
        return bool(np.isfinite(known).all() and (known == np.rint(known)).all())

    @cached_property
    def with_leading_zero(self) -> str | None:
        """A cell such as ``00501``. Two digits do not count, since hours and months have them."""
        if not self.table.is_text(self.name):
            return None
        padded = (cell for cell in self.sample if len(cell) > 2 and cell[0] == "0")
        return next(filter(str.isdecimal, padded), None)

    def strays(self, parse: Callable[[np.ndarray], Any], cells: Cells) -> Cells | None:
        """The ``cells`` that ``parse`` finds wrong, or None if they are too many to be mistakes."""
        allowed = _STRAY_SHARE * self.filled
        if len(cells.values) > SAMPLED_CELLS and cells.rows > allowed:
            some = cells.values[random_rows(len(cells.values), SAMPLED_CELLS)]
            if parse(some).wrong.mean() > 0.5:
                return None
        wrong = cells.where(parse(cells.values).wrong) if cells.rows else cells
        if not wrong.rows:
            return wrong
        if self.said_to_be_numbers and 2 * wrong.rows < self.filled:
            return wrong
        varied = self.distinct - len(wrong.values) >= min(_ENOUGH_VALUES, 0.6 * self.filled)
        few = wrong.rows <= allowed or len(wrong.values) <= _STRAY_WORDS
        return wrong if varied and few else None

    def keys(self, rows: np.ndarray) -> np.ndarray:
        """A float for each of ``rows`` that is equal where the cells are, and NaN for a gap."""
        if self.is_numeric:
            return np.asarray(self.numbers[rows])
        values, codes = self.table.select([self.name])[rows].distinct(self.name)
        return np.asarray(np.where(is_missing(values), np.nan, ranks(values))[codes])


Guessed = tuple[Column, ColumnGuess]

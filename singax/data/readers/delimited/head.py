"""The first rows of a CSV file: its titles and its header, and where its data starts."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

from singax.base.errors import InputError, Problem
from singax.base.position import Position
from singax.data.readers.delimited.dialect import Dialect, OpenQuote
from singax.data.readers.tables.layout import SNIFFED_RECORDS, Record, count_title_rows
from singax.data.table import trim_cell


@dataclass(frozen=True)
class Head:
    """What the first rows of a file say about the others."""

    dialect: Dialect
    titles: list[Record]
    header: Record | None
    data_line: int
    """The line of the first row of data."""
    names: list[str]
    usual_width: int
    """The number of cells in most rows. A delimiter at their ends can make it more than ``names``."""
    padding: str
    """The characters that lay out a file of prose, and are no part of its cells."""

    @cached_property
    def width(self) -> int:
        """The number of cells that a row must have: up to the last column with a name."""
        return max(i + 1 for i, name in enumerate(self.names) if name)

    def is_ragged(self, cells: list[str]) -> bool:
        return len(cells) < self.width or any(cells[len(self.names) :])

    def ragged(self, cells: list[str], position: Position) -> Problem:
        """The problem of a row that `is_ragged`."""
        line = self.header.line if self.header else self.data_line
        return Problem(
            f"this row has {len(cells)} cells, but line {line} has {self.width}",
            position,
            hint="quote a cell that holds the delimiter; a short last row means a cut-off file",
        )


def read_head(dialect: Dialect, has_header: bool | Callable[[list[str]], bool]) -> Head:
    """Read the first rows. ``has_header`` is the ``header`` of `read_delimited`."""
    try:
        records = list(itertools.islice(dialect.records(), SNIFFED_RECORDS + 1))
    except OpenQuote as error:
        raise dialect.unclosed(error.line) from None
    count = count_title_rows(records)
    if not isinstance(has_header, bool):
        has_header = bool(records) and has_header(records[count].cells)
    if not (data := records[count + 1 :] if has_header else records):
        raise InputError("there are no rows", Position(dialect.file.name))
    usual_width = Counter(len(record.cells) for record in data).most_common(1)[0][0]
    if not has_header:
        names = [str(i + 1) for i in range(len(data[0].cells))]
        return Head(dialect, [], None, data[0].line, names, usual_width, "")
    header = records[count]
    padding = " \t" if dialect.prose and _is_padded(dialect, header) else ""
    return Head(dialect, records[:count], header, data[0].line, header.cells, usual_width, padding)


def as_written(dialect: Dialect, record: Record, lines: Iterable[str]) -> list[str]:
    """Parse a row again, with untrimmed cells, from the ``lines`` that start with it."""
    # A quotation mark after a space opens a cell only if the space is skipped.
    for skip, copy in zip((False, True), itertools.tee(lines), strict=True):
        cells: list[str] = next(dialect.reader(copy, skipinitialspace=skip))
        if list(map(trim_cell, cells)) == record.cells:
            return cells
    return record.cells


def _is_padded(dialect: Dialect, header: Record) -> bool:
    with dialect.open(header.line) as text:
        return any(cell != cell.strip() for cell in as_written(dialect, header, text))

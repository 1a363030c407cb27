"""The layout of a table as spreadsheets have it: titles, the header, empty rows and totals."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from singax.base.errors import Problem, Problems
from singax.base.position import Position
from singax.data.table import is_number, parse_number

log = logging.getLogger("singax")

SNIFFED_RECORDS = 50
_TOTAL = re.compile(
    r"((grand )?totals?|sum(me)?|gesamt|totale|totaal|итого|[合总]计|合計):?", re.IGNORECASE
)

LinePosition = Callable[[int], Position]
"""Gives the position of a file's line, or of a sheet's row."""


class Record(NamedTuple):
    """One row that is not empty, as trimmed text, with the line that it starts on."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


def count_title_rows(records: Sequence[Record]) -> int:
    """Count the title rows above the header: short rows that a full row of names follows."""
    records = records[:SNIFFED_RECORDS]
    usual = Counter(record.filled for record in records)
    width = max(usual, key=lambda filled: (usual[filled], filled), default=0)
    for at, record in enumerate(records):
        # pandas leaves the heading of its index column empty.
        if record.filled + (not record.cells[0]) >= width:
            above = max((title.filled for title in records[:at]), default=0)
            return at if above == 1 or not any(map(is_number, record.cells)) else 0
    return 0


def check_headings(names: Iterable[str], position: Position, problems: Problems) -> None:
    """Add a problem for each heading that occurs more than once."""
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            hint = "rename one; if this line is data and not a header, set `header: false`"
            problems.add(f'{count} columns are called "{name}"', position, hint=hint)


def warn_of_skipped_rows(
    position: LinePosition, titles: Sequence[Record], empty: Sequence[int]
) -> None:
    """Warn of titles, and of the ``empty`` lines among the data, which shift rows of predictions."""
    if titles:
        cause = f"rows skipped as a title above the header: {len(titles):,}"
        log.warning("%s", Problem(cause, _unquoted(position(titles[0].line))))
    if len(empty):
        cause = f"empty rows skipped among the data: {len(empty):,}"
        log.warning("%s", Problem(cause, _unquoted(position(empty[0]))))


def warn_if_header_is_data(position: LinePosition, header: Record) -> None:
    """Warn of a header that is mostly numbers, unless they ascend as years or positions do."""
    parsed = (parse_number(cell.replace(",", "."), ".") for cell in header.cells)
    numbers = [number for number in parsed if number is not None]
    if 2 * len(numbers) > header.filled and numbers != sorted(set(numbers)):
        cause = "this row is taken as the header; if it is data, set `header: false`"
        log.warning("%s", Problem(cause, _unquoted(position(header.line))))


def warn_if_totals_are_data(
    position: LinePosition, last: Record, occurs_earlier: Callable[[str], bool]
) -> None:
    """Warn of a last row that is called a total, unless that word ``occurs_earlier`` too."""
    name = next(filter(None, last.cells))
    if _TOTAL.fullmatch(name) and not occurs_earlier(name):
        cause = f'the row "{name}" is read as data; if it sums up the others, delete it'
        log.warning("%s", Problem(cause, _unquoted(position(last.line))))


def _unquoted(position: Position) -> Position:
    return Position(position.file, position.line)

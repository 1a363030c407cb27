"""The file of bad rows that ``predict`` sets aside: writing it, and reading it once it is corrected.

It has each row's place in the input, the cause, the row's cells, and any text that fits no column.
"""

import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from singax.base.errors import Problem
from singax.data.readers.chunks import Chunk, Malformed
from singax.data.table import Table, as_text
from singax.data.writers.delimited import FORMULA

LINE, ROW, CAUSE, UNREAD = "input_line", "input_row", "reject_cause", "unread_text"
_QUOTED_FORMULA = re.compile(f"'+{FORMULA}")


class BadRow(NamedTuple):
    """A row that gets no prediction.

    Attributes:
        place: Its line in the input, or its index if the input has no lines.
        cells: Its cells, which may be more or fewer than there are columns.
        text: Its whole line, if that has no cells.
    """

    place: int
    problems: Sequence[Problem]
    cells: Sequence[Any] = ()
    text: str = ""


def rejects_table(
    rows: Sequence[BadRow], counted_by: str, headings: Sequence[str]
) -> dict[str, np.ndarray]:
    """The columns of a rejects file.

    Args:
        counted_by: `LINE` or `ROW`, whichever the rows' places are.
        headings: Those of the input.
    """
    ours = [counted_by, CAUSE, UNREAD] if counted_by == LINE else [counted_by, CAUSE]
    while not set(ours).isdisjoint(headings):
        ours = [f"{name}_" for name in ours]
    names, width = [*ours[:2], *map(_text, headings), *ours[2:]], len(headings)
    table = np.full((len(rows), width + 3), "", object)
    for line, row in zip(table, rows, strict=True):
        causes = (re.sub(r"^row \d+: ", "", problem.message) for problem in row.problems)
        cells = list(map(_text, row.cells))
        line[:2] = str(row.place), "; ".join(causes)
        line[2 : 2 + min(len(cells), width)] = cells[:width]
        line[-1] = row.text or ", ".join(filter(None, cells[width:]))
    return dict(zip(names, table.T, strict=False))


def _text(cell: Any) -> str:
    """A cell as text. The writer puts a quote before a formula, so one that is there is doubled."""
    if isinstance(cell, list | dict):
        return json.dumps(cell, ensure_ascii=False, default=str)
    if not isinstance(cell, str):
        return "" if cell is None or cell != cell else str(as_text(np.array([cell]))[0])
    return f"'{cell}" if _QUOTED_FORMULA.match(cell) else cell


def _original(cell: Any) -> Any:
    return cell[1:] if isinstance(cell, str) and _QUOTED_FORMULA.match(cell) else cell


def counted_by(headings: Collection[str], known: Collection[str]) -> str | None:
    """`LINE` or `ROW` if these headings are a rejects file's, and the model has no ``known`` use
    for that column.
    """
    first = next(iter(headings), None)
    return first if first in (LINE, ROW) and first not in known else None


def as_first_given(chunk: Chunk, counted_by: str) -> tuple[Chunk, np.ndarray, list[BadRow]]:
    """Undo what `rejects_table` added to some rows.

    Returns:
        The rows, their places in the first input (-1 for a new row), and those that are malformed.
    """
    table = chunk.table
    places = np.nan_to_num(table.parse(counted_by)[0], nan=-1).astype(np.int64)
    own = {
        at: name for at, name in enumerate(table.cells) if name not in (counted_by, CAUSE, UNREAD)
    }
    cells = {
        _original(name): np.fromiter(map(_original, table.cells[name]), object, len(table))
        for name in own.values()
    }
    bad = [_malformed_again(row, own, len(table.cells)) for row in chunk.malformed]
    unread = table.text(UNREAD) if UNREAD in table.cells else np.full(len(table), "", object)
    for row in np.flatnonzero(unread != "").tolist():
        hint = "move its text into the row's other cells"
        problem = Problem(f'column "{UNREAD}" is not empty', chunk.locate(row)[0], hint=hint)
        found = [column[row] for column in cells.values()]
        bad.append(BadRow(int(places[row]), [problem], found, _original(unread[row])))
    kept = np.flatnonzero(unread == "")
    rest = Table(cells, len(table), table.decimal)[kept]
    return Chunk(rest, lambda row: chunk.locate(int(kept[row]))), places[kept], bad


def _malformed_again(row: Malformed, own: Mapping[int, str], width: int) -> BadRow:
    place = int(row.cells[0]) if row.cells and row.cells[0].isdecimal() else -1
    cells = [_original(cell) for at, cell in enumerate(row.cells) if at in own or at >= width]
    return BadRow(place, [row.problem], cells, row.text)

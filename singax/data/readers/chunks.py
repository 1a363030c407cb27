"""`TableFile`: a table that is read a few rows at a time, so that it need not fit in memory."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from singax.base.errors import Problem
from singax.data.rows import RowPosition
from singax.data.table import Table


class Malformed(NamedTuple):
    """A row that does not split into the table's columns.

    Attributes:
        problem: The cause, with the row's line.
        cells: The cells that it has, if it has too few or too many.
        text: The whole line, if it has no cells, as a line that is not JSON.
    """

    problem: Problem
    cells: Sequence[str] = ()
    text: str = ""


class Chunk(NamedTuple):
    """Consecutive rows of a table.

    Attributes:
        table: The rows that are not malformed, which may be none.
        locate: Maps a row of ``table`` to its position in the whole file.
        lines: The line that each row of ``table`` starts on, if the format has lines.
        stored: The same rows as an Arrow table, if the format has types of its own.
    """

    table: Table
    locate: Callable[[int], RowPosition]
    lines: np.ndarray | None = None
    malformed: Sequence[Malformed] = ()
    stored: Any = None


class TableFile(NamedTuple):
    """An opened table. Whatever depends on the whole file, such as its decimal mark, is settled.

    Attributes:
        rows: The number of rows, malformed ones included.
        chunks: Reads the file from its start, in chunks of exactly that many rows but for the last.
    """

    rows: int
    chunks: Callable[[int], Iterator[Chunk]]

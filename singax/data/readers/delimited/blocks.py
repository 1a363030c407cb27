"""Parsing the data rows of a CSV file, a block of lines at a time.

pyarrow parses the blocks, on several threads. It cannot skip the spaces before a quoted cell, nor
take rows of several lengths, so a block with those goes to the standard library's reader.
"""

import io
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TextIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from singax.base.position import Position
from singax.data.readers.delimited.dialect import OpenQuote
from singax.data.readers.delimited.head import Head, as_written
from singax.data.readers.tables.layout import Record
from singax.data.table import strings

BLOCK_CHARACTERS = 2 << 20
_USUAL_COLUMNS, _MAX_GROWTH = 100, 8
"""Blocks of wider tables are longer, up to a limit, since each column of a block takes some time."""
_MAX_LINES_TO_CLOSE = 1000


@dataclass(frozen=True, eq=False)
class Excerpt:
    """Whole lines of a file."""

    text: str
    first_line: int

    @cached_property
    def lines(self) -> list[str]:
        return list(io.StringIO(self.text, newline=""))


@dataclass(frozen=True, eq=False)
class Block:
    """Consecutive rows of a file."""

    columns: Sequence[Any]
    """For each of the header's names, an Arrow array of trimmed strings."""
    written: Sequence[Any]
    """The columns as a table gets them: untrimmed in a file of prose, and else the same."""
    lines: np.ndarray
    """The line that each row of the columns starts on."""
    empty: np.ndarray
    """The lines of the empty rows."""
    ragged: Sequence[Record] = ()
    excerpt: Excerpt | None = None

    @property
    def starts(self) -> np.ndarray:
        """The lines of the rows, ragged ones included."""
        if not self.ragged:
            return self.lines
        return np.sort(np.append(self.lines, [record.line for record in self.ragged]))

    def record(self, row: int) -> Record:
        return Record(int(self.lines[row]), [column[row].as_py() for column in self.columns])

    def between(self, first_line: int, last_line: int) -> "Block":
        """The rows that start on these lines or between them."""
        rows = slice(*np.searchsorted(self.lines, [first_line, last_line + 1]).tolist())
        return replace(
            self,
            columns=[column[rows] for column in self.columns],
            written=[column[rows] for column in self.written],
            lines=self.lines[rows],
            ragged=[record for record in self.ragged if first_line <= record.line <= last_line],
        )

    def position(self, head: Head, line: int) -> Position:
        """A row's position. Without the excerpt, its text is put together from its cells."""
        if self.excerpt:
            text = self.excerpt.lines[line - self.excerpt.first_line]
        else:
            mark = head.dialect.delimiter
            cells = self.record(int(np.searchsorted(self.lines, line))).cells
            text = mark.join(f'"{cell}"' if mark in cell else cell for cell in cells).splitlines()[
                0
            ]
        return Position(head.dialect.file.name, line, text.rstrip("\r\n"))


def read_blocks(head: Head, threads: int) -> Iterator[Block]:
    """Parse all of a file's data. Besides the block that is yielded, ``threads`` are in memory."""
    line, unfinished = head.data_line, ""
    with head.dialect.open(line) as file, ThreadPoolExecutor(threads) as pool:
        for text, parsed in _parsed_ahead(head, file, pool, threads):
            if parsed and not unfinished:
                block, count = parsed
                lines, empty = block.lines + line, block.empty + line
                yield replace(block, lines=lines, empty=empty, excerpt=Excerpt(text, line))
            elif unfinished and '"' not in text:
                count, unfinished = 0, unfinished + text
            else:
                excerpt = Excerpt(unfinished + text, line)
                block, count = _parse_irregular(head, excerpt)
                unfinished = "".join(excerpt.lines[count:])
                yield block
            line += count
    if unfinished:
        raise head.dialect.unclosed(line)


def _parsed_ahead(
    head: Head, file: TextIO, pool: ThreadPoolExecutor, ahead: int
) -> Iterator[tuple[str, tuple[Block, int] | None]]:
    """Yield each block's text with the result of `_parse`, which assumes that it starts a row."""
    size = BLOCK_CHARACTERS * min(1 + head.usual_width // _USUAL_COLUMNS, _MAX_GROWTH)
    waiting: deque[tuple[str, Future[tuple[Block, int] | None]]] = deque()
    while (text := _read_lines(file, size)) or waiting:
        if text:
            waiting.append((text, pool.submit(_parse, head, text)))
        if not text or len(waiting) > ahead:
            oldest, parsed = waiting.popleft()
            yield oldest, parsed.result()


def _read_lines(file: TextIO, size: int) -> str:
    """Read whole lines, if possible up to where the quotation marks pair up, as between rows."""
    parts = [file.read(size), file.readline()]
    marks = sum(part.count('"') for part in parts if '"' in part)
    while marks % 2 and parts[-1] and len(parts) < _MAX_LINES_TO_CLOSE:
        parts.append(file.readline())
        marks += parts[-1].count('"')
    return "".join(parts)


def _parse(head: Head, text: str) -> tuple[Block, int] | None:
    """Parse lines with pyarrow. Returns the block, with lines from 0, and the number of lines.

    The result is None if the lines need `_parse_irregular`.
    """
    if (raw := _split(head, text)) is None:
        return None
    columns = [strings.trim(column) for column in raw]
    if not all(strings.are_empty(column).all() for column in columns[len(head.names) :]):
        return None
    heights = np.ones(len(raw[0]), np.int64)
    for column, trimmed in zip(raw, columns, strict=True) if '"' in text else ():
        if not trimmed.equals(column) and pc.any(pc.match_substring_regex(column, '^ +"')).as_py():
            return None
        if strings.has_any(column, b"\r\n"):
            heights += strings.to_numpy(pc.count_substring_regex(column, r"\r\n|\r|\n"))
    lines, empty = np.cumsum(heights) - heights, np.ones(len(heights), bool)
    for column in columns:
        if not (empty := empty & strings.are_empty(column)).any():
            break

    def fitted(found: list[Any]) -> list[Any]:
        blank = [pa.repeat("", len(lines)) for _ in head.names[len(found) :]]
        kept = [*found, *blank][: len(head.names)]
        return [column.filter(~empty) for column in kept] if empty.any() else kept

    written = columns = fitted(columns)
    if head.dialect.prose:
        written = fitted([pc.ascii_trim(column, head.padding) for column in raw])
    return Block(columns, written, lines[~empty], lines[empty]), int(heights.sum())


def _split(head: Head, text: str) -> list[Any] | None:
    """The columns of lines as they are written, or None unless all are rows of the usual width."""
    delimiter, names = head.dialect.delimiter, [str(i) for i in range(head.usual_width)]
    unsupported = delimiter == " " or not delimiter.isascii() or text[0] == "\N{BYTE ORDER MARK}"
    if unsupported or head.usual_width < head.width:
        return None
    # A last empty line becomes an empty row, unless a quoted cell is still open.
    data = text.encode() + (b"\n" if text.endswith("\n") else b"\n\n")
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(data) + 1, column_names=names
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                quote_char=head.dialect.quoted and '"',
                newlines_in_values=True,
                ignore_empty_lines=False,
            ),
            pyarrow.csv.ConvertOptions(
                check_utf8=False, column_types=dict.fromkeys(names, pa.string())
            ),
        )
    except pa.ArrowInvalid:
        return None
    if table.columns[-1][-1].as_py():
        return None
    return [column.chunk(0)[:-1] for column in table.combine_chunks().columns]


def _parse_irregular(head: Head, excerpt: Excerpt) -> tuple[Block, int]:
    """Parse lines with the standard library, up to any row that goes on after them.

    Returns:
        The block, and the number of lines that it takes up.
    """
    rows: list[Record] = []
    ragged, empty, count = [], [], len(excerpt.lines)
    try:
        for row in head.dialect.rows(excerpt.lines, excerpt.first_line):
            if not any(row.cells):
                empty.append(row.line)
            elif head.is_ragged(row.cells):
                ragged.append(row)
            else:
                rows.append(row)
    except OpenQuote as error:
        count = error.line - excerpt.first_line
    written = columns = _columns([row.cells for row in rows], len(head.names))
    if head.dialect.prose:
        written = _columns([_untrimmed(head, excerpt, row) for row in rows], len(head.names))
    lines = np.array([row.line for row in rows], np.int64)
    return Block(columns, written, lines, np.array(empty, np.int64), ragged, excerpt), count


def _untrimmed(head: Head, excerpt: Excerpt, row: Record) -> list[str]:
    rest = range(row.line - excerpt.first_line, len(excerpt.lines))
    cells = as_written(head.dialect, row, map(excerpt.lines.__getitem__, rest))
    return [cell.strip(head.padding) for cell in cells]


def _columns(rows: list[list[str]], width: int) -> list[Any]:
    return [
        pa.array([row[i] if i < len(row) else "" for row in rows], pa.string())
        for i in range(width)
    ]

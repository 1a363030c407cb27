"""Reading a CSV file whole or in chunks. Both make the same decisions, in one pass over it."""

import bisect
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, Unpack

import numpy as np

from singax.base.errors import MAX_PROBLEMS_SHOWN, Problems
from singax.base.position import Position
from singax.base.text_files import Encodings, TextFile
from singax.data.readers.chunks import Chunk, Malformed, TableFile
from singax.data.readers.delimited.decimal_mark import DecimalVotes
from singax.data.readers.delimited.dialect import among, detect_dialect
from singax.data.readers.delimited.head import Head, read_head
from singax.data.readers.formats import refuse_other_formats
from singax.data.readers.tables import layout
from singax.data.rows import RowPosition
from singax.data.table import Decimal, Table

if TYPE_CHECKING:
    from singax.data.readers.delimited.blocks import Block

_MAX_THREADS = 8


class CsvOptions(TypedDict, total=False):
    """How to read a CSV file.

    Attributes:
        delimiter: By default detected.
        decimal: The decimal mark; by default detected.
        header: Whether the first row names the columns, as by default, or a function that decides
            from its cells.
        usual_decimal: The decimal mark to take if the file's numbers fit both.
        prose: For a file of text to tokenize, the headings that the text may have. Cells are then
            not trimmed, and the line ends in them become line feeds.
    """

    delimiter: str | None
    decimal: Decimal | None
    header: bool | Callable[[list[str]], bool]
    encoding: Encodings | None
    usual_decimal: Decimal | None
    prose: Collection[str]


def read_delimited(
    path: Path, **options: Unpack[CsvOptions]
) -> tuple[Table, Callable[[int], RowPosition]]:
    """Read a CSV file as a table of text cells.

    Returns:
        The table, and a function from a row number to that row's position in the file.
    """
    import pyarrow as pa

    from singax.data.readers.delimited.blocks import read_blocks

    head, problems = _start(path, options)
    _keep_freed_memory()
    blocks: list[Block] = []
    for block in read_blocks(head, min(pa.cpu_count(), _MAX_THREADS)):
        for line, cells in block.ragged[: MAX_PROBLEMS_SHOWN + 1 - len(problems.found)]:
            problems.found.append(head.ragged(cells, block.position(head, line)))
        if len(problems.found) > MAX_PROBLEMS_SHOWN:
            break
        blocks.append(replace(block, excerpt=None) if blocks else block)
    problems.check()
    chunk = _survey(head, lambda: blocks, options).chunk(blocks)
    return chunk.table, chunk.locate


def _keep_freed_memory() -> None:
    """Have glibc reuse the memory of a block's text, and not fault in new pages for each block.

    Freeing a large allocation raises its thresholds for returning memory to the system: see
    M_MMAP_THRESHOLD in mallopt(3). This takes a quarter off the time to read a long file.
    """
    np.empty(12 << 20, np.uint8)


def open_delimited(path: Path, **options: Unpack[CsvOptions]) -> TableFile:
    """Open a CSV file to read it in chunks, with bounded memory. Ragged rows are no error."""
    from singax.data.readers.delimited.blocks import read_blocks

    head, problems = _start(path, options)
    problems.check()
    survey = _survey(head, lambda: read_blocks(head, 1), options)
    return TableFile(
        survey.rows, lambda size: map(survey.chunk, _regrouped(read_blocks(head, 1), size))
    )


def _start(path: Path, options: CsvOptions) -> tuple[Head, Problems]:
    refuse_other_formats(path)
    file, problems = TextFile(path, options.get("encoding")), Problems()
    dialect = detect_dialect(file, options.get("delimiter"), options.get("prose", ()))
    head = read_head(dialect, options.get("header", True))
    if head.header:
        layout.check_headings(head.names, file.position(head.header.line), problems)
    return head, problems


@dataclass(frozen=True)
class _Survey:
    """What depends on all of a file's rows."""

    head: Head
    rows: int
    places: dict[str, int]
    decimal: Decimal

    def chunk(self, blocks: "list[Block]") -> Chunk:
        """Join consecutive blocks."""
        import pyarrow as pa

        head, lines = self.head, np.concatenate([block.lines for block in blocks])
        ends = np.cumsum([len(block.lines) for block in blocks]).tolist()

        def locate(row: int) -> RowPosition:
            line = int(lines[row])
            return blocks[bisect.bisect_right(ends, row)].position(head, line), f"row {line}"

        columns = {
            name: pa.chunked_array([block.written[place] for block in blocks])
            for name, place in self.places.items()
        }
        malformed = [
            Malformed(head.ragged(cells, block.position(head, line)), cells)
            for block in blocks
            for line, cells in block.ragged
        ]
        return Chunk(Table.from_arrow(columns, len(lines), self.decimal), locate, lines, malformed)


@dataclass
class _EmptyRows:
    """A count of the empty rows among the data, which leaves out those at its end."""

    first_line: int = 0
    seen: int = 0
    among_data: int = 0

    def add(self, block: "Block") -> None:
        if len(starts := block.starts):
            self.among_data = self.seen + int(np.count_nonzero(block.empty < starts[-1]))
        if len(block.empty) and not self.seen:
            self.first_line = int(block.empty[0])
        self.seen += len(block.empty)


def _survey(head: Head, blocks: "Callable[[], Iterable[Block]]", options: CsvOptions) -> _Survey:
    """Go through a file's blocks, settle its columns and decimal mark, and give its warnings."""
    from singax.data.table import strings

    prose = {head.names.index(name) for name in among(head.names, options.get("prose", ()))}
    votes = DecimalVotes(points_may_group=head.dialect.delimiter == ";")
    unused = {place for place, name in enumerate(head.names) if not name}
    rows, empty, last = 0, _EmptyRows(), None
    for block in blocks():
        rows += len(block.starts)
        empty.add(block)
        unused = {place for place in unused if strings.are_empty(block.columns[place]).all()}
        if not options.get("decimal"):
            others = [column for place, column in enumerate(block.columns) if place not in prose]
            votes.add(others, block.lines, partial(block.position, head))
        last = block if len(block.lines) else last
    decimal = options.get("decimal") or votes.mark(options.get("usual_decimal"))
    position = partial(Position, head.dialect.file.name)
    # The warning needs only the first of the lines, and their number.
    empty_lines = range(empty.first_line, empty.first_line + empty.among_data)
    layout.warn_of_skipped_rows(position, head.titles, empty_lines)
    if last:
        row = last.record(-1)
        layout.warn_if_totals_are_data(
            position, row, lambda name: _occurs(name, blocks(), row.line)
        )
    if head.header:
        layout.warn_if_header_is_data(position, head.header)
    places = {name or f"column {i + 1}": i for i, name in enumerate(head.names) if i not in unused}
    return _Survey(head, rows, places, decimal)


def _occurs(cell: str, blocks: "Iterable[Block]", before_line: int) -> bool:
    columns = (column for block in blocks for column in block.between(0, before_line - 1).columns)
    return any(column.index(cell).as_py() >= 0 for column in columns)


def _regrouped(blocks: "Iterable[Block]", size: int) -> "Iterator[list[Block]]":
    """Cut and group blocks, so that each group but the last has ``size`` rows."""
    group, room = [], size
    for block in blocks:
        starts = block.starts
        while len(starts):
            taken, starts = starts[:room], starts[room:]
            group.append(block.between(taken[0], taken[-1]))
            room -= len(taken)
            if not room:
                yield group
                group, room = [], size
    if group:
        yield group

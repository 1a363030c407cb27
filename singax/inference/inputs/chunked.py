"""Reading any input a bounded number of rows at a time, before they are encoded."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from singax.base.errors import InputError, Problems
from singax.base.position import Position
from singax.data.columns import Column, all_rows, whole_column
from singax.data.encodings.base import Encoding
from singax.data.kinds.fields import settled_fields, table_fields
from singax.data.readers.chunks import Chunk
from singax.data.rows import Rows, file_position
from singax.data.schema import Schema
from singax.data.sources.base import Source
from singax.data.table import Table, is_text
from singax.inference.inputs import rejects
from singax.inference.inputs.fields import rename_fields, wanted_encodings
from singax.inference.inputs.files import table_file
from singax.inference.inputs.rejects import LINE, ROW, BadRow
from singax.inference.inputs.tables import table_rows
from singax.inference.inputs.whole import read_other
from singax.inference.token_arrays import read_token_arrays


@dataclass(frozen=True)
class RawChunk:
    """Consecutive rows of an input, with what it takes to say where each came from.

    Attributes:
        rows: Those that are not malformed; None if all are.
        counted_by: `LINE` or `ROW`, whichever ``places`` gives.
        places: Maps indices of ``rows`` to their lines in the input, or to their indices in it.
        cells: Maps indices of ``rows`` to a table of their cells as they were given.
        stored_ids: The IDs as an Arrow or NumPy array, if the input has one type for them all.
        fed_back: Whether the input is a rejects file, whose places are those in an earlier input.
    """

    rows: Rows | None
    counted_by: str
    places: Callable[[np.ndarray], np.ndarray]
    cells: Callable[[np.ndarray], Table]
    malformed: Sequence[BadRow] = ()
    stored_ids: Any = None
    fed_back: bool = False


class ChunkedInput(NamedTuple):
    """An opened input.

    Attributes:
        rows: The number of its rows, good and bad.
        chunks: Reads it from its start, in chunks of that many rows.
        encodings: Those of the fields that are wanted.
    """

    rows: int
    chunks: Callable[[int], Iterator[RawChunk]]
    encodings: Mapping[str, Encoding]
    origin: Position

    def settled(self, size: int) -> Mapping[str, Encoding]:
        """The encodings, with whatever they would guess from each chunk fixed for all of them."""
        first = cache(lambda: next(self.chunks(size)))

        def tables(name: str) -> Iterator[Table]:
            # Most columns are settled by the first chunk, which is read once for all of them.
            later = itertools.islice(self.chunks(size), 1, None)
            for chunk in itertools.chain([first()], later):
                if chunk.rows:
                    column = chunk.rows.columns.get(name, chunk.rows.columns.get("x"))
                    if column is None or not _is_table(column):
                        return
                    yield all_rows(column)

        passes = {name: _Passes(partial(tables, name)) for name in self.encodings}
        problems, listed = Problems(), table_fields(self.encodings)
        with problems.gather(self.origin):
            found = {n: each.settled(passes[n], self.origin) for n, each in self.encodings.items()}
            if listed:
                found |= settled_fields(listed, passes[next(iter(listed))])
        problems.check()
        return found


@dataclass(frozen=True)
class _Passes:
    """Tables that are read anew each time that they are iterated over."""

    read: Callable[[], Iterator[Table]]

    def __iter__(self) -> Iterator[Table]:
        return self.read()


def _is_table(column: Column) -> bool:
    return isinstance(whole_column(column), Table)


def open_input(
    given: Any,
    schema: Schema,
    names: Collection[str],
    encoding: str | None = None,
    trained: Source | None = None,
) -> ChunkedInput:
    """Open new data to read in chunks. The arguments are those of `read_input`."""
    encodings = wanted_encodings(schema, names)
    wanted = list(encodings)
    if opened := table_file(given, schema, encoding, trained):
        file, origin = opened.open(), file_position(opened.path)
        trim = opened.needs_trimming
        if not file.rows:
            raise InputError("there are no rows", origin)

        def chunks(size: int) -> Iterator[RawChunk]:
            for number, chunk in enumerate(file.chunks(size)):
                yield _of_table(chunk, number * size, origin, schema, wanted, trim=trim)

        return ChunkedInput(file.rows, chunks, encodings, origin)
    if encoding is None and (tokens := read_token_arrays(given, schema, wanted)) is not None:
        rows, encodings = tokens.rows, dict(tokens.encodings)
    else:
        rows = read_other(given, schema, wanted, encoding, trained)
    return ChunkedInput(len(rows), lambda size: _slices(rows, size), encodings, rows.origin)


def _of_table(
    chunk: Chunk, first: int, origin: Position, schema: Schema, names: list[str], *, trim: bool
) -> RawChunk:
    """Assign the columns of a table's chunk to the fields. ``first`` rows came before it."""
    known = [schema.id_column or "", *(h for e in schema.encodings.values() for h in e.headings)]
    if earlier := rejects.counted_by(chunk.table.cells, known):
        counted_by = earlier
        chunk, places, malformed = rejects.as_first_given(chunk, earlier)
    else:
        counted_by = ROW if chunk.lines is None else LINE
        places = first + np.arange(len(chunk.table)) if chunk.lines is None else chunk.lines
        malformed = [
            BadRow(_line(row.problem.position), [row.problem], row.cells, row.text)
            for row in chunk.malformed
        ]
    rows = stored_ids = None
    if len(chunk.table):
        rows = table_rows(chunk.table, origin, chunk.locate, schema, names, trim=trim)
        rows = rename_fields(rows, schema, names)
        if rows.ids and chunk.stored is not None and rows.ids[0] in chunk.stored.column_names:
            stored_ids = chunk.stored[rows.ids[0]]
    cells = chunk.table.__getitem__
    return RawChunk(rows, counted_by, places.take, cells, malformed, stored_ids, bool(earlier))


def _line(position: Position | None) -> int:
    return position.line if position and position.line else -1


def _slices(rows: Rows, size: int) -> Iterator[RawChunk]:
    """Cut rows that are in memory or read on demand. Those of a running text are one sequence."""
    size = len(rows) if rows.consecutive else size
    field = next(iter(rows.columns))
    has_lines = not rows.consecutive and rows.position(0, field)[0].line is not None

    def chunk(first: int) -> RawChunk:
        some = rows if len(rows) <= size else rows.take(range(first, min(first + size, len(rows))))

        def lines(indices: np.ndarray) -> np.ndarray:
            found = (_line(some.position(row, field)[0]) for row in indices.tolist())
            return np.fromiter(found, np.int64, len(indices))

        places = lines if has_lines else lambda indices: first + indices
        ids = np.asarray(all_rows(some.ids[1])) if some.ids else None
        numbers = None if ids is None or is_text(ids) else ids
        cells = partial(_cells, some)
        return RawChunk(some, LINE if has_lines else ROW, places, cells, stored_ids=numbers)

    return map(chunk, range(0, len(rows), size))


def _cells(rows: Rows, indices: np.ndarray) -> Table:
    """Some rows' cells, if they came from a table, or else their IDs, such as the names of files."""
    columns = (rows.keys or rows.columns).values()
    tables = [column[indices] for column in columns if _is_table(column)]
    cells = {rows.ids[0]: np.asarray(rows.ids[1][indices])} if rows.ids and not tables else {}
    for table in tables:
        cells |= {name: table.cells[name] for name in table.cells}
    return Table(cells, len(indices), tables[0].decimal if tables else ".")

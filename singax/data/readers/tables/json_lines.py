"""Reading JSON Lines files as tables, gzipped or not, whole or in chunks."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import MAX_PROBLEMS_SHOWN, InputError, Problems
from singax.base.position import Position
from singax.base.text_files import Encodings, TextFile
from singax.data.readers.chunks import Chunk, Malformed, TableFile
from singax.data.readers.formats import refuse_binary_formats
from singax.data.readers.tables.cells import (
    EXACT_IN_FLOAT64,
    arrow_cells,
    heading_texts,
    python_cells,
)
from singax.data.readers.tables.frames import record_keys
from singax.data.rows import RowPosition, file_position
from singax.data.table import Table

_HINT = 'each line is one object, such as {"text": "a good film", "label": "positive"}'
_SAMPLED_LINES = 100
_LINES_AT_ONCE = 16_384
_ARROW_TYPES = {str: "string", bool: "bool", int: "float64", float: "float64"}

Line = tuple[int, str]
"""A line that is not empty, with its number."""


def read_json_lines(
    path: Path, encoding: Encodings | None = None, *, typed: bool = False
) -> tuple[Table, Callable[[int], RowPosition]]:
    """Read a file with a JSON object on each line, whose keys are the columns.

    Args:
        typed: Keep numbers as numbers, as a job with ``columns`` reads them. Otherwise numbers and
            booleans become text, and a key that is null or left out is None.

    Returns:
        The table, and a function from a row number to that row's position in the file.
    """
    chunk = _parse(list(_opened(path, encoding)()), file_position(path), typed, strict=True)
    if not chunk.table.cells:
        raise InputError("there are no rows", file_position(path))
    return _with_headings(chunk, list(chunk.table.cells), path, typed).table, chunk.locate


def open_json_lines(
    path: Path, encoding: Encodings | None = None, *, typed: bool = False
) -> TableFile:
    """Open what `read_json_lines` reads, to read it in chunks. A first pass finds the keys."""
    origin, lines = file_position(path), _opened(path, encoding)
    start = _parse(list(itertools.islice(lines(), 2)), origin, typed)
    if start.malformed and not len(start.table):  # It is some other kind of file.
        raise InputError.of([start.malformed[0].problem])
    keys: list[str] = []
    count, problems = 0, Problems()
    for block in _blocks(lines(), _LINES_AT_ONCE):
        with problems.gather(origin):
            keys = record_keys([keys, _parse(block, origin, typed=True).table.cells])
        problems.check()
        count += len(block)
    if not keys:
        raise InputError("there are no rows", origin)

    def chunks(size: int) -> Iterator[Chunk]:
        for block in _blocks(lines(), size):
            yield _with_headings(_parse(block, origin, typed), keys, path, typed)

    return TableFile(count, chunks)


def _opened(path: Path, encoding: Encodings | None) -> Callable[[], Iterator[Line]]:
    """A function that reads the file's lines from its start."""
    refuse_binary_formats(path, "JSON Lines", unzip=True)
    file = TextFile(path, encoding)

    def lines() -> Iterator[Line]:
        with file.open(None) as text:
            for number, line in enumerate(text, 1):
                if line := line.lstrip("\N{BYTE ORDER MARK}").rstrip():
                    yield number, line

    return lines


def _blocks(lines: Iterator[Line], size: int) -> Iterator[list[Line]]:
    while block := list(itertools.islice(lines, size)):
        yield block


def _with_headings(chunk: Chunk, keys: list[str], path: Path, typed: bool) -> Chunk:
    """Give a chunk a column for each of the file's keys, in order, and tidy them if ``typed``."""
    problems, table = Problems(), chunk.table
    with problems.gather(file_position(path)):
        names = heading_texts(keys) if typed else keys
    problems.check()
    if names == keys == list(table.cells):
        return chunk
    absent = np.full(len(table), np.nan if typed else None)
    cells = {name: table.cells.get(key, absent) for name, key in zip(names, keys, strict=True)}
    return chunk._replace(table=Table(cells, len(table)))


def _parse(lines: Sequence[Line], origin: Position, typed: bool, *, strict: bool = False) -> Chunk:
    """Parse some lines. Those that are no JSON objects are errors if ``strict``, else malformed."""
    malformed: list[Malformed] = []
    if typed and (columns := _uniform_columns(lines)):
        numbers = np.array([number for number, _ in lines])
        table = Table.from_arrow(columns, len(lines))
    else:
        table, numbers = _any_columns(lines, origin, typed, malformed, strict)

    def locate(row: int) -> RowPosition:
        return Position(origin.file, int(numbers[row])), f"row {numbers[row]}"

    return Chunk(table, locate, numbers, malformed)


def _uniform_columns(lines: Sequence[Line]) -> dict[str, Any] | None:
    """Parse valid lines with Arrow, if each key holds one type of scalar. Otherwise give None.

    The types come from a sample, since Arrow's own guesses would rewrite text that looks like dates.
    """
    import pyarrow as pa
    from pyarrow import json as arrow_json

    if not all(line[0] + line[-1] == "{}" for _, line in lines):  # Arrow would also take `null`.
        return None
    try:
        sample = [_record(line) for _, line in lines[:: len(lines) // _SAMPLED_LINES + 1]]
        kinds = {key: {type(record.get(key)) for record in sample} for key in record_keys(sample)}
        types = {k: {_ARROW_TYPES[t] for t in kinds[k] - {type(None)}} for k in kinds}
        schema = pa.schema((key, min(found, default="string")) for key, found in types.items())
        options = arrow_json.ParseOptions(schema, unexpected_field_behavior="error")
        content = pa.BufferReader("\n".join(line for _, line in lines).encode())
        stored = arrow_json.read_json(content, parse_options=options)
    except (KeyError, ValueError, pa.ArrowException):
        return None
    columns = {name: arrow_cells(stored[name]) for name in stored.column_names}
    numbers = (cells for cells in columns.values() if isinstance(cells, np.ndarray))
    rounded = any((np.abs(cells) >= EXACT_IN_FLOAT64).any() for cells in numbers)
    return columns if len(stored) == len(lines) and not rounded else None


def _any_columns(
    lines: Sequence[Line], origin: Position, typed: bool, malformed: list[Malformed], strict: bool
) -> tuple[Table, np.ndarray]:
    """Parse lines one by one. Returns the table of the valid ones, and their numbers."""
    records, numbers, problems = [], [], Problems()
    for number, line in lines:
        with problems.gather(Position(origin.file, number, line[:200])):
            records.append(_record(line))
            numbers.append(number)
        if len(problems.found) > len(malformed):
            malformed.append(Malformed(problems.found[-1], text=line))
        if strict and len(malformed) > (MAX_PROBLEMS_SHOWN if records else 0):
            break
    if not strict:
        problems = Problems()
    with problems.gather(origin):
        keys = record_keys(records)
    problems.check()
    convert = python_cells if typed else _as_written
    cells = {key: convert([record.get(key) for record in records]) for key in keys}
    return Table(cells, len(records)), np.array(numbers, np.int64)


def _record(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line, object_pairs_hook=_object, strict=False)
    except json.JSONDecodeError as error:
        if line.strip() in ("[", "{") or line.startswith("[{"):
            raise InputError("this is one JSON document, and not JSON Lines", hint=_HINT) from None
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise InputError(f"this line is not JSON: {cause}", hint=_HINT) from None
    except InputError:
        raise
    except (RecursionError, ValueError):
        raise InputError("this line is nested too deeply, or has too long a number") from None
    if not isinstance(record, dict):
        raise InputError("this line is not a JSON object", hint=_HINT)
    return record


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f'the key "{key}" is given twice')
        found[key] = value
    return found


def _as_written(values: list[Any]) -> np.ndarray:
    cells = (json.dumps(value) if isinstance(value, int | float) else value for value in values)
    return np.fromiter(cells, object, len(values))

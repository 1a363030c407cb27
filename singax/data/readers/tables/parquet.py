"""Reading Parquet files as tables, whole or in chunks."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from singax.base.errors import InputError, Problem, Problems
from singax.base.files import reading
from singax.base.position import Position
from singax.data.readers.chunks import Chunk, TableFile
from singax.data.readers.tables.cells import (
    arrow_cells,
    has_short_form,
    heading_texts,
    needs_full_form,
)
from singax.data.readers.tables.frames import stored_columns
from singax.data.rows import RowPosition, file_position
from singax.data.table import Table

log = logging.getLogger("singax")

_BUFFER_BYTES = 1 << 20
_ROWS_AT_ONCE = 1 << 14


def read_parquet(
    path: Path, *, typed: bool = False, nested: bool = False
) -> tuple[Table, Callable[[int], RowPosition]]:
    """Read a Parquet file or a folder of them. Returns the table, and each row's position.

    ``typed`` and ``nested`` are those of `arrow_cells`.
    """
    with _opened(path) as dataset:
        stored = dataset.read()
        _warn_of_later_columns(dataset, path)
    if typed and not len(stored):
        raise InputError("there are no rows", file_position(path))
    chunk = _chunk(stored, 0, file_position(path), typed, nested)
    return chunk.table, chunk.locate


def open_parquet(path: Path, *, typed: bool = False, nested: bool = False) -> TableFile:
    """Open what `read_parquet` reads, to read it in chunks."""
    with _opened(path) as dataset:
        count = sum(file.metadata.num_rows for file in dataset.fragments)
        _warn_of_later_columns(dataset, path)
        in_full = _columns_in_full(dataset)

    def chunks(size: int) -> Iterator[Chunk]:
        for number, stored in enumerate(_slices(path, size)):
            yield _chunk(stored, number * size, file_position(path), typed, nested, in_full)

    return TableFile(count, chunks)


def _columns_in_full(dataset: Any) -> set[str]:
    """The columns that `needs_full_form` is true of, as a whole."""
    import pyarrow as pa

    found = set[str]()
    for file in dataset.fragments:
        stored = file.physical_schema
        fields = [f for f in dataset.schema if has_short_form(f.type) and f.name in stored.names]
        for batch in _batches(file, pa.schema(fields), _ROWS_AT_ONCE) if fields else ():
            found.update(n for n in {*batch.column_names} - found if needs_full_form(batch[n]))
    return found


def _slices(path: Path, size: int) -> Iterator[Any]:
    """The rows as Arrow tables of ``size`` rows, wherever the files and their row groups end."""
    import pyarrow as pa

    with _opened(path) as dataset:
        held = dataset.schema.empty_table()
        for file in dataset.fragments:
            for batch in _batches(file, dataset.schema, size):
                held = pa.concat_tables([held, batch])
                if len(held) >= size:
                    yield held.slice(0, size)
                    held = held.slice(size)
        if len(held):
            yield held


def _batches(file: Any, schema: Any, size: int) -> Iterator[Any]:
    """Read one file of a dataset in bounded memory; the dataset's own scanner reads far ahead."""
    import pyarrow as pa
    from pyarrow import dataset, parquet

    keys = dataset.get_partition_keys(file.partition_expression)  # from names such as year=2024/
    with parquet.ParquetFile(file.path, pre_buffer=False, buffer_size=_BUFFER_BYTES) as opened:
        names = [name for name in opened.schema_arrow.names if name in schema.names]
        some = names if len(names) < len(opened.schema_arrow) else None
        for batch in opened.iter_batches(size, columns=some, use_threads=False):
            found = dict(zip(batch.schema.names, batch.columns, strict=True))
            columns = [
                found[f.name].cast(f.type)
                if f.name in found
                else pa.array([keys.get(f.name)] * len(batch), f.type)
                for f in schema
            ]
            yield pa.Table.from_arrays(columns, schema=schema)


def _chunk(
    stored: Any,
    first_row: int,
    origin: Position,
    typed: bool,
    nested: bool,
    in_full: Collection[str] = (),
) -> Chunk:
    cells = {}
    for name, column in stored_columns(stored, first_row):
        try:
            if typed or name in stored.column_names:
                cells[str(name)] = arrow_cells(
                    column, typed=typed, nested=nested, full=name in in_full
                )
        except (ValueError, OverflowError, NotImplementedError, KeyError) as error:
            message = f'the column "{name}", of type {column.type}, cannot be read'
            raise InputError(message, origin, detail=str(error)) from None
    problems = Problems()
    with problems.gather(origin):
        headings = heading_texts(cells) if typed else cells
    problems.check()
    table = Table.from_arrow(dict(zip(headings, cells.values(), strict=True)), len(stored))
    return Chunk(table, lambda row: (origin, f"row {first_row + row}"), stored=stored)


def _warn_of_later_columns(dataset: Any, path: Path) -> None:
    names = {name for file in dataset.fragments for name in file.physical_schema.names}
    if unread := sorted(names - {*dataset.schema.names}):
        cause = f"columns that the first file lacks are skipped: {', '.join(unread)}"
        log.warning("%s", Problem(cause, file_position(path)))


def unusable_columns(path: Path) -> dict[str, str]:
    """The columns that hold neither numbers nor text, each with a word for what it holds."""
    from pyarrow import types

    kinds = {
        "structs": types.is_struct,
        "maps": types.is_map,
        "lists": types.is_nested,
        "durations": types.is_duration,
        "binary data": lambda stored: "binary" in str(stored),
    }
    found = {}
    with _opened(path) as dataset:
        for column in dataset.schema:
            stored = column.type.value_type if types.is_dictionary(column.type) else column.type
            if getattr(stored, "extension_name", "arrow.uuid") != "arrow.uuid":
                stored = stored.storage_type
            if kind := next((kind for kind, holds in kinds.items() if holds(stored)), None):
                found[column.name] = kind
    return found


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    from pyarrow import ArrowException, parquet

    with reading(path):
        path.stat()
    try:
        dataset = parquet.ParquetDataset(path)
        for name, count in Counter(dataset.schema.names).items():
            if count > 1:
                raise InputError(f'{count} columns are called "{name}"', file_position(path))
        yield dataset
    except UnicodeEncodeError:
        message = "pyarrow cannot open a file whose path is not UTF-8"
        raise InputError(message, file_position(path), hint="rename it, or link to it") from None
    except (ArrowException, OSError) as error:
        message = "this is not a Parquet file, or it is cut off"
        if path.is_dir():
            message = "the files in this folder are not all whole Parquet files of one schema"
        raise InputError(message, file_position(path), detail=str(error)) from None

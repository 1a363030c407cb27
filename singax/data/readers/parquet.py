"""Reading Parquet files as tables."""

import logging
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError, Problem, import_extra
from singax.base.files import reading
from singax.data.rows import RowPosition, file_position
from singax.data.table import Table, as_text

log = logging.getLogger("singax")

_EXACT_IN_FLOAT64 = 2**53


def read_parquet(path: Path, *, nested: bool = False) -> tuple[Table, Callable[[int], RowPosition]]:
    """Read a Parquet file or a folder of them. Returns the table, and each row's position.

    Args:
        nested: Keep lists, structs and nulls as Python has them, and do not turn them into text.
    """
    origin, cells = file_position(path), {}
    with _opened(path) as dataset:
        stored = dataset.read()
        names = {name for file in dataset.fragments for name in file.physical_schema.names}
    if unread := sorted(names - {*stored.column_names}):
        cause = f"columns that the first file lacks are skipped: {', '.join(unread)}"
        log.warning("%s", Problem(cause, origin))
    for name in stored.column_names:
        try:
            if not name.startswith("__index_level_"):
                cells[name] = _cells(stored[name], nested)
        except (ValueError, OverflowError, NotImplementedError, KeyError) as error:
            message = f'the column "{name}", of type {stored[name].type}, cannot be read'
            raise InputError(message, origin, detail=str(error)) from None
    return Table(cells, stored.num_rows), lambda row: (origin, f"row {row}")


def unusable_columns(path: Path) -> dict[str, str]:
    """The columns that hold neither numbers nor text, each with a word for what it holds."""
    types = _arrow().types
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


def _arrow() -> Any:
    return import_extra("pyarrow", "parquet", "reading Parquet")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    parquet = import_extra("pyarrow.parquet", "parquet", "reading Parquet")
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
    except (_arrow().ArrowException, OSError) as error:
        message = "this is not a Parquet file, or it is cut off"
        if path.is_dir():
            message = "the files in this folder are not all whole Parquet files of one schema"
        raise InputError(message, file_position(path), detail=str(error)) from None


def _cells(column: Any, nested: bool = False) -> np.ndarray:
    """A column as numbers, with NaN or None for nulls, or else as text, with "" for nulls."""
    types = _arrow().types
    if types.is_boolean(column.type):
        column = column.cast("int8")
    if types.is_integer(column.type) or types.is_floating(column.type):
        numbers = column.to_numpy()
        # Nulls turn integers into float64, in which large ones merge. Python's stay exact.
        converted = types.is_integer(column.type) and column.null_count
        if converted and (np.abs(numbers) >= _EXACT_IN_FLOAT64).any():
            return np.array(column.to_pylist(), object)
        return numbers
    if getattr(column.type, "unit", None) == "ns":
        return _nanosecond_text(column)
    try:
        values = column.to_pylist()
    except ValueError:
        if not types.is_nested(column.type):
            raise
        values = [None] * len(column)  # It has nanoseconds inside, and can still be dropped.
    cells = np.fromiter(values, object, len(column))
    return cells if nested else as_text(cells)


def _nanosecond_text(column: Any) -> np.ndarray:
    """Times as Python writes them, with three more digits where it would lose nanoseconds."""
    arrow = _arrow()
    if arrow.types.is_timestamp(column.type):
        coarse = arrow.timestamp("us", column.type.tz)
    else:
        coarse = (arrow.duration if arrow.types.is_duration(column.type) else arrow.time64)("us")
    micro, nano = np.divmod(column.cast("int64").fill_null(0).to_numpy(), 1000)
    cells = _cells(arrow.array(micro, mask=column.is_null().to_numpy()).cast(coarse))
    for row in np.flatnonzero(nano):
        end = cells[row].index(":") + len(":mm:ss")
        seconds, rest = cells[row][:end], cells[row][end:]
        fraction, zone = (rest[:7], rest[7:]) if rest.startswith(".") else (".000000", rest)
        cells[row] = f"{seconds}{fraction}{nano[row]:03}{zone}"
    return cells

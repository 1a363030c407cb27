"""Reading tables that are in memory: data frames, Arrow tables, records and dicts of columns.

pandas and Polars are recognised by their attributes, and are never imported.
"""

from collections.abc import Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.data.readers.tables.cells import arrow_cells, heading_texts, python_cells
from singax.data.table import Table, as_text

_MAX_KEYS = 10_000
_HINT = "give a pandas or Polars frame, an Arrow table, a list of dicts or a dict of columns"
# The pandas dtypes that Arrow refuses, or converts by guessing from the first value.
_OBJECT_DTYPES = ("object", "period", "interval", "Sparse", "complex")


def is_frame(value: Any) -> bool:
    """Whether a value is a data frame or an Arrow table."""
    return hasattr(type(value), "columns")


def is_records(value: Any) -> bool:
    """Whether a value is a list of rows that are dictionaries."""
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping)


def read_frame(frame: Any, more: Mapping[Any, Any] | None = None, *, typed: bool = True) -> Table:
    """Copy a frame, an Arrow table, records, a dict of columns or a matrix into a `Table`.

    The named levels of a pandas index are columns too. A matrix's columns are called 0, 1, 2, ...

    Args:
        more: Further columns by heading, whose rows are in the same order.
        typed: See `arrow_cells`.
    """
    named = [*_named_columns(frame), *(more or {}).items()]
    names = heading_texts(heading for heading, _ in named)
    columns = {name: read_column(name, c, typed) for name, (_, c) in zip(names, named, strict=True)}
    counts = {name: len(column) for name, column in columns.items()}
    if len(set(counts.values())) > 1:
        named_first = {count: name for name, count in reversed(counts.items())}
        detail = ", ".join(f"{name} has {count}" for count, name in sorted(named_first.items()))
        raise InputError("the columns differ in their number of rows", detail=detail)
    if not any(counts.values()):
        raise InputError("there are no rows")
    return Table.from_arrow(columns, max(counts.values()))


def _named_columns(frame: Any) -> list[tuple[Any, Any]]:
    """Each column of a table in memory, with its heading."""
    if is_frame(frame) and hasattr(frame, "iloc"):
        index = frame.index
        levels = [
            (name, index.get_level_values(at))
            for at, name in enumerate(index.names)
            if name is not None and name not in frame.columns
        ]
        return [*levels, *frame.items()]
    if is_frame(frame) and hasattr(frame, "__arrow_c_stream__"):
        return _arrow_columns(frame)
    if isinstance(frame, Mapping):
        return list(frame.items())
    if isinstance(frame, np.ndarray) and frame.dtype.names:
        return [(name, frame[name]) for name in frame.dtype.names]
    if isinstance(frame, np.ndarray) and frame.ndim == 2:
        return list(enumerate((frame if np.ma.isMaskedArray(frame) else np.asarray(frame)).T))
    if isinstance(frame, list | tuple) and frame and isinstance(frame[0], list | tuple):
        if not all(isinstance(row, Sized) and len(row) == len(frame[0]) for row in frame):
            raise InputError("the rows differ in their number of cells")
        headings = getattr(frame[0], "_fields", range(len(frame[0])))  # of a named tuple
        return list(zip(headings, zip(*frame, strict=True), strict=True))
    if is_records(frame) or (isinstance(frame, list | tuple) and not frame):
        return _record_columns(frame)
    hint = "call its collect() first" if hasattr(frame, "collect") else _HINT
    raise InputError(f"this {type(frame).__name__} is not a table of named columns", hint=hint)


def _arrow_columns(frame: Any) -> list[tuple[str, Any]]:
    import pyarrow as pa

    try:
        table = frame if isinstance(frame, pa.Table) else pa.table(frame)
    except pa.ArrowException as error:
        raise InputError("a column has a type that Arrow lacks", detail=str(error)) from None
    return stored_columns(table)


def stored_columns(table: Any, first_row: int = 0) -> list[tuple[str, Any]]:
    """The columns of an Arrow table. If pandas made it, the index counts only if it has a name.

    Args:
        first_row: The number of the table's first row, if it is part of a larger one.
    """
    import pyarrow as pa

    pairs = zip(table.column_names, table.columns, strict=True)
    columns = [(name, column) for name, column in pairs if not name.startswith("__index_level_")]
    # Of an index that counts in equal steps, pandas stores only the start, the stop and the step.
    for index in (table.schema.pandas_metadata or {}).get("index_columns", ()):
        if isinstance(index, dict) and index["name"] not in (None, *table.column_names):
            values = np.arange(index["start"], index["stop"], index["step"])
            if len(values := values[first_row : first_row + len(table)]) == len(table):
                columns.insert(0, (index["name"], pa.array(values)))
    return columns


def _record_columns(records: Sequence[Any]) -> list[tuple[Any, list[Any]]]:
    for row, record in enumerate(records):
        if not isinstance(record, Mapping):
            raise InputError(f"row {row} is not a dictionary, as row 0 is")
    return [(key, [record.get(key) for record in records]) for key in record_keys(records)]


def record_keys(records: Iterable[Iterable[Any]]) -> list[Any]:
    """The keys of some records, in the order in which they first occur."""
    keys = list(dict.fromkeys(key for record in records for key in record))
    if len(keys) > _MAX_KEYS:
        raise InputError(f"the rows have over {_MAX_KEYS:,} different keys")
    return keys


def read_column(name: str, column: Any, typed: bool = True) -> Any:
    """Copy a series, an Arrow or NumPy array or a list into a column for `Table.from_arrow`."""
    import pyarrow as pa

    try:
        cells = _cells(column, typed)
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        raise InputError(f'the column "{name}" cannot be read', detail=str(error)) from None
    return cells.copy() if isinstance(cells, np.ndarray) else cells


def _cells(column: Any, typed: bool) -> Any:
    import pyarrow as pa

    dtype = str(getattr(column, "dtype", ""))
    if dtype == "category":
        values = getattr(column, "array", column)
        categories = _cells(values.categories, typed)
        if not isinstance(categories, np.ndarray):
            return categories.take(pa.array(values.codes, mask=values.codes < 0))
        return python_cells([*categories.tolist(), None])[values.codes]
    if isinstance(column, list | tuple | range):
        return _object_cells(column)
    if isinstance(column, pa.Array | pa.ChunkedArray):
        return arrow_cells(column, typed=typed)
    if hasattr(column, "to_arrow"):  # Polars
        return arrow_cells(column.to_arrow(), typed=typed)
    if getattr(column, "ndim", None) != 1:
        raise ValueError("it should be a list or an array with one value for each row")
    if isinstance(column, np.ndarray) and column.dtype.kind in "SUT":
        return as_text(column)
    if dtype.startswith(_OBJECT_DTYPES):
        return _object_cells(list(np.asarray(column, object)))
    return arrow_cells(pa.array(column, from_pandas=True), typed=typed)


def _object_cells(values: Sequence[Any]) -> Any:
    """Python objects as Arrow strings, which are faster to work on, if the others are only gaps."""
    import pyarrow as pa

    if set(map(type, values)) - {float, type(None)} == {str}:
        with suppress(pa.ArrowTypeError, UnicodeEncodeError):  # a number, or a lone surrogate
            return pa.array(values, pa.large_string(), from_pandas=True)
    return python_cells(values)

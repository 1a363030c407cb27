"""Converting typed columns, of Arrow or of Python objects, to the columns of a `Table`.

Numbers stay numbers. Booleans, dates and times become the text that a CSV file of the table would
hold, so that everything after the readers treats all formats alike.
"""

import datetime
import enum
from collections import Counter
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.data.table import Table, as_text, trim_cell

EXACT_IN_FLOAT64 = 2**53
_PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_AS_PYTHON_WRITES = {
    r"Z$": "+00:00",
    r"([+-]\d\d)(\d\d)$": r"\1:\2",
    r"\.0+($|[+-])": r"\1",
    r"(\.\d{6})000": r"\1",
    r"(\.\d{3})($|[+-])": r"\1000\2",
}
"""Replacements that turn Arrow's spelling of a time into that of ``str(datetime)``."""
_NESTED = {list: "lists", dict: "objects", bytes: "binary data"}
_SAMPLED_ROWS = 1000


def arrow_cells(
    column: Any, *, typed: bool = True, nested: bool = False, full: bool = False
) -> Any:
    """An Arrow column as NumPy numbers, Arrow strings or Python objects, for `Table.from_arrow`.

    Args:
        typed: Read it as a job with ``columns`` does. Otherwise booleans are 0 and 1, float32 keeps
            its binary value, and decimals, durations and lists are text.
        nested: If not ``typed``, keep lists, structs and nulls as Python has them.
        full: Whether `needs_full_form` is true of other rows of the same column.

    Raises:
        ValueError: A value has no form in Python, such as a date past the year 9999.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    types, stored = pa.types, column.type
    numeric = types.is_boolean(stored) or types.is_integer(stored) or types.is_floating(stored)
    if nested and not typed and not numeric and getattr(stored, "unit", None) != "ns":
        return _objects(column, typed, nested)
    if types.is_dictionary(stored) and (typed or _is_string(stored.value_type)):
        plain = pa.large_string() if _is_string(stored.value_type) else stored.value_type
        column = column.cast(pa.dictionary(stored.index_type, plain)).cast(plain)
        return arrow_cells(column, typed=typed, nested=nested)
    if _is_string(stored) or types.is_null(stored):
        return column.cast(pa.large_string())
    if types.is_boolean(stored):
        return pc.if_else(column, "True", "False") if typed else _integers(column.cast("int8"))
    if types.is_integer(stored):
        return _integers(column, full)
    if not typed and (getattr(stored, "tz", None) or types.is_duration(stored)):
        return _python_time_text(column)
    if types.is_timestamp(stored) or types.is_date(stored) or types.is_time(stored):
        return _time_text(column, whole_days=typed and not full)
    if typed and types.is_duration(stored):
        return _numpy(column.cast("int64")) / _PER_SECOND[stored.unit]
    if typed and types.is_decimal(stored) and stored.scale <= 0:  # Databases keep long IDs so.
        return column.cast("string")
    if typed and (types.is_decimal(stored) or types.is_float32(stored)):
        # The float32 nearest to 0.1 is 0.10000000149, and a CSV file of it says 0.1.
        return _numpy(column.cast("string").cast("float64"))
    if types.is_floating(stored):
        return _numpy(column)
    return _objects(column, typed, nested)


def has_short_form(stored: Any) -> bool:
    """Whether the cells of an Arrow type depend on their whole column: see `needs_full_form`."""
    return str(stored).startswith(("int64", "uint64", "timestamp"))


def needs_full_form(column: Any) -> bool:
    """Whether integers are too long for float64, or timestamps are not all midnight."""
    import pyarrow as pa

    if pa.types.is_integer(column.type):
        return bool((np.abs(_numpy(column)) >= EXACT_IN_FLOAT64).any())
    return column.null_count < len(column) and not _are_midnights(column.cast("string"))


def _are_midnights(text: Any) -> bool:
    import pyarrow.compute as pc

    return bool(pc.all(pc.match_substring_regex(text, r" 00:00:00(\.0+)?$")).as_py())


def _is_string(stored: Any) -> bool:
    return str(stored) in ("string", "large_string", "string_view")


def _numpy(column: Any) -> np.ndarray:
    return column.to_numpy(zero_copy_only=False)


def _integers(column: Any, full: bool = False) -> np.ndarray:
    # Nulls turn integers into float64, in which large ones merge. Python's stay exact.
    if column.null_count and (full or needs_full_form(column)):
        return np.array(column.to_pylist(), object)
    return _numpy(column)


def _time_text(column: Any, *, whole_days: bool) -> Any:
    """Dates and times as Python writes them, with three more digits if there are nanoseconds.

    Args:
        whole_days: Leave out the time if it is always midnight, which is how pandas holds dates.
    """
    import pyarrow as pa
    import pyarrow.compute as pc

    text = column.cast("string")
    if pc.any(pc.starts_with(text, "<")).as_py():  # Arrow writes "<value out of range: ...>".
        raise ValueError("a value is out of range")
    if pa.types.is_date(column.type):
        return text
    for pattern, replacement in _AS_PYTHON_WRITES.items():
        text = pc.replace_substring_regex(text, pattern, replacement)
    if whole_days and _are_midnights(text):
        return pc.utf8_slice_codeunits(text, 0, len("2024-03-01"))
    return text


def _python_time_text(column: Any) -> np.ndarray:
    """Durations or zoned times as Python writes them, with three more digits for nanoseconds.

    Stored runs have hashed this text, and Arrow's lacks summer time after 2037.
    """
    import pyarrow as pa

    if column.type.unit != "ns":
        return _objects(column, typed=False, nested=False)
    zoned = pa.types.is_timestamp(column.type)
    coarse = pa.timestamp("us", column.type.tz) if zoned else pa.duration("us")
    micro, nano = np.divmod(_numpy(column.cast("int64").fill_null(0)), 1000)
    cells = _python_time_text(pa.array(micro, mask=_numpy(column.is_null())).cast(coarse))
    for row in np.flatnonzero(nano):
        end = cells[row].index(":") + len(":mm:ss")
        seconds, rest = cells[row][:end], cells[row][end:]
        fraction, zone = (rest[:7], rest[7:]) if rest.startswith(".") else (".000000", rest)
        cells[row] = f"{seconds}{fraction}{nano[row]:03}{zone}"
    return cells


def _objects(column: Any, typed: bool, nested: bool) -> np.ndarray:
    import pyarrow as pa

    try:
        values = column.to_pylist()
    except ValueError:
        if not pa.types.is_nested(column.type):
            raise
        values = [None] * len(column)  # It has nanoseconds inside, and can still be dropped.
    if typed:
        return python_cells(values)
    cells = np.fromiter(values, object, len(values))
    return cells if nested else as_text(cells)


def python_cells(values: Sequence[Any]) -> np.ndarray:
    """Python objects as numbers, with NaN for gaps, or else as strings, with "" for gaps.

    Lists, dictionaries and bytes stay as they are.

    >>> python_cells([1, None, 2.5]).tolist(), python_cells([7.0, "A7", float("nan"), True]).tolist()
    ([1.0, nan, 2.5], ['7', 'A7', '', 'True'])
    """
    kinds = set(map(type, values))
    if kinds == {str}:
        return np.array(values, object)
    if not kinds <= {int, float, type(None)}:
        values = _without_midnights([v if type(v) is str else _plain(v) for v in values])
        kinds = set(map(type, values))
    if kinds <= {int, float, type(None)}:
        exact = int not in kinds or all(
            abs(value) < EXACT_IN_FLOAT64 for value in values if type(value) is int
        )
        if exact:
            return np.array(values, np.int64 if kinds == {int} else np.float64)
    return np.fromiter(map(_cell_text, values), object, len(values))


def _plain(value: Any) -> Any:
    """A value as None, int, float, str, datetime, list, dict or bytes."""
    if isinstance(value, enum.Enum):
        return _plain(value.value)
    if isinstance(value, np.datetime64 | np.timedelta64):
        value = value.astype(f"{value.dtype.char}8[us]").item()
    elif isinstance(value, np.generic):
        value = float(str(value)) if isinstance(value, np.float32) else value.item()
    if value is None or type(value).__name__ in ("NAType", "NaTType"):  # pandas' missing values
        return None
    if isinstance(value, Decimal):
        whole = value.is_finite() and value == value.to_integral_value()
        return int(value) if whole else float(value)
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, list | tuple | np.ndarray):
        return value.tolist() if isinstance(value, np.ndarray) else list(value)
    if isinstance(value, set | frozenset):
        return sorted(value, key=str)
    if type(value) in (int, float) or isinstance(value, datetime.datetime | dict | bytes):
        return value
    return str(value)


def _without_midnights(values: list[Any]) -> list[Any]:
    """Turn datetimes into dates if all are at midnight, which is how spreadsheets hold dates."""
    times = [value for value in values if isinstance(value, datetime.datetime)]
    if not times or any(time.tzinfo or time.time() != datetime.time() for time in times):
        return values
    return [value.date() if isinstance(value, datetime.datetime) else value for value in values]


def _cell_text(value: Any) -> Any:
    """A scalar as a CSV file would hold it. A list, a dictionary or bytes is returned as it is."""
    if isinstance(value, float):
        return "" if np.isnan(value) else repr(value).removesuffix(".0")
    if value is None:
        return ""
    return value if isinstance(value, list | dict | bytes) else str(value)


def heading_text(heading: Any) -> str:
    """A heading of any type as trimmed text. The levels of a tuple are joined by spaces."""
    levels = _without_midnights(list(map(_plain, heading if type(heading) is tuple else [heading])))
    return " ".join(filter(None, (trim_cell(str(_cell_text(level))) for level in levels)))


def heading_texts(headings: Iterable[Any]) -> list[str]:
    """Headings of any type as trimmed text. An empty one is named by its place, as in a CSV file.

    Raises:
        InputError: Two are the same.
    """
    names = []
    for place, heading in enumerate(headings, 1):
        names.append(heading_text(heading) or f"column {place}")
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f'{count} columns are called "{name}"')
    return names


def nested_columns(table: Table) -> dict[str, str]:
    """The columns whose first rows hold more than numbers and text, with a word for what."""
    start = table[np.arange(min(len(table), _SAMPLED_ROWS))]
    return {
        name: word
        for name in filter(start.may_hold_objects, start.cells)
        for kind, word in _NESTED.items()
        if any(isinstance(cell, kind) for cell in start.cells[name])
    }

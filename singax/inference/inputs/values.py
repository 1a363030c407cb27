"""Reading Python objects as input: arrays, lists of texts, mappings of fields, and tables."""

from collections.abc import Iterable, Sized
from typing import Any

import numpy as np

from singax.base.errors import InputError, Problems
from singax.base.position import Position
from singax.data.columns import InvalidRows
from singax.data.encodings.base import Numbers
from singax.data.encodings.channels_first import ChannelsFirst
from singax.data.encodings.pixels import Pixels
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.kinds.fields import table_fields
from singax.data.readers.tables.frames import is_frame, is_records, read_frame
from singax.data.rows import Rows
from singax.data.schema import Schema
from singax.data.sources.base import Source, as_rows
from singax.data.sources.tables import Frame, TableSource
from singax.data.table import Table, is_text
from singax.data.text.token_ids import TokenIds
from singax.inference import text_inputs
from singax.inference.inputs.fields import (
    add_batch_axis,
    input_name,
    is_from_text,
    keys_for,
    refuse_missing_labels,
    token_encoding,
)
from singax.inference.inputs.tables import table_rows
from singax.layers import Indices

# Larger arrays are encoded batch by batch, since the result may be four times their size.
_ENCODED_AT_ONCE = 1 << 24
_ARRAY_ENCODINGS = Numbers, Pixels, ChannelsFirst, Vocabulary


def is_typed(schema: Schema, trained: Source | None) -> bool:
    """Whether training read typed values as a CSV file of them would be read."""
    return bool(table_fields(schema.encodings)) or (
        isinstance(trained, TableSource) and trained.typed
    )


def read_values(given: Any, schema: Schema, names: list[str], trained: Source | None) -> Rows:
    """Make rows from an array, a mapping of arrays by field, or a table in memory."""
    origin, typed = Position("<input>"), is_typed(schema, trained)
    if (frame := _as_frame(given, schema, trained)) is not None:
        problems = Problems()
        with problems.gather(origin):
            table = read_frame(frame, typed=typed)
        problems.check()
        return table_rows(table, origin, lambda n: (origin, f"row {n}"), schema, names, trim=typed)
    if (tokens := token_encoding(schema)) and (texts := _read_texts(given, tokens, schema, names)):
        return texts
    if not hasattr(given, "keys"):
        return as_rows({input_name(names): given}, origin)
    keys = list(given.keys())
    if not tokens and (
        any(schema.encoding(name).headings and name not in keys for name in names)
        or (schema.encoding(input_name(names)).headings and np.ndim(given[input_name(names)]) == 1)
    ):
        rows = as_rows({str(key): given[key] for key in keys}, origin)
        table = Table({name: np.asarray(cells) for name, cells in rows.columns.items()}, len(rows))
        return table_rows(table, origin, lambda row: (origin, f"row {row}"), schema, names)
    arrays = {key: given[key] for key in keys_for(keys, schema, names) or keys}
    return as_rows(add_batch_axis(arrays, schema), origin)


def _as_frame(given: Any, schema: Schema, trained: Source | None) -> Any:
    """``given`` in a form that `read_frame` takes, if it is a table and the model reads tables."""
    if tokens := token_encoding(schema):
        # `_read_texts` takes what has keys, and the dictionaries of a chat are its messages.
        records = is_records(given) and bool(tokens.columns) and "role" not in given[0]
        return given if records or (is_frame(given) and not hasattr(given, "keys")) else None
    if not schema.encodings[schema.input_name].headings:
        return None
    if is_frame(given) or is_records(given):
        return given
    if isinstance(given, np.ndarray | list | tuple):
        named = getattr(getattr(given, "dtype", None), "names", None)
        return given if named or _is_matrix_like_training(given, trained) else None
    if not hasattr(given, "keys") or not (values := [value for _, value in given.items()]):
        return None
    if not any(map(_is_column, values)):
        return [dict(given.items())]  # one row
    matrix = isinstance(x := given.get("x"), np.ndarray) and x.ndim > 1
    return dict(given.items()) if is_typed(schema, trained) and not matrix else None


def _is_matrix_like_training(rows: Any, trained: Source | None) -> bool:
    """Whether training had a matrix too, whose columns it called 0, 1, 2, ... Checks the width."""
    if not (isinstance(trained, Frame) and trained.columns and len(rows)):
        return False
    inputs = {*trained.columns, *trained.drop, *filter(None, [trained.id])} - {*trained.label}
    if not all(map(str.isdecimal, inputs)):
        return False
    widths = [
        1 + max(int(n) for n in names if n.isdecimal())
        for names in (inputs, {*inputs, *trained.label})
    ]
    if not _is_column(rows[0]) or len(rows[0]) not in widths:
        found = f"{len(rows[0])} columns" if _is_column(rows[0]) else "one axis"
        cause = f"the model was trained on rows of {widths[0]} columns, and this has {found}"
        raise InputError(cause, Position("<input>"))
    return True


def _is_column(value: Any) -> bool:
    return isinstance(value, Sized) and not isinstance(value, str | bytes)


def _read_texts(given: Any, tokens: TokenIds, schema: Schema, names: list[str]) -> Rows | None:
    """Make rows from strings: a list, or in a mapping of fields or of columns. None for ids."""
    origin, main = Position("<input>"), schema.input_name
    if not hasattr(given, "keys") or getattr(given, "ndim", 2) == 1:  # A pandas Series has keys.
        if text_inputs.as_texts(given, tokens) is not None:
            refuse_missing_labels(schema, names, origin)
        given = {main: given}
    keys = list(given.keys())
    if key := next((key for key in (main, "x") if key in keys), None):
        if (texts := text_inputs.as_texts(given[key], tokens)) is None:
            return None
        others = {k: given[k] for k in keys if k != key and k not in tokens.columns}
        if all(name in others or is_from_text(schema, name) for name in names if name != main):
            return as_rows({main: texts} | {k: others[k] for k in others if k in names}, origin)
    cells = {str(key): text_inputs.as_cells(str(key), given[key]) for key in keys}
    table = Table(cells, len(as_rows(cells, origin)))
    return table_rows(table, origin, lambda row: (origin, f"row {row}"), schema, names)


def encode_arrays(
    given: Any, schema: Schema, names: tuple[str, ...], indices: Iterable[tuple[str, Indices]]
) -> dict[str, np.ndarray] | None:
    """The fields that `read_input` would give, in microseconds, if ``given`` is plain arrays.

    Returns None for any other input, and for one with a mistake, which `read_input` explains.

    Args:
        indices: The valid range of each field that is read as labels or tokens.
    """
    if type(given) is np.ndarray and names == (schema.input_name,) == ("x",):
        given = {"x": given}
    if type(given) is not dict:
        return None
    fields = {}
    for name in names:
        array, encoding = given.get(name), schema.encodings.get(name)
        if type(array) is not np.ndarray or not isinstance(encoding, _ARRAY_ENCODINGS):
            return None
        if array.ndim != len(encoding.shape) + 1 or not 0 < array.size <= _ENCODED_AT_ONCE:
            return None
        if is_text(array):  # Its unknown tokens must be counted.
            return None
        try:
            fields[name] = encoding.encode(name, array)
        except (InputError, InvalidRows):
            return None
    for name, valid in indices:
        numbers = fields[name]
        if numbers.dtype.kind != "i" or numbers.min() < 0 or numbers.max() >= valid.count:
            return None
    return fields if len(set(map(len, fields.values()))) == 1 else None

"""Matching what a file or an array holds to the fields of a net."""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.base.position import Position
from singax.data.columns import Column, all_rows, refuse_rows
from singax.data.encodings.base import Encoding, Numbers, look_up
from singax.data.encodings.channels_first import ChannelsLast
from singax.data.encodings.spelling import NameIndex
from singax.data.kinds.fields import table_fields
from singax.data.kinds.image import TableImage
from singax.data.rows import Rows
from singax.data.schema import Schema
from singax.data.table import as_text, is_text
from singax.data.text.token_ids import TokenIds


def wanted_encodings(schema: Schema, names: Collection[str]) -> dict[str, Encoding]:
    """The encodings of the fields ``names``, in the schema's order."""
    for name in names:
        schema.encoding(name)
    return {name: each for name, each in schema.encodings.items() if name in names}


def token_encoding(schema: Schema) -> TokenIds | None:
    """The encoding of the main input, if it has a tokenizer."""
    main = schema.encodings[schema.input_name]
    return main if isinstance(main, TokenIds) else None


def is_from_text(schema: Schema, name: str) -> bool:
    """Whether tokenizing the main input gives this other field too."""
    return isinstance(encoding := schema.encodings[name], TokenIds) and encoding.part != "ids"


def input_name(names: list[str]) -> str:
    return "x" if "x" in names or not names else names[0]


def label_name(schema: Schema) -> str | None:
    """The name of the net's label field: y, or else its last field that is not the input."""
    inputs = {schema.input_name, *table_fields(schema.encodings)}
    others = [name for name in schema.encodings if name not in inputs]
    others = [name for name in others if name == "y" or not is_from_text(schema, name)]
    return "y" if "y" in others else others[-1] if others else None


def refuse_missing_labels(schema: Schema, names: list[str], origin: Position) -> None:
    """Refuse texts that come alone, if the fields ``names`` include more than they give."""
    for name in names:
        if name != schema.input_name and not is_from_text(schema, name):
            heading = (*schema.encodings[name].headings, name)[0]
            hint = f'give a table, or a dictionary of columns, with the labels under "{heading}"'
            raise InputError("these texts have no labels", origin, hint=hint)


def keys_for(keys: list[str], schema: Schema, names: list[str]) -> list[str]:
    """Pick the keys that hold the fields ``names``. x and y may stand for the input and label."""
    roles = {schema.input_name: "x", label_name(schema): "y"}
    found = (name if name in keys else roles.get(name) for name in names)
    return [key for key in found if key is not None and key in keys]


def add_batch_axis(arrays: dict[str, Any], schema: Schema) -> dict[str, Any]:
    """Add a leading axis of size 1 to arrays that each have the shape of one row.

    An imported net may take whole blobs as one row, and users give those without that axis.
    """
    single = "x" not in schema.encodings and all(
        name in schema.encodings and getattr(array, "shape", None) == schema.encodings[name].shape
        for name, array in arrays.items()
    )
    if not single:
        return arrays
    return {name: np.asarray(all_rows(array))[None] for name, array in arrays.items()}


def rename_fields(rows: Rows, schema: Schema, names: list[str]) -> Rows:
    """Copy a source's x and y to an imported net's own names for its input and labels."""
    if table_fields(schema.encodings) or isinstance(schema.encodings.get("image"), TableImage):
        return rows
    columns, main, label = dict(rows.columns), schema.input_name, label_name(schema)
    if main not in columns and "x" in columns:
        columns[main] = ChannelsLast(columns["x"])
    if label in names and label and label not in columns and "y" in columns:
        columns[label] = columns["y"]
    if label in columns and label and isinstance(schema.encodings[label], Numbers) and main != "x":
        with rows.locating_errors(label):
            columns[label] = _class_numbers(columns[label], schema)
    return replace(rows, columns=columns)


def _class_numbers(labels: Column, schema: Schema) -> Column:
    """Turn text labels, such as folder names, into class numbers: by class name, or as digits."""
    if not isinstance(labels, np.ndarray) or not is_text(labels):
        return labels
    text = as_text(labels)
    numbers = {word: int(word) for word in text.flat if re.fullmatch(r"[0-9]{1,9}", word)}
    found = look_up(text, numbers | {name: i for i, name in enumerate(schema.class_names)})
    found = np.where(found < 0, NameIndex(schema.class_names).look_up(text), found)
    hint = "call it by its number, or give the model its classes' names"
    refuse_rows(text, found < 0, 'the class "{}" is not known', hint)
    return found

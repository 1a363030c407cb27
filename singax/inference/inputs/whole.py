"""Reading the whole of an input, with the reader that suits its kind."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from singax.base.errors import InputError
from singax.data.dataset import Dataset
from singax.data.encodings.substitutions import warn_of_substitutions
from singax.data.rows import Rows, file_position
from singax.data.schema import Schema
from singax.data.sources.base import Source, read_rows
from singax.data.sources.lmdb import warn_of_channel_order
from singax.data.sources.text import with_word_rule
from singax.inference.inputs.fields import (
    rename_fields,
    token_encoding,
    wanted_encodings,
)
from singax.inference.inputs.files import (
    is_text_file,
    read_path,
    read_text_file,
    table_file,
)
from singax.inference.inputs.tables import table_rows
from singax.inference.inputs.values import read_values
from singax.inference.token_arrays import read_token_arrays


def read_input(
    given: Any,
    schema: Schema,
    names: Collection[str],
    encoding: str | None = None,
    trained: Source | None = None,
) -> Dataset:
    """Open new data as a dataset, with the encodings that were fitted in training.

    Args:
        given: A path, a source, an array, a mapping of fields, or a table in memory.
        names: The fields that the net needs.
        encoding: The encoding of ``given``, which must then be the path of a text file.
        trained: The training source, whose stated encoding and decimal mark a file may share.

    Raises:
        InputError: A field is missing, or a row cannot be encoded.
    """
    encodings = wanted_encodings(schema, names)
    wanted = list(encodings)
    if encoding is None and (tokens := read_token_arrays(given, schema, wanted)) is not None:
        return tokens
    if file := table_file(given, schema, encoding, trained):
        (table, locate), origin = file.read(), file_position(file.path)
        rows = table_rows(table, origin, locate, schema, wanted, trim=file.needs_trimming)
        rows = rename_fields(rows, schema, wanted)
    else:
        rows = read_other(given, schema, wanted, encoding, trained)
    dataset = Dataset(rows, encodings)
    dataset.verify()
    warn_of_substitutions({"input": dataset.substitutions})
    return dataset


def read_other(
    given: Any, schema: Schema, names: list[str], encoding: str | None, trained: Source | None
) -> Rows:
    """Read the raw rows of any input but a table's file or arrays of token ids."""
    path = Path(given).absolute() if isinstance(given, str | os.PathLike) else None
    if isinstance(given, str) and token_encoding(schema) and not os.path.exists(given):  # noqa: PTH110
        hint = "a string is the path of a file; put one text in a list"
        raise InputError(f"there is no file {given[:80]!r}", hint=hint)
    if path and is_text_file(path):
        rows = read_text_file(path, schema, names, encoding, trained)
    elif encoding is not None:
        raise InputError("an encoding is only for a .csv, .tsv, .jsonl or .txt file")
    elif path:
        rows = read_path(path, schema, names, trained)
    elif isinstance(given, Source):
        rows = given.arrange(read_rows(with_word_rule(given, schema.vocabulary)), 0)
    else:
        rows = read_values(given, schema, names, trained)
    warn_of_channel_order(rows, schema.encodings[schema.input_name], trained)
    return rename_fields(rows, schema, names)

"""Reading the input of ``predict`` and ``eval``, and encoding it as the training data was."""

import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from singax.base.errors import InputError
from singax.data.dataset import Dataset
from singax.data.encodings.substitutions import warn_of_substitutions
from singax.data.schema import Schema
from singax.data.sources.base import Source, read_rows
from singax.data.sources.lmdb import warn_of_channel_order
from singax.data.sources.text import with_word_rule
from singax.inference.inputs.fields import (
    rename_fields,
    token_encoding,
)
from singax.inference.inputs.files import (
    TABLE_SUFFIXES,
    read_path,
    read_text_file,
    read_typed_file,
    typed_file,
)
from singax.inference.inputs.tables import LABEL_HEADINGS
from singax.inference.inputs.values import encode_arrays, read_values
from singax.inference.token_arrays import read_token_arrays

__all__ = ["LABEL_HEADINGS", "encode_arrays", "read_input"]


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
    for name in names:
        schema.encoding(name)
    wanted = [name for name in schema.encodings if name in names]
    if encoding is None and (tokens := read_token_arrays(given, schema, wanted)) is not None:
        return tokens
    path = Path(given).absolute() if isinstance(given, str | os.PathLike) else None
    if isinstance(given, str) and token_encoding(schema) and not os.path.exists(given):  # noqa: PTH110
        hint = "a string is the path of a file; put one text in a list"
        raise InputError(f"there is no file {given[:80]!r}", hint=hint)
    if file := typed_file(given, schema, encoding, trained):
        rows = read_typed_file(file, schema, wanted)
    elif path and path.suffix.lower() in TABLE_SUFFIXES and not path.is_dir():
        rows = read_text_file(path, schema, wanted, encoding, trained)
    elif encoding is not None:
        raise InputError("an encoding is only for a .csv, .tsv, .jsonl or .txt file")
    elif path:
        rows = read_path(path, schema, wanted, trained)
    elif isinstance(given, Source):
        rows = given.arrange(read_rows(with_word_rule(given, schema.vocabulary)), 0)
    else:
        rows = read_values(given, schema, wanted, trained)
    warn_of_channel_order(rows, schema.encodings[schema.input_name], trained)
    dataset = Dataset(
        rename_fields(rows, schema, wanted), {name: schema.encodings[name] for name in wanted}
    )
    dataset.verify()
    warn_of_substitutions({"input": dataset.substitutions})
    return dataset

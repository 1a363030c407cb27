"""Reading the input of ``predict`` and ``eval``, and encoding it as the training data was."""

import os
import re
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError, suggest
from singax.base.files import reading
from singax.base.position import Position
from singax.base.text_files import Encodings, codec_name, or_unicode
from singax.data.columns import Column, InvalidRows, all_rows, refuse_rows
from singax.data.dataset import Dataset
from singax.data.encodings.base import Classes, Numbers, look_up
from singax.data.encodings.channels_first import ChannelsFirst, ChannelsLast
from singax.data.encodings.masks import Masks
from singax.data.encodings.pixels import Pixels
from singax.data.encodings.spelling import NameIndex
from singax.data.encodings.substitutions import warn_of_substitutions
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.readers.databases import is_database
from singax.data.readers.delimited import read_delimited
from singax.data.readers.formats import refuse_other_formats
from singax.data.readers.hdf5 import HDF5_SUFFIXES, read_hdf5
from singax.data.readers.json_lines import JSON_LINES_SUFFIXES, read_json_lines
from singax.data.readers.numpy_files import npz_keys, read_npy, read_npz
from singax.data.readers.parquet import read_parquet
from singax.data.rows import RowPosition, Rows, file_position
from singax.data.schema import Schema
from singax.data.sources.array_files import Idx
from singax.data.sources.base import Source, as_rows, read_rows, stated_encoding
from singax.data.sources.image_files import is_image_name
from singax.data.sources.image_folder import ImageFolder, images_and_masks, read_folder
from singax.data.sources.image_list import ImageList, is_image_list
from singax.data.sources.lmdb import Datums, read_like, warn_of_channel_order
from singax.data.sources.tables import Csv
from singax.data.sources.tar import Tar
from singax.data.sources.text import read_new_text, with_word_rule
from singax.data.table import Table, as_text, is_number, is_text
from singax.data.text.columns import USUAL_HEADINGS
from singax.data.text.token_ids import TokenIds
from singax.inference import text_inputs
from singax.inference.token_arrays import read_token_arrays
from singax.layers import Indices

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
LABEL_HEADINGS = ("label", "class", "target", "y")
# Larger arrays are encoded batch by batch, since the result may be four times their size.
_ENCODED_AT_ONCE = 1 << 24
_ARRAY_ENCODINGS = Numbers, Pixels, ChannelsFirst, Vocabulary


def read_input(
    given: Any,
    schema: Schema,
    names: Collection[str],
    encoding: str | None = None,
    trained: Source | None = None,
) -> Dataset:
    """Open new data as a dataset, with the encodings that were fitted in training.

    Args:
        given: A path, a source, an array, or a mapping of fields or of table columns.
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
    if isinstance(given, str) and _tokens(schema) and not os.path.exists(given):  # noqa: PTH110
        hint = "a string is the path of a file; put one text in a list"
        raise InputError(f"there is no file {given[:80]!r}", hint=hint)
    if path and path.suffix.lower() in TABLE_SUFFIXES + JSON_LINES_SUFFIXES and not path.is_dir():
        rows = _read_text_file(path, schema, wanted, encoding, trained)
    elif encoding is not None:
        raise InputError("an encoding is only for a .csv, .tsv, .jsonl or .txt file")
    elif path:
        rows = _read_path(path, schema, wanted, trained)
    elif isinstance(given, Source):
        rows = given.arrange(read_rows(with_word_rule(given, schema.vocabulary)), 0)
    else:
        rows = _read_values(given, schema, wanted)
    warn_of_channel_order(rows, schema.encodings[schema.input_name], trained)
    dataset = Dataset(
        _rename_fields(rows, schema, wanted), {name: schema.encodings[name] for name in wanted}
    )
    dataset.verify()
    warn_of_substitutions({"input": dataset.substitutions})
    return dataset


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


def _tokens(schema: Schema) -> TokenIds | None:
    """The encoding of the main input, if it has a tokenizer."""
    main = schema.encodings[schema.input_name]
    return main if isinstance(main, TokenIds) else None


def _is_from_text(schema: Schema, name: str) -> bool:
    """Whether tokenizing the main input gives this other field too."""
    return isinstance(encoding := schema.encodings[name], TokenIds) and encoding.part != "ids"


def _input_name(names: list[str]) -> str:
    return "x" if "x" in names or not names else names[0]


def _label_name(schema: Schema) -> str | None:
    """The name of the net's label field: y, or else its last field that is not the input."""
    others = [name for name in schema.encodings if name != schema.input_name]
    others = [name for name in others if name == "y" or not _is_from_text(schema, name)]
    return "y" if "y" in others else others[-1] if others else None


def _rename_fields(rows: Rows, schema: Schema, names: list[str]) -> Rows:
    """Copy a source's x and y to an imported net's own names for its input and labels."""
    columns, main, label = dict(rows.columns), schema.input_name, _label_name(schema)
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


def _read_values(given: Any, schema: Schema, names: list[str]) -> Rows:
    """Make rows from an array, a mapping of arrays by field, or a mapping of table columns."""
    origin = Position("<input>")
    if (tokens := _tokens(schema)) and (texts := _read_texts(given, tokens, schema, names)):
        return texts
    if not hasattr(given, "keys"):
        return as_rows({_input_name(names): given}, origin)
    keys = list(given.keys())
    if not tokens and (
        any(schema.encoding(name).headings and name not in keys for name in names)
        or (
            schema.encoding(_input_name(names)).headings and np.ndim(given[_input_name(names)]) == 1
        )
    ):
        rows = as_rows({str(key): given[key] for key in keys}, origin)
        table = Table({name: np.asarray(cells) for name, cells in rows.columns.items()}, len(rows))
        return _table_rows(table, origin, lambda row: (origin, f"row {row}"), schema, names)
    arrays = {key: given[key] for key in _keys_for(keys, schema, names) or keys}
    return as_rows(_add_batch_axis(arrays, schema), origin)


def _read_texts(given: Any, tokens: TokenIds, schema: Schema, names: list[str]) -> Rows | None:
    """Make rows from strings: a list, or in a mapping of fields or of columns. None for ids."""
    origin, main = Position("<input>"), schema.input_name
    if not hasattr(given, "keys") or getattr(given, "ndim", 2) == 1:  # A pandas Series has keys.
        if text_inputs.as_texts(given, tokens) is not None:
            _refuse_missing_labels(schema, names, origin)
        given = {main: given}
    keys = list(given.keys())
    if key := next((key for key in (main, "x") if key in keys), None):
        if (texts := text_inputs.as_texts(given[key], tokens)) is None:
            return None
        others = {k: given[k] for k in keys if k != key and k not in tokens.columns}
        if all(name in others or _is_from_text(schema, name) for name in names if name != main):
            return as_rows({main: texts} | {k: others[k] for k in others if k in names}, origin)
    cells = {str(key): text_inputs.as_cells(str(key), given[key]) for key in keys}
    table = Table(cells, len(as_rows(cells, origin)))
    return _table_rows(table, origin, lambda row: (origin, f"row {row}"), schema, names)


def _refuse_missing_labels(schema: Schema, names: list[str], origin: Position) -> None:
    """Refuse texts that come alone, if the fields ``names`` include more than they give."""
    for name in names:
        if name != schema.input_name and not _is_from_text(schema, name):
            heading = (*schema.encodings[name].headings, name)[0]
            hint = f'give a table, or a dictionary of columns, with the labels under "{heading}"'
            raise InputError("these texts have no labels", origin, hint=hint)


def _add_batch_axis(arrays: dict[str, Any], schema: Schema) -> dict[str, Any]:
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


def _keys_for(keys: list[str], schema: Schema, names: list[str]) -> list[str]:
    """Pick the keys that hold the fields ``names``. x and y may stand for the input and label."""
    roles = {schema.input_name: "x", _label_name(schema): "y"}
    found = (name if name in keys else roles.get(name) for name in names)
    return [key for key in found if key is not None and key in keys]


def _read_text_file(
    path: Path, schema: Schema, names: list[str], stated: str | None, trained: Source | None
) -> Rows:
    """Read a text file as running text, a list of images or a table, whichever suits the model."""
    encoding: Encodings | None = or_unicode(stated_encoding(trained)) if trained else None
    if stated is not None:
        codec_name(stated)
        encoding = stated
    if path.suffix.lower() in JSON_LINES_SUFFIXES:
        table, locate = read_json_lines(path, encoding)
        return _table_rows(table, file_position(path), locate, schema, names, trim=True)
    tokens = _tokens(schema)
    if path.suffix.lower() == ".txt":
        if tokens:
            if tokens.form == "running" and "y" in names:
                return text_inputs.read_running_text(path, tokens, encoding)
            _refuse_missing_labels(schema, names, file_position(path))
            return text_inputs.read_lines(path, tokens, schema.input_name, encoding)
        if isinstance(vocabulary := schema.vocabulary, Vocabulary):
            return read_new_text(path, vocabulary, encoding, labelled="y" in names)
        takes_images = isinstance(schema.encodings[schema.input_name], Pixels | ChannelsFirst)
        if takes_images and is_image_list(path, encoding):
            return ImageList(path=path, encoding=encoding).read()
    table, locate = read_delimited(
        path,
        header=lambda cells: _is_header(cells, schema),
        encoding=encoding,
        usual_decimal=trained.decimal if isinstance(trained, Csv) else None,
        prose=(*tokens.columns, *USUAL_HEADINGS) if tokens else (),
    )
    return _table_rows(table, file_position(path), locate, schema, names, trim=bool(tokens))


def _read_path(path: Path, schema: Schema, names: list[str], trained: Source | None) -> Rows:
    """Read a file or folder with the reader that suits its name and the model's input."""
    with reading(path):
        path.stat()
    suffix, origin = path.suffix.lower(), file_position(path)
    main = schema.encodings[schema.input_name]
    labelled = _label_name(schema) in names
    if suffix == ".parquet" or (main.headings and path.is_dir() and any(path.rglob("*.parquet"))):
        table, locate = read_parquet(path, nested=isinstance(main, TokenIds))
        return _table_rows(table, origin, locate, schema, names)
    if path.is_dir() and is_database(path):
        if not isinstance(main, ChannelsFirst):
            return read_like(path, trained)
        return Datums(path=path, fields=(schema.input_name, _label_name(schema) or "y")).read()
    if path.is_dir() and any(path.glob("*.tar")):
        return Tar(path=path).read()
    segments = path.is_dir() and isinstance(schema.encodings.get("y"), Masks)
    if segments and (pair := images_and_masks(path)):
        if labelled:
            return ImageFolder(path=pair["path"], masks=pair["masks"]).read()
        path = pair["path"]
    if path.is_dir():
        return read_folder(path, labelled=labelled and not segments, without_masks=segments)
    if suffix in HDF5_SUFFIXES:
        return read_hdf5([path], names, origin)
    if suffix == ".tar":
        return Tar(path=path).read()
    if suffix == ".npz":
        keys = npz_keys(path)
        if len(chosen := _keys_for(keys, schema, names)) == len(names):
            return Rows(_add_batch_axis(read_npz(path, chosen), schema), origin)
        if len(keys) == len(names) == 1:
            return Rows({names[0]: read_npz(path)[keys[0]]}, origin)
        return Rows(read_npz(path, names), origin)
    if suffix == ".npy":
        return Rows({_input_name(names): read_npy(path)}, origin)
    if re.search(r"idx\d|ubyte|\.idx", path.name) and not is_image_name(path.name):
        labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
        return Idx(path=path, labels=labels if labelled and labels != path else None).read()
    if is_image_name(path.name):
        return read_folder(path, labelled=labelled)
    refuse_other_formats(path)
    raise InputError(
        "cannot tell from its name what kind of data this is",
        origin,
        hint="give a .csv, .tsv, .jsonl, .parquet, .npz, .npy, .h5 or IDX file, "
        "an image or a folder of images",
    )


def _is_header(first: list[str], schema: Schema) -> bool:
    """Guess whether a table's first row is a header. It is, unless it could be data."""
    headings = [name for encoding in schema.encodings.values() for name in encoding.headings]
    if headings:
        return not all(name.isdigit() for name in headings) or set(first) >= set(headings)
    counting = len(first) > 2 and first == [str(i) for i in range(len(first))]
    return counting or not all(map(is_number, filter(None, first)))


def _table_rows(
    table: Table,
    origin: Position,
    locate: Callable[[int], RowPosition],
    schema: Schema,
    names: list[str],
    *,
    trim: bool = False,
) -> Rows:
    """Assign a table's columns to the fields by heading. The rest go to the input field.

    Args:
        trim: Trim the cells as training does, apart from the text for a tokenizer.
    """
    written, table = table, table.trimmed() if trim else table
    ids = table.find_all([schema.id_column or "id"])
    taken = list(ids)
    columns: dict[str, Column] = {}
    for name, encoding in schema.encodings.items():
        if name == _input_name(names) or _is_from_text(schema, name):
            continue
        usual = table.find_all([name, *(LABEL_HEADINGS if name == _label_name(schema) else ())])[:1]
        found = table.find_all(encoding.headings) if encoding.headings else usual
        taken += found
        if found:
            columns[name] = table.select(found)
        elif name in names:
            heading = (*encoding.headings, name)[0]
            raise InputError(
                f'there is no column "{heading}"', origin, hint=suggest(heading, table.cells)
            )
    tokens = _tokens(schema)
    by_heading = schema.encoding(_input_name(names)).headings and not tokens
    inputs = written if tokens else table
    rest = inputs.select(name for name in table.cells if by_heading or name not in taken)
    columns[_input_name(names)] = text_inputs.text_columns(rest, tokens, origin) if tokens else rest
    rows = Rows(
        columns,
        origin,
        lambda row, _: locate(row),
        ids=(ids[0], table.cells[ids[0]]) if ids else None,
    )
    return _with_class_numbers(rows, schema) if _label_name(schema) in names else rows


def _with_class_numbers(rows: Rows, schema: Schema) -> Rows:
    """Number a table's labels by ``data.class_names``, if it gives those names and no numbers."""
    label = str(_label_name(schema))
    column, encoding = rows.columns.get(label), schema.encodings[label]
    numbered = schema.class_names and isinstance(encoding, Numbers) and not encoding.shape
    if not numbered or not isinstance(column, Table) or column.holds_numbers(*column.cells):
        return rows
    with rows.locating_errors(label):
        numbers = Classes(shape=(), names=schema.class_names).encode(label, column)
    return replace(rows, columns={**rows.columns, label: numbers})

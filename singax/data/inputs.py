"""Data from outside a job, for predicting and evaluating, prepared as the training data was."""

import os
import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError, suggest
from singax.base.files import reading
from singax.base.position import Position
from singax.data.columns import Column
from singax.data.dataset import Dataset
from singax.data.delimited import read_delimited
from singax.data.encodings import Pixels
from singax.data.images import IMAGE_SUFFIXES
from singax.data.rows import Place, Rows, file_position
from singax.data.schema import Schema
from singax.data.source import Source, as_rows, read_rows
from singax.data.sources.idx import Idx
from singax.data.sources.image_files import ImageList, is_image_list, read_folder
from singax.data.sources.lmdb import Lmdb
from singax.data.sources.numpy_files import npz_keys, read_npy, read_npz
from singax.data.sources.tables import Parquet
from singax.data.sources.tar import Tar
from singax.data.sources.text import Text
from singax.data.table import Table, is_number

TABLE_SUFFIXES = (".csv", ".tsv", ".txt")
LABEL_HEADINGS = ("label", "class", "target", "y")


def read_input(given: Any, schema: Schema, names: Collection[str]) -> Dataset:
    """The fields ``names`` of a path, a source, an array, or a mapping of fields or of columns."""
    encodings = {name: schema.encoding(name) for name in names}
    if isinstance(given, Source):
        rows = given.arrange(read_rows(given), 0)
    elif isinstance(given, str | os.PathLike):
        rows = _read_path(Path(given).absolute(), schema, list(names))
    else:
        rows = _read_values(given, schema, list(names))
    dataset = Dataset(rows, encodings)
    dataset.verify()
    return dataset


def _input_name(names: list[str]) -> str:
    return "x" if "x" in names or not names else names[0]


def _read_values(given: Any, schema: Schema, names: list[str]) -> Rows:
    origin = Position("<input>")
    if not hasattr(given, "keys"):
        return as_rows({_input_name(names): given}, origin)
    keys = list(given.keys())
    if any(schema.encoding(name).headings and name not in keys for name in names) or (
        schema.encoding(_input_name(names)).headings and np.ndim(given[_input_name(names)]) == 1
    ):
        rows = as_rows({str(key): given[key] for key in keys}, origin)
        table = Table({name: np.asarray(cells) for name, cells in rows.columns.items()}, len(rows))
        return _table_rows(table, origin, lambda row: (origin, f"row {row}"), schema, names)
    return as_rows({key: given[key] for key in [k for k in keys if k in names] or keys}, origin)


def _read_path(path: Path, schema: Schema, names: list[str]) -> Rows:
    with reading(path):
        path.stat()
    suffix, origin = path.suffix.lower(), file_position(path)
    if path.is_dir() or suffix in IMAGE_SUFFIXES:
        return _read_pictures(path, names)
    if suffix == ".txt" and schema.vocabulary:
        (length,) = schema.vocabulary.shape
        return Text(path=path, unit=schema.vocabulary.unit, length=length).read()
    if suffix == ".txt" and isinstance(schema.encodings.get("x"), Pixels) and is_image_list(path):
        return ImageList(path=path).read()
    if suffix == ".tar":
        return Tar(path=path).read()
    if suffix == ".npz":
        keys = npz_keys(path)
        if len(keys) == len(names) == 1:
            return Rows({names[0]: read_npz(path)[keys[0]]}, origin)
        return Rows(read_npz(path, names), origin)
    if suffix == ".npy":
        return Rows({_input_name(names): read_npy(path)}, origin)
    if suffix == ".parquet":
        table, locate = Parquet(path=path).table()
        return _table_rows(table, origin, locate, schema, names)
    if suffix in TABLE_SUFFIXES:
        table, locate = read_delimited(path, header=lambda cells: _is_header(cells, schema))
        return _table_rows(table, origin, locate, schema, names)
    if re.search(r"idx\d|ubyte|\.idx", path.name):
        labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
        return Idx(path=path, labels=labels if "y" in names and labels != path else None).read()
    raise InputError(
        "cannot tell from its name what kind of data this is",
        origin,
        hint="give a .csv, .tsv, .parquet, .npz, .npy or IDX file, an image or a folder of images",
    )


def _read_pictures(path: Path, names: list[str]) -> Rows:
    if (path / "data.mdb").exists():
        return Lmdb(path=path).read()
    if any(path.glob("*.tar")):
        return Tar(path=path).read()
    return read_folder(path, labelled="y" in names)


def _is_header(first: list[str], schema: Schema) -> bool:
    """Whether a table's first row names the columns, as it does unless it could be data."""
    headings = [name for encoding in schema.encodings.values() for name in encoding.headings]
    if headings:
        return not all(name.isdigit() for name in headings) or set(first) >= set(headings)
    counting = len(first) > 2 and first == [str(i) for i in range(len(first))]
    return counting or not all(map(is_number, filter(None, first)))


def _table_rows(
    table: Table, origin: Position, locate: Callable[[int], Place], schema: Schema, names: list[str]
) -> Rows:
    """A table's columns dealt out to the fields: by heading, and all that are left to the input."""
    ids = table.present([schema.id_column or "id"])
    taken = list(ids)
    columns: dict[str, Column] = {}
    for name, encoding in schema.encodings.items():
        if name == _input_name(names):
            continue
        usual = table.present([name, *(LABEL_HEADINGS if name == "y" else ())])[:1]
        found = table.present(encoding.headings) if encoding.headings else usual
        taken += found
        if found:
            columns[name] = table.only(found)
        elif name in names:
            heading = (*encoding.headings, name)[0]
            raise InputError(
                f'there is no column "{heading}"', origin, hint=suggest(heading, table.cells)
            )
    by_heading = schema.encoding(_input_name(names)).headings
    rest = (name for name in table.cells if by_heading or name not in taken)
    columns[_input_name(names)] = table.only(rest)
    return Rows(
        columns,
        origin,
        lambda row, _: locate(row),
        ids=(ids[0], table.cells[ids[0]]) if ids else None,
    )

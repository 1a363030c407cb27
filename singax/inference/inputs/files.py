"""Reading a file or folder as input, with the reader that suits its name and the model."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from singax.base.errors import InputError
from singax.base.files import reading
from singax.base.text_files import Encodings, codec_name, or_unicode
from singax.data.encodings.channels_first import ChannelsFirst
from singax.data.encodings.masks import Masks
from singax.data.encodings.pixels import Pixels
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.kinds.label_sets import LabelSets
from singax.data.readers.chunks import TableFile
from singax.data.readers.databases import is_database
from singax.data.readers.delimited import open_delimited, read_delimited
from singax.data.readers.delimited.reader import CsvOptions
from singax.data.readers.formats import refuse_other_formats
from singax.data.readers.hdf5 import HDF5_SUFFIXES, read_hdf5
from singax.data.readers.numpy_files import npz_keys, read_npy, read_npz
from singax.data.readers.tables.by_suffix import TypedFile, check_options, table_format
from singax.data.readers.tables.xlsx import Worksheet, choose_sheet
from singax.data.rows import RowPosition, Rows, file_position
from singax.data.schema import Schema
from singax.data.sources.array_files import Idx
from singax.data.sources.base import Source, stated_encoding
from singax.data.sources.image_files import is_image_name
from singax.data.sources.image_folder import (
    ImageFolder,
    images_and_masks,
    masks_beside,
    read_folder,
)
from singax.data.sources.image_list import ImageList, is_image_list
from singax.data.sources.lmdb import Datums, read_like
from singax.data.sources.tables import Csv, Xlsx
from singax.data.sources.tar import Tar
from singax.data.sources.text import read_new_text
from singax.data.table import Table, is_number
from singax.data.text.columns import USUAL_HEADINGS
from singax.data.text.token_ids import TokenIds
from singax.inference import text_inputs
from singax.inference.inputs.fields import (
    add_batch_axis,
    input_name,
    keys_for,
    label_name,
    refuse_missing_labels,
    token_encoding,
)
from singax.inference.inputs.values import is_typed


@dataclass(frozen=True)
class CsvFile:
    """A delimited file with its options. It has the methods of `TypedFile`."""

    path: Path
    options: CsvOptions
    needs_trimming: bool

    def read(self) -> tuple[Table, Callable[[int], RowPosition]]:
        return read_delimited(self.path, **self.options)

    def open(self) -> TableFile:
        return open_delimited(self.path, **self.options)


def table_file(
    given: Any, schema: Schema, stated: str | None, trained: Source | None
) -> TypedFile | CsvFile | None:
    """How to read ``given``, if it is the path of a table. ``stated`` is its encoding."""
    if not isinstance(given, str | os.PathLike):
        return None
    path, main = Path(given).absolute(), schema.encodings[schema.input_name]
    sheet = given.name if isinstance(given, Worksheet) else None
    check_options(path, stated, sheet)
    kind = table_format(path)
    if os.path.isdir(path):  # noqa: PTH112 (it never raises)
        if stated or not (kind == "parquet" or (main.headings and any(path.rglob("*.parquet")))):
            return None
    elif kind in (None, "csv"):
        is_csv = kind or (is_text_file(path) and _holds_table(path, schema, stated, trained))
        return _csv_file(path, schema, stated, trained) if is_csv else None
    if kind == "xlsx":
        sheet = choose_sheet(path, sheet, trained.sheet if isinstance(trained, Xlsx) else None)
    return TypedFile(
        path,
        typed=is_typed(schema, trained),
        nested=isinstance(main, TokenIds),
        encoding=_encoding(stated, trained),
        sheet=sheet,
        header=lambda cells: _is_header(cells, schema),
    )


def _csv_file(path: Path, schema: Schema, stated: str | None, trained: Source | None) -> CsvFile:
    tokens = token_encoding(schema)
    options = CsvOptions(
        header=lambda cells: _is_header(cells, schema),
        encoding=_encoding(stated, trained),
        usual_decimal=trained.decimal if isinstance(trained, Csv) else None,
        prose=(*tokens.columns, *USUAL_HEADINGS) if tokens else (),
    )
    return CsvFile(path, options, needs_trimming=bool(tokens))


def is_text_file(path: Path) -> bool:
    """Whether a path is a ``.txt`` file, whose meaning depends on the model."""
    return path.suffix.lower() == ".txt" and not os.path.isdir(path)  # noqa: PTH112


def _holds_table(path: Path, schema: Schema, stated: str | None, trained: Source | None) -> bool:
    """Whether a ``.txt`` file is none of those that `read_text_file` reads."""
    if token_encoding(schema) or isinstance(schema.vocabulary, Vocabulary):
        return False
    takes_images = isinstance(schema.encodings[schema.input_name], Pixels | ChannelsFirst)
    return not (takes_images and is_image_list(path, _encoding(stated, trained)))


def _encoding(stated: str | None, trained: Source | None) -> Encodings | None:
    if stated is None:
        return or_unicode(stated_encoding(trained)) if trained else None
    codec_name(stated)
    return stated


def read_text_file(
    path: Path, schema: Schema, names: list[str], stated: str | None, trained: Source | None
) -> Rows:
    """Read a text file as running text, lines of text or a list of images, as suits the model."""
    encoding = _encoding(stated, trained)
    if tokens := token_encoding(schema):
        if tokens.form == "running" and "y" in names:
            return text_inputs.read_running_text(path, tokens, encoding)
        refuse_missing_labels(schema, names, file_position(path))
        return text_inputs.read_lines(path, tokens, schema.input_name, encoding)
    if isinstance(vocabulary := schema.vocabulary, Vocabulary):
        return read_new_text(path, vocabulary, encoding, labelled="y" in names)
    y = schema.encodings.get("y")
    separator = y.separator if isinstance(y, LabelSets) else None
    return ImageList(path=path, encoding=encoding, separator=separator).read()


def read_path(path: Path, schema: Schema, names: list[str], trained: Source | None) -> Rows:
    """Read a file or folder with the reader that suits its name and the model's input."""
    with reading(path):
        path.stat()
    suffix, origin = path.suffix.lower(), file_position(path)
    main = schema.encodings[schema.input_name]
    labelled = label_name(schema) in names
    if path.is_dir() and is_database(path):
        if not isinstance(main, ChannelsFirst):
            return read_like(path, trained)
        return Datums(path=path, fields=(schema.input_name, label_name(schema) or "y")).read()
    if path.is_dir() and any(path.glob("*.tar")):
        return Tar(path=path).read()
    if path.is_dir() and isinstance(schema.encodings.get("y"), Masks):
        return _read_segmentation(path, trained, labelled=labelled)
    if path.is_dir():
        return read_folder(path, labelled=labelled)
    if suffix in HDF5_SUFFIXES:
        return read_hdf5([path], names, origin)
    if suffix == ".tar":
        return Tar(path=path).read()
    if suffix == ".npz":
        keys = npz_keys(path)
        if len(chosen := keys_for(keys, schema, names)) == len(names):
            return Rows(add_batch_axis(read_npz(path, chosen), schema), origin)
        if len(keys) == len(names) == 1:
            return Rows({names[0]: read_npz(path)[keys[0]]}, origin)
        return Rows(read_npz(path, names), origin)
    if suffix == ".npy":
        return Rows({input_name(names): read_npy(path)}, origin)
    if re.search(r"idx\d|ubyte|\.idx", path.name) and not is_image_name(path.name):
        labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
        return Idx(path=path, labels=labels if labelled and labels != path else None).read()
    if is_image_name(path.name):
        return read_folder(path, labelled=labelled)
    refuse_other_formats(path)
    raise InputError(
        "cannot tell from its name what kind of data this is",
        origin,
        hint="give a .csv, .tsv, .xlsx, .jsonl, .parquet, .npz, .npy, .h5 or IDX file, "
        "an image or a folder of images",
    )


def _read_segmentation(folder: Path, trained: Source | None, *, labelled: bool) -> Rows:
    """Read a folder's images, with their masks if those are needed, and else without them."""
    pair = images_and_masks(folder, trained)
    if not labelled:
        return read_folder(pair.get("path", folder), labelled=False, without_masks=True)
    if not (pair := pair or masks_beside(folder)):
        hint = "give a folder that has the subfolders images and masks"
        raise InputError("these images have no masks", file_position(folder), hint=hint)
    return ImageFolder(path=pair["path"], masks=pair["masks"]).read()


def _is_header(first: list[str], schema: Schema) -> bool:
    """Guess whether a table's first row is a header. It is, unless it could be data."""
    headings = [name for encoding in schema.encodings.values() for name in encoding.headings]
    if headings:
        return not all(name.isdigit() for name in headings) or set(first) >= set(headings)
    counting = len(first) > 2 and first == [str(i) for i in range(len(first))]
    return counting or not all(map(is_number, filter(None, first)))

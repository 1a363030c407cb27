"""The column kind ``image``: the path of an image file, which becomes the field ``image``."""

import io
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import BeforeValidator

from singax.base.errors import InputError
from singax.base.files import display_path
from singax.base.notices import note
from singax.base.options import Count, guess_type
from singax.base.position import Position
from singax.data.columns import all_rows, refuse_rows, sample_rows, whole_column
from singax.data.encodings.base import Encoding
from singax.data.encodings.pixels import Pixels, fit_pixels
from singax.data.encodings.substitutions import Substitutions
from singax.data.index_cache import files_digest
from singax.data.kinds.base import KINDS, Kind, no_values
from singax.data.kinds.cells import is_missing
from singax.data.readers.image_columns import FileColumn, listed_files
from singax.data.readers.images import Look
from singax.data.readers.resizing import Resize, Size
from singax.data.rows import Rows
from singax.data.table import Table

FIELD = "image"
_MAX_FOLDERS = 1000
"""The most subfolders in which a table's images are looked for."""


class TableImage(Pixels):
    """The encoding of the images that a table's column names."""

    kind: Literal["table_image"] = "table_image"  # type: ignore[assignment]
    column: str
    root: str | None = None
    optional: bool = False
    """Whether a row may have no image, because the table has other inputs."""

    @property
    def headings(self) -> tuple[str, ...]:
        return (self.column,)

    def settled(self, tables: Iterable[Table], origin: Position) -> Self:
        for table in () if self.root else tables:
            if names := sorted(filter(None, _names(table.distinct(self.column)[0]).tolist())):
                folder = image_folder(Path(origin.file).absolute(), names)
                return self.model_copy(update={"root": str(folder)})
        return self


@KINDS.register("image")
class ImagePath(Kind):
    """The path of an image file, relative to the table. The options are those of image sources."""

    size: Size | None = None
    """The height and width that every image is resized to. By default the images' own."""
    channels: Annotated[Literal[1, 3], BeforeValidator(guess_type)] | None = None
    """The number of channels: 1 for grey, 3 for RGB. By default 1 if the images are grey."""
    resize: Resize = "crop"
    """How to resize an image of another aspect ratio: ``crop``, ``pad`` or ``stretch``."""
    white: Count | None = None
    """The level in the files that becomes 1."""
    root: str | None = None
    """The folder that the paths start from, relative to each table. By default the table's own, or
    the subfolder that holds the files.
    """

    def looks(self, rows: Rows, name: str) -> list[Look]:
        """The shapes and levels of a sample of the images in a column of the raw x."""
        files = _files(rows, all_rows(rows.columns["x"]), name, self.root, ())
        if not len(filled := np.flatnonzero(files.names != "")):
            raise no_values(name)
        with rows.locating_errors("x", sample := filled[sample_rows(len(filled))]):
            return files[sample].looks()


def fit_image(kinds: Mapping[str, Kind], rows: Rows) -> dict[str, Encoding]:
    """Fit the field ``image``, if one of a table's input columns is of that kind."""
    images = {name: kind for name, kind in kinds.items() if isinstance(kind, ImagePath)}
    if len(images) > 1:
        listed = " and ".join(f'"{name}"' for name in images)
        raise InputError(f"a table can have one image column, and {listed} are", hint="drop one")
    for name, kind in images.items():
        options = kind.model_dump(include={"size", "channels", "white"})
        pixels = fit_pixels(kind.looks(rows, name), rows.origin.file, kind.resize, **options)
        known = {key: getattr(pixels, key) for key in Pixels.model_fields.keys() - {"kind"}}
        return {FIELD: TableImage(**known, column=name, root=kind.root, optional=len(kinds) > 1)}
    return {}


def with_image_files(
    rows: Rows, encodings: Mapping[str, Encoding], replaced: Substitutions
) -> Rows:
    """Give rows the raw field ``image``: the files that their table names, or their own images."""
    encoding, column = encodings.get(FIELD), rows.columns.get(FIELD, rows.columns.get("x"))
    if not isinstance(encoding, TableImage) or column is None:
        return rows
    ids = rows.ids
    if isinstance(whole_column(column), Table):
        with rows.locating_errors("x"):
            table, name = all_rows(column), encoding.column
            column = _files(rows, table, name, encoding.root, encoding.shape[:2])
            empty = column.names == ""
            if not encoding.optional:
                hint = "give the row an image, or remove it"
                refuse_rows(empty, empty, f'column "{name}" is empty', hint)
        replaced.add("no image", name, empty)
        ids = ids or (name, column.names)
    return replace(rows, columns={**rows.columns, FIELD: column}, ids=ids)


@dataclass(frozen=True, eq=False)
class _FilesWithGaps(FileColumn):
    """Image files, of which one without a name is black."""

    size: tuple[int, ...]

    def content(self, row: int) -> bytes:
        from PIL import Image

        if self.names[row]:
            return super().content(row)
        Image.new("L", (self.size[1], self.size[0])).save(black := io.BytesIO(), "PNG")
        return black.getvalue()

    def digest(self) -> bytes:
        files = files_digest(lambda: (self.folder / name for name in self.names if name))
        return files + np.packbits(self.names == "").tobytes()


def _files(
    rows: Rows, table: Table, name: str, root: str | None, size: tuple[int, ...]
) -> FileColumn:
    """The files that a column names. A table from Python has its images in the working folder."""
    cells, codes = table.distinct(name)
    names, path = _names(cells), Path(rows.origin.file).absolute()
    folder = (
        path.parent / root if root else image_folder(path, sorted(filter(None, names.tolist())))
    )
    return _FilesWithGaps(folder, listed_files(folder, names.tolist()).names[codes], size)


def _names(cells: np.ndarray) -> np.ndarray:
    return np.where(is_missing(cells), "", [cell.replace("\\", "/") for cell in cells])


def image_folder(table: Path, names: list[str]) -> Path:
    """The folder from which a table's paths start: its own, or else the subfolder that has them.

    Among several subfolders, it is the one that is named after the table, as ``test_images`` is
    after ``test.csv``.
    """
    sample = [names[row] for row in sample_rows(len(names))[::4]]

    def found_in(folder: Path) -> int:
        return sum(os.path.isfile(folder / name) for name in sample)  # noqa: PTH113 (no errors)

    home = table.parent
    if not sample or found_in(home):
        return home
    counts = {folder: found_in(folder) for folder in _subfolders(home)}
    if not (most := max(counts.values(), default=0)):
        return home
    best = [folder for folder, count in counts.items() if 2 * count > most]
    named = [
        f for f in best if _words(table.name.partition(".")[0]) & _words(str(f.relative_to(home)))
    ]
    if len(chosen := named if len(named) == 1 else best) > 1:
        places = " and in ".join(display_path(folder) for folder in best[:3])
        hint = "write the folder in the paths, or give the column its `root`"
        raise InputError(f'images such as "{sample[0]}" are in {places}', hint=hint)
    note(f"the images of {table.name} are read from {display_path(chosen[0])}")
    return chosen[0]


def _subfolders(home: Path) -> list[Path]:
    """A folder's subfolders and theirs, up to `_MAX_FOLDERS` of each."""
    found = sorted(home.glob("[!.]*/"))[:_MAX_FOLDERS]
    return (
        found + [inner for outer in found for inner in sorted(outer.glob("[!.]*/"))][:_MAX_FOLDERS]
    )


def _words(text: str) -> set[str]:
    return set(re.findall(r"[^\W_]+", text.casefold()))

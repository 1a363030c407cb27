"""Sources of image files: ``images``, a folder with a subfolder per class, and ``image_list``."""

import os
import re
import stat
import sys
import unicodedata
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator

from singax.base.errors import InputError, Problems
from singax.base.files import decode_text, display_path, reading
from singax.base.options import Location, guess_type
from singax.base.position import Position
from singax.data.columns import Column, InvalidRows, LazyColumn, RowError, sample_rows
from singax.data.encodings.base import Encoding, Pixels, infer_encoding
from singax.data.index_cache import files_digest
from singax.data.readers.images import IMAGE_SUFFIXES, ImageFiles, Resize, Size
from singax.data.rows import RowPosition, Rows, file_position
from singax.data.sources.base import Source, register_source
from singax.data.table import parse_number

# These are listed so that they are refused by name, rather than passed over.
_UNREADABLE_SUFFIXES = frozenset({".avif", ".heic", ".heif", ".jxl"})
_SUFFIX = "|".join(suffix[1:] for suffix in sorted(IMAGE_SUFFIXES | _UNREADABLE_SUFFIXES))
_ENTRY = re.compile(rf'"?(.+?\.(?:{_SUFFIX}))"?(?:[\s,;]+"?(.*?)"?[\s,;]*)?', re.IGNORECASE)


class ImageSource(Source):
    """Base class of sources that decode image files to one size, as x in [0, 1].

    EXIF rotation is applied, and transparent pixels become white.
    """

    shared: ClassVar[tuple[str, ...]] = ("size", "channels", "resize")

    size: Size | None = None
    """The height and width that every image is resized to. By default the images' own."""
    channels: Annotated[Literal[1, 3], BeforeValidator(guess_type)] | None = None
    """The number of channels: 1 for grey, 3 for RGB. By default 1 if the images are grey."""
    resize: Resize = "crop"
    """How to resize an image of another aspect ratio: crop its centre, pad it with black, or
    stretch it. ``opencv`` stretches without antialiasing and drops transparency, as Caffe does.
    """

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        sample = sample_rows(len(rows))
        with rows.locating_errors("x", sample):
            shapes = rows.columns["x"][sample].shapes()
        sizes = [self.size] if self.size else sorted({shape[:2] for shape in shapes})
        if len(sizes) > 1:
            raise InputError(
                f"the images differ in size, such as {list(sizes[0])} and {list(sizes[-1])}",
                hint="choose one, as in `size: 64` or `size: [48, 64]`",
            )
        channels = self.channels or max(shape[2] for shape in shapes)
        labels = {"y": infer_encoding(rows.columns["y"])} if "y" in rows.columns else {}
        return {"x": Pixels(shape=(*sizes[0], channels), resize=self.resize), **labels}


class ImageColumn(LazyColumn):
    """Base class of columns of encoded images, which give `ImageFiles` when indexed."""

    @abstractmethod
    def content(self, row: int) -> bytes:
        """Read the bytes of one row's image file."""

    def __getitem__(self, rows: np.ndarray, /) -> ImageFiles:
        contents, errors = [], []
        for place, row in enumerate(rows.tolist()):
            try:
                contents.append(self.content(row))
            except OSError as error:
                errors.append(RowError(place, f"cannot read {error.filename}: {error.strerror}"))
            except UnicodeError:
                errors.append(
                    RowError(place, "this locale cannot spell the name", "set PYTHONUTF8=1")
                )
        if errors:
            raise InvalidRows(errors)
        return ImageFiles(contents)


@dataclass(frozen=True, eq=False)
class _Files(ImageColumn):
    """A column of image files, by their paths relative to ``folder``."""

    folder: Path
    names: np.ndarray

    def __len__(self) -> int:
        return len(self.names)

    def content(self, row: int) -> bytes:
        # Path objects intern their parts, which would keep every name alive twice.
        with open(os.path.join(self.folder, self.names[row]), "rb") as file:  # noqa: PTH118, PTH123
            return file.read()

    def digest(self) -> bytes:
        return files_digest(lambda: (os.path.join(self.folder, name) for name in self.names))  # noqa: PTH118


def is_image_name(name: str) -> bool:
    return name[name.rfind(".") :].lower() in IMAGE_SUFFIXES | _UNREADABLE_SUFFIXES


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def parse_labels(labels: Sequence[str]) -> np.ndarray:
    """Parse text labels as int32 or floats if all are numbers; else keep them as text."""
    values = {label: parse_number(label, ".") for label in set(labels)}
    if None in values.values():
        return np.array([unicodedata.normalize("NFC", label) for label in labels], object)
    numbers = np.array([values[label] for label in labels], np.float64)
    integers = all(re.fullmatch(r"[+-]?\d{1,9}", label) for label in values)
    return numbers.astype(np.int32) if integers else numbers


@register_source("images")
class ImageFolder(ImageSource):
    """A folder of images. If they are in subfolders, the label y is the subfolder's name."""

    path: Location
    """The folder of images."""

    def read(self) -> Rows:
        return read_folder(self.path, labelled=True)


def read_folder(path: Path, *, labelled: bool) -> Rows:
    """Read every image under a folder, sorted by path, or the one image at ``path``.

    If ``labelled``, the names of the subfolders become the field y.
    """
    with reading(path):
        single = stat.S_ISREG(path.stat().st_mode)
        folder, names = (path.parent, [path.name]) if single else (path, sorted(_walk(path)))
    if not names:
        hint = "images end in " + ", ".join(sorted(IMAGE_SUFFIXES))
        raise InputError("there are no images in this folder", file_position(path), hint=hint)
    files = np.array(names, object)
    columns: dict[str, Column] = {"x": _Files(folder, files)}
    if labelled and any("/" in name for name in names):
        if loose := next((name for name in names if "/" not in name), None):
            hint = "move it into the folder of its class"
            raise InputError("this image has no class", file_position(folder / loose), hint=hint)
        classes = (sys.intern(unicodedata.normalize("NFC", n.partition("/")[0])) for n in names)
        columns["y"] = np.fromiter(classes, object, len(names))
    return Rows(
        columns,
        file_position(path),
        lambda row, _: (file_position(folder / files[row]), f"row {row}"),
        ids=("file", files),
    )


def _walk(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
    if (real := folder.resolve()) in above:  # A link back up the tree.
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                continue
            if entry.is_dir():
                yield from _walk(Path(entry), f"{prefix}{entry.name}/", (*above, real))
            elif is_image_name(entry.name):
                yield prefix + entry.name


@register_source("image_list")
class ImageList(ImageSource):
    """A text file with an image's path and its label on each line, as Caffe's ImageData reads."""

    path: Location
    """The list file. A space, tab, comma or semicolon separates a path from its optional label."""
    root: Location | None = None
    """The folder that the paths are relative to. By default the list's own."""

    def read(self) -> Rows:
        origin = file_position(self.path)
        numbers, names, labels = zip(*_entries(self.path), strict=True)
        if any(labels) and not all(labels):
            at = Position(origin.file, numbers[labels.index("")])
            raise InputError("this image has no label, though others have", at)
        files, lines = np.array(names, object), np.array(numbers)

        def locate(row: int, _: str) -> RowPosition:
            return Position(origin.file, int(lines[row]), files[row]), f"row {lines[row]}"

        columns: dict[str, Column] = {"x": _Files(self.root or self.path.parent, files)}
        if any(labels):
            columns["y"] = parse_labels(labels)
        return Rows(columns, origin, locate, ids=("file", files))


def _lines(path: Path) -> list[str]:
    with reading(path):
        return [line.strip() for line in decode_text(path.read_bytes(), path).splitlines()]


def is_image_list(path: Path) -> bool:
    """Whether any of a text file's first ten lines names an image."""
    return any(_ENTRY.fullmatch(line) for line in _lines(path)[:10])


def _entries(path: Path) -> list[tuple[int, str, str]]:
    """Parse an image list into line numbers, paths and labels, skipping any heading."""
    file, entries, problems = display_path(path), [], Problems()
    for number, line in enumerate(_lines(path), 1):
        if not line.strip(",;") or line.startswith("#"):
            continue
        if entry := _ENTRY.fullmatch(line):
            entries.append((number, entry[1].replace("\\", "/"), entry[2] or ""))
        elif entries or "/" in line:
            hint = "a line is a path that ends in .jpg, .png or the like, and then a label"
            problems.add("this line names no image", Position(file, number, line), hint=hint)
    problems.check()
    if not entries:
        raise InputError("this list names no images", Position(file))
    return entries

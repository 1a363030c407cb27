"""The source ``image_list``: a text file that names an image and its label on each line."""

import functools
import logging
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from singax.base.errors import InputError, Problem, Problems
from singax.base.files import display_path
from singax.base.options import Location
from singax.base.position import Position
from singax.base.text_files import Encodings, read_text
from singax.data.columns import Column
from singax.data.readers.image_labels import parse_labels
from singax.data.readers.images import readable_suffixes
from singax.data.rows import RowPosition, Rows, file_position
from singax.data.sources.base import TextFileSource, register_source
from singax.data.sources.image_files import (
    UNREADABLE_SUFFIXES,
    FileColumn,
    ImageSource,
    is_image_name,
)

log = logging.getLogger("singax")


@register_source("image_list")
class ImageList(ImageSource, TextFileSource):
    """A text file with an image's path and its label on each line, as Caffe's ImageData reads."""

    path: Location
    """The list file. A space, tab, comma or semicolon separates a path from its optional label,
    which is a class, a number, several numbers or the path of a mask.
    """
    root: Location | None = None
    """The folder that the paths are relative to. By default the list's own."""

    def read(self) -> Rows:
        origin, folder = file_position(self.path), self.root or self.path.parent
        numbers, names, labels = zip(*_entries(self.path, self.encoding), strict=True)
        if any(labels) and not all(labels):
            at = Position(origin.file, numbers[labels.index("")])
            raise InputError("this image has no label, though others have", at)
        files, lines = np.array(names, object), np.array(numbers)

        def locate(row: int, _: str) -> RowPosition:
            return Position(origin.file, int(lines[row]), files[row]), f"row {lines[row]}"

        columns: dict[str, Column] = {"x": _listed_files(folder, names)}
        if all(map(is_image_name, labels)):
            columns["y"] = _listed_files(folder, [label.replace("\\", "/") for label in labels])
        elif any(labels):
            columns["y"] = parse_labels(labels, lambda row: locate(row, "y"))
        return Rows(columns, origin, locate, ids=("file", files))


def _listed_files(folder: Path, names: Iterable[str]) -> FileColumn:
    """The files that a list names. macOS may have saved their accents in another Unicode form."""

    def saved_name(name: str) -> str:
        forms = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        return next((form for form in forms if os.path.lexists(folder / form)), name)

    return FileColumn(
        folder, np.array([n if n.isascii() else saved_name(n) for n in names], object)
    )


@functools.cache
def _entry_pattern() -> re.Pattern[str]:
    suffixes = "|".join(s[1:] for s in sorted(readable_suffixes().keys() | UNREADABLE_SUFFIXES))
    return re.compile(rf'"?(.+?\.(?:{suffixes}))"?(?:[\s,;]+"?(.*?)"?[\s,;]*)?', re.IGNORECASE)


def _lines(path: Path, encoding: Encodings | None) -> list[str]:
    return [line.strip() for line in read_text(path, encoding).splitlines()]


def is_image_list(path: Path, encoding: Encodings | None = None) -> bool:
    """Whether any of a text file's first ten lines names an image."""
    return any(_entry_pattern().fullmatch(line) for line in _lines(path, encoding)[:10])


def _entries(path: Path, encoding: Encodings | None) -> list[tuple[int, str, str]]:
    """Parse an image list into line numbers, paths and labels, skipping any heading."""
    file, entries, problems = display_path(path), [], Problems()
    skipped, heading = [], False
    for number, line in enumerate(_lines(path, encoding), 1):
        entry = _entry_pattern().fullmatch(line)
        if not line.strip(",;") or line.startswith("#"):
            if entry:
                skipped.append(number)
        elif entry:
            entries.append((number, entry[1].replace("\\", "/"), entry[2] or ""))
        elif entries or "/" in line:
            hint = "a line is a path that ends in .jpg, .png or the like, and then a label"
            problems.add("this line names no image", Position(file, number, line), hint=hint)
        elif heading or re.search(r"\.\w|[\s,;]\d+$", line):
            skipped.append(number)
        else:
            heading = True
    problems.check()
    if not entries:
        raise InputError("this list names no images", Position(file))
    if skipped:
        cause = f"lines skipped as comments or headings: {len(skipped):,}"
        log.warning("%s", Problem(cause, Position(file, skipped[0])))
    return entries

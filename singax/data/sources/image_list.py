"""The source ``image_list``: a text file that names an image and its label on each line."""

import functools
import logging
import re
from pathlib import Path

import numpy as np

from singax.base.errors import InputError, Problem, Problems
from singax.base.files import display_path
from singax.base.options import Location
from singax.base.position import Position
from singax.base.text_files import Encodings, read_text
from singax.data.columns import Column, whole_column
from singax.data.encodings.base import Encoding
from singax.data.kinds.label_sets import Separator, fit_label_sets
from singax.data.readers.image_columns import listed_files
from singax.data.readers.image_labels import parse_labels
from singax.data.readers.images import readable_suffixes
from singax.data.rows import RowPosition, Rows, file_position
from singax.data.sources.base import Source, TextFileSource, register_source
from singax.data.sources.image_files import UNREADABLE_SUFFIXES, ImageSource, is_image_name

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
    separator: Separator | None = None
    """For multi-label data, what stands between the labels of a line, as in ``cat.jpg red;large``.
    A line without a label then has none.
    """

    def following(self, train: Source) -> Source:
        inherited = train.separator if isinstance(train, ImageList) else None
        return (
            super().following(train).model_copy(update={"separator": self.separator or inherited})
        )

    def _fit_labels(self, rows: Rows, size: tuple[int, ...]) -> Encoding:
        if self.separator:
            return fit_label_sets("y", whole_column(rows.columns["y"]), self.separator)
        return super()._fit_labels(rows, size)

    def read(self) -> Rows:
        origin, folder = file_position(self.path), self.root or self.path.parent
        numbers, names, labels = zip(*_entries(self.path, self.encoding), strict=True)
        if any(labels) and not all(labels) and not self.separator:
            at = Position(origin.file, numbers[labels.index("")])
            raise InputError("this image has no label, though others have", at)
        files, lines = np.array(names, object), np.array(numbers)

        def locate(row: int, _: str) -> RowPosition:
            return Position(origin.file, int(lines[row]), files[row]), f"row {lines[row]}"

        columns: dict[str, Column] = {"x": listed_files(folder, names)}
        if self.separator:
            columns["y"] = np.array(labels, object)
        elif all(map(is_image_name, labels)):
            columns["y"] = listed_files(folder, [label.replace("\\", "/") for label in labels])
        elif any(labels):
            columns["y"] = parse_labels(labels, lambda row: locate(row, "y"))
        return Rows(columns, origin, locate, ids=("file", files))


@functools.cache
def _entry_pattern() -> re.Pattern[str]:
    suffixes = "|".join(s[1:] for s in sorted(readable_suffixes().keys() | UNREADABLE_SUFFIXES))
    return re.compile(rf'"?(.+?\.(?:{suffixes}))"?(?:[\s,;]+"?(.*?)"?[\s,;]*)?', re.IGNORECASE)


def _lines(path: Path, encoding: Encodings | None) -> list[str]:
    return [line.strip() for line in read_text(path, encoding).splitlines()]


def is_image_list(path: Path, encoding: Encodings | None = None) -> bool:
    """Whether any of a text file's first ten lines names an image."""
    return any(_entry_pattern().fullmatch(line) for line in _lines(path, encoding)[:10])


def listed_labels(path: Path, encoding: Encodings | None = None) -> list[str]:
    """The text after each path of an image list."""
    return [
        entry[2] or "" for entry in map(_entry_pattern().fullmatch, _lines(path, encoding)) if entry
    ]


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

"""Columns of image files, which are read when their rows are asked for."""

import os
import unicodedata
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from singax.data.columns import InvalidRows, LazyColumn, RowError
from singax.data.index_cache import files_digest
from singax.data.readers.images import ImageFiles


class ImageColumn(LazyColumn):
    """Base class of columns of encoded images, which give `ImageFiles` when indexed."""

    @abstractmethod
    def content(self, row: int) -> bytes:
        """Read the bytes of one row's image file."""

    @abstractmethod
    def name(self, row: int) -> str:
        """The name of one row's image file."""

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
        return ImageFiles(contents, [self.name(row) for row in rows.tolist()])


@dataclass(frozen=True, eq=False)
class FileColumn(ImageColumn):
    """A column of image files, by their paths relative to ``folder``."""

    folder: Path
    names: np.ndarray

    def __len__(self) -> int:
        return len(self.names)

    def name(self, row: int) -> str:
        return str(self.names[row])

    def content(self, row: int) -> bytes:
        # Path objects intern their parts, which would keep every name alive twice.
        with open(os.path.join(self.folder, self.names[row]), "rb") as file:  # noqa: PTH118, PTH123
            return file.read()

    def digest(self) -> bytes:
        return files_digest(lambda: (os.path.join(self.folder, name) for name in self.names))  # noqa: PTH118


def listed_files(folder: Path, names: Iterable[str]) -> FileColumn:
    """The files that a list names. macOS may have saved their accents in another Unicode form."""

    def saved_name(name: str) -> str:
        forms = (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
        return next((form for form in forms if os.path.lexists(folder / form)), name)

    return FileColumn(
        folder, np.array([n if n.isascii() else saved_name(n) for n in names], object)
    )

"""Reading SINGA's data files: key-value files of records, and text files of numbers."""

import logging
import os
import re
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import BinaryIO

import numpy as np

from singax.base.errors import InputError, Problem
from singax.base.files import display_path, reading
from singax.base.position import Position
from singax.base.text_files import Encodings, read_text
from singax.data.columns import InvalidRows, LazyColumn, RowError
from singax.data.index_cache import Index, cached_index, files_digest
from singax.data.readers import wire
from singax.data.rows import file_position

log = logging.getLogger("singax")

_LENGTH_BYTES = 8


@dataclass
class Record:
    """SINGA's ``RecordProto``: some values, as bytes or as floats, with their shape and a label."""

    shape: list[int] = field(default_factory=list)
    label: int = 0
    pixels: bytes = b""
    floats: bytearray = field(default_factory=bytearray)

    @classmethod
    def parse(cls, message: bytes, *, outer: bool = True) -> "Record":
        """Parse a serialized record. Raises `ValueError` if the bytes are not one."""
        record, wrapped = cls(), dict[int, bytes]()
        for number, value in wire.fields(message):
            match number, value:
                case 1, _:
                    record.shape += wire.varints(value)
                case 2, int():
                    record.label = (value + 2**31) % 2**32 - 2**31
                case 3, bytes():
                    record.pixels = value
                case 4, bytes():
                    record.floats += value
                case 2 | 5, bytes():
                    wrapped[number] = value
        # A shard wraps its records: at first in field 2, and later in field 5.
        return cls.parse(wrapped[max(wrapped)], outer=False) if outer and wrapped else record

    def values(self) -> np.ndarray:
        if self.floats:
            return np.frombuffer(self.floats, "<f4")
        return np.frombuffer(self.pixels, np.uint8)


def _values(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yield the offset and bytes of each value. As in SINGA, an empty or cut one ends the file."""
    size, at = os.fstat(file.fileno()).st_size, 0
    while True:
        for _ in ("key", "value"):
            file.seek(at)
            length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
            at += _LENGTH_BYTES + length
            if at > size:
                return
        if not length:
            return
        yield at - length, file.read(length)


def _index(path: Path) -> Index:
    starts, ends, labels = array("q"), array("q"), array("i")
    with path.open("rb") as file:
        for start, message in _values(file):
            try:
                labels.append(Record.parse(message).label)
            except ValueError as error:
                cause = f"row {len(labels)}: this is not a SINGA record: {error}"
                raise InputError(cause, file_position(path)) from None
            starts.append(start)
            ends.append(start + len(message))
    if not labels:
        cause = "there is no record in it: it is empty, cut off or not a key-value file of SINGA"
        raise InputError(cause, file_position(path))
    return {"starts": np.array(starts), "ends": np.array(ends), "labels": np.array(labels)}


def record_file(path: Path) -> Path:
    """The key-value file at ``path``: the path itself, or the ``shard.dat`` of a shard folder."""
    return path / "shard.dat" if path.is_dir() else path


def first_record(path: Path) -> Record | None:
    """Read only the first record of a key-value file. None if it is another kind of file."""
    with reading(path), path.open("rb") as file:
        try:
            return next((Record.parse(message) for _, message in _values(file)), None)
        except ValueError:
            return None


def row_shape(shape: tuple[int, ...] | list[int]) -> tuple[int, ...]:
    """Give a ``(height, width)`` shape one channel, as SINGA does. Other shapes are kept."""
    return (1, *shape) if len(shape) == 2 else tuple(shape)


class RecordColumn(LazyColumn):
    """A column of the values of a SINGA key-value file's records, read on demand."""

    def __init__(self, path: Path, shape: tuple[int, ...] | None) -> None:
        self._path = path
        with reading(path):
            index, size = cached_index(path, _index), path.stat().st_size
        self._starts, self._ends, self.labels = index["starts"], index["ends"], index["labels"]
        if rest := size - self._ends[-1]:
            cause = (
                f"the {rest:,} bytes after row {len(self) - 1} are no whole record, and are unused"
            )
            log.warning("%s", Problem(cause, file_position(path)))
        (first,) = self._records(np.arange(1))
        self.shape = row_shape(
            shape or first.shape or [len(first.pixels) or len(first.floats) // 4]
        )
        if len(self.shape) > 8 or not all(0 < size < 2**31 for size in self.shape):
            raise InputError(f"row 0 has the shape {list(self.shape[:9])}", file_position(path))

    def __len__(self) -> int:
        return len(self.labels)

    def _records(self, rows: np.ndarray) -> list[Record]:
        places = zip(self._starts[rows].tolist(), self._ends[rows].tolist(), strict=True)
        with reading(self._path), self._path.open("rb", buffering=0) as file:
            messages = [os.pread(file.fileno(), end - start, start) for start, end in places]
        try:
            return list(map(Record.parse, messages))
        except ValueError:
            raise InputError(
                "the file changed while it was read", file_position(self._path)
            ) from None

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        values, errors = [], []
        for place, record in enumerate(self._records(rows)):
            try:
                values.append(record.values().reshape(self.shape))
            except ValueError:
                count = len(record.floats) // 4 or len(record.pixels)
                errors.append(
                    RowError(place, f"it has {count} values for the shape {list(self.shape)}")
                )
        if errors:
            raise InvalidRows(errors)
        return np.stack(values, dtype=np.float32)

    def digest(self) -> bytes:
        return files_digest(lambda: [self._path])


def number_lines(
    path: Path, separators: str, encoding: Encodings | None = None
) -> Iterator[tuple[Position, np.ndarray]]:
    """Yield each non-blank line of a text file as its position and its float32 numbers.

    Spaces and each character of ``separators`` separate the numbers.
    """
    text = read_text(path, encoding)
    blanks, name = str.maketrans(dict.fromkeys(separators + '"', " ")), display_path(path)
    for number, line in enumerate(re.split(r"\r\n?|\n", text), 1):
        if words := line.translate(blanks).split():
            at = Position(name, number, line[:200])
            try:
                with np.errstate(over="ignore"):
                    numbers = np.array(words, np.float32)
            except ValueError as error:
                word = str(error).rpartition(": ")[2][:60]
                hint = f'a line has no heading, only numbers with "{separators}" between them'
                raise InputError(f"{word} is not a number", at, hint=hint) from None
            yield at, numbers

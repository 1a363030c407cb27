"""Reading Caffe's ``Datum`` records from an LMDB or a LevelDB."""

import hashlib
import math
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.base.files import reading
from singax.data.columns import InvalidRows, LazyColumn, RowError
from singax.data.index_cache import Index, cached
from singax.data.readers import wire
from singax.data.readers.databases import Database, open_database
from singax.data.readers.images import ImageFiles
from singax.data.rows import RowPosition, file_position

_KEPT_BYTES = 192 << 20
"""Raw datums up to this total size are cached in memory: parsing costs as much as a small step."""


@dataclass
class Datum:
    """Caffe's ``Datum``: one labelled example, as raw bytes, floats or an encoded image."""

    shape: list[int] = field(default_factory=lambda: [0, 0, 0])
    """The datum's channels, height and width."""
    data: bytes = b""
    label: int = 0
    float_data: bytearray = field(default_factory=bytearray)
    encoded: bool = False

    @classmethod
    def parse(cls, message: bytes) -> "Datum":
        """Parse a serialized datum. Raises `ValueError` if the bytes are not one."""
        datum = cls()
        for number, value in wire.fields(message):
            if isinstance(value, bytes):
                if number == 4:
                    datum.data = value
                elif number == 6:
                    datum.float_data += value
            elif 1 <= number <= 3:
                datum.shape[number - 1] = value
            elif number == 5:
                datum.label = (value + 2**31) % 2**32 - 2**31
            elif number == 7:
                datum.encoded = bool(value)
        return datum

    def values(self) -> np.ndarray:
        """The values of a raw datum, as uint8 or float32 ``[channels, height, width]``."""
        values = np.frombuffer(self.data or self.float_data, np.uint8 if self.data else "<f4")
        if not 0 < values.size == math.prod(self.shape):
            raise ValueError(f"it has {values.size} values for the shape {self.shape}")
        return values.reshape(self.shape)


class DatumColumn(LazyColumn):
    """A column of a database's datums in key order, as arrays or as encoded `ImageFiles`."""

    def __init__(self, path: Path) -> None:
        self._origin, self._database = file_position(path), open_database(path)
        files = self._database.files()
        for file in files:
            with reading(file):
                file.stat()
        index = cached("datums", files, lambda: _index(self._database))
        self._addresses, self._bounds = index["addresses"].tobytes(), index["bounds"]
        self._digest: bytes = index["digest"].tobytes()
        self.labels: np.ndarray = index["labels"]

    def __len__(self) -> int:
        return len(self.labels)

    def digest(self) -> bytes:
        return self._digest

    def position(self, row: int, _: str) -> RowPosition:
        return self._origin, _describe_row(row, self._database.key(self._address(row)))

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray | ImageFiles:
        if self._cache is None:
            return self._read(rows)
        values, known = self._cache
        if not known[rows].all():
            values[rows] = self._read(rows)
            known[rows] = True
        return values[rows]

    @cached_property
    def _cache(self) -> tuple[np.ndarray, np.ndarray] | None:
        """An array for all the datums and a mask of those read so far; None if not cached."""
        first = self._read(np.arange(1))
        if isinstance(first, ImageFiles) or first.nbytes * len(self) > _KEPT_BYTES:
            return None
        return np.zeros((len(self), *first.shape[1:]), first.dtype), np.zeros(len(self), bool)

    @cached_property
    def _first(self) -> Datum:
        return Datum.parse(next(self._messages(np.arange(1))))

    def _address(self, row: int) -> bytes:
        return self._addresses[self._bounds[row] : self._bounds[row + 1]]

    def _messages(self, rows: np.ndarray) -> Iterator[bytes]:
        return self._database.values([self._address(row) for row in rows.tolist()])

    def _read(self, rows: np.ndarray) -> np.ndarray | ImageFiles:
        first, values, errors = self._first, list[Any](), []
        for place, message in enumerate(self._messages(rows)):
            try:
                datum = Datum.parse(message)
                values.append(datum.data if first.encoded else datum.values())
                if not first.encoded and datum.shape != first.shape:
                    raise ValueError(f"its shape is {datum.shape}, and the first's {first.shape}")
                if bool(datum.data) != bool(first.data):
                    raise ValueError("one of it and the first holds bytes, and the other floats")
            except ValueError as error:
                errors.append(RowError(place, f"the datum is unusable: {error}"))
        if errors:
            raise InvalidRows(errors)
        return ImageFiles(values) if first.encoded else np.stack(values)


def _index(database: Database) -> Index:
    addresses, bounds, labels = bytearray(), array("q", [0]), array("i")
    hashed = hashlib.sha256()  # of the values, since LevelDB rewrites its files when it is opened
    for key, address, message in database.records():
        try:
            labels.append(Datum.parse(message).label)
        except ValueError as error:
            cause = f"{_describe_row(len(labels), key)}: this is not a Caffe datum: {error}"
            raise InputError(cause, file_position(database.path)) from None
        addresses += address
        bounds.append(len(addresses))
        hashed.update(message)
    found = {"addresses": addresses, "bounds": bounds, "labels": labels}
    return {k: np.array(v) for k, v in (found | {"digest": bytearray(hashed.digest())}).items()}


def _describe_row(row: int, key: bytes) -> str:
    return f"row {row} (key {repr(key)[1:]})"

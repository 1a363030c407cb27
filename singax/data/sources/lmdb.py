"""LMDB databases of Caffe's ``Datum`` messages."""

import itertools
import math
import threading
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError, import_extra
from singax.base.files import reading
from singax.base.options import Location
from singax.data.columns import Flaw, FlawedRows, LazyColumn
from singax.data.encodings import Encoding, Pixels
from singax.data.images import ImageFiles
from singax.data.index_cache import Index, cached_index, files_digest
from singax.data.rows import Rows, file_position
from singax.data.source import Source, register_source
from singax.data.sources.image_files import ImageSource

# Pages of the map count as the process's memory until it is closed, so it is closed often.
_ROWS_PER_MAP = 64
# LMDB forbids opening one database twice in a process.
_ONE_MAP = threading.Lock()


@register_source("lmdb")
class Lmdb(ImageSource):
    """Caffe's datums: x is [height, width, channels], with bytes brought to [0, 1]; y is the label.

    ``size``, ``channels`` and ``resize`` apply to datums that hold encoded images.
    """

    path: Location
    """The database's folder."""
    bgr: bool = False
    """Whether raw datums are blue, green, red, as ``convert_imageset`` writes; x is then RGB."""

    def read(self) -> Rows:
        file = self.path / "data.mdb" if self.path.is_dir() else self.path
        with reading(file):
            index = cached_index(file, _index)
        datums = _Datums(file, index["keys"].tobytes(), index["bounds"], self.bgr)
        origin = file_position(self.path)
        return Rows(
            {"x": datums, "y": index["labels"]},
            origin,
            lambda row, _: (origin, f"row {row} (key {_shown(datums.key(row))})"),
        )

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        if isinstance(rows.columns["x"][np.arange(1)], ImageFiles):
            if self.bgr:
                raise InputError("`bgr` is for raw datums; these hold encoded images")
            return super().fit(rows)
        if self.size or self.channels or self.resize != "crop":
            message = "`size`, `channels` and `resize` are for encoded images; these are raw"
            raise InputError(message, hint="use the transform `resize`")
        encodings = Source.fit(self, rows)
        if rows.columns["x"][np.arange(1)].dtype == np.float64:  # `float_data`: any range.
            return encodings
        return encodings | {"x": Pixels(shape=encodings["x"].shape)}


@dataclass
class Datum:
    """The message of that name in ``caffe.proto``."""

    shape: list[int] = field(default_factory=lambda: [0, 0, 0])
    """Channels, height and width."""
    data: bytes = b""
    label: int = 0
    float_data: bytearray = field(default_factory=bytearray)
    encoded: bool = False

    @classmethod
    def parse(cls, message: bytes) -> "Datum":
        """Raises `ValueError` for what is no datum."""
        datum = cls()
        for number, value in _fields(message):
            match number, value:
                case 1 | 2 | 3, int():
                    datum.shape[number - 1] = value
                case 4, bytes():
                    datum.data = value
                case 5, int():
                    datum.label = (value + 2**31) % 2**32 - 2**31
                case 6, bytes():
                    datum.float_data += value
                case 7, int():
                    datum.encoded = bool(value)
        return datum

    def pixels(self) -> np.ndarray:
        """``[height, width, channels]``: float32 in [0, 1] from bytes, float64 from floats."""
        if self.data:
            values = np.divide(np.frombuffer(self.data, np.uint8), 255, dtype=np.float32)
        else:
            values = np.frombuffer(self.float_data, "<f4").astype(np.float64)
        if not 0 < values.size == math.prod(self.shape):
            raise ValueError(f"it has {values.size} values for the shape {self.shape}")
        return values.reshape(self.shape).transpose(1, 2, 0)


def _fields(message: bytes) -> Iterator[tuple[int, int | bytes]]:
    """The numbered fields of a protocol buffer."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        number, wire_type = divmod(tag, 8)
        if wire_type == 0:
            value, at = _varint(message, at)
            yield number, value
            continue
        size, at = _varint(message, at) if wire_type == 2 else ({1: 8, 5: 4}.get(wire_type, -1), at)
        if not 0 <= size <= len(message) - at:
            raise ValueError("it is cut off, or no protocol buffer")
        yield number, message[at : at + size]
        at += size


def _varint(message: bytes, at: int) -> tuple[int, int]:
    value = 0
    for i, byte in enumerate(message[at : at + 10]):
        value |= (byte & 0x7F) << 7 * i
        if byte < 0x80:
            return value, at + i + 1
    raise ValueError("it is cut off, or no protocol buffer")


@dataclass(frozen=True, eq=False)
class _Datums(LazyColumn):
    file: Path
    keys: bytes
    bounds: np.ndarray
    bgr: bool

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def key(self, row: int) -> bytes:
        return self.keys[self.bounds[row] : self.bounds[row + 1]]

    def _messages(self, rows: np.ndarray) -> Iterator[bytes]:
        for first in range(0, len(rows), _ROWS_PER_MAP):
            with _transaction(self.file) as database:
                some = [database.get(self.key(r), b"") for r in rows[first : first + _ROWS_PER_MAP]]
            yield from some

    @cached_property
    def _first(self) -> Datum:
        return Datum.parse(next(self._messages(np.arange(1))))

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray | ImageFiles:
        first = self._first
        values: list[Any] = []
        flaws = []
        for place, message in enumerate(self._messages(rows)):
            try:
                datum = Datum.parse(message)
                values.append(datum.data if first.encoded else datum.pixels())
                if not first.encoded and datum.shape != first.shape:
                    raise ValueError(f"its shape is {datum.shape}, and the first's {first.shape}")
            except ValueError as error:
                flaws.append(Flaw(place, f"the datum is unusable: {error}"))
        if flaws:
            raise FlawedRows(flaws)
        if first.encoded:
            return ImageFiles(values)
        return np.stack([pixels[..., ::-1] for pixels in values] if self.bgr else values)

    def digest(self) -> bytes:
        return files_digest(lambda: [self.file])


@contextmanager
def _transaction(file: Path) -> Iterator[Any]:
    lmdb = import_extra("lmdb", "lmdb", "reading LMDB")
    options = {"subdir": False, "readonly": True, "lock": False, "readahead": False}
    try:
        with _ONE_MAP, lmdb.open(str(file), **options) as environment:
            # Touching a page past the end of the file would kill the process.
            pages = environment.info()["last_pgno"] + 1
            if file.stat().st_size < pages * environment.stat()["psize"]:
                raise InputError("the database is cut off", file_position(file))
            with environment.begin() as transaction:
                yield transaction
    except lmdb.Error as error:
        message = "this is not an LMDB database, or it is damaged"
        raise InputError(message, file_position(file), detail=str(error)) from None


def _records(file: Path) -> Iterator[tuple[bytes, bytes]]:
    key = b""
    while True:
        with _transaction(file) as database:
            cursor = database.cursor()
            # The least key after the last one that was seen.
            found = cursor.set_range(key + b"\0")
            records = list(itertools.islice(cursor, _ROWS_PER_MAP)) if found else []
        if not records:
            return
        yield from records
        key = records[-1][0]


def _index(file: Path) -> Index:
    keys, bounds, labels = bytearray(), array("q", [0]), array("i")
    for key, message in _records(file):
        try:
            labels.append(Datum.parse(message).label)
        except ValueError as error:
            cause = f"row {len(labels)} (key {_shown(key)}): this is not a Caffe datum: {error}"
            raise InputError(cause, file_position(file)) from None
        keys += key
        bounds.append(len(keys))
    return {"keys": np.array(keys), "bounds": np.array(bounds), "labels": np.array(labels)}


def _shown(key: bytes) -> str:
    return repr(key)[1:]

"""The ``cifar10`` source, which reads the binary version of CIFAR-10."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np

from singax.base.errors import InputError, Problems
from singax.base.files import reading
from singax.base.options import Location
from singax.data.columns import Column, FileArray, LazyColumn, ScaledPixels, digest, index_chunks
from singax.data.rows import RowPosition, Rows, file_position
from singax.data.sources.base import PixelSource, register_source

_RECORD_BYTES = 1 + 3 * 32 * 32
_HINT = "use the files of cifar-10-binary.tar.gz; the Python version is pickled, and never loaded"


@register_source("cifar10")
class Cifar10(PixelSource):
    """CIFAR-10's ``.bin`` files: x is [32, 32, 3] in [0, 1], y is 0 to 9."""

    path: Location
    """The folder ``cifar-10-batches-bin``, or the folder above it."""
    split: Literal["train", "test"] = "train"
    """The split to read: ``data_batch_*.bin`` for train, ``test_batch.bin`` for test."""

    def read(self) -> Rows:
        pattern = "data_batch_*.bin" if self.split == "train" else "test_batch.bin"
        with reading(self.path):
            self.path.stat()
        files = sorted(self.path.glob(pattern)) or sorted(self.path.glob(f"*/{pattern}"))
        if not files:
            message = f"there is no {pattern} in this folder"
            raise InputError(message, file_position(self.path), hint=_HINT)
        problems, parts = Problems(), []
        for file in files:
            with problems.gather():
                parts.append(_read_records(file))
        problems.check()
        starts = np.cumsum([0, *map(len, parts)])

        def locate(row: int, _: str) -> RowPosition:
            part = int(starts.searchsorted(row, "right")) - 1
            return file_position(files[part]), f"row {row - starts[part]}"

        columns = {"x": ScaledPixels(_Images(parts, starts)), "y": _Labels(parts, starts)}
        return Rows(columns, file_position(self.path), locate)


def _read_records(file: Path) -> Column:
    with reading(file):
        count, rest = divmod(file.stat().st_size, _RECORD_BYTES)
    if rest or not count:
        raise InputError(
            "this is not a CIFAR-10 batch, or it is cut off",
            file_position(file),
            detail=f"it has {count} records of {_RECORD_BYTES} bytes, and {rest} bytes more",
            hint=_HINT,
        )
    return FileArray(file, np.dtype(np.uint8), (count, _RECORD_BYTES)).loaded_if_small()


@dataclass(frozen=True, eq=False)
class _Records(LazyColumn):
    """The records of several CIFAR files as one column. ``starts`` has each file's first row."""

    parts: list[Column]
    starts: np.ndarray

    def __len__(self) -> int:
        return int(self.starts[-1])

    def digest(self) -> bytes:
        return b"".join(map(digest, self.parts))

    def gather(self, rows: np.ndarray) -> np.ndarray:
        records = np.empty((len(rows), _RECORD_BYTES), np.uint8)
        which = self.starts.searchsorted(rows, "right") - 1
        for part in np.unique(which):
            records[which == part] = self.parts[part][rows[which == part] - self.starts[part]]
        return records


class _Images(_Records):
    """The images of CIFAR records, as uint8 ``[rows, 32, 32, 3]``."""

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        images = self.gather(rows)[:, 1:].reshape(-1, 3, 32, 32)
        return np.stack([images[:, channel] for channel in range(3)], axis=-1)


class _Labels(_Records):
    """The labels of CIFAR records, as int32."""

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        pieces = [
            self.gather(rows[some])[:, 0].astype(np.int32) for some in index_chunks(len(rows), 1024)
        ]
        return np.concatenate(pieces)

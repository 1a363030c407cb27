"""Sources that read arrays from files: ``npy``, ``npz``, ``idx`` and ``hdf5``."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from singax.base.errors import InputError, Problems
from singax.base.files import display_path, reading
from singax.base.options import Location, Name
from singax.base.position import Position
from singax.base.text_files import decode_text
from singax.data.columns import Column, ScaledPixels
from singax.data.readers.hdf5 import HDF5_SUFFIXES, read_hdf5
from singax.data.readers.idx import read_idx
from singax.data.readers.numpy_files import read_npy, read_npz
from singax.data.rows import Rows, file_position
from singax.data.sources.base import PixelSource, Source, TextFileSource, register_source

_MAX_LIST_BYTES = 16 << 20


@register_source("npy")
class Npy(Source):
    """NumPy ``.npy`` files: the inputs x in one, and the labels y in another."""

    path: Location
    """The file of the inputs, x."""
    labels: Location | None = None
    """The file of the labels, y."""

    def read(self) -> Rows:
        return _labelled_files(read_npy, self.path, self.labels)


@register_source("npz")
class Npz(Source):
    """A NumPy ``.npz`` archive, whose arrays are the fields."""

    path: Location
    """The ``.npz`` file."""
    fields: Mapping[Name, Name] | None = None
    """The array to read for each field, as in ``{x: x_train, y: y_train}``. By default all."""

    def read(self) -> Rows:
        if self.fields is None:
            return Rows(read_npz(self.path), file_position(self.path))
        arrays = read_npz(self.path, self.fields.values())
        fields = {field: arrays[key] for field, key in self.fields.items()}
        return Rows(fields, file_position(self.path))


@register_source("idx")
class Idx(PixelSource):
    """Images and labels in IDX files, the format of MNIST, gzipped or not.

    Bytes are scaled to [0, 1], and grey images get a channel axis.
    """

    path: Location
    """The file of the images, x."""
    labels: Location | None = None
    """The file of the labels, y."""

    def read(self) -> Rows:
        rows = _labelled_files(read_idx, self.path, self.labels)
        images = rows.columns["x"]
        first = images[np.arange(1)]
        if first.ndim == 1:
            hint = "`path` is the file of images, and `labels` that of labels"
            raise InputError("this file holds one number a row", rows.origin, hint=hint)
        if first.dtype != np.uint8:
            return rows
        return replace(rows, columns={**rows.columns, "x": ScaledPixels(images)})


@register_source("hdf5")
class Hdf5(TextFileSource):
    """HDF5 files, whose datasets are the fields. The rows of several files are concatenated."""

    path: Location
    """An HDF5 file, or a text file that names one on each line, as Caffe's HDF5Data reads."""
    root: Location | None = None
    """The folder that a list's paths are relative to. By default the list's own."""
    fields: tuple[Name, ...] | None = None
    """The datasets to read. By default all."""

    def read(self) -> Rows:
        return read_hdf5(self.files(), self.fields, file_position(self.path))

    def files(self) -> list[Path]:
        """The HDF5 files: ``path`` itself, or those that it lists."""
        with reading(self.path), self.path.open("rb") as file:
            start = file.read(8)
            if start == b"\x89HDF\r\n\x1a\n" or self.path.suffix.lower() in HDF5_SUFFIXES:
                if isinstance(self.encoding, str):
                    raise InputError('"encoding" is for a list of files, and this is an HDF5 file')
                return [self.path]
            if len(raw := start + file.read(_MAX_LIST_BYTES)) > _MAX_LIST_BYTES:
                raise InputError(
                    "this is neither HDF5 nor a list of files", file_position(self.path)
                )
        files, problems = [], Problems()
        for number, line in enumerate(decode_text(raw, self.path, self.encoding).splitlines(), 1):
            if line.strip():
                files.append((self.root or self.path.parent) / line.strip())
                at = Position(display_path(self.path), number, line)
                with problems.gather(at), reading(files[-1]):
                    files[-1].stat()
        problems.check()
        if not files:
            raise InputError("this list names no files", file_position(self.path))
        return files


def _labelled_files(read: Callable[[Path], Column], path: Path, labels: Path | None) -> Rows:
    """Read the field x from ``path``, and y from ``labels`` if it is given."""
    paths = {"x": path, "y": labels} if labels else {"x": path}
    problems = Problems()
    columns = {}
    for name, file in paths.items():
        with problems.gather():
            columns[name] = read(file)
    problems.check()
    return Rows(
        columns,
        file_position(path),
        lambda row, name: (file_position(paths.get(name, path)), f"row {row}"),
    )

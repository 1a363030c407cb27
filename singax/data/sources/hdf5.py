"""HDF5 files, alone or in a list as Caffe's HDF5Data layer has them."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError, Problems, import_extra, suggest
from singax.base.files import decode_text, display_path, reading
from singax.base.options import Location, Name
from singax.base.position import Position
from singax.data.columns import IN_MEMORY_BYTES, Column, LazyColumn, all_rows
from singax.data.index_cache import files_digest
from singax.data.rows import Place, Rows, file_position
from singax.data.sources.base import Source, register_source

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
_MAX_LIST_BYTES = 16 << 20
_MAX_ROW_BYTES = 1 << 30


@register_source("hdf5")
class Hdf5(Source):
    """HDF5 files, whose data sets are the fields. The rows of several files follow each other."""

    path: Location
    """An HDF5 file, or a text file that names one on each line."""
    root: Location | None = None
    """The folder that the names in a list start from. By default the list's own."""
    fields: tuple[Name, ...] | None = None
    """Only these data sets."""

    def read(self) -> Rows:
        return read_hdf5(self._files(), self.fields, file_position(self.path))

    def _files(self) -> list[Path]:
        with reading(self.path), self.path.open("rb") as file:
            start = file.read(8)
            if start == b"\x89HDF\r\n\x1a\n" or self.path.suffix.lower() in HDF5_SUFFIXES:
                return [self.path]
            if len(raw := start + file.read(_MAX_LIST_BYTES)) > _MAX_LIST_BYTES:
                raise InputError(
                    "this is neither HDF5 nor a list of files", file_position(self.path)
                )
        files, problems = [], Problems()
        for number, line in enumerate(decode_text(raw, self.path).splitlines(), 1):
            if line.strip():
                files.append((self.root or self.path.parent) / line.strip())
                at = Position(display_path(self.path), number, line)
                with problems.gather(at), reading(files[-1]):
                    files[-1].stat()
        problems.check()
        if not files:
            raise InputError("this list names no files", file_position(self.path))
        return files


def read_hdf5(files: list[Path], names: Collection[str] | None, origin: Position) -> Rows:
    layouts = [_layout(files[0], names)]
    layouts += [_layout(file, layouts[0]) for file in files[1:]]
    for file, layout in zip(files, layouts, strict=True):
        shapes = {name: shape for name, (shape, _) in layout.items()}
        described = ", ".join(f"{name} is {list(shape)}" for name, shape in shapes.items())
        if len({shape[0] for shape in shapes.values()}) != 1:
            message = "the data sets differ in their number of rows, or there are none"
            raise InputError(message, file_position(file), detail=described)
        if any(shape[1:] != layouts[0][name][0][1:] for name, shape in shapes.items()):
            message = f"its rows differ in shape from those of {display_path(files[0])}"
            raise InputError(message, file_position(file), detail=described)
    starts = np.cumsum([0, *(next(iter(layout.values()))[0][0] for layout in layouts)])
    columns: dict[str, Column] = {}
    for name, (shape, _) in layouts[0].items():
        dtype = np.result_type(*{layout[name][1] for layout in layouts})
        column = _DataSets(files, starts, name, np.dtype((dtype, shape[1:])))
        small = 0 < len(column) * column.row.itemsize <= IN_MEMORY_BYTES
        columns[name] = all_rows(column) if small else column

    def locate(row: int, _: str) -> Place:
        number = np.searchsorted(starts, row, "right") - 1
        return file_position(files[number]), f"row {row - starts[number]}"

    return Rows(columns, origin, locate)


def _layout(path: Path, names: Collection[str] | None) -> Mapping[str, tuple[Any, np.dtype[Any]]]:
    """The shape and type of each data set."""
    found = {}
    with _opened(path) as file:
        arrays = [k for k in file if isinstance(k, str) and hasattr(file.get(k), "shape")]
        for name in names or arrays:
            if not hasattr(array := file.get(name), "shape"):
                message = f'there is no data set "{name}"'
                raise InputError(message, file_position(path), hint=suggest(name, arrays))
            if array.dtype.kind not in "biuf" or not array.shape or not array.size:
                raise InputError(f'"{name}" does not hold rows of numbers', file_position(path))
            if array.nbytes > _MAX_ROW_BYTES * len(array):
                raise InputError(f'a row of "{name}" takes over 1 GiB', file_position(path))
            found[name] = array.shape, array.dtype.newbyteorder("=")
    return found


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    h5py = import_extra("h5py", "hdf5", "reading HDF5")
    try:
        with h5py.File(path, "r", locking=False) as file:
            yield file
    except InputError:
        raise
    except (OSError, RuntimeError, KeyError, TypeError, ValueError) as error:
        message = "this is not an HDF5 file, or it is cut off or damaged"
        raise InputError(message, file_position(path), detail=str(error)) from None


@dataclass(frozen=True, eq=False)
class _DataSets(LazyColumn):
    files: list[Path]
    starts: np.ndarray
    name: str
    row: np.dtype[Any]

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        distinct, places = np.unique(rows, return_inverse=True)
        values, bounds = np.empty(len(distinct), self.row), np.searchsorted(distinct, self.starts)
        for number in np.flatnonzero(np.diff(bounds)):
            part = slice(bounds[number], bounds[number + 1])
            wanted = distinct[part] - self.starts[number]
            unbroken = wanted[-1] - wanted[0] + 1 == len(wanted)
            with _opened(self.files[number]) as file:
                chosen = slice(wanted[0], wanted[-1] + 1) if unbroken else wanted
                values[part] = file[self.name][chosen]
        return values[places]

    def digest(self) -> bytes:
        return self.name.encode() + files_digest(lambda: self.files)

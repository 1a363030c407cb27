"""Reading the datasets of HDF5 files as columns."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError, import_extra, suggest
from singax.base.files import display_path
from singax.base.position import Position
from singax.data.columns import IN_MEMORY_BYTES, Column, LazyColumn, all_rows
from singax.data.index_cache import files_digest
from singax.data.rows import RowPosition, Rows, file_position

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
_MAX_ROW_BYTES = 1 << 30


def read_hdf5(files: list[Path], names: Collection[str] | None, origin: Position) -> Rows:
    """Open the datasets ``names``, by default all, with the rows of the files concatenated."""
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

    def locate(row: int, _: str) -> RowPosition:
        number = np.searchsorted(starts, row, "right") - 1
        return file_position(files[number]), f"row {row - starts[number]}"

    return Rows(columns, origin, locate)


def _layout(path: Path, names: Collection[str] | None) -> Mapping[str, tuple[Any, np.dtype[Any]]]:
    """The shape and type of each of the datasets ``names`` in an HDF5 file."""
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
    """A column of one HDF5 dataset across several files, read on demand.

    ``starts`` has the first row number of each file, then the total; ``row`` is one row's type.
    """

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

"""Listing the files that sources and transforms read, so that no output overwrites one."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from singax.base.errors import InputError
from singax.base.files import files_under
from singax.base.options import Options
from singax.data.readers.image_columns import FileColumn
from singax.data.sources.array_files import Hdf5
from singax.data.sources.image_list import ImageList

_OUTPUT_SUFFIXES = frozenset(
    {".caffemodel", ".csv", ".htm", ".html", ".json", ".npz", ".onnx"}
    | {".safetensors", ".stablehlo", ".svg", ".yaml"}
)
"""The kinds of file that singax writes. No built-in source reads one from a folder."""


def input_files(part: object, output: Path) -> Iterator[Path]:
    """The files that a part of a job reads, or at least all of them that could be ``output``.

    Args:
        part: A path, or options such as a source or a layer, or a collection of those.
        output: An existing file. Unless it is linked to another kind of file, it cannot be an
            image, and a folder of a million images need not be listed.
    """
    target = Path(os.path.realpath(output))
    yield from _files(part, target.stat().st_nlink > 1 or not _is_output(target), built_in=True)


def _files(part: object, linked: bool, built_in: bool) -> Iterator[Path]:
    if isinstance(part, Path):
        yield from _files_at(part, linked, built_in)
    elif isinstance(part, Options):
        built_in = type(part).__module__.startswith("singax.")
        yield from _files(list(vars(part).values()), linked, built_in)
        with suppress(InputError):  # the training data may be gone by now
            yield from _listed_files(part, linked)
    elif isinstance(part, list | tuple | Mapping):
        for item in part.values() if isinstance(part, Mapping) else part:
            yield from _files(item, linked, built_in)


def _files_at(path: Path, linked: bool, built_in: bool) -> Iterator[Path]:
    """The file at ``path``, the files in that folder, or those that match it as a pattern."""
    if not os.path.exists(path):  # noqa: PTH110 (Path.exists can raise)
        with suppress(OSError, ValueError):
            yield from path.parent.glob(path.name)
    elif not path.is_dir():
        yield path
    elif not built_in:
        yield from files_under(path)
    elif linked:
        yield from (file for file in files_under(path) if not _is_output(file))


def _listed_files(part: Options, linked: bool) -> list[Path]:
    """The files that a source's list names."""
    if isinstance(part, Hdf5):
        return part.files()
    if isinstance(part, ImageList) and linked:
        columns = [each for each in part.read().columns.values() if isinstance(each, FileColumn)]
        return [column.folder / name for column in columns for name in column.names]
    return []


def _is_output(path: Path) -> bool:
    return path.suffix.lower() in _OUTPUT_SUFFIXES

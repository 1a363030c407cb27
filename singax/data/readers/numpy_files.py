"""Reading NumPy's ``.npy`` and ``.npz`` files. Nothing in them is ever unpickled."""

import logging
import math
import struct
import tokenize
import zipfile
import zlib
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import numpy as np

from singax.base.errors import InputError, Problem, Problems, suggest
from singax.base.files import reading
from singax.data.columns import IN_MEMORY_BYTES, Column, FileArray
from singax.data.rows import file_position

log = logging.getLogger("singax")

_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, struct.error, ValueError)


def read_npy(path: Path) -> Column:
    """Open a ``.npy`` file as a column: in memory if it is small, else read on demand."""
    problems = Problems()
    with reading(path), path.open("rb") as file, problems.gather(file_position(path)):
        column = _read_array(file, path.stat().st_size, path, 0)
    problems.check()
    return column


def npz_keys(path: Path) -> list[str]:
    """List the names of the arrays in a ``.npz`` archive."""
    with _archive(path) as archive:
        return list(_members(archive))


def read_npz(path: Path, keys: Collection[str] | None = None) -> dict[str, Column]:
    """Open the arrays ``keys`` of a ``.npz`` archive, by default all, as columns."""
    problems = Problems()
    columns = {}
    with _archive(path) as archive:
        members = _members(archive)
        for key in members if keys is None else keys:
            with problems.gather(file_position(path), f'array "{key}"'):
                if (member := members.get(key)) is None:
                    raise InputError("there is no such key", hint=suggest(key, members))
                with archive.open(member) as file:
                    columns[key] = _read_array(
                        file, member.file_size, path, _data_offset(path, member)
                    )
    problems.check()
    return columns


@contextmanager
def _archive(path: Path) -> Iterator[zipfile.ZipFile]:
    try:
        with reading(path), zipfile.ZipFile(path) as archive:
            yield archive
    except InputError:
        raise
    except _ZIP_ERRORS as error:
        raise InputError(
            "this is not an .npz archive, or it is cut off or damaged",
            file_position(path),
            detail=str(error),
            hint="write it with numpy.savez; a file from numpy.save has `type: npy`",
        ) from None


def _members(archive: zipfile.ZipFile) -> dict[str, zipfile.ZipInfo]:
    return {m.filename[:-4]: m for m in archive.infolist() if m.filename.endswith(".npy")}


def _data_offset(path: Path, member: zipfile.ZipInfo) -> int | None:
    """The offset of a zip member's bytes in the archive, or None if they are compressed."""
    if member.compress_type != zipfile.ZIP_STORED:
        return None
    with path.open("rb") as file:
        file.seek(member.header_offset)
        name_size, extra_size = struct.unpack("<26xHH", file.read(30))
    return member.header_offset + 30 + name_size + extra_size


def _read_array(file: IO[bytes], size: int, path: Path, start: int | None) -> Column:
    """Read the ``.npy`` data in a stream of ``size`` bytes.

    If the same bytes lie in ``path`` from offset ``start``, a large array is left there and
    streamed.
    """
    shape, fortran, dtype = _read_header(file)
    needed = math.prod(shape) * dtype.itemsize
    if needed > size - file.tell():
        raise InputError(
            "the file is cut off",
            detail=f"shape {list(shape)} takes {needed:,} bytes; there are {size - file.tell():,}",
            hint="copy or write it again",
        )
    if rest := size - file.tell() - needed:
        cause = f"only the first array is read, and not the {rest:,} bytes after it"
        log.warning("%s", Problem(cause, file_position(path)))
    if needed > IN_MEMORY_BYTES and start is not None and not fortran:
        return FileArray(path, dtype, shape, start + file.tell())
    return np.frombuffer(file.read(needed), dtype).reshape(shape, order="F" if fortran else "C")


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[Any]]:
    npy = np.lib.format
    try:
        if npy.read_magic(file) == (1, 0):
            shape, fortran, dtype = npy.read_array_header_1_0(file)
        else:
            shape, fortran, dtype = npy.read_array_header_2_0(file)
    except (ValueError, TypeError, SyntaxError, tokenize.TokenError):
        hint = "write it with numpy.save; a file from numpy.savez has `type: npz`"
        raise InputError("this is not a NumPy array, or it is cut off", hint=hint) from None
    if dtype.hasobject:
        raise InputError(
            "it holds pickled Python objects, which are never loaded",
            hint="save numbers of one shape, or text as array.astype(str)",
        )
    if dtype.kind not in "biufSU" or not dtype.itemsize:
        hint = "convert it to float32 first; NumPy's files cannot record bfloat16 or float8"
        raise InputError(f"it holds {dtype}, not plain numbers or text", hint=hint)
    if not shape or min(shape) < 1:
        raise InputError(f"it has shape {list(shape)}, so there are no rows of values")
    return shape, fortran, dtype

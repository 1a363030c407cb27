"""Reading IDX files, the format of MNIST."""

import gzip
import math
import struct
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.base.files import reading
from singax.data.columns import Column, FileArray
from singax.data.index_cache import Index, cached
from singax.data.rows import file_position

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_LONGEST_HEADER = 4 + 4 * 255


def read_idx(path: Path) -> Column:
    """Open an IDX file, gzipped or not, as a column. Grey images get a channel axis."""
    with reading(path), path.open("rb") as file:
        content = file.read(_LONGEST_HEADER)
        size = path.stat().st_size
        if zipped := content.startswith(b"\x1f\x8b"):
            unzipped = _unzip(path)
            content, size = unzipped[:_LONGEST_HEADER].tobytes(), len(unzipped)
    dtype, shape, offset = _header(content, path)
    if (needed := math.prod(shape) * dtype.itemsize) != size - offset:
        raise InputError(
            "the file is cut off" if needed > size - offset else "the file is longer than it says",
            file_position(path),
            detail=f"shape {list(shape)} takes {needed:,} bytes; there are {size - offset:,}",
            hint="copy or download it again",
        )
    shape = (*shape, 1) if len(shape) == 3 else shape
    if zipped:
        return unzipped[offset:].view(dtype).reshape(shape)
    return FileArray(path, dtype, shape, offset).loaded_if_small()


def _unzip(path: Path) -> np.ndarray:
    """The bytes inside a gzipped file. They are cached, since unzipping MNIST takes half a second."""

    def unzip() -> Index:
        try:
            return {"bytes": np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8)}
        except (EOFError, zlib.error, gzip.BadGzipFile):
            message, hint = "the file is cut off or damaged", "copy or download it again"
            raise InputError(message, file_position(path), hint=hint) from None

    with path.open("rb") as file:  # Its last bytes hold the content's checksum and length.
        file.seek(max(path.stat().st_size - 8, 0))
        trailer = file.read().hex()
    return cached(f"unzipped {trailer}", [path], unzip)["bytes"]


def _header(content: bytes, path: Path) -> tuple[np.dtype[Any], tuple[int, ...], int]:
    """Parse an IDX header into the data's type, shape and offset."""
    try:
        zeros, code, rank = struct.unpack_from(">HBB", content)
        shape = struct.unpack_from(f">{rank}I", content, 4)
        if zeros == 0 and code in _DTYPES and 1 <= rank <= 8 and all(shape):
            return np.dtype(_DTYPES[code]), shape, 4 + 4 * rank
    except struct.error:
        pass
    raise InputError("this is not an IDX file, or it is cut off", file_position(path))

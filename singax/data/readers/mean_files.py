"""Reading the mean and standard deviation images that Caffe's and SINGA's tools write."""

import codecs
import math
from pathlib import Path

import numpy as np

from singax.base.downloads import check_not_placeholder
from singax.base.errors import InputError
from singax.base.files import reading
from singax.data.columns import all_rows
from singax.data.readers import wire
from singax.data.readers.kvfile import first_record, number_lines
from singax.data.readers.numpy_files import read_npy
from singax.data.rows import file_position

_MAX_BYTES = 256 << 20


def read_mean(path: Path) -> np.ndarray:
    """Read a mean image, float32 ``[channels, height, width]``, from a .binaryproto or .npy."""
    with reading(path), path.open("rb") as file:
        raw = file.read(_MAX_BYTES + 1)
    check_not_placeholder(raw, path)
    try:
        if len(raw) > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
        mean = all_rows(read_npy(path)) if raw.startswith(b"\x93NUMPY") else _parse_blob(raw)
        if mean.dtype.kind not in "iuf" or not (np.abs(mean) < np.finfo(np.float32).max).all():
            raise ValueError("it holds values that are not finite numbers")
        if math.prod(mean.shape[:-3]) != 1:
            raise ValueError(f"it has the shape {list(mean.shape)}")
    except InputError:
        raise
    except ValueError as error:
        message = "this is not a mean image (.binaryproto or .npy), or it is cut off"
        raise InputError(message, file_position(path), detail=str(error)) from None
    shape = (*mean.shape, 1, 1) if mean.ndim == 1 else (1, *mean.shape)[-3:]
    return mean.astype(np.float32).reshape(shape)


def _parse_blob(message: bytes) -> np.ndarray:
    """Parse Caffe's ``BlobProto``, whose shape is a list or, in the older form, four fields."""
    older, shape, values = [1, 1, 1, 1], list[int](), {5: bytearray(), 8: bytearray()}
    for number, value in wire.fields(message):
        match number, value:
            case 1 | 2 | 3 | 4, int():
                older[number - 1] = value
            case 5 | 8, bytes():
                values[number] += value
            case 7, bytes():
                shape = [size for _, sizes in wire.fields(value) for size in wire.varints(sizes)]
    array = np.frombuffer(values[8], "<f8") if values[8] else np.frombuffer(values[5], "<f4")
    if not 0 < array.size == math.prod(shape or older):
        raise ValueError(f"it has {array.size} values for the shape {(shape or older)[:8]}")
    return array.reshape(shape or older)


def read_singa_statistics(path: Path, separator: str) -> np.ndarray:
    """Read a SINGA mean or standard deviation file as a flat vector.

    It may be a key-value file, a line of numbers, or a bare record or blob.
    """
    record = first_record(path)
    with reading(path):
        raw = path.read_bytes()
    try:
        if record:
            return record.values().astype(np.float32)
        start = raw.lstrip(codecs.BOM_UTF8)[:64].translate(None, b"\t\r\n")
        if start.decode("latin1").isprintable():
            return next((numbers for _, numbers in number_lines(path, separator)), np.zeros(0))
        # A bare message. Its floats are in field 4 of a record, and in 2 or 5 of the kinds of blob.
        floats = (
            v for number, v in wire.fields(raw) if number in (2, 4, 5) and isinstance(v, bytes)
        )
        return np.frombuffer(b"".join(floats), "<f4")
    except InputError:
        raise
    except ValueError:
        raise InputError("the file is cut off, or not SINGA's", file_position(path)) from None

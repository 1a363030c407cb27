"""Mean images in files."""

import math
from pathlib import Path

import numpy as np

from singax.base.downloads import refuse_stand_in
from singax.base.errors import InputError
from singax.base.files import reading
from singax.data.columns import all_rows
from singax.data.readers import wire
from singax.data.rows import file_position
from singax.data.sources.numpy_files import read_npy

_MAX_BYTES = 256 << 20


def read_mean(path: Path) -> np.ndarray:
    """``[channels, height, width]``, from Caffe's ``.binaryproto`` or from a ``.npy``."""
    with reading(path), path.open("rb") as file:
        raw = file.read(_MAX_BYTES + 1)
    refuse_stand_in(raw, path)
    try:
        if len(raw) > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES >> 20} MiB")
        mean = all_rows(read_npy(path)) if raw.startswith(b"\x93NUMPY") else _blob(raw)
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


def _blob(message: bytes) -> np.ndarray:
    """A ``BlobProto``, whose shape is a list or, in the older form, four fields."""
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

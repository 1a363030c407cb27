"""Decoding image files to arrays of one size, on several threads."""

import functools
import io
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

import numpy as np
import pydantic

from singax.base.errors import InputError
from singax.base.options import Count
from singax.data.columns import Column, InvalidRows, LazyColumn, RowError, digest

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = frozenset(
    {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
# Pillow would hand some other formats, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_MAX_THREADS = 16

Resize = Literal["crop", "pad", "stretch", "opencv"]


def _square(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


_Side = Annotated[Count, pydantic.Field(le=16384)]
Size = Annotated[
    tuple[_Side, _Side], pydantic.BeforeValidator(_square, json_schema_input_type=int | list[int])
]
"""An image size in a job file: ``[height, width]``, or one number for both."""


@dataclass(frozen=True)
class ImageFiles:
    """A batch of encoded images (JPEG, PNG, ...), as the bytes of their files."""

    contents: Sequence[bytes]

    def shapes(self) -> set[tuple[int, int, int]]:
        """The distinct ``(height, width, channels)`` of the readable images, once upright."""
        shapes, failures = set(), []
        for content in self.contents:
            if isinstance(image := _open(content), str):
                failures.append(image)
            else:
                shapes.add((image.height, image.width, 1 if _is_grey(image) else 3))
        if not shapes:
            raise _invalid_rows(failures)
        return shapes

    def decode(self, shape: tuple[int, ...], resize: Resize) -> np.ndarray:
        """Decode and resize the images to uint8 ``[batch, height, width, channels]``."""
        if len(shape) != 3 or shape[2] not in (1, 3):
            raise InputError(f"an image file cannot fill a row of shape {list(shape)}")
        threads = min(os.cpu_count() or 1, _MAX_THREADS, len(self.contents))
        shares = [self.contents[i::threads] for i in range(threads)]
        images: list[np.ndarray | str] = [""] * len(self.contents)
        work = _pool().map(lambda share: [_decode(one, shape, resize) for one in share], shares)
        for i, decoded in enumerate(work):
            images[i::threads] = decoded
        if any(isinstance(image, str) for image in images):
            raise _invalid_rows(images)
        return np.stack(images)


class DecodedImages(LazyColumn):
    """A column of image files as float32 in [0, 1]. Each is decoded once, then cached."""

    def __init__(self, files: Column, shape: tuple[int, ...], resize: Resize) -> None:
        self.files, self.resize = files, resize
        self.pixels = np.zeros((len(files), *shape), np.uint8)
        self.known = np.zeros(len(files), bool)

    def __len__(self) -> int:
        return len(self.files)

    def digest(self) -> bytes:
        return digest(self.files)

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        if not self.known[rows].all():
            self.pixels[rows] = self.files[rows].decode(self.pixels.shape[1:], self.resize)
            self.known[rows] = True
        return np.divide(self.pixels[rows], 255, dtype=np.float32)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS, "singax-decode")


def _invalid_rows(results: Sequence[object]) -> InvalidRows:
    """Collect the error messages among the results of decoding a batch."""
    hint = "replace or remove the file"
    return InvalidRows([RowError(i, r, hint) for i, r in enumerate(results) if isinstance(r, str)])


def _open(content: bytes, least: int | None = None) -> "Image | str":
    """Open an image and apply its EXIF rotation, or return an error message.

    A JPEG may be decoded at a lower resolution, down to ``least`` pixels a side, which is faster.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        if least:
            image.draft(None, (least, least))
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    except UnidentifiedImageError:
        return "this is not an image, or it is corrupt"
    except Exception as error:  # Pillow's decoders share no type of error.
        return f"the image is corrupt or cut off: {error}"
    return image


def _is_grey(image: "Image") -> bool:
    return image.getbands()[0] in ("1", "L", "I", "F")


def _decode(content: bytes, shape: tuple[int, ...], resize: Resize) -> np.ndarray | str:
    """Decode one image to uint8 of ``shape``, or return an error message."""
    from PIL import Image, ImageOps

    height, width, channels = shape
    as_opencv = resize == "opencv"
    if isinstance(image := _open(content, None if as_opencv else 2 * max(height, width)), str):
        return image
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits to 8.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data and not as_opencv:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height) and as_opencv:
        return _resize_as_opencv(np.atleast_3d(np.asarray(image)), height, width)
    if image.size != (width, height):
        methods: dict[Resize, Callable[..., Image.Image]]
        methods = {"crop": ImageOps.fit, "pad": ImageOps.pad, "stretch": Image.Image.resize}
        image = methods[resize](image, (width, height), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(shape)


def _resize_as_opencv(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize bilinearly without antialiasing, as OpenCV does for the nets that Caffe trains."""
    for axis, size in enumerate((height, width)):
        last = image.shape[axis] - 1
        places = ((np.arange(size) + 0.5) * (last + 1) / size - 0.5).clip(0, last)
        below = places.astype(np.int64)
        share = (places - below).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        low, high = image.take(below, axis), image.take(np.minimum(below + 1, last), axis)
        image = low * (1 - share) + high * share
    return (image + 0.5).astype(np.uint8)

"""Decoding image files to arrays of one size, on several threads.

docs/export.md repeats these steps for the users of exported models, so the two must agree.
"""

import functools
import io
import os
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from enum import IntFlag, auto
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np

from singax.base.errors import InputError
from singax.data.columns import InvalidRows, RowError
from singax.data.readers.image_levels import WHITE, Depth, depth_of, has_hidden_bits, read_levels
from singax.data.readers.resizing import (
    Resize,
    ResizeAndCrop,
    is_foreign,
    resize_as_opencv,
    resized,
)

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

COMMON_SUFFIXES = frozenset(
    {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
_COMMON_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
# Pillow hands EPS to an outside program, and recognizes the others without decoding them.
_EXCLUDED_FORMATS = ("EPS", "BUFR", "GRIB", "HDF5", "IPTC", "MPEG", "WMF")
_MAX_THREADS = 16
_MAX_ASPECT = 1000
"""Resizing the shorter side of a narrower image would take gigabytes."""
_BLACK = {"integer": 255, "float": 1}
"""The levels up to which an image is black once it is cut to 8 bits."""
_LUMA = np.array([0.299, 0.587, 0.114], np.float32)

Guess = Literal["size", "channels"]


class Remark(IntFlag):
    """What a user should be told about the decoding of an image."""

    NONE = 0
    OTHER_DEPTH = auto()
    CUT_TO_BYTES = auto()
    ROUNDED = auto()
    SEVERAL_FRAMES = auto()
    OTHER_SIZE = auto()
    COLOUR = auto()


@dataclass(frozen=True)
class Decoding:
    """How image files become arrays.

    Attributes:
        shape: The height, width and channels of the result.
        depth: The depth of the training images. With None, deeper files are cut to 8 bits, unless
            that would leave them black.
        white: The level that becomes 1 in files of that depth.
        guessed: The parts of ``shape`` that were taken from a sample of the training images.
    """

    shape: tuple[int, ...]
    resize: Resize
    depth: Depth | None
    white: int
    guessed: tuple[Guess, ...] = ()

    @property
    def draft(self) -> int | None:
        """The side down to which a JPEG may be decoded at a lower resolution, which is faster."""
        return None if is_foreign(self.resize) else 2 * max(self.shape[:2])

    def white_of(self, depth: Depth) -> int:
        """The level that becomes 1 in a file of this depth."""
        return self.white if depth == self.depth else WHITE[depth]

    def scaled(self, pixels: np.ndarray) -> np.ndarray:
        """Decoded pixels as float32, with 1 for white."""
        if pixels.dtype != np.uint8:
            return pixels
        return np.divide(pixels, self.white_of("byte"), dtype=np.float32)


class Look(NamedTuple):
    """An image's upright shape and its depth; and if it is deeper than a byte, its top level."""

    shape: tuple[int, int, int]
    depth: Depth
    brightest: float


def usual_levels(looks: Sequence[Look]) -> tuple[Depth, float]:
    """The most common depth among some images, and the top level of those that have it."""
    ((depth, _),) = Counter(look.depth for look in looks).most_common(1)
    return depth, max(look.brightest for look in looks if look.depth == depth)


@dataclass(frozen=True)
class ImageFiles:
    """A batch of encoded images (JPEG, PNG, ...): the bytes of their files, and perhaps names."""

    contents: Sequence[bytes]
    names: Sequence[str] = ()

    def looks(self) -> list[Look]:
        """Describe the images that can be read."""
        found = [_look(content) for content in self.contents]
        if not (looks := [look for look in found if isinstance(look, Look)]):
            raise _invalid_rows(found)
        return looks

    def sizes(self) -> list[tuple[int, int]]:
        """The height and width of each image, once upright."""
        return [look.shape[:2] for look in self.each(_look)]

    def decode(self, decoding: Decoding) -> tuple[np.ndarray, Sequence[Remark]]:
        """Decode and resize the images to ``[batch, height, width, channels]``.

        Returns:
            The pixels, which are uint8 if all files are and else `Decoding.scaled` already; and
            the remarks on each image.
        """
        if len(decoding.shape) != 3 or decoding.shape[2] not in (1, 3):
            raise InputError(f"an image file cannot fill a row of shape {list(decoding.shape)}")
        images, remarks = zip(*self.each(lambda one: _decode(one, decoding)), strict=True)
        if any(image.dtype != np.uint8 for image in images):
            images = tuple(map(decoding.scaled, images))
        return np.stack(images), remarks

    def each(self, read: Callable[[bytes], Any]) -> list[Any]:
        """Call ``read`` on each file, on several threads. It returns any error as a string."""
        threads = min(os.cpu_count() or 1, _MAX_THREADS, len(self.contents))
        shares = [self.contents[i::threads] for i in range(threads)]
        results: list[Any] = [""] * len(self.contents)
        for i, found in enumerate(_pool().map(lambda share: list(map(read, share)), shares)):
            results[i::threads] = found
        if any(isinstance(result, str) for result in results):
            raise _invalid_rows(results)
        return results


@functools.cache
def readable_suffixes() -> dict[str, str]:
    """Pillow's format for each suffix that it decodes. The first call imports all its plug-ins."""
    from PIL import Image

    known = Image.registered_extensions()
    readable = Image.OPEN.keys() - _EXCLUDED_FORMATS
    jpegs = dict.fromkeys((".jif", ".mpo", ".pjp", ".pjpeg"), "JPEG")
    return {suffix: name for suffix, name in known.items() if name in readable} | jpegs


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS, "singax-decode")


def _invalid_rows(results: Sequence[object]) -> InvalidRows:
    """Collect the error messages among the results of decoding a batch."""
    hint = "replace or remove the file"
    return InvalidRows([RowError(i, r, hint) for i, r in enumerate(results) if isinstance(r, str)])


class Opened(NamedTuple):
    """A loaded, upright image. ``levels`` is ``[height, width, bands]``, unless they are bytes."""

    image: "Image"
    depth: Depth
    levels: np.ndarray | None
    remark: Remark


def open_image(content: bytes, draft: int | None = None) -> Opened | str:
    """Load an image and apply its EXIF rotation, or return an error message."""
    from PIL import ImageOps, UnidentifiedImageError
    from PIL.Image import open as open_file

    def identify() -> "ImageFile":
        with suppress(UnidentifiedImageError):  # This spares most runs the other plug-ins.
            return open_file(io.BytesIO(content), formats=_COMMON_FORMATS)
        return open_file(io.BytesIO(content), formats=list(readable_suffixes().values()))

    def load(image: "ImageFile") -> "Image":
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
        return image

    try:
        image = identify()
        depth, remark = depth_of(image), Remark.NONE
        if depth == "byte" and has_hidden_bits(image, content):
            remark |= Remark.CUT_TO_BYTES
        # The further frames of these two are previews and layers of the first.
        if image.format not in ("MPO", "PSD") and getattr(image, "is_animated", False):
            remark |= Remark.SEVERAL_FRAMES
        if draft and image.format in ("JPEG", "MPO"):
            image.draft(None, (draft, draft))
        load(image)
        if image.mode == "LAB":  # Pillow converts it to nothing else, and its L is no grey.
            return Opened(image.convert("RGB"), depth, None, remark)
        levels = None if depth == "byte" else read_levels(image, identify, load)
    except UnidentifiedImageError:
        return "this is not an image, or it is corrupt"
    except Exception as error:  # Pillow's decoders share no type of error.
        return f"the image is corrupt or cut off: {error}"
    if depth == "float" and not np.isfinite(levels).all():  # type: ignore[arg-type]
        return "the image holds NaN or infinity, which cannot be learned from"
    return Opened(image, depth, levels, remark)


def _is_grey(image: "Image") -> bool:
    return image.getbands()[0] in ("1", "L", "I", "F")


def _look(content: bytes) -> Look | str:
    if isinstance(opened := open_image(content), str):
        return opened
    image, depth, levels, _ = opened
    channels = 1 if _is_grey(image) else 3
    brightest = 0 if levels is None else float(levels[..., :3].max())
    return Look((image.height, image.width, channels), depth, brightest)


def _decode(content: bytes, decoding: Decoding) -> tuple[np.ndarray, Remark] | str:
    """Decode one image to uint8 or to scaled float32, or return an error message."""
    from PIL import Image

    if isinstance(opened := open_image(content, decoding.draft), str):
        return opened
    image, depth, levels, remark = opened
    by_shorter_side = isinstance(decoding.resize, ResizeAndCrop) and decoding.resize.shorter
    if by_shorter_side and max(image.size) > _MAX_ASPECT * min(image.size):
        return f"one side of the image is over {_MAX_ASPECT} times as long as the other"
    if "size" in decoding.guessed and image.size != decoding.shape[1::-1]:
        remark |= Remark.OTHER_SIZE
    if "channels" in decoding.guessed and decoding.shape[2] == 1 and not _is_grey(image):
        remark |= Remark.COLOUR
    if levels is not None and not decoding.depth and levels[..., :3].max() > _BLACK[depth]:
        if image.mode[0] == "I":  # Pillow's own conversion clips 16 bits to 8.
            image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
        return _from_bytes(image, decoding), remark | Remark.CUT_TO_BYTES
    if depth != (decoding.depth or "byte"):
        remark |= Remark.OTHER_DEPTH
    if levels is None:
        return _from_bytes(image, decoding), remark
    if depth == "integer" and levels.itemsize > 2 and (levels.astype(np.float32) != levels).any():
        remark |= Remark.ROUNDED
    return _from_levels(levels, decoding.white_of(depth), decoding), remark


def _from_bytes(image: "Image", decoding: Decoding) -> np.ndarray:
    from PIL import Image

    height, width, channels = decoding.shape
    if image.has_transparency_data and not is_foreign(decoding.resize):
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image.info.pop("transparency", None)  # Else Pillow warns as it drops a palette's.
    if image.mode != (mode := "L" if channels == 1 else "RGB"):  # Else it would make a copy.
        image = image.convert(mode)
    if image.size != (width, height) and decoding.resize == "opencv":
        pixels = resize_as_opencv(np.atleast_3d(np.asarray(image)), height, width)
        return (pixels + 0.5).astype(np.uint8)
    return resized(image, (height, width), decoding.resize).reshape(decoding.shape)


def _from_levels(levels: np.ndarray, white: int, decoding: Decoding) -> np.ndarray:
    from PIL import Image

    height, width, channels = decoding.shape
    pixels = (levels[..., :3] / white).astype(np.float32)
    if levels.shape[2] == 4 and not is_foreign(decoding.resize):
        opacity = np.divide(levels[..., 3:], WHITE["integer"], dtype=np.float32)
        pixels = pixels * opacity + (1 - opacity)
    if pixels.shape[2] > channels:
        pixels = (pixels @ _LUMA)[..., None]
    if decoding.resize == "opencv":
        pixels = resize_as_opencv(pixels, height, width)
    else:
        bands = map(Image.fromarray, np.moveaxis(pixels, 2, 0))
        pixels = np.stack([resized(band, (height, width), decoding.resize) for band in bands], 2)
    return np.broadcast_to(pixels, decoding.shape)

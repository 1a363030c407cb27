"""Decoding image files to arrays of one size, on several threads."""

import functools
import io
import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

import numpy as np

from singax.data.columns import Flaw, FlawedRows

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = frozenset(
    {".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"}
)
# Pillow would hand some other formats, such as EPS, to outside programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "TIFF", "WEBP")
_MAX_THREADS = 16

Resize = Literal["crop", "pad", "stretch"]


@dataclass(frozen=True)
class ImageFiles:
    """A batch of images as the bytes of their files."""

    contents: Sequence[bytes]

    def first_shape(self) -> tuple[int, int, int]:
        """The upright height, width and channels of the first image that can be read."""
        for content in self.contents:
            if not isinstance(image := _open(content), str):
                return image.height, image.width, 1 if _is_grey(image) else 3
        raise _flawed([_open(self.contents[0])])

    def decode(self, shape: tuple[int, ...], resize: Resize | None) -> np.ndarray:
        """uint8 ``[batch, *shape]``. Without ``resize``, an image of another size is refused."""
        threads = min(os.cpu_count() or 1, _MAX_THREADS, len(self.contents))
        shares = [self.contents[i::threads] for i in range(threads)]
        images: list[np.ndarray | str] = [""] * len(self.contents)
        work = _pool().map(lambda share: [_decode(one, shape, resize) for one in share], shares)
        for i, decoded in enumerate(work):
            images[i::threads] = decoded
        if any(isinstance(image, str) for image in images):
            raise _flawed(images)
        return np.stack(images)


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_MAX_THREADS, "singax-decode")


def _flawed(results: Sequence[object]) -> FlawedRows:
    hint = "replace or remove the file"
    return FlawedRows([Flaw(i, r, hint) for i, r in enumerate(results) if isinstance(r, str)])


def _open(content: bytes) -> "Image | str":
    """The upright image, or why there is none."""
    from PIL import Image, ImageOps, UnidentifiedImageError

    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)
        image.load()
        ImageOps.exif_transpose(image, in_place=True)
    except UnidentifiedImageError:
        return "this is not an image, or it is corrupt"
    except Exception as error:  # Pillow's decoders share no type of error.
        return f"the image is corrupt or cut off: {error}"
    return image


def _is_grey(image: "Image") -> bool:
    return image.getbands()[0] in ("1", "L", "I", "F")


def _decode(content: bytes, shape: tuple[int, ...], resize: Resize | None) -> np.ndarray | str:
    from PIL import Image, ImageOps

    if isinstance(image := _open(content), str):
        return image
    height, width, channels = shape
    if image.mode.startswith("I"):  # Pillow's own conversion clips 16 bits to 8.
        image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    if image.size != (width, height):
        if resize is None:
            return f"the image is {image.height}x{image.width}, and the others {height}x{width}"
        method = {"crop": ImageOps.fit, "pad": ImageOps.pad, "stretch": Image.Image.resize}[resize]
        image = method(image, (width, height), Image.Resampling.BILINEAR)  # type: ignore[operator]
    return np.asarray(image).reshape(shape)

"""The ways to bring a decoded image to the size that a net takes."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
import pydantic

from singax.base.options import Count, Options

if TYPE_CHECKING:
    from PIL.Image import Image


def _square(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value, value)


_Side = Annotated[Count, pydantic.Field(le=16384)]
Size = Annotated[
    tuple[_Side, _Side], pydantic.BeforeValidator(_square, json_schema_input_type=int | list[int])
]
"""An image size in a job file: ``[height, width]``, or one number for both."""


class ResizeAndCrop(Options):
    """Resizing to a stated size and then cropping the centre, as Transformers and timm do.

    JPEG files are decoded in full, and transparency is dropped. An image that is smaller than the
    crop gets a black border.
    """

    shorter: _Side | None = None
    """The length that the shorter side is resized to. The aspect ratio is kept."""
    stretch: Size | None = None
    """The height and width that the image is resized to, in place of ``shorter``."""
    filter: Literal["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"] = "bilinear"
    """Pillow's resampling filter."""
    centre: Literal["floor", "round"] = "floor"
    """How half of an odd margin becomes whole: rounded down as in Transformers, or to the even
    number as in timm and torchvision.
    """

    @pydantic.model_validator(mode="after")
    def _one_size(self) -> Self:
        if (self.shorter is None) == (self.stretch is None):
            raise ValueError('give either "shorter" or "stretch"')
        return self

    def before_crop(self, height: int, width: int) -> tuple[int, int]:
        """The height and width that an image of this size is resized to."""
        if self.stretch:
            return self.stretch
        assert self.shorter
        side = min(height, width)
        return self.shorter * height // side, self.shorter * width // side

    def offset(self, margin: int) -> int:
        """Where the crop starts, along an axis that is ``margin`` pixels too long."""
        return round(margin / 2) if self.centre == "round" else margin // 2


Resize = Literal["crop", "pad", "stretch", "opencv"] | ResizeAndCrop


def is_foreign(resize: Resize) -> bool:
    """Whether it repeats another library's steps, which drop transparency and take no shortcut."""
    return resize == "opencv" or isinstance(resize, ResizeAndCrop)


def resized(
    image: "Image", size: tuple[int, int], resize: Resize, *, nearest: bool = False
) -> np.ndarray:
    """Crop, pad or stretch an image to a height and width.

    Args:
        nearest: Copy pixels and do not interpolate, as a mask needs.
    """
    from PIL import Image, ImageOps

    name = resize.filter if isinstance(resize, ResizeAndCrop) else "bilinear"
    resampling = Image.Resampling["NEAREST" if nearest else name.upper()]
    if isinstance(resize, ResizeAndCrop):
        image = image.resize(resize.before_crop(image.height, image.width)[::-1], resampling)
        top, left = resize.offset(image.height - size[0]), resize.offset(image.width - size[1])
        image = image.crop((left, top, left + size[1], top + size[0]))
    elif image.size != size[::-1]:
        methods: dict[str, Callable[..., Image.Image]]
        methods = {"crop": ImageOps.fit, "pad": ImageOps.pad, "stretch": Image.Image.resize}
        image = methods[resize](image, size[::-1], resampling)
    return np.asarray(image)


def placement(
    original: tuple[int, int], size: tuple[int, int], resize: Resize
) -> tuple[np.ndarray, np.ndarray]:
    """Where `resized` puts an image: the top left corner and the size of the whole of it.

    Both are in pixels of the result, which they exceed where the image is cropped.
    """
    if isinstance(resize, ResizeAndCrop):
        extent = np.array(resize.before_crop(*original))
        return np.array([-resize.offset(margin) for margin in (extent - size).tolist()]), extent
    zooms = np.divide(size, original)
    if resize == "crop":
        extent = zooms.max() * np.array(original)
        return (size - extent) / 2, extent
    extent = np.rint(zooms.min() * np.array(original)) if resize == "pad" else np.array(size)
    return np.rint((size - extent) / 2), extent


def resize_as_opencv(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize bilinearly without antialiasing, as OpenCV does for the nets that Caffe trains."""
    for axis, size in enumerate((height, width)):
        last = image.shape[axis] - 1
        places = ((np.arange(size) + 0.5) * (last + 1) / size - 0.5).clip(0, last)
        below = places.astype(np.int64)
        share = (places - below).astype(np.float32).reshape(-1, *[1] * (2 - axis))
        low, high = image.take(below, axis), image.take(np.minimum(below + 1, last), axis)
        image = low * (1 - share) + high * share
    return image

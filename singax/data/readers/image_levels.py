"""The levels of images that have more than 8 bits: 16-bit, 32-bit and floating-point files."""

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

Depth = Literal["byte", "integer", "float"]
"""How a file stores a level: in up to 8 bits, as a wider integer, or as a float."""
WHITE: dict[Depth, int] = {"byte": 255, "integer": 65535, "float": 1}

_BITS_PER_SAMPLE, _PLANAR_CONFIGURATION, _SAMPLE_FORMAT = 258, 284, 339
_JPEG2000_SIZE = b"\xff\x4f\xff\x51"  # the markers SOC and SIZ
# Pillow has no mode for 16-bit colour, and keeps each level's high byte. It keeps the low byte if
# it is told that the file has the other byte order.
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_LOW_BYTE_MODES = {"LA;16B": "RGBA"} | {
    f"{bands};16{order}": f"{bands};16{other}"
    for bands in ("RGB", "RGBA", "RGBX")
    for order, other in _OTHER_ORDER.items()
}


def depth_of(image: "ImageFile") -> Depth:
    """The depth at which `read_levels` can read an image that is opened and not yet loaded."""
    if image.mode == "F":
        return "float"
    return "integer" if image.mode[0] == "I" or _raw_mode(image) in _LOW_BYTE_MODES else "byte"


def has_hidden_bits(image: "ImageFile", content: bytes) -> bool:
    """Whether an image of the depth ``byte``, not yet loaded, has more bits in its file."""
    # Pillow does not tell the depth of these three, so it is read from their headers.
    if image.format == "SGI":
        return content[3] > 1  # bytes for each level
    if image.format == "JPEG2000":
        return content[content.find(_JPEG2000_SIZE) + 42] & 0x7F > 7  # bits, less one
    if image.format == "AVIF":
        return bool(content[content.find(b"av1C") + 6] & 0x40)  # the flag high_bitdepth
    if image.format == "PPM":
        arguments = image.tile[0].args
        return isinstance(arguments, tuple) and arguments[-1] > 255
    return image.format == "TIFF" and np.max(_tag(image, _BITS_PER_SAMPLE)) > 8


def read_levels(
    image: "Image", reopen: Callable[[], "ImageFile"], load: Callable[["ImageFile"], "Image"]
) -> np.ndarray:
    """The levels of a loaded image that is deeper than a byte, as ``[height, width, bands]``.

    Args:
        reopen: Opens the image's file again.
        load: Loads an opened file as ``image`` was loaded.
    """
    levels = np.atleast_3d(np.asarray(image))
    if levels.dtype == np.int32 and image.format == "TIFF":
        return levels.view(np.uint32) if np.max(_tag(image, _SAMPLE_FORMAT)) == 1 else levels
    if levels.dtype != np.uint8:
        return levels
    again = reopen()
    mode = _raw_mode(again)
    swapped = _LOW_BYTE_MODES[mode]
    again.tile = [
        tile._replace(args=(swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped)
        for tile in again.tile
    ]
    low = np.asarray(load(again))
    return levels.astype(np.uint16) << 8 | (low[..., [1, 1, 1, 3]] if mode == "LA;16B" else low)


def better_white(depth: Depth, brightest: float) -> int | None:
    """A white that suits a top level, or None if the usual one of that depth does.

    It is the largest number of the fewest bits, at least 8, that hold the level: 255, 511, ...
    """
    dim = depth == "integer" and brightest < 1 << 12
    if dim or brightest > 2 * WHITE[depth]:
        return (1 << max(int(np.ceil(brightest)).bit_length(), 8)) - 1
    return None


def _raw_mode(image: "ImageFile") -> str:
    """Pillow's name for the layout of a PNG's or TIFF's pixels, if their bands are interleaved."""
    if image.format not in ("PNG", "TIFF") or _tag(image, _PLANAR_CONFIGURATION) != 1:
        return ""
    arguments = image.tile[0].args
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _tag(image: "Image", number: int) -> Any:
    return getattr(image, "tag_v2", {}).get(number, 1)

"""What the sources of image files share: their base class and columns, and which files they read."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Annotated, ClassVar, Literal

import numpy as np
from pydantic import BeforeValidator

from singax.base.errors import InputError
from singax.base.files import display_path
from singax.base.options import Count, guess_type
from singax.data.columns import sample_rows
from singax.data.encodings.base import Encoding, infer_encoding
from singax.data.encodings.masks import Masks, fit_masks
from singax.data.encodings.pixels import fit_pixels
from singax.data.readers.image_labels import find_mask_folder, mask_among_images
from singax.data.readers.images import (
    COMMON_SUFFIXES,
    ImageFiles,
    Look,
    readable_suffixes,
)
from singax.data.readers.resizing import Resize, Size
from singax.data.rows import Rows
from singax.data.sources.base import Source

log = logging.getLogger("singax")

# These are listed so that they are refused by name, rather than passed over.
UNREADABLE_SUFFIXES = frozenset({".avif", ".heic", ".heif", ".jxl"})
_DESKTOP_FILES = ("thumbs.db", "desktop.ini")
_every_suffix = ContextVar("every_suffix", default=True)


class ImageSource(Source):
    """Base class of sources that decode image files to one size, as x with 1 for white.

    EXIF rotation is applied, and transparent pixels become white.
    """

    shared: ClassVar[tuple[str, ...]] = ("size", "channels", "resize", "white", "mask_threshold")

    size: Size | None = None
    """The height and width that every image is resized to. By default the images' own."""
    channels: Annotated[Literal[1, 3], BeforeValidator(guess_type)] | None = None
    """The number of channels: 1 for grey, 3 for RGB. By default 1 if the images are grey."""
    resize: Resize = "crop"
    """How to resize an image of another aspect ratio: crop its centre, pad it with black, or
    stretch it. ``opencv`` stretches without antialiasing and drops transparency, as Caffe does.
    A mapping such as ``{shorter: 256, filter: bicubic}`` resizes to that, and then crops to ``size``.
    """
    white: Count | None = None
    """The level in the files that becomes 1, such as 4095 for a 12-bit camera. By default 255 for
    8-bit files, 65535 for wider integers and 1 for floats.
    """

    mask_threshold: Count | None = None
    """For black-and-white masks that are JPEG files or have smoothed edges: the grey level from which
    a pixel is foreground, such as 128.
    """

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        looks, origin = sample_looks(rows), rows.origin.file
        pixels = fit_pixels(looks, origin, self.resize, self.size, self.channels, self.white)
        labels = {"y": self._fit_labels(rows, pixels.shape[:2])} if "y" in rows.columns else {}
        if self.mask_threshold and not isinstance(labels.get("y"), Masks):
            raise InputError('"mask_threshold" is for masks, and these images have none')
        return {"x": pixels, **labels}

    def _fit_labels(self, rows: Rows, size: tuple[int, ...]) -> Encoding:
        with rows.locating_errors("y"):
            first = rows.columns["y"][np.arange(1)]
        if isinstance(first, ImageFiles):
            return fit_masks(rows, size, self.resize, self.mask_threshold)
        encoding = infer_encoding(rows.columns["y"])
        if pair := find_mask_folder(encoding.field.classes or ()):
            log.warning(
                '%s: the folders "%s" and "%s" are read as classes; for segmentation, give an '
                "`images` source the first as its `path` and the second as its `masks`",
                *(rows.origin.file, *pair),
            )
        return encoding


def sample_looks(rows: Rows) -> list[Look]:
    """The shapes and levels of a sample of the image files in x."""
    sample = sample_rows(len(rows))
    with rows.locating_errors("x", sample):
        return rows.columns["x"][sample].looks()


@contextmanager
def reading_suffixes(*, every: bool) -> Iterator[None]:
    """Unless ``every``, make folders and tar files give only images with the common suffixes."""
    token = _every_suffix.set(every)
    try:
        yield
    finally:
        _every_suffix.reset(token)


def is_left_out(name: str) -> bool:
    """Whether `reading_suffixes` excludes an image file."""
    return not _every_suffix.get() and name[name.rfind(".") :].lower() not in COMMON_SUFFIXES


def is_image_name(name: str) -> bool:
    suffix = name[name.rfind(".") :].lower()
    return (
        suffix in COMMON_SUFFIXES or suffix in UNREADABLE_SUFFIXES or suffix in readable_suffixes()
    )


def is_hidden(name: str) -> bool:
    """Whether a file or folder is hidden, or is one that Windows or macOS leaves behind."""
    return name.startswith(".") or name == "__MACOSX" or name.lower() in _DESKTOP_FILES


def warn_of_passed_over(path: Path, count: int, example: str, wanted: str = "image") -> None:
    """Count, in one warning, the files under ``path`` that are not read."""
    if count:
        files = "1 file is" if count == 1 else f"{count:,} files are"
        message = '%s: %s passed over, such as "%s", which is no %s file'
        log.warning(message, display_path(path), files, example, wanted)


def warn_of_masks(path: Path, names: Sequence[str] | np.ndarray, advice: str) -> None:
    """Warn if about half of the images under ``path`` seem to be the masks of the others."""
    if mask := mask_among_images(names):
        cause = f'files such as "{mask}" look like masks, and are read as images'
        log.warning("%s: %s; for segmentation, %s", display_path(path), cause, advice)

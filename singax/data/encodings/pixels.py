"""The encoding of images."""

import logging
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import numpy as np

from singax.base.errors import InputError
from singax.base.notices import warn_of_rows
from singax.base.position import Position
from singax.data.columns import IN_MEMORY_BYTES, Column, all_rows, refuse_rows
from singax.data.encodings.base import Encoding, Field, as_float32, as_numbers
from singax.data.readers.image_levels import WHITE, Depth, better_white
from singax.data.readers.images import Decoding, Guess, ImageFiles, Look, Remark, usual_levels
from singax.data.readers.resizing import Resize
from singax.data.table import Table

log = logging.getLogger("singax")

_DEPTH_NAMES = {None: "8-bit", "byte": "8-bit", "integer": "16- or 32-bit", "float": "float"}
_REMARKS = {
    Remark.OTHER_DEPTH: "are not {depth} as the training images mostly are, and are scaled by "
    "their own type's white (255, 65535 or 1.0); if they hold other units, convert them",
    Remark.CUT_TO_BYTES: "have more than 8 bits, but only 8 are read; to keep them all, train "
    "a new run on grey or RGB files in PNG or interleaved TIFF",
    Remark.ROUNDED: "have levels beyond 16,777,216, where float32 merges neighbouring ones; "
    "subtract their offset if such steps matter",
    Remark.SEVERAL_FRAMES: "have several pages or frames, and only the first is read; "
    "save each as a file of its own to use them all",
    Remark.OTHER_SIZE: "have another size than the training images mostly do, and are resized; "
    "set `size` and `resize` to choose how",
    Remark.COLOUR: "are in colour, and are made grey as the training images mostly are; "
    "set `channels` to choose",
}
_MAX_NOISE = 16
"""No noise carries a float pixel beyond this, when white is 1."""


class Pixels(Encoding):
    """The encoding of images as float32 from 0 for black to 1 for white, with channels last.

    Image files are decoded and resized, integers are divided by ``white``, and floats are kept.
    """

    kind: Literal["pixels"] = "pixels"
    white: int = 255
    resize: Resize = "crop"
    depth: Depth | None = None
    """The depth of the training images' files, which ``white`` refers to. See `Decoding`."""
    guessed: tuple[Guess, ...] = ()
    """The parts of the shape that the job did not state."""

    @property
    def field(self) -> Field:
        return Field(self.shape, np.dtype(np.float32), role="image")

    @property
    def decoding(self) -> Decoding:
        """How image files are read."""
        return Decoding(self.shape, self.resize, self.depth, self.white, self.guessed)

    def bind(self, name: str, column: Column) -> Callable[[np.ndarray], np.ndarray]:
        if isinstance(first := column[np.arange(1)], ImageFiles):
            return _DecodedImages(column, self.decoding)
        pixels = self._for_tables([all_rows(column)]) if isinstance(first, Table) else self
        return lambda rows: pixels.encode(name, column[rows])

    def encode(self, name: str, values: Any) -> np.ndarray:
        if isinstance(values, ImageFiles):
            return self.decoding.scaled(values.decode(self.decoding)[0])
        array = as_numbers(name, values, self.shape, flat=self.shape[-1] == 1)
        hint = f"give integers from 0 to {self.white}, or floats divided by {self.white}"
        if array.dtype == np.uint8 and self.depth:
            return self.decoding.scaled(array)
        if array.dtype.kind in "iu":
            if self.depth != "integer":
                bad = (array < 0) | (array > self.white)
                refuse_rows(array, bad, f"{name} holds the pixel {{}}", hint)
            return np.divide(array, self.white, dtype=np.float32)
        if array.max() > 1 and self._unscaled(array):
            refuse_rows(
                array, array > 1, f"{name} holds {{}}, but float pixels run from 0 to 1", hint
            )
        return as_float32(name, array)

    def settled(self, tables: Iterable[Table], origin: Position) -> "Pixels":
        return self._for_tables(tables)

    def _for_tables(self, tables: Iterable[Table]) -> "Pixels":
        """The encoding of a table's cells as floats, if any of them has a fraction."""
        values = (table.parse(name)[0] for table in tables for name in table.cells)
        has_fractions = any((np.modf(column)[0] > 0).any() for column in values)
        return _FloatPixels(**dict(self)) if has_fractions else self

    def _unscaled(self, floats: np.ndarray) -> bool:
        """Whether floats beyond 1 are levels that were not divided by ``white``, and not noise."""
        if self.depth == "float":
            return self.white > 1 and floats.max() > math.sqrt(self.white)
        return bool(floats.max() > _MAX_NOISE or (floats == np.rint(floats)).all())


class _FloatPixels(Pixels):
    """The encoding of a table of floats, in which some rows may hold only 0 and 1."""

    def encode(self, name: str, values: Any) -> np.ndarray:
        return super().encode(name, as_numbers(name, values, self.shape).astype(np.float64))


def fit_pixels(
    looks: Sequence[Look],
    origin: str,
    resize: Resize,
    size: tuple[int, int] | None,
    channels: int | None,
    white: int | None,
) -> Pixels:
    """The encoding of image files. A sample of them fills in the options that are None."""
    shapes = {look.shape for look in looks}
    sizes = [size] if size else sorted({shape[:2] for shape in shapes})
    if len(sizes) > 1:
        raise InputError(
            f"the images differ in size, such as {list(sizes[0])} and {list(sizes[-1])}",
            hint="choose one, as in `size: 64` or `size: [48, 64]`",
        )
    depth, brightest = usual_levels(looks)
    stated: dict[Guess, object] = {"size": size, "channels": channels}
    return Pixels(
        shape=(*sizes[0], channels or max(shape[2] for shape in shapes)),
        resize=resize,
        depth=depth,
        white=white or _default_white(depth, brightest, origin),
        guessed=tuple(key for key, value in stated.items() if value is None),
    )


def _default_white(depth: Depth, brightest: float, origin: str) -> int:
    """The white of a depth, unless the levels are far beyond it. Warns if they are far off."""
    usual, better = WHITE[depth], better_white(depth, brightest)
    if better is None:
        return usual
    if better > usual:
        advice = f"so {better} is taken for white; set `white` to state it"
    else:
        advice = f"where white is {usual}, so x is close to 0; set `white: {better}`"
    log.warning("%s: a sample of the images has levels up to %g, %s", origin, brightest, advice)
    return max(usual, better)


class _DecodedImages:
    """Reads rows of a column of image files as float32. Those of a small set are decoded once.

    When every row has been read, it warns of what was remarked on them.
    """

    def __init__(self, files: Column, decoding: Decoding) -> None:
        self._files, self._decoding = files, decoding
        dtype = np.dtype(np.uint8 if decoding.depth in (None, "byte") else np.float32)
        small = len(files) * math.prod(decoding.shape) * dtype.itemsize <= IN_MEMORY_BYTES
        self._pixels = np.zeros((len(files) if small else 0, *decoding.shape), dtype)
        self._cached = np.zeros(len(files), bool)
        self._remarks = np.full(len(files), -1, np.int8)
        self._unread = len(files)

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        if len(self._pixels) and self._cached[rows].all():
            return self._decoding.scaled(self._pixels[rows])
        pixels, remarks = self._files[rows].decode(self._decoding)
        scaled = self._decoding.scaled(pixels)
        kept = pixels if self._pixels.dtype == np.uint8 else scaled
        if len(self._pixels) and kept.dtype == self._pixels.dtype:
            self._pixels[rows] = kept
            self._cached[rows] = True
        if self._unread:
            self._count(rows, remarks)
        return scaled

    def _count(self, rows: np.ndarray, remarks: Sequence[Remark]) -> None:
        self._unread -= len(np.unique(rows[self._remarks[rows] < 0]))
        self._remarks[rows] = remarks
        if self._unread:
            return
        for remark, text in _REMARKS.items():
            if len(found := np.flatnonzero(self._remarks & int(remark))):
                example = "".join(f', such as "{n}",' for n in self._files[found[:1]].names)
                cause = "images{} " + text.format(depth=_DEPTH_NAMES[self._decoding.depth])
                # To predict on images that all have another size is what resizing is for.
                expected = remark == Remark.OTHER_SIZE
                warn_of_rows(cause, len(found), len(self._files), example, unless_all=expected)

"""The encoding of mask files, whose pixels are class labels."""

import logging
import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from singax.base.errors import InputError
from singax.data.columns import (
    IN_MEMORY_BYTES,
    Column,
    all_rows,
    index_chunks,
    refuse_rows,
    sample_rows,
)
from singax.data.encodings.base import Classes, Encoding, Field, Numbers
from singax.data.readers.images import ImageFiles, open_image
from singax.data.readers.resizing import Resize, resized
from singax.data.rows import Rows

if TYPE_CHECKING:
    from PIL.Image import Image

log = logging.getLogger("singax")

VOID = 255
"""The level by which many data sets mark the pixels that have no label."""
_COLOUR = 1 << 24
"""Is added to a packed RGB colour, to tell it from a grey level."""
_MAX_LEVELS = 256
_FEW_LEVELS = 8
_LOSSY = ("JPEG", "MPO")
_NOISE = 48
"""How far from black or white compression may take a pixel that is not on an edge."""


class Masks(Encoding):
    """The encoding of mask files as int32 ``[height, width]``, resized by nearest neighbour."""

    kind: Literal["masks"] = "masks"
    resize: Resize
    levels: tuple[int, ...]
    """The distinct grey levels, palette indices or colours of the training masks, in order."""
    indexed: bool
    """Whether a file with a palette is read by its indices, and not by its colours."""
    palette: tuple[int, ...] = ()
    """If so, the grey level or colour of each of ``levels``."""
    threshold: int | None = None
    """The grey level from which a pixel is read as 255, and below which as 0."""

    @property
    def renumbered(self) -> bool:
        """Whether the levels are numbered from 0, since they do not look like class numbers."""
        labels = [level for level in self.levels if level != VOID]
        return len(labels) < 2 or labels[0] < 0 or labels[-1] >= 4 * len(labels)

    @property
    def field(self) -> Field:
        names = tuple(map(_name, self.levels)) if self.renumbered else None
        return Field(self.shape, np.dtype(np.int32), names, role="mask")

    def bind(self, name: str, column: Column) -> Callable[[np.ndarray], np.ndarray]:
        if 4 * len(column) * math.prod(self.shape) <= IN_MEMORY_BYTES:
            return self.encode(name, all_rows(column)).__getitem__
        return super().bind(name, column)

    def encode(self, name: str, values: Any) -> np.ndarray:
        if isinstance(values, ImageFiles):
            return np.stack(values.each(self._decode))
        return Numbers(shape=self.shape, dtype="int32").encode(name, values)

    def restore(self, values: np.ndarray) -> np.ndarray:
        names = self.field.classes
        return Classes(shape=self.shape, names=names).restore(values) if names else values

    @property
    def labels(self) -> list[int]:
        """The class numbers that the training masks hold."""
        return list(range(len(self.levels)) if self.renumbered else self.levels)

    def image(self, labels: np.ndarray) -> "Image":
        """Class numbers ``[height, width]`` as a mask in the training masks' levels or colours."""
        from PIL import Image

        def levels_of(table: np.ndarray) -> np.ndarray:
            return np.asarray(
                table[labels if self.renumbered else np.searchsorted(self.levels, labels)]
            )

        levels = np.array(self.levels)
        if levels[-1] >= _COLOUR:
            return Image.fromarray(levels_of(_as_rgb(levels)))
        if levels[0] < 0 or levels[-1] > 0xFFFF:
            cause = f"the training masks have levels from {levels[0]} to {levels[-1]}"
            raise InputError(f"{cause}, which no PNG file holds", hint="write an .npz file")
        image = Image.fromarray(
            levels_of(levels.astype(np.uint8 if levels[-1] < 256 else np.uint16))
        )
        if self.palette:
            palette = np.zeros((256, 3), np.uint8)
            palette[levels] = _as_rgb(np.array(self.palette))
            image.putpalette(palette.tobytes())
        return image

    def _decode(self, content: bytes) -> np.ndarray | str:
        from PIL import Image

        if isinstance(found := _read(content, self.threshold), str):
            return found
        indices, levels = found
        labels = indices if self.indexed and indices is not None else levels
        if self.renumbered:
            if len(unseen := labels[~np.isin(labels, self.levels)]):
                return f"the mask has the label {_name(unseen[0])}, which no training mask has"
            labels = np.searchsorted(self.levels, labels).astype(np.int32)
        size = (self.shape[0], self.shape[1])
        resize: Resize = "stretch" if self.resize == "opencv" else self.resize
        return resized(Image.fromarray(labels), size, resize, nearest=True)


def fit_masks(
    rows: Rows, size: tuple[int, ...], resize: Resize, threshold: int | None = None
) -> Masks:
    """Find the labels of the mask files in y, and check that each has the size of its image."""
    pairs: set[tuple[int | None, int]] = set()
    survey = partial(_survey, threshold=threshold)
    for chunk in index_chunks(len(rows), 64):
        with rows.locating_errors("x", chunk):
            wanted = np.array(rows.columns["x"][chunk].sizes())
        with rows.locating_errors("y", chunk):
            sizes, found = zip(*rows.columns["y"][chunk].each(survey), strict=True)
            shown = np.array(
                [
                    f"{list(a)}, and its image {b.tolist()}"
                    for a, b in zip(sizes, wanted, strict=True)
                ]
            )
            hint = "give both one size; note that each is turned as its own EXIF tag says"
            refuse_rows(shown, (wanted != sizes).any(1), "the mask is {}", hint)
        pairs.update(*found)
    indices = {index for index, _ in pairs if index is not None}
    # Tools that shrink PNG files give each its own palette, so that only the colours agree.
    indexed = len(indices) == len(pairs)
    levels = sorted(indices if indexed else {level for _, level in pairs})
    if not 2 <= len(levels) <= _MAX_LEVELS:
        raise InputError(
            f"the masks need 2 to {_MAX_LEVELS} different labels, and have {len(levels):,}",
            hint="give each class one level or colour, with no blending; transparency is not read",
        )
    if len(levels) > _FEW_LEVELS:
        _warn_of_blended_edges(rows, len(levels))
    palette = tuple(map(dict(pairs).__getitem__, levels)) if indexed else ()
    return Masks(
        shape=size,
        resize=resize,
        levels=tuple(levels),
        indexed=indexed,
        palette=palette,
        threshold=threshold,
    )


def _warn_of_blended_edges(rows: Rows, count: int) -> None:
    """Warn if most levels fill no area, like the greys that antialiasing leaves along an edge."""
    seen, solid = set(), set()
    for _, levels in rows.columns["y"][sample_rows(len(rows))[::4]].each(_read):
        seen.update(np.unique(levels).tolist())
        corner = levels[:-1, :-1]
        square = (corner == levels[1:, :-1]) & (corner == levels[:-1, 1:])
        solid.update(np.unique(corner[square & (corner == levels[1:, 1:])]).tolist())
    if 2 * len(solid) < len(seen):
        log.warning(
            "%s: the masks have %d levels, each taken as a class, but most lie only along edges; "
            "if they were smoothed or resized, give each class one level, as with `mask_threshold: 128`",
            *(rows.origin.file, count),
        )


def are_blurred_binary(files: ImageFiles) -> bool:
    """Whether masks are black and white but for the greys that JPEG or smoothing leaves at edges."""
    greys, filled, count, lossy, white = set(), 0, 0, False, False
    for content in files.contents:
        if isinstance(opened := open_image(content), str) or opened.levels is not None:
            return False
        pixels = np.asarray(opened.image.convert("RGB"))
        if np.ptp(pixels, axis=2).max() > _NOISE:
            return False
        grey = pixels[..., 1]
        middle = (grey > _NOISE) & (grey < 255 - _NOISE)
        greys.update(np.unique(grey[middle]).tolist())
        lossy, white = lossy or opened.image.format in _LOSSY, white or grey.max() >= 255 - _NOISE
        # Inside a grey class, a pixel is like those two steps below it and two to its right.
        flat = np.ptp([grey[:-2, :-2], grey[2:, :-2], grey[:-2, 2:], grey[2:, 2:]], axis=0) < 16
        filled, count = filled + (flat & middle[:-2, :-2]).sum(), count + middle.sum()
    return bool(white and (lossy or len(greys) > _FEW_LEVELS) and 10 * filled <= count)


def _name(level: int) -> str:
    return str(level) if level < _COLOUR else f"#{level - _COLOUR:06x}"


def _as_rgb(levels: np.ndarray) -> np.ndarray:
    """Grey levels or packed colours as ``[levels, 3]`` bytes."""
    shifts = np.where(levels[:, None] < _COLOUR, 0, [16, 8, 0])
    return np.asarray(levels[:, None] >> shifts & 0xFF, np.uint8)


def _read(
    content: bytes, threshold: int | None = None
) -> tuple[np.ndarray | None, np.ndarray] | str:
    """A mask's palette indices, if it has any, and its grey levels or colours; or an error."""
    if isinstance(opened := open_image(content), str):
        return opened
    image = opened.image
    if threshold is not None:
        grey = np.asarray(image.convert("L")) if opened.levels is None else opened.levels[..., 0]
        return None, np.where(grey >= threshold, 255, 0).astype(np.int32)
    if image.format in _LOSSY:
        cause = "the mask is a JPEG, whose compression changes its labels"
        return f"{cause}; save masks as PNG, or set `mask_threshold` if they are black and white"
    if opened.levels is not None:
        if opened.levels.shape[2] > 1 or (opened.levels % 1).any():
            return "the mask needs whole numbers in one channel, or colours of 8 bits"
        return None, opened.levels[..., 0].astype(np.int32)
    if image.mode == "L":
        return None, np.asarray(image, np.int32)
    red, green, blue, _ = np.moveaxis(np.asarray(image.convert("RGBA"), np.int32), 2, 0)
    colours = _COLOUR | red << 16 | green << 8 | blue
    levels = np.where((red == green) & (red == blue), red, colours)
    return np.asarray(image, np.int32) if image.mode == "P" else None, levels


def _survey(
    content: bytes, threshold: int | None
) -> tuple[tuple[int, ...], set[tuple[int | None, int]]] | str:
    """A mask's size, and its distinct pairs of palette index and level; or an error."""
    if isinstance(found := _read(content, threshold), str):
        return found
    indices, levels = found
    if indices is None:
        return levels.shape, {(None, level) for level in np.unique(levels).tolist()}
    used, firsts = np.unique(indices, return_index=True)
    return levels.shape, set(zip(used.tolist(), levels.ravel()[firsts].tolist(), strict=True))

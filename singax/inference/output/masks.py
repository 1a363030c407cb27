"""Writing a segmentation as a folder of PNG masks, each with the size and name of its image."""

import itertools
import logging
import math
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.base.files import create_parent, display_path, replacing, writing
from singax.data import Dataset, Schema, Transform
from singax.data.columns import all_rows, index_chunks, whole_column
from singax.data.encodings.masks import Masks
from singax.data.encodings.pixels import Pixels
from singax.data.input_files import input_files
from singax.data.readers.image_columns import FileColumn
from singax.data.readers.images import ImageFiles
from singax.data.readers.resizing import placement
from singax.data.schema import is_channels_first
from singax.data.sources.image_folder import ImageFolder, images_and_masks
from singax.data.table import as_text
from singax.data.transforms.geometry import CentreCrop, RandomCrop, RandomResizedCrop, Resize
from singax.inference.saved_model import SavedModel
from singax.prepare.heads import Head

log = logging.getLogger("singax")

_CHUNK_VALUES = 1 << 22
_MAX_CHUNK_ROWS = 64


def takes_masks(model: SavedModel, output: Path) -> bool:
    """Whether ``output`` is a folder or a PNG file, and the model has masks to write there."""
    file = re.fullmatch(r"\.[a-z]{2,8}", output.suffix.lower()) and not output.is_dir()
    return (not file or output.suffix.lower() == ".png") and mask_output(model) is not None


def mask_output(model: SavedModel) -> tuple[str, Head] | None:
    """The name and head of the output that gives each pixel of an image one class, if any does."""
    schema = model.schema
    if len(schema.raw[schema.input_name].shape) != 3 or is_channels_first(
        schema, schema.input_name
    ):
        return None
    for name, head in model.output_set(None).heads.items():
        shape = schema.fields[head.target].shape if head.target else ()
        if head.output_kind == "probabilities" and len(shape) > 1 and shape[1] > 1:
            return name, head
    return None


def write_masks(
    model: SavedModel, data: Any, output: Path, read: Callable[[tuple[str, ...]], Dataset]
) -> int:
    """Write a PNG mask into a folder for each image of ``data``, and return their number.

    For a single image, ``output`` may also be the mask's own name.
    Every image is checked before the first mask is written. Only a few are in memory at a time.

    Args:
        read: Opens and checks the given fields of ``data``.
    """
    found = mask_output(model)
    assert found
    (layer, head), schema = found, model.schema
    frame = _Frame.after(model.job.data.transforms, schema)
    dataset = read(model.output_set([layer]).fields)
    paths = _paths(model, dataset, output)
    _spare_inputs(model, data, dataset, paths)
    cropped = 0
    for rows in index_chunks(len(dataset), _chunk_rows(model, layer)):
        scores = head.postprocess(model.outputs(_Slice(dataset, rows), (layer,))[layer])
        masks = _drawing(schema, head, scores.shape[-1])
        for row, each, size in zip(rows, scores, _sizes(dataset, schema, rows), strict=True):
            labels, whole = _labels(each, masks.labels, frame.of_image(size, schema), size)
            cropped += not whole
            create_parent(paths[row])
            with writing(paths[row]), replacing(paths[row]) as scratch:
                masks.image(labels).save(scratch, "PNG")
    if cropped:
        log.warning(
            f"the net sees only the middle of {cropped:,} of {len(dataset):,} images, and the rest "
            "of their masks is filled with the first class\n"
            "  hint: train with `resize: stretch` or `pad`, and with no transform that crops"
        )
    return len(dataset)


class _Slice(Dataset):
    """Some consecutive rows of a dataset, which are read through it."""

    def __init__(self, whole: Dataset, rows: np.ndarray) -> None:
        self.rows, self.encodings = whole.rows, whole.encodings
        self._whole, self._numbers = whole, rows

    def __len__(self) -> int:
        return len(self._numbers)

    def _take(self, rows: np.ndarray, name: str) -> np.ndarray:
        return self._whole._take(self._numbers[rows], name)


def _chunk_rows(model: SavedModel, layer: str) -> int:
    (scores, *_) = model.net.signatures["test"][layer.partition(":")[0]].outputs
    return min(max(_CHUNK_VALUES // math.prod(scores.shape[1:]), 1), _MAX_CHUNK_ROWS)


def _sizes(dataset: Dataset, schema: Schema, rows: np.ndarray) -> list[tuple[int, int]]:
    """The own height and width of some rows' images."""
    with dataset.rows.locating_errors(name := schema.input_name, rows):
        if isinstance(images := dataset.rows.columns[name][rows], ImageFiles):
            return images.sizes()
    height, width, _ = schema.raw[name].shape
    return [(height, width)] * len(rows)


def _drawing(schema: Schema, head: Head, scores: int) -> Masks:
    """The encoding that draws the masks, with only the classes that the net can predict."""
    classes, encoding = max(scores, 2), schema.encoding(str(head.target))
    if isinstance(encoding, Masks):
        return encoding
    levels = tuple(range(classes))
    return Masks(shape=encoding.shape, resize="stretch", levels=levels, indexed=False)


@dataclass(frozen=True)
class _Frame:
    """Where a whole image lies in the net's view, in units of that view's height and width."""

    corner: np.ndarray
    extent: np.ndarray

    @classmethod
    def after(cls, transforms: Sequence[Transform], schema: Schema) -> "_Frame":
        """The frame of the source's image, after the crops that evaluation makes of it."""
        size = np.array(schema.raw[schema.input_name].shape[:2])
        corner, extent = np.zeros(2), np.ones(2)
        for each in transforms:
            if not each.geometric or schema.input_name not in each.targets(schema):
                continue
            kept = size
            if isinstance(each, RandomResizedCrop):
                kept = each.central_window(size)
            elif isinstance(each, CentreCrop | RandomCrop):
                kept = np.array(each.size or size)
            elif each.geometric == "fixed" and not isinstance(each, Resize):
                cause = f"it is not known how to undo the transform {each.type_name} in a mask"
                raise InputError(cause, hint="write the scores to an .npz file")
            corner, extent = (corner * size - (size - kept) // 2) / kept, extent * size / kept
            size = np.array(each.size) if isinstance(each, Resize | RandomResizedCrop) else kept
        return cls(corner, extent)

    def of_image(self, original: tuple[int, int], schema: Schema) -> "_Frame":
        """The frame of an image of its own size, which the source has cropped, padded or stretched."""
        pixels = schema.encodings[schema.input_name]
        if not isinstance(pixels, Pixels):
            return self
        height, width, _ = pixels.shape
        corner, extent = placement(original, (height, width), pixels.resize)
        zoom = self.extent / (height, width)
        return _Frame(self.corner + corner * zoom, extent * zoom)


def _labels(
    probabilities: np.ndarray, classes: list[int], frame: _Frame, size: tuple[int, int]
) -> tuple[np.ndarray, bool]:
    """The likeliest of ``classes`` at each pixel of an image, and whether the net saw all of them.

    The probabilities ``[height, width, classes]`` are interpolated, so edges come out smooth.
    """
    from PIL import Image

    if probabilities.shape[-1] == 1:
        probabilities = np.concatenate([1 - probabilities, probabilities], -1)
    classes = [label for label in classes if label < probabilities.shape[-1]]
    grid, zoom = np.array(probabilities.shape[:2]), frame.extent / size
    start = np.rint(-frame.corner / zoom).clip(0, np.subtract(size, 1)).astype(int)
    end = np.rint((1 - frame.corner) / zoom).clip(start + 1, size).astype(int)
    (top, left), (bottom, right) = (
        (frame.corner + at * zoom).clip(0, 1) * grid for at in (start, end)
    )
    labels = np.full(size, classes[0], np.int32)
    seen = labels[start[0] : end[0], start[1] : end[1]]
    best = np.full(seen.shape, -np.inf, np.float32)
    for winner in np.unique(probabilities[..., classes].argmax(-1)).tolist():
        plane = Image.fromarray(probabilities[..., classes[winner]].astype(np.float32))
        box = (left, top, right, bottom)
        chances = np.asarray(plane.resize(seen.shape[::-1], Image.Resampling.BILINEAR, box))
        seen[chances > best] = classes[winner]
        np.maximum(best, chances, out=best)
    return labels, seen.shape == size


def _paths(model: SavedModel, dataset: Dataset, output: Path) -> list[Path]:
    """The file of each row's mask."""
    if output.suffix.lower() != ".png" or output.is_dir():
        _check_folder(model, dataset, output)
        return [output / name for name in _file_names(dataset)]
    if len(dataset) > 1:
        cause = f"cannot write {len(dataset):,} masks to the one file {display_path(output)}"
        raise InputError(cause, hint="give a folder as the output")
    return [output]


def _spare_inputs(model: SavedModel, data: Any, dataset: Dataset, paths: list[Path]) -> None:
    """Refuse masks that would overwrite an input. Those are listed once, and not for each mask."""
    existing = {identity: path for path in paths if (identity := _identity(path))}
    if not existing:
        return
    first = next(iter(existing.values()))
    columns = map(whole_column, dataset.rows.columns.values())
    listed = [each for each in columns if isinstance(each, FileColumn)]
    folder = Path(data) if isinstance(data, str | os.PathLike) else None
    given = images_and_masks(folder, model.job.data.train) if folder and folder.is_dir() else None
    trained = model.training_data and model.training_data.section
    inputs = itertools.chain(
        (column.folder / name for column in listed for name in column.names),
        input_files([given, trained], first),
    )
    for identity in map(_identity, inputs):
        if identity in existing:
            shown = display_path(existing[identity])
            cause = f"cannot write {shown}: it is an image or a mask of the data"
            raise InputError(cause, hint="give another output")
    model.prepare_output(first)


def _identity(path: Path) -> tuple[int, int] | None:
    """What all names of a file have in common, if it exists."""
    with suppress(OSError, ValueError):
        status = os.stat(os.path.realpath(path))  # noqa: PTH116
        return status.st_dev, status.st_ino
    return None


def _file_names(dataset: Dataset) -> list[str]:
    """Name each mask after its row's ID, such as its image's name with the subfolders.

    Images that differ only by their suffix keep it, as in ``a.jpg.png``. Names that a file system
    may still take for one are numbered.
    """
    assert dataset.rows.ids
    images = _relative([PurePosixPath(name) for name in as_text(all_rows(dataset.rows.ids[1]))])
    counts = Counter(_folded(str(image.with_suffix(""))) for image in images)
    names, taken = [], set()
    for image in images:
        stem = str(image.with_suffix(""))
        if counts[_folded(stem)] > 1 and image.suffix.lower() != ".png":
            stem = str(image)
        name, number = f"{stem}.png", 1
        while _folded(name) in taken:
            name = f"{stem}-{(number := number + 1)}.png"
        taken.add(_folded(name))
        names.append(name)
    if renamed := [
        n for n, i in zip(names, images, strict=True) if n != str(i.with_suffix(".png"))
    ]:
        message = '%s masks have longer names, such as "%s", so that no two are alike'
        log.warning(message, f"{len(renamed):,}", renamed[0])
    return names


def _relative(paths: list[PurePosixPath]) -> list[PurePosixPath]:
    """Paths that stay inside a folder. Those of a list may be absolute, or lead upwards."""
    if any(path.is_absolute() or ".." in path.parts for path in paths):
        parts = [
            [part for part in path.parts if part.strip("/") not in ("", "..")] for path in paths
        ]
        shared = len(os.path.commonprefix([each[:-1] for each in parts]))  # noqa: RUF071 (lists of parts)
        return [PurePosixPath(*each[shared:]) for each in parts]
    return paths


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _check_folder(model: SavedModel, dataset: Dataset, folder: Path) -> None:
    """Refuse a file, or a place among images or masks, where the new files would be read as such."""
    cannot = f"cannot write masks into {display_path(folder)}"
    if os.path.lexists(folder) and not folder.is_dir():
        raise InputError(f"{cannot}: it is not a folder", hint="give another output")
    read = [Path(dataset.rows.origin.file)]
    sections = [model.job.data, *([model.training_data.section] if model.training_data else [])]
    for source in (source for section in sections for source in section.splits.values()):
        if isinstance(source, ImageFolder):
            read += filter(None, (source.path, source.masks))
    for each in read:
        if Path(os.path.realpath(folder)).is_relative_to(os.path.realpath(each)):
            cause = f"{cannot}: they would be mixed with the data in {display_path(each)}"
            raise InputError(cause, hint="give a folder outside it")

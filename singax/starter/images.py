"""The guesses of `singax init` about image files: their size, their white and their masks."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.data.columns import sample_rows
from singax.data.encodings.masks import VOID, Masks, are_blurred_binary
from singax.data.kinds.image import ImagePath
from singax.data.kinds.label_sets import split_labels, usual_separator
from singax.data.load import Data
from singax.data.readers.image_columns import FileColumn
from singax.data.readers.image_labels import is_mask_folder_of
from singax.data.readers.image_levels import better_white
from singax.data.readers.images import Look, open_image, usual_levels
from singax.data.rows import Rows
from singax.data.sources.base import SOURCES, read_rows
from singax.data.sources.image_files import is_hidden, sample_looks
from singax.data.sources.image_folder import images_and_masks, read_folder
from singax.data.sources.image_list import listed_labels
from singax.data.table import is_number
from singax.starter.config import Task

RESIZED = "The middle of each image is resized to"
_MAX_SIDE = 64
_MAX_MASK_SIDE = 128
"""Images with masks keep at most as many pixels as a square of this side."""
_SIZE_STEP = 8
_MAX_MASK_CLASSES = 32
_SPLITS = {"val": "validation", "valid": "validation", "validation": "validation", "test": "test"}


def folder_section(
    path: Path, guesses: list[str], size: int | None, task: Task | None
) -> dict[str, Any]:
    """The data section for a folder: of images, of archives or of a database."""
    if (path / "data.mdb").exists():
        return {"train": {"type": "lmdb", "path": path}}
    if any(path.glob("*.tar")):
        return {"train": image_source({"type": "tar", "path": path}, guesses, size)}
    if (path / "test_batch.bin").exists():
        return {
            name: {"type": "cifar10", "path": path, "split": name} for name in ("train", "test")
        }
    if task == "segmentation" and not _has_masks(path):
        return {"train": image_source(_two_folders(path, guesses), guesses, size)}
    return folder_sources(path, guesses, size)


def _has_masks(path: Path) -> bool:
    """Whether `folder_sources` can tell a folder's masks by their names."""
    return (path / "train").is_dir() or bool(images_and_masks(path))


def _two_folders(path: Path, guesses: list[str]) -> dict[str, Any]:
    """The source for two subfolders of any names, of which the one with fewer colours is the masks."""
    folders = [each for each in path.iterdir() if each.is_dir() and not is_hidden(each.name)]
    if len(folders) != 2:
        hint = "put the images in a subfolder images, and masks of the same names in masks"
        raise InputError("--task segmentation needs masks, and none are found here", hint=hint)
    masks, images = sorted(folders, key=_colours)
    guesses.append(f"The folder {masks.name} holds the masks of the images in {images.name}.")
    return {"type": "images", "path": images, "masks": masks}


def _colours(folder: Path) -> int:
    """The number of different colours in the first image of a folder."""
    rows = read_folder(folder, labelled=False, without_masks=True)
    with rows.locating_errors("x"):
        (opened,) = rows.columns["x"][np.arange(1)].each(open_image)
    return len(np.unique(np.asarray(opened.image.convert("RGBA")).view(np.uint32)))


def folder_sources(path: Path, guesses: list[str], size: int | None = None) -> dict[str, Any]:
    """The source of each data set in a folder of images, which may have a subfolder for each."""
    whole: dict[str, Any] = {"type": "images", "path": path}
    if not (path / "train").is_dir():
        whole |= images_and_masks(path)
    if not (whole["path"] / "train").is_dir():
        return {"train": image_source(whole, guesses, size)}
    section = {"train": image_source(_split_source(whole, "train"), guesses, size)}
    for folder, name in _SPLITS.items():
        if not (whole["path"] / folder).is_dir():
            continue
        source = _split_source(whole, folder)
        segments = "masks" in section["train"]
        if ("masks" in source) == segments and (segments or any(source["path"].glob("*/*"))):
            section[name] = source
            guesses.append(f"The folder {folder} is the {name} set.")
        else:
            guesses.append(f"The folder {folder} has no labels, and is not used.")
    return section


def _split_source(whole: dict[str, Any], folder: str) -> dict[str, Any]:
    """The source for a subfolder such as ``train``, with its masks if they can be found."""
    path = whole["path"] / folder
    source = {"type": "images", "path": path}
    beside = [each for each in path.parent.iterdir() if is_mask_folder_of(each.name, folder)]
    for masks in [whole["masks"] / folder] if "masks" in whole else sorted(beside):
        if masks.is_dir():
            return source | {"masks": masks}
    return source | images_and_masks(path)


def image_source(
    source: dict[str, Any], guesses: list[str], size: int | None = None, task: Task | None = None
) -> dict[str, Any]:
    """Add a ``size`` to an image source if it needs one, and a ``white`` if its images do."""
    if source["type"] == "image_list":
        source = source | _list_separator(source, guesses, task)
    rows = read_rows(SOURCES.parse(source))
    looks = sample_looks(rows)
    source = source | _white(looks, guesses)
    if size:
        return source | {"size": size}
    sizes = [look.shape[:2] for look in looks]
    if isinstance(rows.columns.get("y"), FileColumn):
        return source | _size_for_masks(sizes, guesses) | _threshold(rows, guesses)
    return source | _size_for_labels(sizes, guesses)


def _list_separator(
    source: dict[str, Any], guesses: list[str], task: Task | None
) -> dict[str, str]:
    """The ``separator`` of an image list, if its lines seem to name several labels each."""
    cells = set(listed_labels(source["path"], source.get("encoding")))
    separator = usual_separator(sorted(cells)) or (" " if task == "multi_label" else None)
    if separator is None or task not in (None, "multi_label"):
        return {}
    sets = [split_labels(cell, separator) for cell in cells]
    labels = set().union(*sets)
    # Equally many numbers are a vector, and the parts of names such as "lion, cub" do not recur.
    numbers = all(is_number(label) for label in labels)
    vectors = numbers and len({len(cell.split(separator)) for cell in cells}) == 1
    if vectors or (task is None and sum(map(len, sets)) < 1.5 * len(labels)):
        return {}
    guesses.append(f'The lines name several labels each, with "{separator}" between them.')
    return {"separator": separator}


def image_column(rows: Rows, name: str, guesses: list[str]) -> dict[str, Any]:
    """The options of a column of image paths, in the table that is the x of ``rows``."""
    with rows.locating_errors("x"):
        looks = ImagePath().looks(rows, name)
    return _white(looks, guesses) | _size_for_labels([look.shape[:2] for look in looks], guesses)


def _white(looks: list[Look], guesses: list[str]) -> dict[str, Any]:
    if not (white := better_white(*usual_levels(looks))):
        return {}
    guesses.append(f"The level {white} is taken for white, from a sample of the images.")
    return {"white": white}


def _threshold(rows: Rows, guesses: list[str]) -> dict[str, int]:
    with rows.locating_errors("y", sample := sample_rows(len(rows))[::2]):
        if not are_blurred_binary(rows.columns["y"][sample]):
            return {}
    guesses.append(
        "The masks are black and white with blurred edges, and are cut at the level 128."
    )
    return {"mask_threshold": 128}


def _size_for_labels(sizes: list[tuple[int, int]], guesses: list[str]) -> dict[str, Any]:
    if len(set(sizes)) == 1 and max(sizes[0]) <= _MAX_SIDE:
        return {}
    side = min(int(np.median(np.min(sorted(set(sizes)), axis=1))), _MAX_SIDE)
    guesses.append(f"{RESIZED} {side}x{side}; more is slower.")
    return {"size": side}


def _size_for_masks(sizes: list[tuple[int, int]], guesses: list[str]) -> dict[str, Any]:
    """Stretch images to their typical size, so that every pixel gets a prediction."""
    typical = np.median(sizes, axis=0)
    shrink = min(_MAX_MASK_SIDE / math.sqrt(typical.prod()), 1)
    height, width = (max(round(side * shrink), 1) for side in typical.tolist())
    if set(sizes) == {(height, width)}:
        return {"resize": "stretch"}
    if min(height, width) > 2 * _SIZE_STEP:
        height, width = (_SIZE_STEP * round(side / _SIZE_STEP) for side in (height, width))
    guesses.append(
        f"Images and masks are stretched to a height of {height} and a width of {width}; "
        "more keeps finer details, and is slower. Predicted masks have each image's own size."
    )
    return {"size": [height, width], "resize": "stretch"}


def mask_classes(data: Data) -> set[int]:
    """The class numbers in y, if it is mask files or an array of a class for each pixel."""
    masks, x, y = data.schema.encodings["y"], data.schema.raw["x"], data.schema.raw["y"]
    if isinstance(masks, Masks):
        return set(range(len(masks.levels)) if masks.renumbered else masks.levels)
    if len(x.shape) != 3 or y.shape not in (x.shape[:2], (*x.shape[:2], 1)):
        return set()
    found: set[float] = set()
    for _, values in data.train.chunks("y"):
        found.update(np.unique(values).tolist())
        if not found <= {*range(_MAX_MASK_CLASSES), VOID}:  # such as depths, or a target image
            return set()
    return set(map(int, found)) if len(found - {VOID}) > 1 else set()

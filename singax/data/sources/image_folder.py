"""The source ``images``: a folder with a subfolder for each class, or with masks beside it."""

import os
import stat
import sys
import unicodedata
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from singax.base.errors import InputError
from singax.base.files import display_path, reading
from singax.base.options import Location
from singax.data.columns import Column, refuse_rows
from singax.data.readers.image_columns import FileColumn
from singax.data.readers.image_labels import (
    find_mask_folder,
    is_mask_folder_of,
    mask_among_images,
    masks_among,
    masks_by_stem,
)
from singax.data.rows import RowPosition, Rows, file_position
from singax.data.sources.base import Source, register_source
from singax.data.sources.image_files import (
    ImageSource,
    is_hidden,
    is_image_name,
    is_left_out,
    warn_of_masks,
    warn_of_passed_over,
)


@register_source("images")
class ImageFolder(ImageSource):
    """A folder of images. If they are in subfolders, the label y is the subfolder's name."""

    path: Location
    """The folder of images."""
    masks: Location | None = None
    """For segmentation, a folder with a mask file of the same name for each image. y is then the
    class of each pixel.
    """

    def read(self) -> Rows:
        if self.masks is None:
            return read_folder(self.path, labelled=True)
        folder, names = _image_names(self.path)
        if self.masks.resolve() == self.path.resolve():
            masks = masks_among(names)
            if not masks:
                hint = "in one folder, the mask of a.jpg is a_mask.png"
                raise InputError("there are no masks here", file_position(self.masks), hint=hint)
            images = [name for name in names if name not in masks]
            return _with_masks(_rows(self.path, folder, images), folder, sorted(masks))
        return _with_masks(_rows(self.path, folder, names), *_image_names(self.masks))


def images_and_masks(folder: Path, like: Source | None = None) -> dict[str, Path]:
    """The ``path`` and ``masks`` of an ``images`` source, if a folder seems to hold masks.

    Args:
        like: A source whose two folders' names are looked for first.
    """
    with reading(folder):
        names = sorted(each.name for each in folder.iterdir() if each.is_dir())
        pair = find_mask_folder(names)
        if isinstance(like, ImageFolder) and like.masks and like.masks.name != like.path.name:
            known = like.path.name, like.masks.name
            pair = known if set(known) <= set(names) else pair
        if pair:
            return {"path": folder / pair[0], "masks": folder / pair[1]}
        mixed = mask_among_images(sorted(filter(is_image_name, _walk(folder))))
    return {"path": folder, "masks": folder} if mixed else {}


def masks_beside(folder: Path) -> dict[str, Path]:
    """The same for a split such as ``test``, whose masks are in ``test_masks`` or ``masks/test``."""
    with reading(folder.parent):
        for masks in sorted(folder.parent.iterdir()):
            if masks.is_dir() and is_mask_folder_of(masks.name, folder.name):
                return {"path": folder, "masks": masks}
    for images, split in ((folder, ""), (folder.parent, folder.name)):
        for other in sorted(images.parent.glob("*/")):
            if (
                find_mask_folder([images.name, other.name]) == (images.name, other.name)
                and (other / split).is_dir()
            ):
                return {"path": folder, "masks": other / split}
    return {}


def _with_masks(rows: Rows, folder: Path, masks: list[str]) -> Rows:
    """Add the field y: for each image, the one of ``masks`` in ``folder`` that has its name."""
    images, by_stem = rows.columns["x"], masks_by_stem(masks)
    assert isinstance(images, FileColumn)
    found = [by_stem.get(name.rpartition(".")[0], []) for name in images.names]
    counts = np.array(list(map(len, found)))
    with rows.locating_errors("x"):
        message = f"this image has {{}} masks in {display_path(folder)}, and needs one"
        refuse_rows(counts, counts != 1, message, "the mask of a.jpg is a.png or a_mask.png")
    names = np.array([name for (name,) in found], object)
    spare = set(masks) - set(names)
    warn_of_passed_over(folder, len(spare), min(spare, default=""), "image's mask")

    def locate(row: int, field: str) -> RowPosition:
        position, words = rows.position(row, field)
        return file_position(folder / names[row]) if field == "y" else position, words

    return replace(rows, columns={"x": images, "y": FileColumn(folder, names)}, locate=locate)


def read_folder(path: Path, *, labelled: bool, without_masks: bool = False) -> Rows:
    """Read every image under a folder, sorted by path, or the one image at ``path``.

    Args:
        labelled: Make the names of the subfolders the field y.
        without_masks: Leave out the masks that lie beside their images.
    """
    folder, names = _image_names(path)
    if without_masks:
        names = sorted(set(names) - masks_among(names))
    else:
        advice = "give an `images` source this folder as both its `path` and its `masks`"
        warn_of_masks(path, names, advice)
    return _rows(path, folder, names, labelled=labelled)


def _image_names(path: Path) -> tuple[Path, list[str]]:
    """A folder, and the sorted paths of the images under it. ``path`` may be a single image."""
    with reading(path):
        single = stat.S_ISREG(path.stat().st_mode)
        folder, names = (path.parent, [path.name]) if single else (path, sorted(_walk(path)))
    others = [name for name in names if not is_image_name(name)]
    names = [name for name in names if is_image_name(name) and not is_left_out(name)]
    warn_of_passed_over(path, len(others), min(others, default=""))
    if not names:
        hint = "images end in .jpg, .png, .tif or another suffix that Pillow reads"
        raise InputError("there are no images in this folder", file_position(path), hint=hint)
    return folder, names


def _rows(path: Path, folder: Path, names: list[str], *, labelled: bool = False) -> Rows:
    files = np.array(names, object)
    columns: dict[str, Column] = {"x": FileColumn(folder, files)}
    if labelled and any("/" in name for name in names):
        if loose := next((name for name in names if "/" not in name), None):
            hint = "move it into the folder of its class"
            raise InputError("this image has no class", file_position(folder / loose), hint=hint)
        classes = (sys.intern(unicodedata.normalize("NFC", n.partition("/")[0])) for n in names)
        columns["y"] = np.fromiter(classes, object, len(names))
    return Rows(
        columns,
        file_position(path),
        lambda row, _: (file_position(folder / files[row]), f"row {row}"),
        ids=("file", files),
    )


def _walk(folder: Path, prefix: str = "", above: tuple[Path, ...] = ()) -> Iterator[str]:
    if (real := folder.resolve()) in above:  # A link back up the tree.
        return
    with os.scandir(folder) as entries:
        for entry in entries:
            if is_hidden(entry.name):
                continue
            if entry.is_dir():
                yield from _walk(Path(entry), f"{prefix}{entry.name}/", (*above, real))
            else:
                yield prefix + entry.name

"""The labels of image files: text in a list or a tar file, or mask files."""

import logging
import os
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from singax.base.errors import InputError, Problem
from singax.base.position import Position
from singax.data.rows import RowPosition
from singax.data.table import parse_number

log = logging.getLogger("singax")

_NAMES_TO_CHECK = 1000
_IMAGE_FOLDER = re.compile(r"(.*[ _-])?(jpeg)?(image|img)s?", re.IGNORECASE)
_MASK_WORDS = r"(mask|label|annotation|trimap|seg|segmentation|gt|ground[ _-]?truth)s?"
_MASK_FOLDER = re.compile(rf"(.*[ _-])?{_MASK_WORDS}(class)?", re.IGNORECASE)
_MASK_ENDING = re.compile(rf"[ _.-]{_MASK_WORDS}$", re.IGNORECASE)


def find_mask_folder(names: Sequence[str]) -> tuple[str, str] | None:
    """Among folder names, a pair such as ``images`` and ``masks``, if there is one."""
    images, masks = (list(filter(kind.fullmatch, names)) for kind in (_IMAGE_FOLDER, _MASK_FOLDER))
    return (images[0], masks[0]) if images and masks else None


def is_mask_folder_of(name: str, images: str) -> bool:
    """Whether a folder is named after another, as ``train_masks`` is after ``train``."""
    return name != images and _MASK_ENDING.sub("", name) == images


def masks_among(names: Sequence[str]) -> set[str]:
    """The files such as ``a_mask.png`` that lie beside their image, such as ``a.jpg``."""
    stems = {name: name.rpartition(".")[0] for name in names}
    known = set(stems.values())
    endings = ((name, _MASK_ENDING.search(stem)) for name, stem in stems.items())
    return {name for name, ending in endings if ending and name[: ending.start()] in known}


def mask_among_images(names: Sequence[str] | np.ndarray) -> str | None:
    """The name of a mask, if about half of the first files are masks of the others."""
    first = list(map(os.fsdecode, names[:_NAMES_TO_CHECK]))
    masks = masks_among(first)
    return min(masks) if 3 * len(masks) > len(first) else None


def masks_by_stem(names: Sequence[str]) -> dict[str, list[str]]:
    """Mask files by their image's path without its suffix. ``a_mask.png`` may belong to ``a``."""
    exact: dict[str, list[str]] = {}
    shortened: dict[str, list[str]] = {}
    for name in names:
        stem = name.rpartition(".")[0]
        exact.setdefault(stem, []).append(name)
        shortened.setdefault(_MASK_ENDING.sub("", stem), []).append(name)
    return shortened | exact


def parse_labels(labels: Sequence[str], locate: Callable[[int], RowPosition]) -> np.ndarray:
    """Parse labels that are each a class or a number, or else each equally many numbers."""
    several = {label: _several_numbers(label) for label in set(labels)}
    if not any(several.values()):
        _warn_of_doubtful_class(labels, locate)
        return _single_labels(labels)
    first = next(row for row, label in enumerate(labels) if several[label])
    count = len(several[labels[first]])
    for row, label in enumerate(labels):
        if len(several[label]) != count:
            at, name = locate(row)
            raise InputError(
                f'the label of {name} is "{label}", but that of {locate(first)[1]} is {count} numbers',
                at,
                hint="give each image one class, or equally many numbers, such as a 0 or 1 "
                "for each label that it may have",
            )
    return _single_labels([n for label in labels for n in several[label]]).reshape(-1, count)


def _warn_of_doubtful_class(labels: Sequence[str], locate: Callable[[int], RowPosition]) -> None:
    """Warn of labels that become class names through a further column, or a typo in a number."""
    counts = Counter(labels)
    words = [label for label in counts if parse_number(label, ".") is None]
    # A space may be part of a name, but then rows share that name.
    separator = r"\s|[,;]\S" if len(counts) > max(len(labels) // 2, 8) else r"\t|[,;]\S"
    if all(re.search(separator, label) for label in counts):
        why = "give the list only one column after the paths"
    elif 0 < 10 * sum(counts[word] for word in words) < len(labels):
        why = "so are all the other labels, though they are numbers"
    else:
        return
    if words:
        at, _ = locate(list(labels).index(words[0]))
        cause = f'"{words[0]}" is taken as the name of a class; {why}'
        log.warning("%s", Problem(cause, Position(at.file, at.line)))


def _several_numbers(label: str) -> list[str]:
    """The parts of a label such as ``1 0`` or ``0.5,0.2``; none if it is anything else."""
    parts = re.split(r'[\s,;"]+', label)
    return parts if len(parts) > 1 and all(parse_number(p, ".") is not None for p in parts) else []


def _single_labels(labels: Sequence[str]) -> np.ndarray:
    """Parse text labels as int32 or floats if all are numbers; else keep them as text."""
    values = {label: parse_number(label, ".") for label in set(labels)}
    if None in values.values():
        return np.array([unicodedata.normalize("NFC", label) for label in labels], object)
    numbers = np.array([values[label] for label in labels], np.float64)
    integers = all(re.fullmatch(r"[+-]?\d{1,9}", label) for label in values)
    return numbers.astype(np.int32) if integers else numbers

"""Choosing the augmentation of a starter job's images, from a sample of the training rows."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from singax.data.encodings.pixels import Pixels
from singax.starter.config import InferredConfig

_SAMPLED_ROWS = 600
_SAMPLED_PIXELS = 1 << 21
_MAX_MASK_CLASSES = 8
_SHIFTS_PER_SIDE = 16
_AGREEMENT = 0.9
_HORIZONTAL, _VERTICAL = 2, 1
_ADD_MODEL = (
    "For photographs, and above all for few, a pretrained model does much better: "
    "add --model microsoft/resnet-18 to this command."
)


def augmented(config: InferredConfig) -> InferredConfig:
    """Add the transforms that suit a job's images, if it has any, with the reasons as guesses."""
    schema, field = config.schema, config.schema.input_name
    if config.task == "segmentation":
        transforms, guesses = _for_masks(config)
    elif isinstance(schema.encodings[field], Pixels) and config.task != "reconstruction":
        transforms, guesses = _for_labels(config, field)
        guesses.append(_ADD_MODEL)
    else:
        return config
    return with_transforms(config, transforms, guesses)


def with_transforms(
    config: InferredConfig, transforms: list[Any], guesses: list[str]
) -> InferredConfig:
    """Put ``transforms`` before the job's others, and add the guesses that explain them."""
    transforms = [*transforms, *config.data.get("transforms", ())]
    data = config.data | ({"transforms": transforms} if transforms else {})
    return replace(config, data=data, guesses=(*config.guesses, *guesses))


def _for_labels(config: InferredConfig, field: str) -> tuple[list[Any], list[str]]:
    if config.task == "regression":
        why = "The images are not augmented, since the label may be a position or a direction"
        return [], [f"{why}; if it is not, add `random_crop` and `mirror` to data.transforms."]
    *size, channels = config.schema.raw[field].shape
    transforms, guesses = mirroring(config, field, photographs=channels == 3)
    if padding := int(min(size) / _SHIFTS_PER_SIDE + 0.5):
        why = "so that the net does not learn their exact positions by heart"
        guesses.append(f"In training, images are shifted by up to {_pixels(padding)}, {why}.")
        transforms.insert(0, {"type": "random_crop", "padding": padding})
    return transforms, guesses


def mirroring(
    config: InferredConfig, field: str, *, photographs: bool = True
) -> tuple[list[Any], list[str]]:
    """The ``mirror`` transform for labelled images unless it may harm, and the reason."""
    if config.task == "regression":
        why = "the label may be a position or a direction"
    elif not _is_symmetric(*_sample(config, field), _HORIZONTAL):
        why = "left and right differ in them, as they do in writing"
    elif not photographs:
        why = "grey images are often writing or scans"
    else:
        alike = "Images are mirrored at random, since a sample looks alike both ways"
        return ["mirror"], [f"{alike}; remove `mirror` if left and right matter."]
    return [], [f"Images are not mirrored: {why}. To mirror them, add `mirror` to data.transforms."]


def _for_masks(config: InferredConfig) -> tuple[list[Any], list[str]]:
    planes, groups = _sample(config, config.schema.input_name)
    mirrors = {
        "left to right": (_HORIZONTAL, "mirror"),
        "top to bottom": (_VERTICAL, {"type": "mirror", "direction": "vertical"}),
    }
    safe = {k: t for k, (axis, t) in mirrors.items() if _is_symmetric(planes, groups, axis)}
    if safe:
        guess = f"In training, images and their masks are mirrored {' and '.join(safe)}"
        return [*safe.values()], [f"{guess}, since a sample looks alike both ways."]
    padding = max(round(min(planes.shape[1:3]) / _SHIFTS_PER_SIDE), 1)
    guess = f"In training, images and their masks are shifted by up to {_pixels(padding)}."
    why = "They are not mirrored, since a sample looks different that way."
    return [{"type": "random_crop", "padding": padding}], [f"{guess} {why}"]


def _pixels(count: int) -> str:
    return "1 pixel" if count == 1 else f"{count} pixels"


def _sample(config: InferredConfig, field: str) -> tuple[np.ndarray, np.ndarray]:
    """Some training images, and the groups of them that a mirror image must stay in.

    Returns:
        The grey images, followed by a plane for each class of their masks; and booleans
        ``[rows, groups]``, for all rows and for those with each label.
    """
    height, width = config.schema.raw[field].shape[:2]
    count = min(config.rows, _SAMPLED_ROWS, max(_SAMPLED_PIXELS // (height * width), 32))
    rows = np.sort(np.random.default_rng(0).choice(config.rows, count, replace=False))
    batch = config.train.take(rows, [field, "y"])
    planes, y = batch[field].mean(-1, keepdims=True), batch["y"].reshape(count, -1)
    groups = np.ones((count, 1), bool)
    if config.task == "segmentation":
        classes = np.arange(min(config.outputs, _MAX_MASK_CLASSES))
        return np.concatenate([planes, y.reshape(planes.shape) == classes], -1), groups
    labelled = y > 0.5 if y.shape[1] > 1 else y == np.unique(y)
    return planes, np.concatenate([groups, labelled], 1)


def _is_symmetric(images: np.ndarray, groups: np.ndarray, axis: int) -> bool:
    """Test whether each group of images is distributed as its mirror images are.

    If so, the change that mirroring makes to a feature is as often positive as negative. Their sum
    over the root of their squares is then about standard normal.
    """
    changes = _features(images) - _features(np.flip(images, axis))
    changes[np.abs(changes) < 1e-4] = 0
    scores = (groups.T @ changes) / np.sqrt(groups.T @ np.square(changes) + 1e-12)
    # The largest of n such numbers is about sqrt(2 log n).
    chance = math.sqrt(2 * math.log(scores.size)) + 0.5
    # A few images cannot reach that, since even the same change in all scores only sqrt(rows).
    return bool(np.abs(scores).max() < min(chance, _AGREEMENT * math.sqrt(len(images))))


def _features(images: np.ndarray) -> np.ndarray:
    """``[rows, features]``: where each plane's foreground lies, how it leans, and its edges."""
    rows, height, width, _ = images.shape
    mass = np.square(images - np.median(images, (1, 2), keepdims=True))
    mass /= mass.sum((1, 2), keepdims=True) + 1e-12

    def mean(values: np.ndarray) -> np.ndarray:
        return np.asarray((mass * values).sum((1, 2), keepdims=True))

    ys = np.linspace(-1, 1, height, dtype=np.float32)[:, None, None]
    xs = np.linspace(-1, 1, width, dtype=np.float32)[:, None]
    features = [mean(ys), mean(xs)]
    ys, xs = ((v - mean(v)) / np.sqrt(mean(np.square(v - mean(v))) + 1e-6) for v in (ys, xs))
    features += [mean(ys * xs), mean(ys * ys * ys), mean(xs * xs * xs)]
    features += [mean(ys * ys * xs), mean(ys * xs * xs)]
    # Cubes keep the sign of an edge, and tell a sharp one from a gradual one.
    for axis in (_VERTICAL, _HORIZONTAL):
        steps = np.diff(images, axis=axis)
        cubes = steps * steps * steps
        features.append(cubes.sum((1, 2)) / (np.abs(cubes).sum((1, 2)) + 1e-12))
    return np.concatenate([each.reshape(rows, -1) for each in features], 1)

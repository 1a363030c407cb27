"""A run's image preprocessing, in the terms that Transformers and timm have for it."""

import logging
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from singax.data.encodings.channels_first import ChannelsFirst
from singax.data.encodings.pixels import Pixels
from singax.data.readers.resizing import ResizeAndCrop
from singax.data.transforms.geometry import CentreCrop, RandomCrop
from singax.data.transforms.normalization import as_mean_and_std
from singax.inference.saved_model import SavedModel
from singax.pretrained.model import Model
from singax.pretrained.preprocessing import Preprocessing
from singax.pretrained.timm import TimmFamily

log = logging.getLogger("singax")


def used_preprocessing(saved: SavedModel, model: Model) -> Preprocessing:
    """How a run prepared its images. Warns if the model's format can only come near that."""
    assert model.preprocessing
    schema, transforms = saved.schema, saved.job.data.transforms
    name, own = schema.input_name, model.preprocessing
    encoding, shape = schema.encodings[name], schema.fields[name].shape
    size = (shape[1], shape[2]) if name == "pixel_values" else (shape[0], shape[1])
    pixels = encoding
    colours: tuple[ArrayLike, ArrayLike] | None = as_mean_and_std(
        transforms, schema.statistics, name
    )
    if isinstance(encoding, ChannelsFirst) and encoding.images:
        pixels, colours = encoding.images, encoding.normalise
    if not isinstance(pixels, Pixels):
        return own.at(size)
    steps, exact = _resizing(pixels, own)
    own_white = pixels.white == 255 and pixels.depth in (None, "byte")
    exact = exact and own_white and pixels.shape[2] == own.channels
    if steps.size != size:
        crops = any(isinstance(each, CentreCrop | RandomCrop) for each in transforms)
        steps, exact = replace(steps, size=size) if crops else steps.at(size), False
    if isinstance(model.family, TimmFamily) and size[0] != size[1] and steps.resized != size:
        exact = exact and steps == own
    if colours and not own.normalises_by(*colours):
        mean, std = (tuple(np.ravel(values).tolist()) for values in colours)
        steps = replace(steps, mean=mean, std=std)
    if not (
        exact and colours and all(type(t).__module__.startswith("singax.") for t in transforms)
    ):
        log.warning(
            "the model's format cannot state this run's preprocessing exactly, so its library "
            "will give other results for image files\n"
            "  hint: give it pixel_values that you prepare as the job's data section does"
        )
    return steps


def _resizing(pixels: Pixels, own: Preprocessing) -> tuple[Preprocessing, bool]:
    """The model's steps with the resizing of an encoding, and whether they say just that."""
    resize, size = pixels.resize, (pixels.shape[0], pixels.shape[1])
    if not isinstance(resize, ResizeAndCrop):
        resized = max(size) if resize == "crop" else size
        return replace(own, size=size, resized=resized, filter="bilinear"), False
    resized = resize.stretch or resize.shorter or size
    exact = resize.centre == own.centre or resized == size
    return replace(own, size=size, resized=resized, filter=resize.filter), exact

"""Finding the fields that have a value for each pixel of the image, and so must move with it."""

import logging
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from singax.base.errors import InputError
from singax.data.columns import sample_rows
from singax.data.dataset import Dataset
from singax.data.encodings.base import Shape
from singax.data.encodings.channels_first import ChannelsFirst
from singax.data.schema import PerPixel, Schema, is_channels_first
from singax.data.transforms.base import Transform
from singax.data.transforms.cutout_mixup import Mixup

log = logging.getLogger("singax")

StatedRole = Literal["mask", "image", "values"]

_MAX_MASK_LEVELS = 32


def find_per_pixel(
    roles: Mapping[str, StatedRole], transforms: Sequence[Transform], schema: Schema, train: Dataset
) -> dict[str, PerPixel]:
    """The fields that move with the image: those that ``roles`` states, and those that look so."""
    image = schema.input_name
    for name, role in roles.items():
        _check_role(schema, name, role)
    if len(schema.raw[image].shape) != 3:
        return {}
    geometric = [transform for transform in transforms if transform.geometric]
    _warn_of_channels_first(schema, geometric)
    others = [name for name in schema.raw if name not in (image, "x2", *roles)]
    found = {n: _role(schema, train, n) for n in others if _lines_up(schema, geometric, n)}
    found |= {name: role for name, role in roles.items() if role != "values"}
    # The images of a pair differ on purpose, unless one mask belongs to both.
    if found and "x2" in schema.raw.keys() - roles.keys() and _lines_up(schema, geometric, "x2"):
        found["x2"] = "image"
    return {name: _describe(name, role, transforms, schema, train) for name, role in found.items()}


def _check_role(schema: Schema, name: str, role: StatedRole) -> None:
    shape, image = schema.encoding(name).shape, schema.input_name
    if name == image:
        raise InputError(f"roles are for the fields beside {image}, which is the image itself")
    if role != "values" and (len(shape) not in (2, 3) or len(schema.raw[image].shape) != 3):
        raise InputError(
            f"{name} cannot have the role {role}: it is {list(shape)}, "
            f"and {image} is {list(schema.raw[image].shape)}",
            hint="an image is [height, width, channels], and a mask may lack the last",
        )


def _warn_of_channels_first(schema: Schema, geometric: Sequence[Transform]) -> None:
    image = schema.input_name
    shape = schema.raw[image].shape
    if geometric and not is_channels_first(schema, image) and shape[0] in (1, 3) and shape[2] > 4:
        log.warning(
            "%s is %s, which looks channels-first, but %s takes it as [height, width, channels]; "
            "transpose the data",
            *(image, list(shape), geometric[0].type_name),
        )


def _size(schema: Schema, name: str) -> Shape:
    shape = schema.raw[name].shape
    return shape[-2:] if is_channels_first(schema, schema.input_name) else shape[:2]


def _lines_up(schema: Schema, geometric: Sequence[Transform], name: str) -> bool:
    """Whether a field is listed with the image, or has its size and no transforms of its own."""
    image, field = schema.input_name, schema.raw[name]
    if len(field.shape) not in (2, 3) or (field.classes and field.role != "mask"):
        return False
    listed = [t.fields for t in geometric if t.fields and name in t.fields]
    if listed:
        return any(image in fields for fields in listed)
    # An imported net's second data layer is prepared on its own, as it is in Caffe.
    own_layer = isinstance(schema.encodings[name], ChannelsFirst)
    return not own_layer and _size(schema, name) == _size(schema, image)


def _role(schema: Schema, train: Dataset, name: str) -> Literal["mask", "image"]:
    """Guess ``image`` for a field with the image's channels and many levels, and else ``mask``."""
    field, image = schema.raw[name], schema.raw[schema.input_name]
    axis = 0 if is_channels_first(schema, schema.input_name) else 2
    if field.dtype != np.float32 or len(field.shape) != 3 or field.shape[axis] != image.shape[axis]:
        return "mask"
    sample = train.take(sample_rows(len(train))[::4], [name])[name]
    probabilities = np.allclose(sample.sum(1 + axis), 1, atol=1e-3)
    return "mask" if probabilities or len(np.unique(sample)) <= _MAX_MASK_LEVELS else "image"


def _describe(
    name: str,
    role: Literal["mask", "image"],
    transforms: Sequence[Transform],
    schema: Schema,
    train: Dataset,
) -> PerPixel:
    field = schema.raw[name]
    rescaled = any(name in (t.fields or ()) for t in transforms if not t.geometric)
    if role == "image" or rescaled or field.dtype != np.int32:
        return PerPixel(role=role, dtype="float32")
    classes = None
    if any(isinstance(t, Mixup) for t in transforms) and field.shape[2:] in ((), (1,)):
        classes = 1 + max(int(values.max()) for _, values in train.chunks(name))
    return PerPixel(role=role, dtype="int32", classes=classes)

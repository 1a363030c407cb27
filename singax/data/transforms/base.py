"""The `Transform` base class, and the registry of the transforms that a job can name."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import jax
import numpy as np

from singax.base.errors import InputError
from singax.base.options import Name
from singax.base.registry import Component, Registry
from singax.data.kinds.fields import TableField
from singax.data.schema import Schema
from singax.data.text.token_ids import TokenIds


@dataclass(frozen=True)
class TransformContext:
    """What a transform receives besides its input: the phase, random keys and statistics."""

    training: bool
    keys: jax.Array
    """One random key per row, made from the seed, the step and the row's index in the batch."""
    statistics: Mapping[str, np.ndarray]
    """The arrays that `Transform.fit` returned, flattened."""
    schema: Schema
    mask: bool = False
    """Whether the input is a mask, whose labels must be copied and not interpolated."""

    def uniform(self, shape: tuple[int, ...] = (), low: Any = 0.0, high: Any = 1.0) -> jax.Array:
        """Draw ``[batch, *shape]`` uniformly from [low, high). A second call repeats the draws."""
        return low + (high - low) * jax.vmap(lambda key: jax.random.uniform(key, shape))(self.keys)


class Transform(Component):
    """Base class of preprocessing and augmentation: a pure JAX function of a batch.

    It runs inside the compiled step. Its annotated attributes are its keys in a job file::

        @register_transform("noise")
        class Noise(Transform):
            std: float = 0.1

            def apply(self, x, context):
                if not context.training:
                    return x
                draw = jax.vmap(lambda key: jax.random.normal(key, x.shape[1:]))
                return x + self.std * draw(context.keys)

    The shape of the result must be the same in training and outside it.

    A transform that moves pixels sets ``geometric``. Its `apply` is then called on the image's
    masks too, with the same keys and with ``context.mask``.
    """

    geometric: ClassVar[Literal[False, "fixed", "random"]] = False
    """Whether it moves pixels: always in the same way, or at random."""

    fields: tuple[Name, ...] | None = None
    """The fields to transform, each with its own random draws unless it is a mask. By default x (or
    else the first field), x2 of pairs, and the masks if pixels are moved.
    """

    @abstractmethod
    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        """Transform one field of a batch, float32 ``[batch, ...]``. Images are channels-last."""

    def fit(self, batches: Iterable[np.ndarray]) -> Mapping[str, np.ndarray]:
        """Compute statistics of the training rows, which `apply` gets as ``context.statistics``.

        ``batches`` has the first target field, after the earlier transforms.
        """
        return {}

    def apply_to_others(
        self, batch: Mapping[str, jax.Array], context: TransformContext
    ) -> Mapping[str, jax.Array]:
        """Return new values for other fields that must change too, as labels do under mixup."""
        return {}

    def targets(self, schema: Schema) -> tuple[str, ...]:
        """The names of the fields that this transform acts on."""
        default = (schema.input_name, "x2") if "x2" in schema.encodings else (schema.input_name,)
        names = self.fields or default
        for name in names:
            field = schema.encoding(name).field
            text = field.classes or field.padded or isinstance(schema.encoding(name), TokenIds)
            if text and not (self.geometric and field.role == "mask"):
                raise InputError(f"{name} holds text, which cannot be transformed")
            if isinstance(schema.encoding(name), TableField) and field.dtype.kind == "i":
                raise InputError(f"{name} holds indices, which cannot be transformed")
        return names


def followers(transform: Transform, schema: Schema) -> tuple[str, ...]:
    """The names of the per-pixel fields that a transform moves along with the image."""
    if not transform.geometric or schema.input_name not in transform.targets(schema):
        return ()
    return tuple(name for name in schema.per_pixel or () if name in (transform.fields or [name]))


def random_moves(transforms: Iterable[Transform], schema: Schema) -> list[Transform]:
    """The transforms that move the image's pixels at random."""
    image = schema.input_name
    return [t for t in transforms if t.geometric == "random" and image in t.targets(schema)]


def image_size(x: jax.Array) -> tuple[int, int]:
    """The height and width of a batch of images. Raises `InputError` if it is not images."""
    if x.ndim != 4:
        message = f"it needs images, [height, width, channels], but a row is {list(x.shape[1:])}"
        raise InputError(message, hint="a grey image has one channel" if x.ndim == 3 else None)
    return x.shape[1], x.shape[2]


TRANSFORMS = Registry("transform", Transform)  # type: ignore[type-abstract]
register_transform = TRANSFORMS.register

"""Cutout and mixup: augmentations that erase a patch of an image, or blend two examples."""

import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np

from singax.base.errors import InputError
from singax.base.options import Count, Positive
from singax.data.readers.resizing import Size
from singax.data.schema import PerPixel, Schema, is_channels_first
from singax.data.transforms.base import Transform, TransformContext, image_size, register_transform

_QUANTILES = np.linspace(0, 1, 1025)


@register_transform("cutout")
class Cutout(Transform):
    """Set a random patch of each image to 0, in training. The patch may overhang the edge."""

    size: Size
    """The patch's height and width."""

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        full = image_size(x)
        if not context.training:
            return x
        corners = context.uniform((2,), high=np.array(full)).astype(jnp.int32)
        corners -= np.array(self.size) // 2
        down, across = (np.arange(full[axis]) - corners[:, axis, None] for axis in (0, 1))
        rows = (down >= 0) & (down < self.size[0])
        columns = (across >= 0) & (across < self.size[1])
        return jnp.where(rows[:, :, None, None] & columns[:, None, :, None], 0, x)


@register_transform("mixup")
class Mixup(Transform):
    """Blend each row and its label with the row before it in the batch, in training.

    The mixing weight is drawn from Beta(alpha, alpha) for each row. A class label becomes a vector
    of class probabilities; other labels are blended as they are. Masks are blended pixel by pixel.
    """

    alpha: Positive = 0.2
    """The Beta distribution's parameter. Small values mix little; 1 makes all weights equally
    likely.
    """
    classes: Count | None = None
    """The net's number of classes, if it has more than the training rows do."""

    def targets(self, schema: Schema) -> tuple[str, ...]:
        if len(names := super().targets(schema)) > 1:
            raise InputError(f"it blends one field with y, but was given {', '.join(names)}")
        return names

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        if not context.training:
            return x
        from scipy.special import betaincinv

        # A table of quantiles: jax.random.beta rejects and draws again, in a loop for every row.
        shares = betaincinv(self.alpha, self.alpha, _QUANTILES)
        share = jnp.interp(context.uniform(), _QUANTILES, shares).reshape(-1, *[1] * (x.ndim - 1))
        return share * x + (1 - share) * jnp.roll(x, 1, axis=0)

    def apply_to_others(
        self, batch: Mapping[str, jax.Array], context: TransformContext
    ) -> Mapping[str, jax.Array]:
        if not context.training:
            return {}
        blended = {
            name: self._blended_pixels(name, jnp.asarray(batch[name]), field, context)
            for name, field in (context.schema.per_pixel or {}).items()
            if name in batch and name not in self.targets(context.schema)
        }
        if "y" not in batch or "y" in blended:
            return blended
        y = batch["y"]
        if classes := self._classes(context.schema):
            _check_not_blended(y.size, len(y))
            y = jax.nn.one_hot(y.reshape(-1).astype(jnp.int32), classes)
        return blended | {"y": self.apply(jnp.asarray(y, jnp.float32), context)}

    def _blended_pixels(
        self, name: str, values: jax.Array, field: PerPixel, context: TransformContext
    ) -> jax.Array:
        """Blend a per-pixel field. An ignored label adds no class, or else stays ignored."""
        ignored = jnp.zeros(values.shape, bool) if field.ignore is None else values == field.ignore
        if classes := (self.classes if name == "y" else None) or field.classes:
            first = is_channels_first(context.schema, name)
            size = values.shape[-2:] if first else values.shape[1:3]
            labels = jnp.where(ignored, -1, values.astype(jnp.int32)).reshape(-1, *size)
            _check_not_blended(len(labels), len(values))
            return self.apply(jax.nn.one_hot(labels, classes, axis=1 if first else -1), context)
        blended = self.apply(values.astype(jnp.float32), context)
        return jnp.where(ignored | jnp.roll(ignored, 1, axis=0), field.fill, blended)

    def _classes(self, schema: Schema) -> int | None:
        """The width of the one-hot labels, or None if y holds floats that are blended directly."""
        field, summary = schema.raw["y"], schema.summaries.get("y")
        if math.prod(field.shape) > 1 or summary is None or summary.largest is None:
            if (field.dtype != np.float32 and field.role != "labels") or self.classes:
                raise InputError(
                    "it blends labels that are one class a row, or floats; y is neither"
                )
            return None
        if self.classes and self.classes <= summary.largest:
            raise InputError(f'"classes" is {self.classes}, but y goes up to {summary.largest}')
        return self.classes or summary.largest + 1


def _check_not_blended(labels: int, rows: int) -> None:
    if labels != rows:
        raise InputError(
            "an earlier transform has blended the classes already", hint="keep one mixup"
        )

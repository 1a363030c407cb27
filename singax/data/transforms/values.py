"""Transforms of the values: scaling and centring. Channels are the last axis."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Self

import jax
import numpy as np
import pydantic

from singax.base.errors import InputError
from singax.base.options import Positive
from singax.data.transforms.base import Transform, TransformContext, register_transform


def _listed(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


_ONE_OR_MORE = pydantic.BeforeValidator(_listed, json_schema_input_type=float | list[float])


def _per_channel(values: Any, x: jax.Array, option: str) -> np.ndarray:
    channels = x.shape[-1] if x.ndim > 1 else 1
    if len(values) not in (1, channels):
        raise InputError(f'"{option}" has {len(values)} numbers, but there are {channels} channels')
    return np.asarray(values, np.float32)


def _moments(batches: Iterable[np.ndarray], *, whole_rows: bool) -> tuple[np.ndarray, np.ndarray]:
    """The mean and deviation of each channel, or of each element of a row."""
    count, origin, total, squares = 0, np.zeros(()), np.zeros(()), np.zeros(())
    for batch in batches:
        flat = whole_rows or batch.ndim == 1
        values = batch.reshape(len(batch), -1) if flat else batch.reshape(-1, batch.shape[-1])
        # Sums about a typical value do not cancel when the mean dwarfs the deviation.
        origin = origin if count else values[0].astype(np.float64)
        offsets = values - origin
        count += len(values)
        total = total + np.einsum("ij->j", offsets)
        squares = squares + np.einsum("ij,ij->j", offsets, offsets)
    return origin + total / count, np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))


@register_transform("scale")
class Scale(Transform):
    """``x * factor + offset``."""

    factor: float
    """What to multiply by."""
    offset: float = 0.0
    """What to add after that."""

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        return x * self.factor + self.offset


@register_transform("mean")
class Mean(Transform):
    """Subtract a mean: that of each channel over the training rows, unless told otherwise."""

    value: Annotated[tuple[float, ...], _ONE_OR_MORE] | None = None
    """Subtract this number, or one for each channel."""
    image: bool = False
    """Subtract the training rows' mean image, as Caffe does with a mean file."""

    @pydantic.model_validator(mode="after")
    def _one_mean(self) -> Self:
        if self.image and self.value is not None:
            raise ValueError('give "value" or "image", not both')
        return self

    def fit(self, batches: Iterable[np.ndarray]) -> Mapping[str, np.ndarray]:
        return {"mean": _moments(batches, whole_rows=self.image)[0]} if self.value is None else {}

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        if self.image:
            return x - context.statistics["mean"].reshape(x.shape[1:])
        return x - _per_channel(context.statistics.get("mean", self.value), x, "value")


@register_transform("normalise")
class Normalise(Transform):
    """``(x - mean) / std`` for each channel. What is not given is fitted on the training rows."""

    mean: Annotated[tuple[float, ...], _ONE_OR_MORE] | None = None
    """One number, or one for each channel."""
    std: Annotated[tuple[Positive, ...], _ONE_OR_MORE] | None = None
    """Likewise."""

    def fit(self, batches: Iterable[np.ndarray]) -> Mapping[str, np.ndarray]:
        if self.mean is not None and self.std is not None:
            return {}
        mean, std = _moments(batches, whole_rows=False)
        return {"mean": mean, "std": np.where(std > 0, std, 1)}

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        mean = context.statistics["mean"] if self.mean is None else self.mean
        std = context.statistics["std"] if self.std is None else self.std
        return (x - _per_channel(mean, x, "mean")) / _per_channel(std, x, "std")

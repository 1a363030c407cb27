"""Transforms that scale, centre and standardise values. Channels are the last axis."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Self

import jax
import numpy as np
import pydantic

from singax.base.errors import InputError
from singax.base.options import Location, Positive
from singax.data.encodings.channels_first import centre_crop
from singax.data.readers.mean_files import read_mean, read_singa_statistics
from singax.data.rows import file_position
from singax.data.transforms.base import Transform, TransformContext, image_size, register_transform


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


_ONE_OR_MORE = pydantic.BeforeValidator(_as_list, json_schema_input_type=float | list[float])


def _per_channel(values: Any, x: jax.Array, option: str) -> np.ndarray:
    channels = x.shape[-1] if x.ndim > 1 else 1
    if len(values) not in (1, channels):
        raise InputError(f'"{option}" has {len(values)} numbers, but there are {channels} channels')
    return np.asarray(values, np.float32)


def _moments(batches: Iterable[np.ndarray], *, whole_rows: bool) -> tuple[np.ndarray, np.ndarray]:
    """The mean and standard deviation of each channel, or of each element if ``whole_rows``."""
    count, shift, total, squares = 0, np.zeros(()), np.zeros(()), np.zeros(())
    for batch in batches:
        flat = whole_rows or batch.ndim == 1
        values = batch.reshape(len(batch), -1) if flat else batch.reshape(-1, batch.shape[-1])
        # Sums about a typical value do not cancel when the mean dwarfs the deviation.
        shift = shift if count else values[0].astype(np.float64)
        offsets = values - shift
        count += len(values)
        total = total + np.einsum("ij->j", offsets)
        squares = squares + np.einsum("ij,ij->j", offsets, offsets)
    return shift + total / count, np.sqrt(np.maximum(squares / count - (total / count) ** 2, 0))


@register_transform("scale")
class Scale(Transform):
    """Scale and shift every value: ``x * factor + offset``."""

    factor: float
    """The number to multiply by."""
    offset: float = 0.0
    """The number to add after multiplying."""

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        return x * self.factor + self.offset


@register_transform("mean")
class Mean(Transform):
    """Subtract a mean: by default, each channel's mean over the training rows."""

    value: Annotated[tuple[float, ...], _ONE_OR_MORE] | None = None
    """Subtract this number, or one for each channel."""
    image: bool = False
    """Subtract the training rows' mean image."""
    path: Location | None = None
    """Subtract the mean image, [channels, height, width], in this ``.binaryproto`` or ``.npy``
    file. One that is larger than the rows is centre-cropped.
    """

    @pydantic.model_validator(mode="after")
    def _one_mean(self) -> Self:
        if sum([self.image, self.value is not None, self.path is not None]) > 1:
            raise ValueError('give only one of "value", "image" and "path"')
        return self

    def fit(self, batches: Iterable[np.ndarray]) -> Mapping[str, np.ndarray]:
        if self.path:
            return {"mean": _mean_for_rows(self.path, next(iter(batches)).shape[1:])}
        return {"mean": _moments(batches, whole_rows=self.image)[0]} if self.value is None else {}

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        mean = np.asarray(context.statistics.get("mean", self.value))
        if self.image or (self.path and mean.size == math.prod(x.shape[1:])):
            return x - mean.reshape(x.shape[1:])
        return x - _per_channel(mean, x, "value")


def _mean_for_rows(path: Path, row: tuple[int, ...]) -> np.ndarray:
    """Read a mean file, and crop and transpose it to suit channels-last rows of shape ``row``."""
    mean = read_mean(path)
    if len(row) != 3 and mean.size == math.prod(row):
        return mean
    if len(row) == 3 and mean.shape == (row[2], 1, 1):
        return mean
    if len(row) != 3 or len(mean) != row[2] or np.less(mean.shape[1:], row[:2]).any():
        wanted = [row[2], *row[:2]] if len(row) == 3 else list(row)
        channels = ", ".join(f"{value:.5g}" for value in mean.mean(axis=(1, 2))[:4])
        raise InputError(
            f"the mean image is {list(mean.shape)}, and the rows are {wanted}",
            file_position(path),
            hint=f"its mean for each channel, which suits any size, is {channels}",
        )
    return centre_crop(mean, row[:2]).transpose(1, 2, 0)


@register_transform("normalise")
class Normalise(Transform):
    """Standardise each channel: ``(x - mean) / std``. Both default to the training rows'."""

    mean: Annotated[tuple[float, ...], _ONE_OR_MORE] | None = None
    """The mean to subtract: one number, or one for each channel."""
    std: Annotated[tuple[Positive, ...], _ONE_OR_MORE] | None = None
    """The standard deviation to divide by: one number, or one for each channel."""

    def fit(self, batches: Iterable[np.ndarray]) -> Mapping[str, np.ndarray]:
        if self.mean is not None and self.std is not None:
            return {}
        mean, std = _moments(batches, whole_rows=False)
        return {"mean": mean, "std": np.where(std > 0, std, 1)}

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        mean = context.statistics["mean"] if self.mean is None else self.mean
        std = context.statistics["std"] if self.std is None else self.std
        return (x - _per_channel(mean, x, "mean")) / _per_channel(std, x, "std")


@register_transform("grey_to_rgb")
class GreyToRgb(Transform):
    """Repeat the one channel of grey images three times. Colour images pass unchanged."""

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        x = x[..., None] if x.ndim == 3 else x
        image_size(x)
        return x.repeat(3, -1) if x.shape[-1] == 1 else x


@register_transform("singa_normalise")
class SingaNormalise(Transform):
    """Standardise each value, ``(x - mean) / std``, with SINGA's mean and deviation files."""

    mean: Location | None = None
    """The file of means, channels first: a key-value file, a single record, a Caffe blob or a line
    of numbers.
    """
    std: Location | None = None
    """The file of standard deviations, in any of the formats of ``mean``."""
    separator: Annotated[str, pydantic.Field(min_length=1)] = ","
    """The characters that separate the numbers of a line."""

    @pydantic.model_validator(mode="after")
    def _does_something(self) -> Self:
        if not (self.mean or self.std):
            raise ValueError('give "mean", "std" or both')
        return self

    def fit(self, batches: Iterable[np.ndarray]) -> Mapping[str, np.ndarray]:
        row, found = next(iter(batches)).shape[1:], {}
        for name, path in (("mean", self.mean), ("std", self.std)):
            if path is None:
                continue
            values, at = read_singa_statistics(path, self.separator), file_position(path)
            if len(values) != math.prod(row):
                cause = f"the file has {len(values)} numbers, and a row has {math.prod(row)}"
                raise InputError(cause, at, hint="is it cut off, or made from other images?")
            if not np.isfinite(values).all() or (name == "std" and not values.all()):
                wanted = "finite and not 0" if name == "std" else "finite"
                raise InputError(f"the {name} should be {wanted}", at)
            found[name] = values.reshape(row[2], -1).T if len(row) == 3 else values
        return found

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        stored = {name: np.reshape(v, x.shape[1:]) for name, v in context.statistics.items()}
        return (x - stored.get("mean", 0)) / stored.get("std", 1)


SCALING = (Scale, Mean, Normalise, SingaNormalise)


def as_mean_and_std(
    transforms: Sequence[Transform], statistics: Sequence[Mapping[str, Any]] = (), field: str = "x"
) -> tuple[np.ndarray, np.ndarray] | None:
    """The one ``(x - mean) / std`` by channel that some transforms' scaling of a field amounts to.

    None if there is none, as with a mean image, or if it needs ``statistics`` that are not given.
    """
    mean, std = np.zeros(1), np.ones(1)
    for transform, fitted in zip(transforms, statistics or [{}] * len(transforms), strict=True):
        if not isinstance(transform, SCALING) or field not in (transform.fields or [field]):
            continue
        shift: tuple[float, ...] | None = None
        divisor: tuple[float, ...] | None = None
        if isinstance(transform, Scale) and transform.factor > 0:
            shift, divisor = (-transform.offset / transform.factor,), (1 / transform.factor,)
        elif isinstance(transform, Mean) and not (transform.image or transform.path):
            shift, divisor = transform.value or fitted.get("mean"), (1,)
        elif isinstance(transform, Normalise):
            shift, divisor = (
                transform.mean or fitted.get("mean"),
                transform.std or fitted.get("std"),
            )
        if not (shift and divisor) or {len(shift), len(divisor)} - {1, 3}:
            return None
        mean, std = mean + std * shift, std * divisor
    return mean, std

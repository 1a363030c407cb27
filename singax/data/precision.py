"""Noticing values that a narrower float type would merge, and centring arrays so that it does not."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from singax.data.columns import sample_rows
from singax.data.encodings.base import Encoding, Numbers
from singax.data.rows import Rows
from singax.data.schema import Schema
from singax.data.transforms.base import Transform
from singax.data.transforms.normalization import Mean, Normalise

_WORTH_AN_OFFSET = 1e-4


def by_channel(values: np.ndarray) -> np.ndarray:
    """Reshape rows to float64 ``[values, channels]``. The channels are a row's last axis."""
    return values.reshape(-1, values.shape[-1] if values.ndim > 1 else 1).astype(np.float64)


def is_wide(values: np.ndarray) -> bool:
    """Whether an array holds numbers of a type that has more digits than float32."""
    return values.dtype.kind in "iuf" and not np.can_cast(values.dtype, np.float32)


def rounding_error(values: np.ndarray, dtype: Any) -> np.ndarray:
    """Each channel's largest error from a cast to ``dtype``, in standard deviations.

    It is 0 for a constant channel, which has no differences to lose.

    >>> rounding_error(np.array([[1.0, 2**24 + 1], [3.0, 2**24 - 1]]), np.float32).tolist()
    [0.0, 1.0]
    """
    values = by_channel(values)
    with np.errstate(all="ignore"):
        error = np.abs(values.astype(dtype).astype(np.float64) - values).max(axis=0)
        return np.where(np.ptp(values, axis=0) > 0, error / values.std(axis=0), 0)


def with_offsets(
    encodings: Mapping[str, Encoding], rows: Rows, transforms: Sequence[Transform]
) -> dict[str, Encoding]:
    """Give an offset to each array that float32 is too coarse for, if a transform centres it.

    That transform runs in float32, after the differences are lost. Its mean is fitted on the
    encoded rows, so the offset changes nothing but the rounding.
    """
    result, transformed = dict(encodings), set[str]()
    for transform in transforms:
        names = transform.targets(Schema.model_validate({"encodings": encodings}))
        arrays = {n: e for n in names if isinstance(e := encodings[n], Numbers)}
        alike = len(arrays) == len(names) and len({e.shape[-1:] for e in arrays.values()}) == 1
        if alike and _fits_a_mean(transform) and transformed.isdisjoint(names):
            offset = _offset(rows.columns[names[0]][sample_rows(len(rows))])
            if any(offset):
                for name, encoding in arrays.items():
                    result[name] = Numbers(shape=encoding.shape, dtype="float32", offset=offset)
        transformed.update(names)
    return result


def rounded_means(schema: Schema, name: str, transforms: Sequence[Transform]) -> np.ndarray:
    """The means of an array's channels that need an offset, if its stored encoding predates them."""
    encoding = schema.encodings[name]
    if not isinstance(encoding, Numbers) or "offset" in encoding.model_fields_set:
        return np.zeros(0)
    fitted = zip(transforms, schema.statistics, strict=False)
    first = next((found for transform, found in fitted if name in transform.targets(schema)), {})
    means = np.abs(first.get("mean", ()))
    steps = np.spacing(np.float32(means)) / first.get("std", 1)
    return means[(means > 2**24) & (steps > _WORTH_AN_OFFSET)]


def _fits_a_mean(transform: Transform) -> bool:
    if isinstance(transform, Mean):
        return transform.value is None and transform.path is None
    return isinstance(transform, Normalise) and transform.mean is None


def _offset(sample: Any) -> tuple[float, ...]:
    """A typical value of each channel that float32 is too coarse for, and 0 for the others."""
    sample = np.asarray(sample)
    if not is_wide(sample):
        return ()
    coarse = rounding_error(sample, np.float32) > _WORTH_AN_OFFSET
    return tuple(np.where(coarse, np.median(by_channel(sample), axis=0), 0).tolist())

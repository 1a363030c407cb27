"""Baselines that ignore the input: always predict the majority class, or the mean."""

import math
from collections import Counter
from typing import Literal

import numpy as np

from singax.data.dataset import Dataset
from singax.data.encodings.channels_first import ChannelsFirst
from singax.data.schema import Schema, Summary

_INPUTS = ("x", "x2")
_MAX_TARGET_SIZE = 4096
_MAX_CLASS_NUMBER = 1 << 20


def summarise(train: Dataset) -> dict[str, Summary]:
    """Compute the mean and the majority class of each field that could be a target."""
    return {
        name: _summary(train, name)
        for name, encoding in train.encodings.items()
        if name not in _INPUTS
        and not isinstance(encoding, ChannelsFirst)
        and math.prod(encoding.shape) <= _MAX_TARGET_SIZE
    }


def _summary(train: Dataset, name: str) -> Summary:
    total = np.zeros(train.encodings[name].shape)
    counts: Counter[int] | None = Counter()
    for _, values in train.chunks(name):
        total += values.sum(axis=0, dtype=np.float64)
        if (
            counts is not None
            and ((values == np.rint(values)) & (values < _MAX_CLASS_NUMBER)).all()
        ):
            # Negative labels mark what a loss ignores.
            labels, times = np.unique(values[values >= 0].astype(np.int64), return_counts=True)
            counts.update(dict(zip(labels.tolist(), times.tolist(), strict=True)))
        else:
            counts = None
    mean = tuple(np.ravel(total / len(train)).tolist())
    if not counts:
        return Summary(mean=mean)
    return Summary(
        mean=mean, majority=max(sorted(counts), key=counts.__getitem__), largest=max(counts)
    )


def baseline(
    dataset: Dataset,
    schema: Schema,
    field: str,
    kind: Literal["probabilities", "values"],
    *,
    ignore: int | None = None,
) -> dict[str, float]:
    """Score the constant prediction that best fits ``field`` in the training rows.

    Args:
        kind: ``"probabilities"`` to predict the majority class, ``"values"`` to predict the mean.
        ignore: A label that does not count towards the accuracy.

    Returns:
        ``accuracy``, or ``mse`` and ``mae`` in the units that the net sees. Empty if the field
        has no majority class or mean.
    """
    summary = schema.summaries.get(field)
    if summary is None or (kind == "probabilities" and summary.majority is None):
        return {}
    sums: Counter[str] = Counter()
    count = 0
    for _, values in dataset.chunks(field):
        if kind == "probabilities":
            values = values if ignore is None else values[values != ignore]
            sums.update(accuracy=np.sum(values == summary.majority))
        else:
            errors = values.reshape(len(values), -1) - np.array(summary.mean)
            sums.update(mse=np.square(errors).sum(), mae=np.abs(errors).sum())
        count += values.size
    return {name: float(total) / max(count, 1) for name, total in sums.items()}

"""Baselines that ignore the input: always predict the majority class, or the mean."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Literal

import numpy as np

from singax.data.dataset import Dataset
from singax.data.encodings.channels_first import ChannelsFirst
from singax.data.encodings.features import standard_deviations
from singax.data.encodings.ids import PaddedIds
from singax.data.kinds.fields import TableField
from singax.data.schema import Schema, Summary
from singax.data.text.token_ids import TokenIds
from singax.data.transforms.base import Transform
from singax.data.transforms.pipeline import apply_transforms
from singax.layers.label_units import in_units

_INPUTS = ("x", "x2")
_MAX_TARGET_SIZE = 4096
_MAX_CLASS_NUMBER = 1 << 20


def summarise(train: Dataset) -> dict[str, Summary]:
    """Compute the mean and the majority class of each field that could be a target."""
    return {
        name: _summary(train, name)
        for name, encoding in train.encodings.items()
        if name not in _INPUTS
        and not isinstance(encoding, ChannelsFirst | TokenIds | PaddedIds | TableField)
        and math.prod(encoding.shape) <= _MAX_TARGET_SIZE
    } | {
        name: _token_summary(train, name)
        for name, encoding in train.encodings.items()
        if isinstance(encoding, TokenIds | PaddedIds) and encoding.part in ("next", "labels")
    }


def _token_summary(train: Dataset, name: str) -> Summary:
    counts: Counter[int] = Counter()
    for _, values in train.chunks(name):
        tokens, times = np.unique(values[values >= 0], return_counts=True)
        counts.update(dict(zip(tokens.tolist(), times.tolist(), strict=True)))
    majority = max(sorted(counts), key=counts.__getitem__, default=None)
    return Summary(mean=(), majority=majority, largest=max(counts, default=None))


def _summary(train: Dataset, name: str) -> Summary:
    total = np.zeros(train.encodings[name].shape)
    ones, known, one_hot = np.zeros_like(total), np.zeros_like(total), True
    counts: Counter[int] | None = Counter()
    vector = total.ndim == 1 and total.size > 1
    for _, values in train.chunks(name):
        total += values.sum(axis=0, dtype=np.float64)
        if vector := vector and values.max() <= 1:
            ones += (values == 1).sum(0)
            known += (values >= 0).sum(0)
            one_hot = one_hot and values.min() >= 0 and bool((values.sum(1) == 1).all())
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
        mean=mean,
        majority=max(sorted(counts), key=counts.__getitem__),
        largest=max(counts),
        one_hot=bool(one_hot) if vector else None,
        positives=tuple((ones / np.maximum(known, 1)).tolist()) if vector else None,
    )


def baseline(
    dataset: Dataset,
    schema: Schema,
    field: str,
    kind: Literal["probabilities", "labels", "values"],
    *,
    ignore: int | None = None,
    transforms: Sequence[Transform] | None = None,
) -> dict[str, float]:
    """Score the constant prediction that best fits ``field`` in the training rows.

    Args:
        kind: ``"probabilities"`` to predict the majority class, ``"labels"`` to predict each of
            several labels' majority, or ``"values"`` to predict the mean.
        ignore: A label that does not count towards the accuracy.
        transforms: The job's transforms, to score the field as the net sees it, such as cropped.

    Returns:
        ``accuracy``, or ``mse`` and ``mae`` in the units that the net sees and, if the field
        is standardised, in its own. Empty if the field has no majority class or mean.
    """
    summary = schema.summaries.get(field)
    if summary is None or (kind != "values" and summary.majority is None):
        return {}

    def transformed(values: np.ndarray) -> np.ndarray:
        if transforms is None or field not in schema.transformed:
            return values
        batch = {field: values}
        return np.asarray(
            apply_transforms(transforms, schema, batch, key=None, rows=None, training=False)[field]
        )

    chunks = (transformed(values) for _, values in dataset.chunks(field))
    if isinstance(schema.encodings[field], TokenIds):
        hits = [values[(values >= 0) & (values != ignore)] == summary.majority for values in chunks]
        return _accuracy(hits) if kind == "probabilities" else {}
    shape = schema.raw[field].shape
    mean = np.reshape(summary.mean, (1, *shape))
    if kind == "values":
        scales = standard_deviations(schema.encoding(field))
        return _errors_of_mean(chunks, transformed(mean).ravel(), scales)
    if kind == "labels":
        shares = transformed(np.reshape(summary.positives or summary.mean, (1, *shape)))
        usual = shares.reshape(-1, shares.shape[-1]).mean(0) > 0.5
        right = [_all_labels_are(usual, values, ignore) for values in chunks]
    elif axis := _one_hot_axis(summary, mean):
        best = np.moveaxis(mean, axis, 0).reshape(mean.shape[axis], -1).sum(1).argmax()
        right = [_counted(values.argmax(axis), ignore) == best for values in chunks]
    else:
        right = [_counted(values, ignore) == summary.majority for values in chunks]
    return _accuracy(right)


def _accuracy(right: list[np.ndarray]) -> dict[str, float]:
    return {"accuracy": sum(int(each.sum()) for each in right) / max(sum(map(len, right)), 1)}


def _one_hot_axis(summary: Summary, mean: np.ndarray) -> int | None:
    """The axis of a batch on which its classes lie, if they are one-hot: the last or the second."""
    if mean.ndim < 3:
        return 1 if summary.is_one_hot else None
    sum_to_one = (a for a in (-1, 1) if mean.shape[a] > 1 and np.allclose(mean.sum(a), 1))
    return next(sum_to_one, None) if summary.largest == 1 else None


def _counted(classes: np.ndarray, ignore: int | None) -> np.ndarray:
    return classes.ravel() if ignore is None else np.asarray(classes[classes != ignore])


def _all_labels_are(usual: np.ndarray, values: np.ndarray, ignore: int | None) -> np.ndarray:
    """For each example with a label that counts, whether all such labels are the usual ones."""
    counted = np.ones(values.shape, bool) if ignore is None else values != ignore
    right = ((values > 0.5) == usual) | ~counted
    return np.asarray(right.all(-1)[counted.any(-1)])


def _errors_of_mean(
    chunks: Iterator[np.ndarray], mean: np.ndarray, scales: dict[str, float]
) -> dict[str, float]:
    totals, rows = np.zeros((2, len(mean))), 0
    for values in chunks:
        errors = values.reshape(len(values), -1) - mean
        totals += np.square(errors).sum(0), np.abs(errors).sum(0)
        rows += len(values)
    squared, absolute = totals / max(rows, 1)
    results = {"mse": float(squared.mean()), "mae": float(absolute.mean())}
    if scales:
        results |= in_units("mse", squared, scales, 2) | in_units("mae", absolute, scales, 1)
    return results

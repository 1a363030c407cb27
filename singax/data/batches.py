"""Batches for training and for evaluation."""

import itertools
from collections.abc import Collection, Iterator

import numpy as np

from singax.base.errors import InputError
from singax.data.dataset import Dataset
from singax.data.order import shuffled

Batch = dict[str, np.ndarray]


def train_batches(
    dataset: Dataset,
    names: Collection[str],
    *,
    batch_size: int,
    seed: int,
    shuffle: bool,
    start: int = 0,
    continuous: bool = False,
) -> Iterator[Batch]:
    """Endless batches from number ``start`` on. Batch k depends on ``seed`` and k alone.

    An epoch has ``len(dataset) // batch_size`` batches. With ``continuous`` the rows are cut into
    ``batch_size`` stretches, and row i of each batch is the next of stretch i; ``shuffle`` then
    has no part to play.
    """
    if len(dataset) < batch_size:
        raise InputError(
            f"the batch size is {batch_size}, but there are only {len(dataset)} training rows",
            dataset.rows.origin,
            hint="lower train.batch_size",
        )
    per_epoch = len(dataset) // batch_size
    # One NumPy call for many batches keeps this thread from contending for the interpreter.
    at_once = max(dataset.chunk_rows(names) // batch_size, 1)

    def batches() -> Iterator[Batch]:
        for epoch in itertools.count(start // per_epoch):
            for first in range(max(start - epoch * per_epoch, 0), per_epoch, at_once):
                steps = np.arange(first, min(first + at_once, per_epoch))
                rows = _layout(steps, batch_size, per_epoch, continuous).ravel()
                if shuffle and not continuous:
                    rows = shuffled(rows, len(dataset), seed, "epoch", epoch)
                chunk = dataset.take(rows, names)
                for at in range(0, len(rows), batch_size):
                    yield {name: values[at : at + batch_size] for name, values in chunk.items()}

    return batches()


def eval_batches(
    dataset: Dataset,
    names: Collection[str],
    *,
    batch_size: int,
    limit: int | None = None,
) -> Iterator[tuple[Batch, np.ndarray]]:
    """Every row once, in batches of one size, with float32 row weights.

    Copies of the last row fill what is left over, at weight 0. A ``limit`` on the batches takes
    rows from all over the set, which may be sorted by class.
    """
    count = len(dataset) if limit is None else min(len(dataset), limit * batch_size)
    for first in range(0, count, batch_size):
        places = first + np.arange(batch_size)
        rows = np.minimum(places, count - 1) * len(dataset) // count
        yield dataset.take(rows, names), (places < count).astype(np.float32)


def _layout(steps: np.ndarray, batch_size: int, count: int, continuous: bool) -> np.ndarray:
    """The ``[steps, batch_size]`` rows of some of ``count`` batches."""
    places = np.arange(batch_size)
    return steps[:, None] + places * count if continuous else steps[:, None] * batch_size + places

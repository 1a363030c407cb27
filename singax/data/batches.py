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
    wrap_around: bool = False,
    places: np.ndarray | None = None,
) -> Iterator[Batch]:
    """Endless batches from number ``start`` on, of the rows that `train_rows` gives.

    With ``places``, only the rows at those places of each batch are read.
    """
    if len(dataset) < batch_size and (continuous or not wrap_around):
        raise InputError(
            f"the batch size is {batch_size}, but there are only {len(dataset)} training rows",
            dataset.rows.origin,
            hint="lower train.batch_size",
        )
    own = np.arange(batch_size) if places is None else places
    # One NumPy call for many batches keeps this thread from contending for the interpreter.
    at_once = max(min(dataset.chunk_rows(names), len(dataset)) // batch_size, 1)

    def batches() -> Iterator[Batch]:
        for first in itertools.count(start, at_once):
            rows = train_rows(
                first + np.arange(at_once),
                len(dataset),
                batch_size=batch_size,
                seed=seed,
                shuffle=shuffle,
                continuous=continuous,
                wrap_around=wrap_around,
            )[:, own]
            chunk = dataset.take(rows.ravel(), names)
            for at in range(0, rows.size, len(own)):
                yield {name: values[at : at + len(own)] for name, values in chunk.items()}

    return batches()


def train_rows(
    number: int | np.ndarray,
    count: int,
    *,
    batch_size: int,
    seed: int,
    shuffle: bool,
    continuous: bool = False,
    wrap_around: bool = False,
) -> np.ndarray:
    """Which of ``count`` rows are in the batch, or each of the batches, of this number.

    An epoch has ``count // batch_size`` batches, unless they ``wrap_around`` its end into the next.
    With ``continuous`` the rows are cut into ``batch_size`` stretches, and row i of each batch is
    the next of stretch i; ``shuffle`` then has no part to play.
    """
    numbers, places = np.asarray(number, np.int64)[..., None], np.arange(batch_size)
    if continuous:
        return numbers % (count // batch_size) + places * (count // batch_size)
    used = count if wrap_around else count - count % batch_size
    epochs, rows = np.divmod(numbers * batch_size + places, used)
    for epoch in range(epochs.min(), epochs.max() + 1) if shuffle else ():
        rows[epochs == epoch] = shuffled(rows[epochs == epoch], count, seed, "epoch", epoch)
    return rows


def eval_batches(
    dataset: Dataset,
    names: Collection[str],
    *,
    batch_size: int,
    rows: int | None = None,
    places: np.ndarray | None = None,
) -> Iterator[tuple[Batch, np.ndarray]]:
    """Every row once, in batches of one size, with float32 row weights.

    Copies of the last row fill what is left over, at weight 0. Fewer ``rows`` than all are
    taken from all over the set, which may be sorted by class. ``places`` is as in `train_batches`.
    """
    count = len(dataset) if rows is None else rows
    for first in range(0, count, batch_size):
        wanted = first + (np.arange(batch_size) if places is None else places)
        taken = np.minimum(wanted, count - 1) * len(dataset) // count
        yield dataset.take(taken, names), (wanted < count).astype(np.float32)

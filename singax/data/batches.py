"""Drawing training and evaluation batches from a dataset, and prefetching them on a thread."""

import functools
import itertools
import threading
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import Generic, TypeVar

import numpy as np

from singax.base.errors import InputError
from singax.data.buckets import Buckets
from singax.data.dataset import Dataset
from singax.data.shuffle import shuffled

Batch = dict[str, np.ndarray]
T = TypeVar("T")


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
    buckets: Buckets | None = None,
) -> Iterator[Batch]:
    """Iterate endlessly over training batches, each a dict of NumPy arrays by field.

    A batch depends only on its number and the seed, so a resumed run sees the same batches.

    Args:
        names: The fields to read.
        shuffle: Take the rows in a new order in every epoch.
        start: The number of the first batch.
        continuous: Make row i of each batch follow row i of the one before, for a recurrent
            state that is carried between batches. The rows are then not shuffled.
        wrap_around: Fill an epoch's last batch from the next epoch, instead of dropping it.
        places: Read only these indices of each batch, such as one process's share.
        buckets: When shuffling, fill each batch with rows of the same bucket, as far as possible.
    """
    if len(dataset) < batch_size and (continuous or not wrap_around):
        raise InputError(
            f"the batch size is {batch_size}, but there are only {len(dataset)} training rows",
            dataset.rows.origin,
            hint="lower train.batch_size",
        )
    own = np.arange(batch_size) if places is None else places
    # One NumPy call for many batches keeps this thread from contending for the GIL.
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
                buckets=buckets,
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
    buckets: Buckets | None = None,
) -> np.ndarray:
    """Compute which rows of a dataset of ``count`` rows make up training batch ``number``.

    An epoch has ``count // batch_size`` batches, unless ``wrap_around`` joins its end to the next
    epoch. With ``continuous``, the rows are cut into ``batch_size`` segments, row i of each batch
    is the next row of segment i, and ``shuffle`` is ignored. With ``buckets``, the rows of each
    shuffled epoch are regrouped by length.

    Returns:
        Row numbers: ``[batch_size]``, or ``[n, batch_size]`` for an array of n batch numbers.
    """
    numbers, places = np.asarray(number, np.int64)[..., None], np.arange(batch_size)
    if continuous:
        return numbers % (count // batch_size) + places * (count // batch_size)
    if shuffle and buckets and len(buckets.lengths) > 1:
        grouped = functools.partial(_grouped_epoch, buckets, batch_size, seed, wrap_around)
        wanted = (divmod(n, max(count // batch_size, 1)) for n in numbers.ravel().tolist())
        return np.reshape([grouped(epoch)[n] for epoch, n in wanted], (*np.shape(number), -1))
    used = count if wrap_around else count - count % batch_size
    epochs, rows = np.divmod(numbers * batch_size + places, used)
    if shuffle:
        for epoch in range(epochs.min(), epochs.max() + 1):
            rows[epochs == epoch] = shuffled(rows[epochs == epoch], count, seed, "epoch", epoch)
    return rows


@functools.lru_cache(maxsize=2)
def _grouped_epoch(
    buckets: Buckets, batch_size: int, seed: int, wrap_around: bool, epoch: int
) -> np.ndarray:
    """The rows of one epoch's shuffled batches, regrouped by bucket: ``[batches, batch_size]``.

    Only the bucket decides, so the rows within it stay in random order. So do the batches.
    """
    count = len(buckets.row_lengths)
    steps = np.arange(max(count // batch_size, 1))
    rows = train_rows(
        epoch * len(steps) + steps,
        count,
        batch_size=batch_size,
        seed=seed,
        shuffle=True,
        wrap_around=wrap_around,
    ).ravel()
    batches = rows[np.argsort(buckets.of_rows(rows), kind="stable")].reshape(-1, batch_size)
    return batches[shuffled(steps, len(steps), seed, "batches", epoch)]


def eval_batches(
    dataset: Dataset,
    names: Collection[str],
    *,
    batch_size: int,
    rows: int | None = None,
    places: np.ndarray | None = None,
) -> Iterator[tuple[Batch, np.ndarray]]:
    """Iterate once over a dataset, yielding equal-sized batches and their float32 row weights.

    The last batch is padded with copies of the last row, whose weight is 0.

    Args:
        names: The fields to read.
        rows: Use only this many rows. They are spread evenly, since the set may be sorted by class.
        places: Read only these indices of each batch, such as one process's share.
    """
    count = len(dataset) if rows is None else rows
    for first in range(0, count, batch_size):
        wanted = first + (np.arange(batch_size) if places is None else places)
        yield eval_batch(dataset, names, wanted, count), (wanted < count).astype(np.float32)


def eval_batch(dataset: Dataset, names: Collection[str], wanted: np.ndarray, count: int) -> Batch:
    """Read the ``wanted`` ones of ``count`` evenly spread rows. Any past the end repeat the last."""
    return dataset.take(np.minimum(wanted, count - 1) * len(dataset) // count, names)


class _Buffer(Generic[T]):
    """A bounded queue whose producer, once it is full, sleeps until it is half empty.

    Each wake-up takes the GIL from the training loop, and `queue.Queue` would wake it for every
    item.
    """

    def __init__(self, depth: int) -> None:
        self.depth = depth
        self.items: deque[T] = deque()
        self.changed = threading.Condition()
        self.closed = False
        self.error: BaseException | None = None

    def fill(self, items: Iterable[T]) -> None:
        try:
            for item in items:
                with self.changed:
                    self.items.append(item)
                    self.changed.notify()
                    if len(self.items) >= self.depth:
                        self.changed.wait_for(lambda: self.closed or self._low())
                    if self.closed:
                        return
        except BaseException as error:
            self.error = error
        finally:
            self.close()

    def drain(self) -> Iterator[T]:
        while True:
            with self.changed:
                self.changed.wait_for(lambda: self.items or self.closed)
                if not self.items:
                    break
                item = self.items.popleft()
                if self._low():
                    self.changed.notify()
            yield item
        if self.error:
            raise self.error

    def close(self) -> None:
        with self.changed:
            self.closed = True
            self.changed.notify_all()

    def _low(self) -> bool:
        return len(self.items) <= self.depth // 2


@contextmanager
def prefetch(items: Iterable[T], depth: int = 16) -> Iterator[Iterator[T]]:
    """Compute up to ``depth`` items of an iterable ahead, on a background thread.

    The context gives an iterator over the items. If the iterable raises, the iterator raises the
    same exception after the items that came before it.
    """
    buffer: _Buffer[T] = _Buffer(depth)
    thread = threading.Thread(target=buffer.fill, args=(items,), name="singax-data", daemon=True)
    thread.start()
    try:
        yield buffer.drain()
    finally:
        buffer.close()
        thread.join()

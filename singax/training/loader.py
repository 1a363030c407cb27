"""The training data loader: which rows make up each batch, and how they reach the devices."""

import functools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from singax.data import Dataset, prefetch, train_batches
from singax.data.batches import train_rows
from singax.data.buckets import cut_batch
from singax.data.dataset import SlidingWindows
from singax.data.encodings.base import Numbers
from singax.data.rows import Rows
from singax.layers.layer import Arrays, Spec
from singax.prepare import PreparedJob
from singax.sharding import Placement
from singax.sharding.mesh import memory_bytes

_ROW = "row"
"""The only field of a batch whose data is already on the device: the rows' numbers."""
_START = "start"
"""Takes the place of `_ROW` for random windows: the number of each one's first token."""
_LENGTHS = "lengths/"
"""Beside `_ROW`, the prefix of an array whose shape tells the step where to cut a padded field."""
_PREFETCH_BYTES = 2**26
_MOST_BYTES_ON_DEVICE = 2**33


class Loader:
    """Supplies a job's training batches. A batch depends only on the seed and its step's number.

    Attributes:
        dataset: The rows that batches are drawn from: the training set, or its random windows.
        fields: The data fields that training reads.
        data_on_device: Whether the whole training set is kept on the device, as `device_data`.
            Batches then hold only row numbers, which `gather_batch` looks up inside the step.
    """

    def __init__(self, prepared: PreparedJob) -> None:
        train = prepared.job.train
        self._stored, self._placement = prepared.data.train, prepared.placement
        self._slides = self._stored.rows.random_windows
        self.dataset = SlidingWindows(self._stored) if self._slides else self._stored
        self._raw, self._batch_size = prepared.data.schema.raw, train.batch_size
        self._order: dict[str, Any] = {
            "batch_size": train.batch_size,
            "seed": train.seed,
            "shuffle": train.shuffles,
            "continuous": train.algorithm.continuous,
            "wrap_around": train.wrap_around,
            "buckets": prepared.buckets,
        }
        self._net, self._buckets = prepared.net, prepared.buckets
        self.fields = train.algorithm.fields(prepared.net)
        self._row_bytes = sum(4 * math.prod(self._raw[name].shape) for name in self.fields) or 1
        wanted = train.data_on_device
        self.data_on_device = self._suits_device() if wanted == "auto" else wanted

    @functools.cached_property
    def device_data(self) -> Arrays:
        """The whole training set on the device under `data_on_device`, and otherwise empty."""
        if not self.data_on_device:
            return {}
        arrays = self._stored.take(np.arange(len(self._stored)), self.fields)
        return self._placement.put(arrays, stage=0)

    @contextmanager
    def batches(self, start: int, *, transfer: bool) -> Iterator[Iterator[Arrays]]:
        """This process's share of each batch from step ``start`` on, read on a background thread.

        Args:
            transfer: Let that thread also copy each batch to the devices, where a copy is needed.
        """
        dataset, names, placement = self.dataset, self.fields, self._placement
        if self.device_data:  # loaded here, so that a failure comes before the run has begun
            key = _START if self._slides else _ROW
            numbers = Rows({key: np.arange(len(dataset), dtype=np.int32)}, dataset.rows.origin)
            dataset, names = Dataset(numbers, {key: Numbers(shape=(), dtype="int32")}), [key]
        own = placement.local_rows(self._batch_size)
        batches: Iterator[Any] = train_batches(
            dataset, names, start=start, places=own, **self._order
        )
        if self._buckets:
            batches = self._cut_to_buckets(batches, start)
        if transfer and (on_accelerator(placement) or not in_one_process(placement)):
            batches = (placement.put_rows(batch, self._batch_size) for batch in batches)
        depth = min(max(_PREFETCH_BYTES // (self._row_bytes * self._batch_size), 2), 32)
        with prefetch(batches, depth) as ready:
            yield ready

    def row_numbers(self, step: int | np.ndarray) -> np.ndarray:
        """The training set's rows that make up the batch that follows ``step`` earlier ones."""
        return train_rows(step, len(self.dataset), **self._order)

    def read(self, rows: np.ndarray) -> Any:
        """This process's share of the batch with these `row_numbers`, on the host."""
        batch = self.dataset.take(rows[self._placement.local_rows(len(rows))], self.fields)
        return cut_batch(batch, self._lengths(rows))

    def at_longest(self, batch: Mapping[str, Any]) -> dict[str, Spec]:
        """The shapes and types that a batch, or a part of one, has in the longest bucket."""
        specs = {name: Spec(x.shape, x.dtype) for name, x in batch.items()}
        for name in self._net.lengths.padded:
            for key in specs.keys() & {name, _LENGTHS + name}:
                rows, dtype = specs[key].shape[0], specs[key].dtype
                specs[key] = Spec((rows, self._net.fields[name].shape[1]), dtype)
        return specs

    def _lengths(self, rows: np.ndarray) -> dict[str, int]:
        """The length of each padded field in the whole batch of these rows."""
        if not self._buckets:
            return {}
        lengths = self._net.lengths.of_fields(self._buckets.of_batch(rows))
        return {name: length for name, length in lengths.items() if name in self.fields}

    def _cut_to_buckets(self, batches: Iterable[Any], start: int) -> Iterator[Any]:
        for step, batch in enumerate(batches, start):
            lengths = self._lengths(self.row_numbers(step))
            if _ROW in batch and self.data_on_device:
                rows = len(batch[_ROW])
                yield batch | {_LENGTHS + k: np.zeros((rows, n), bool) for k, n in lengths.items()}
            else:
                yield cut_batch(batch, lengths)

    def abstract_batch(self) -> dict[str, Spec]:
        """The shapes, types and shardings of one batch: the longest, if they differ."""
        size, raw = self._batch_size, self._raw
        sharding = self._placement.batch_sharding(size)
        batch = self.at_longest({k: Spec((size, *raw[k].shape), raw[k].dtype) for k in self.fields})
        return {k: Spec(x.shape, x.dtype, sharding=sharding) for k, x in batch.items()}

    def _suits_device(self) -> bool:
        placement = self._placement
        if not (on_accelerator(placement) and in_one_process(placement)):
            return False
        quarter = memory_bytes(placement.mesh) / placement.mesh.size / 4
        return len(self._stored) * self._row_bytes <= min(quarter, _MOST_BYTES_ON_DEVICE)


def gather_batch(placement: Placement, batch: Arrays, device_data: Arrays) -> Arrays:
    """Inside a compiled step: shard a batch by rows, after looking them up in any ``device_data``."""
    if device_data and _START in batch:
        starts = batch[_START][:, None]
        batch = {k: v.ravel()[starts + np.arange(v.shape[1])] for k, v in device_data.items()}
    elif device_data:
        rows = {name: values[batch[_ROW]] for name, values in device_data.items()}
        batch = {
            name: x[:, : batch[_LENGTHS + name].shape[1]] if _LENGTHS + name in batch else x
            for name, x in rows.items()
        }
    return placement.constrain_batch(batch)


def on_accelerator(placement: Placement) -> bool:
    return placement.mesh.devices.flat[0].platform != "cpu"


def in_one_process(placement: Placement) -> bool:
    """Whether all devices of the mesh belong to this process."""
    return placement.replicated.is_fully_addressable

"""Evaluation batches on the host: numbering and aligning their rows, and collecting their outputs."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

BATCHES_PER_FETCH = 32
_VALUES_PER_FETCH = 1 << 23
OBSERVED_FIELD = "$field"
_VALUES_PER_OBSERVATION = 1 << 16


class PlannedBatch(NamedTuple):
    """The numbers of a batch's rows, the size that it is filled up to, and its length if padded."""

    rows: np.ndarray
    size: int
    length: int


class Observer(NamedTuple):
    """Is shown one output of the test phase beside a data field, some rows at a time.

    Attributes:
        take: Gets the rows' numbers, the output, and the field after the transforms.
    """

    layer: str
    field: str
    take: Callable[[np.ndarray, np.ndarray, np.ndarray], None]


def observed(
    parts: Iterable[dict[str, Any]], plan: list[PlannedBatch], observer: Observer
) -> Iterator[dict[str, Any]]:
    """Yield the results of a plan's batches, less what is shown to the observer.

    Small batches are shown together, since it would take longer over each than a small net does.
    """
    waiting, size = [], 0
    for part, batch in zip(parts, plan, strict=True):
        output, field = (part.pop(k)[: len(batch.rows)] for k in (observer.layer, OBSERVED_FIELD))
        waiting.append((batch.rows, output, field))
        size += output.size
        if size >= _VALUES_PER_OBSERVATION or batch is plan[-1]:
            observer.take(*map(np.concatenate, zip(*waiting, strict=True)))
            waiting, size = [], 0
        yield part


def fetched(results: Iterator[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Bring batches' results to the host several at a time, or fewer if they are large."""
    for first in results:
        size = sum(leaf.size for leaf in jax.tree.leaves(first))
        count = min(BATCHES_PER_FETCH, _VALUES_PER_FETCH // max(size, 1))
        yield from jax.device_get([first, *itertools.islice(results, max(count - 1, 0))])


def aligned(array: np.ndarray) -> np.ndarray:
    """A large array, or a copy of it, that XLA can read in place.

    XLA would copy any other on one more thread, and then run the program on yet another.
    """
    if array.nbytes < 1 << 16 or (array.flags.c_contiguous and array.ctypes.data % 64 == 0):
        return array
    room = np.empty(array.nbytes + 64, np.uint8)
    copy = np.ndarray(array.shape, array.dtype, room, -room.ctypes.data % 64)
    copy[...] = array
    return copy


@functools.lru_cache(64)
def row_numbers(first: int, count: int, size: int) -> np.ndarray:
    """The numbers of ``count`` rows from ``first`` on, with -1 for the padding up to ``size``."""
    numbers = np.arange(first, first + size, dtype=np.int32)
    numbers[count:] = -1
    return numbers


def padded_indices(first: int, count: int, size: int) -> np.ndarray:
    """The indices of ``count`` rows from ``first`` on, with the last repeated to make ``size``."""
    return first + np.minimum(np.arange(size), count - 1)


def one_ahead(batches: Iterable[Mapping[str, Any]]) -> Iterator[Mapping[str, Any]]:
    """Yield each batch's results only when the next has been started, so the device never waits."""
    waiting: list[Mapping[str, Any]] = []
    for batch in batches:
        yield from waiting
        waiting = [batch]
    yield from waiting


def join_outputs(
    parts: Iterable[Mapping[str, Any]], layers: tuple[str, ...], rows: int
) -> dict[str, np.ndarray]:
    """Copy the outputs of consecutive batches into one array for each layer, without the padding."""
    joined: dict[str, np.ndarray] = {}
    first = 0
    for part in parts:
        for name in layers:
            found = np.asarray(part[name])[: rows - first]
            if not first:
                joined[name] = np.empty((rows, *found.shape[1:]), found.dtype)
            joined[name][first : first + len(found)] = found
        first += len(found)
    return joined


def unsort_outputs(
    parts: Iterable[Mapping[str, Any]],
    plan: list[PlannedBatch],
    rows: int,
    lengths: Mapping[str, int],
) -> dict[str, np.ndarray]:
    """Copy the outputs of a plan's batches into one array for each layer, in the rows' own order.

    Args:
        lengths: For the outputs that are sequences, the length to cut or fill them to with zeros.
            One that is not as long as the net's input keeps its length in the longest batch.
    """
    joined: dict[str, np.ndarray] = {}
    for part, batch in zip(parts, plan, strict=True):
        for name, output in part.items():
            found = np.asarray(output)[: len(batch.rows)]
            if name not in joined:
                shape = [rows, *found.shape[1:]]
                if name in lengths and shape[1] == batch.length:
                    shape[1] = lengths[name]
                joined[name] = np.zeros(shape, found.dtype)
            if name in lengths:
                joined[name][batch.rows, : found.shape[1]] = found[:, : joined[name].shape[1]]
            else:
                joined[name][batch.rows] = found
    return joined

"""Length bucketing: cutting batches of padded rows to a few lengths, since each is compiled."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from singax.data.encodings.base import PADDING


@dataclass(frozen=True, eq=False)
class Buckets:
    """The lengths that a dataset's batches are cut to.

    Attributes:
        lengths: The buckets, from the shortest. The last holds the longest row.
        row_lengths: The length of each row of the dataset, without its padding.
    """

    lengths: tuple[int, ...]
    row_lengths: np.ndarray

    def of_rows(self, rows: np.ndarray) -> np.ndarray:
        """The shortest bucket length that holds each of the rows with these numbers."""
        return rounded_up(self.row_lengths[rows], self.lengths)

    def of_batch(self, rows: np.ndarray) -> int:
        """The shortest bucket length that holds all of the rows with these numbers."""
        return int(self.of_rows(rows).max())


def rounded_up(lengths: np.ndarray, allowed: Sequence[int] | np.ndarray) -> np.ndarray:
    """Round each length up to one of the ascending ``allowed`` ones."""
    return np.asarray(allowed)[np.searchsorted(allowed, lengths)]


def best_lengths(needed: np.ndarray, price: float) -> tuple[int, ...]:
    """The bucket lengths with the least total cost, by dynamic programming.

    A row costs the length of its bucket, and each bucket costs ``price`` more.

    >>> best_lengths(np.array([8] * 10 + [16, 64]), price=100)
    (8, 64)

    Args:
        needed: The least length that each row needs.
    """
    lengths, counts = np.unique(needed, return_counts=True)
    rows_before = np.concatenate([[0], counts.cumsum()])
    # Entry i is for the rows of the i shortest lengths: their least cost, and its buckets.
    costs, buckets = np.zeros(len(lengths) + 1), [tuple[int, ...]()]
    for end, length in enumerate(lengths.tolist(), 1):
        by_start = costs[:end] + price + length * (rows_before[end] - rows_before[:end])
        costs[end] = by_start.min()
        buckets.append((*buckets[by_start.argmin()], length))
    return buckets[-1]


def cut_batch(batch: Mapping[str, np.ndarray], lengths: Mapping[str, int]) -> dict[str, np.ndarray]:
    """Cut or pad the fields of a batch that ``lengths`` names, each to its length."""
    return {k: _resized(v, lengths[k]) if k in lengths else v for k, v in batch.items()}


def _resized(values: np.ndarray, length: int) -> np.ndarray:
    resized = np.full((len(values), length), PADDING, values.dtype)
    resized[:, : values.shape[1]] = values[:, :length]
    return resized

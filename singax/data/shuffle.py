"""Seeded random numbers and shuffles that are the same on every installation.

They come from a fixed hash, since NumPy does not promise that its generators give the same numbers
in every release, and a run must resume elsewhere with the same batches.
"""

import functools
import hashlib

import numpy as np

_SORTED_ROWS = 1 << 18
_ROUNDS = 6


def random_bits(values: np.ndarray, *key: int | str) -> np.ndarray:
    """Hash each integer to a pseudo-random uint64, with SplitMix64 seeded by ``key``."""
    seed = int.from_bytes(hashlib.sha256("/".join(map(str, key)).encode()).digest()[:8])
    z = values.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(seed)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def uniform(values: np.ndarray, *key: int | str) -> np.ndarray:
    """Hash each integer to a pseudo-random float in [0, 1), seeded by ``key``."""
    return (random_bits(values, *key) >> np.uint64(11)) * 2.0**-53


@functools.lru_cache(maxsize=2)
def _permutation(count: int, *key: int | str) -> np.ndarray:
    return np.argsort(random_bits(np.arange(count), *key))


def shuffled(places: np.ndarray, count: int, *key: int | str) -> np.ndarray:
    """Index a seeded permutation of ``range(count)`` at ``places``.

    A large permutation is never built. A Feistel network permutes the range up to the next power of
    four, and is applied again to whatever lands at ``count`` or above (cycle walking).
    """
    if count <= _SORTED_ROWS:
        return _permutation(count, *key)[places]
    half = np.uint64(((count - 1).bit_length() + 1) // 2)
    mask = np.uint64(2 ** int(half) - 1)
    rows = places.astype(np.uint64)
    outside = np.arange(len(rows))
    while len(outside):
        left, right = rows[outside] >> half, rows[outside] & mask
        for turn in range(_ROUNDS):
            left, right = right, left ^ (random_bits(right, *key, turn) & mask)
        rows[outside] = (left << half) | right
        outside = outside[rows[outside] >= count]
    return rows.astype(np.int64)

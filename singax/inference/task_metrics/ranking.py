"""AUC and average precision, which need every example's probability at once."""

import math

import numpy as np

MAX_PROBABILITIES = 1 << 25
"""The most probabilities that are kept, 128 MiB. A larger set is ranked on a sample of its rows."""


class Ranking:
    """Keeps the probabilities ``[rows, columns]`` of a data set, with each one's label.

    Attributes:
        sample: Which rows are kept, if not all. It does not depend on the batches.
    """

    def __init__(self, rows: int, columns: int) -> None:
        self.sample: np.ndarray | None = None
        if rows > (kept := max(MAX_PROBABILITIES // columns, 1)):
            self.sample = np.zeros(rows, bool)
            self.sample[np.random.default_rng(0).choice(rows, kept, replace=False)] = True
        self._chances = np.zeros((min(rows, kept), columns), np.float32)
        self._labels = np.full(self._chances.shape, -1, np.int8)
        self._filled = 0

    def add(
        self, rows: np.ndarray, chances: np.ndarray, true: np.ndarray, counted: np.ndarray
    ) -> None:
        """Take the rows with these numbers. Only the labels that are ``counted`` will be ranked."""
        kept = slice(None) if self.sample is None else self.sample[rows]
        place = slice(self._filled, self._filled + len(rows[kept]))
        self._chances[place], self._labels[place] = chances[kept], np.where(counted, true, -1)[kept]
        self._filled = place.stop

    def results(self) -> dict[str, np.ndarray]:
        """Each column's ``auc`` and ``average_precision``."""
        columns = zip(self._chances.T, self._labels.T, strict=True)
        found = np.array([rank(p[labels >= 0], labels[labels >= 0] > 0) for p, labels in columns])
        return {"auc": found[:, 0], "average_precision": found[:, 1]}

    def remark(self) -> dict[str, int]:
        """The result ``ranked_rows``, if only a sample was ranked."""
        return {} if self.sample is None else {"ranked_rows": self._filled}


def rank(chances: np.ndarray, true: np.ndarray) -> tuple[float, float]:
    """The area under the ROC curve and the average precision. Each is NaN where it is undefined."""
    if not true.any() or np.isnan(chances).any():
        return math.nan, math.nan
    positives, negatives = np.sort(chances[true]), np.sort(chances[~true])
    below, not_above = (np.searchsorted(negatives, positives, side) for side in ("left", "right"))
    hits = len(positives) - np.searchsorted(positives, positives)
    precision = hits / (hits + len(negatives) - below)
    auc = (below + not_above).mean() / 2 / len(negatives) if len(negatives) else math.nan
    return float(auc), float(precision.mean())

"""Scaling of a table's quantities. `Scaling.apply` works with NumPy and with `jax.numpy`."""

from typing import Any, Literal, Self

import numpy as np

from singax.base.options import Options

Scale = Literal["robust", "standard", "none"]

SOFT_LIMIT = 3.0
_FAR = 20
"""A value that is this many spreads from the others' median is a code, such as 999999."""


class Scaling(Options):
    """``z = (value - centre) * factor``, and with a ``limit``, ``z / sqrt(1 + (z / limit) ** 2)``.

    A column that was constant in training has the factor 0, since nothing was learned about it.
    """

    centre: float = 0.0
    factor: float = 1.0
    limit: float | None = None

    @classmethod
    def fit(cls, values: np.ndarray, scale: Scale = "robust") -> Self:
        """Fit the scaling of some finite float64 values."""
        if scale == "none":
            return cls()
        if not np.ptp(values):
            return cls(centre=values[0], factor=0.0)
        if scale == "standard":
            return cls(centre=values.mean(), factor=1 / max(values.std(), 1e-150))
        centre, spread = _centre_and_spread(_without_code(values))
        return cls(centre=centre, factor=1 / max(spread, 1e-150), limit=SOFT_LIMIT)

    def apply(self, values: Any, xp: Any = np) -> Any:
        """Scale an array. In float64, values such as 1.7e12 keep their differences."""
        z = (values - self.centre) * self.factor
        if self.limit is None:
            return z
        z = xp.clip(z, -1e9, 1e9)  # The square must not overflow.
        return z / xp.sqrt(1 + (z / self.limit) ** 2)


def quantiles(values: np.ndarray, *shares: float) -> list[float]:
    """As `numpy.quantile`, whose selection takes several times as long as NumPy's sort."""
    ordered, found = values if (values[:-1] <= values[1:]).all() else np.sort(values), []
    for share in shares:
        place, fraction = divmod(share * (len(ordered) - 1), 1)
        low, high = ordered[int(place)], ordered[int(place) + bool(fraction)]
        found.append(float(low + (high - low) * fraction))
    return found


def spread_quantiles(features: np.ndarray, count: int = 65) -> list[list[float]]:
    """For each column of ``[rows, features]``, its values at ``count`` evenly spaced ranks.

    A rank is the mean of a value's rank among the rows and among the distinct values. A column that
    is mostly 0 thus still has half of its quantiles among its other values.
    """
    found = []
    for column in features.T:
        values, counts = np.unique(column, return_counts=True)
        shares = counts / len(column) + 1 / len(values)
        ranks = np.cumsum(shares) - shares / 2
        found.append(np.interp(np.linspace(ranks[0], ranks[-1], count), ranks, values).tolist())
    return found


def _centre_and_spread(values: np.ndarray) -> tuple[float, float]:
    """The median and the interquartile range.

    If many values equal the median, that range is 0 or tiny, and the others' median distance from
    the median is larger and takes its place.
    """
    low, centre, high = quantiles(values, 0.25, 0.5, 0.75)
    distances = np.abs(values[values != centre] - centre)
    return float(centre), float(max(high - low, *quantiles(distances, 0.5)))


def _without_code(values: np.ndarray) -> np.ndarray:
    """Leave out the least or the greatest value if it is frequent and far from all the others."""
    for extreme in (values.min(), values.max()):
        kept = values != extreme
        if np.count_nonzero(kept) <= 0.8 * len(values) and np.ptp(others := values[kept]):
            centre, spread = _centre_and_spread(others)
            if abs(extreme - centre) > _FAR * spread:
                return others
    return values

"""The features of a point in time. They are arithmetic, for NumPy and `jax.numpy` alike."""

from typing import Any, Literal, Self

import numpy as np

from singax.base.options import Options
from singax.data.kinds.date.timestamps import DAY

Part = Literal["weekday", "month", "hour"]
_PERIODS: dict[Part, int] = {"weekday": 7, "month": 12, "hour": 24}


def month_and_day(seconds: Any, xp: Any = np) -> tuple[Any, Any]:
    """The month and the day of the month, both from 0, of seconds since 1970.

    Years are counted from 1 March of the year 0, so that a leap day ends one.
    """

    def quotient(whole: Any, by: int) -> Any:
        return xp.floor((whole + 0.5) / by)

    days = quotient(xp.floor(seconds), DAY) + 719_468
    days = days - 146_097 * quotient(days, 146_097)  # of a cycle of 400 years
    leaps = quotient(days, 1460) - quotient(days, 36_524) + quotient(days, 146_096)
    year = quotient(days - leaps, 365)
    days = days - (365 * year + quotient(year, 4) - quotient(year, 100))
    month = quotient(5 * days + 2, 153)
    return xp.where(month < 10, month + 2, month - 10), days - quotient(153 * month + 2, 5)


def _position(part: Part, seconds: Any, xp: Any) -> tuple[Any, Any]:
    """The number of a time's weekday (Monday is 0), month or hour, and how much of it has passed."""
    if part == "month":
        month, day = month_and_day(seconds, xp)
        return month, day / 31
    unit, first = (DAY, 3) if part == "weekday" else (3600, 0)
    whole = xp.floor((xp.floor(seconds) + 0.5) / unit)
    turns = xp.floor((whole + first + 0.5) / _PERIODS[part])
    return whole + first - turns * _PERIODS[part], seconds / unit - whole


class Cycle(Options):
    """A weekday, month or hour: one-hot flags, and for the last two a sine and a cosine.

    A value that training lacked is read as the nearest one that it had.
    """

    part: Part
    seen: tuple[int, ...]

    @classmethod
    def fit(cls, part: Part, seconds: np.ndarray) -> Self:
        """Find the values that some times have."""
        counts = np.bincount(_position(part, seconds, np)[0].astype(np.int64))
        return cls(part=part, seen=tuple(np.flatnonzero(counts).tolist()))

    @property
    def waves(self) -> int:
        """The number of quantities that it adds."""
        return 0 if self.part == "weekday" else 2

    @property
    def is_complete(self) -> bool:
        """Whether training had every value."""
        return len(self.seen) == _PERIODS[self.part]

    def unseen(self, seconds: np.ndarray) -> np.ndarray:
        """A mask of the times whose value training lacked."""
        return ~np.isin(_position(self.part, seconds, np)[0], self.seen)

    def expand(self, seconds: Any, xp: Any) -> tuple[list[Any], Any]:
        """The quantities, each ``[rows]``, and the flags, ``[rows, len(seen)]``."""
        period, seen = _PERIODS[self.part], np.array(self.seen, np.int32)
        number, passed = _position(self.part, seconds, xp)
        distances = (np.arange(period)[:, None] - seen) % period
        nearest = seen[np.minimum(distances, period - distances).argmin(axis=1)]
        number = xp.asarray(nearest)[number.astype(np.int32)]
        angle = ((number + passed) * (2 * np.pi / period)).astype(np.float32)
        return [wave(angle) for wave in (xp.sin, xp.cos)[: self.waves]], number[:, None] == seen

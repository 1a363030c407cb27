"""Time zones. Features come from the local clock, since what people do follows that."""

from typing import Any, Self

import numpy as np

from singax.base.options import Options
from singax.data.columns import refuse_rows
from singax.data.encodings.substitutions import Substitutions
from singax.data.table import Table


class Zones(Options):
    """The zones that a column had in training, as the seconds by which each is ahead of UTC.

    If there was one, other zones are converted to it. If there were none, or several as with
    daylight saving, each time is read as its own clock shows it.
    """

    offsets: tuple[float, ...] = ()

    @classmethod
    def fit(cls, zones: np.ndarray) -> Self:
        """Collect the offsets of some times, which are NaN where there is no zone."""
        return cls(offsets=tuple(np.unique(zones[~np.isnan(zones)]).tolist()))

    @property
    def only(self) -> float | None:
        """The offset that all times are converted to, if there is one."""
        return self.offsets[0] if len(self.offsets) == 1 else None

    def local(self, seconds: np.ndarray, zones: np.ndarray) -> np.ndarray:
        """The local clock's seconds, from those in UTC. A time without a zone is local already."""
        ahead = zones if self.only is None else self.only
        return np.where(np.isnan(zones), seconds, seconds + ahead)

    def check(self, table: Table, name: str, zones: np.ndarray, replaced: Substitutions) -> None:
        """Count the times in a zone that training lacked, and refuse those with no local hour."""
        new = ~np.isnan(zones) & ~np.isin(zones, self.offsets or (0,))
        if len(self.offsets) > 1 and (utc := new & (zones == 0)).any():
            message = f'"{{}}" is in UTC, but column "{name}" had local times in training'
            refuse_rows(
                table.text(name), utc, message, "write the local time, or leave out the zone"
            )
        replaced.add("own zone" if self.only is None else "converted zone", name, new)

    def describe(self) -> dict[str, Any]:
        """The rule, as data for JSON."""
        rule = (
            "convert a time that has a zone to utc_offset, unless that is null; then drop the zone"
        )
        return {"zones": rule, "utc_offset": self.only}

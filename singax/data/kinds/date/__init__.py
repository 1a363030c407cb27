"""The column kinds ``date``, for dates and timestamps, and ``time``, for times of day."""

import logging
import re
from collections.abc import Iterable
from typing import Any, Literal, Self

import numpy as np

from singax.base.options import Options
from singax.data.columns import InvalidRows
from singax.data.encodings.substitutions import Substitutions
from singax.data.kinds.base import KINDS, Encoder, ParsedKind, Unreadable, no_values
from singax.data.kinds.cells import refuse_values, stray_words
from singax.data.kinds.date.calendar import Cycle, Part, month_and_day
from singax.data.kinds.date.timestamps import (
    DAY,
    FIRST_YEAR,
    Dates,
    Order,
    parse_dates,
    parse_times,
)
from singax.data.kinds.date.zones import Zones
from singax.data.kinds.number import thinned
from singax.data.kinds.scaling import Scaling, quantiles
from singax.data.table import Table

log = logging.getLogger("singax")

_FIRST = {"dmy": "the day", "mdy": "the month", "ymd": "the year"}
_SHORT_NUMBERS = re.compile(r"[^0-9]*([0-9]{1,2}[-/. ]+){2}[0-9]")
_SEPARATOR = re.compile(r"[0-9]([-/.])\s*[0-9]")


def _separator(cell: str) -> str:
    return found[1] if (found := _SEPARATOR.search(cell)) else ""


class DateNotation(Options):
    """What to assume where a column's own cells do not say how its dates are written."""

    order: Order | None = None
    stated: bool = False
    """Whether the job gives the order. If not, it holds only for dates like those of training."""
    separator: str | None = None
    """The mark in the training dates that showed the order."""
    usual: float | None = None
    """The median time in training."""
    first_year: int = FIRST_YEAR
    """A year of two digits is one of the hundred from this one."""
    binding: bool = False
    """Whether other chunks of the file have settled the order, so that cells must agree."""
    unreadable: Unreadable = "error"

    def read(
        self, table: Table, name: str, replaced: Substitutions
    ) -> tuple[np.ndarray, np.ndarray, Self]:
        """Each row's seconds and zone, and the notation that the cells show."""
        if plain := table.iso_times(name):
            return *plain, self
        cells, codes = table.distinct(name)
        dates = parse_dates(
            cells, self.order, self.first_year, binding=self.binding, usual=self.usual
        )
        hint = "write dates as 2024-01-31, 31 Jan 2024 or 2024-01-31 14:30"
        if dates.settled and dates.order:
            hint = f"the column's other dates have {_FIRST[dates.order]} first"
        rows = cells, codes, dates.wrong
        stray_words(name, *rows, replaced, self.unreadable, expected="a date", hint=hint)
        doubtful = dates.doubtful.copy()
        if dates.order and self.separator is None:
            doubtful[:] = False
        elif dates.order:
            doubtful[doubtful] = [_separator(cell) != self.separator for cell in cells[doubtful]]
            replaced.add("order", name, (doubtful if self.stated else dates.doubtful)[codes])
            doubtful &= not self.stated
        message = f'"{{}}" is ambiguous: no date in column "{name}" shows which part is the day'
        hint = "write dates as 2024-01-31, or train with {type: date, order: dmy}, mdy or ymd"
        refuse_values(cells, codes, doubtful, message, hint)
        return dates.seconds[codes], dates.zones[codes], self.showing(cells, dates)

    def showing(self, cells: np.ndarray, dates: Dates | None = None) -> Self:
        """A copy with the order that some cells settle, if they do. ``dates`` is them, parsed."""
        dates = dates or parse_dates(cells, self.order, self.first_year)
        if not dates.settled:
            return self
        separator = _separator(cells[np.argmax(~np.isnan(dates.seconds))])
        return self.model_copy(update={"order": dates.order, "separator": separator})

    def settled(self, tables: Iterable[Table], name: str) -> Self:
        """A copy that is bound to the order of the first of a file's chunks to show one."""
        for table in tables:
            cells = table.distinct(name)[0]
            dates = parse_dates(cells, self.order, self.first_year, usual=self.usual)
            if dates.settled:
                bound = {"order": dates.order, "separator": None, "binding": True}
                return self.model_copy(update=bound)
            valid = cells[~np.isnan(dates.seconds)]
            if len(valid) and not dates.doubtful.any() and not _SHORT_NUMBERS.match(valid[0]):
                break
        return self


class _MomentEncoder(Encoder):
    """A trend that stays within the training rows' range, and the cycles that vary among them."""

    scaling: Scaling
    median: float
    bounds: tuple[float, float]
    cycles: tuple[Cycle, ...]
    day_of_month: bool = False
    zones: Zones
    flagged: bool

    @property
    def widths(self) -> dict[str, int]:
        x = 1 + self.day_of_month + sum(cycle.waves for cycle in self.cycles)
        flags = self.flagged + sum(len(cycle.seen) for cycle in self.cycles)
        return {"x": x} | ({"flags": flags} if flags else {})

    def _counted(
        self, table: Table, seconds: np.ndarray, zones: np.ndarray, found: Substitutions
    ) -> np.ndarray:
        """The local times. What had to be assumed about them is counted."""
        gaps = np.isnan(seconds)
        self.zones.check(table, self.name, np.where(gaps, np.nan, zones), found)
        found.add("gap" if self.flagged else "new gap", self.name, gaps)
        seconds = self.zones.local(seconds, zones)
        unseen = [cycle.unseen(seconds[~gaps]) for cycle in self.cycles if not cycle.is_complete]
        found.add("calendar", self.name, np.any(unseen, axis=0))
        return seconds

    def expand(self, values: Any, xp: Any = np) -> dict[str, Any]:
        gaps = xp.isnan(values)
        seconds = xp.where(gaps, self.median, values)
        calendar, flags = [], [gaps[:, None]] if self.flagged else []
        if self.day_of_month:
            calendar.append(month_and_day(seconds, xp)[1] / 15 - 1)
        for cycle in self.cycles:
            waves, one_hot = cycle.expand(seconds, xp)
            calendar += waves
            flags.append(one_hot & ~gaps[:, None])
        trend = self.scaling.apply(xp.clip(seconds, *self.bounds), xp)
        x = xp.stack([trend, *(xp.where(gaps, 0, each) for each in calendar)], axis=1)
        return {"x": x} | ({"flags": xp.concatenate(flags, axis=1)} if flags else {})


def _statistics(name: str, seconds: np.ndarray, parts: tuple[Part, ...]) -> dict[str, Any]:
    """The fitted fields of a `_MomentEncoder`."""
    if not len(known := np.sort(seconds[~np.isnan(seconds)])):
        raise no_values(name)
    hours = np.floor(known / 3600) * 3600  # The calendar tells no more apart.
    hours = hours[np.diff(hours, prepend=-np.inf) > 0]
    cycles = (Cycle.fit(part, hours) for part in parts)
    return {
        "name": name,
        "scaling": Scaling.fit(thinned(known)),
        "median": quantiles(known, 0.5)[0],
        "bounds": (known[0], known[-1]),
        "cycles": tuple(cycle for cycle in cycles if len(cycle.seen) > 1),
        "day_of_month": "month" in parts and bool(np.ptp(month_and_day(hours)[1])),
        "flagged": len(known) < len(seconds),
    }


class DateEncoder(_MomentEncoder):
    """The encoder of dates and timestamps."""

    kind: Literal["date"] = "date"
    notation: DateNotation

    def read(self, table: Table, replaced: Substitutions) -> np.ndarray:
        seconds, zones, _ = self.notation.read(table, self.name, replaced)
        return self._counted(table, seconds, zones, replaced)

    def describe(self) -> dict[str, Any]:
        unit = "seconds since 1970-01-01 00:00 on the local clock"
        return {"kind": self.kind, "unit": unit, **self.zones.describe(), "missing": "NaN"}

    def settled(self, tables: Iterable[Table]) -> Self:
        return self.model_copy(update={"notation": self.notation.settled(tables, self.name)})


def _read_times(
    table: Table, name: str, replaced: Substitutions, unreadable: Unreadable
) -> tuple[np.ndarray, np.ndarray]:
    cells, codes = table.distinct(name)
    times = parse_times(cells)
    rows, hint = (cells, codes, times.wrong), "write times as 14:30, 14:30:05 or 2:30 PM"
    stray_words(name, *rows, replaced, unreadable, expected="a time of day", hint=hint)
    return times.seconds[codes], times.zones[codes]


class TimeEncoder(_MomentEncoder):
    """The encoder of times of day."""

    kind: Literal["time"] = "time"
    unreadable: Unreadable = "error"

    def read(self, table: Table, replaced: Substitutions) -> np.ndarray:
        seconds, zones = _read_times(table, self.name, replaced, self.unreadable)
        return self._counted(table, seconds, zones, replaced) % DAY

    def describe(self) -> dict[str, Any]:
        unit = "seconds since 00:00 on the local clock"
        return {"kind": self.kind, "unit": unit, **self.zones.describe(), "missing": "NaN"}


@KINDS.register("date")
class Date(ParsedKind):
    """A date or a timestamp: ``2024-03-01``, ``1 Mar 2024``, ``01/03/24 2:30 PM`` and the like."""

    order: Order | None = None
    """The order of the day, the month and the year, for a column whose rows do not settle it."""

    def _read(
        self, table: Table, name: str, whole: Table
    ) -> tuple[np.ndarray, np.ndarray, DateNotation]:
        """Each row's seconds and zone, and the notation that other files may be taken to have."""
        stated = DateNotation(order=self.order, unreadable=self.unreadable)
        try:
            seconds, zones, shown = stated.read(table, name, Substitutions())
        except InvalidRows:  # The held-out rows may settle the order.
            shown = stated.showing(whole.distinct(name)[0])
            seconds, zones, _ = shown.read(table, name, Substitutions())
        notation = shown.model_copy(
            update={"stated": bool(self.order) and shown.order == self.order}
        )
        if not np.isnan(seconds).all():
            first_year = 1970 + int(np.nanmedian(seconds) / DAY // 365.25) - 50
            if first_year < FIRST_YEAR:  # Such as dates of birth.
                notation = notation.model_copy(update={"first_year": first_year})
                seconds, zones, _ = notation.read(table, name, Substitutions())
        return seconds, zones, notation

    def fit(self, table: Table, name: str, whole: Table) -> DateEncoder:
        seconds, zones, notation = self._read(table, name, whole)
        if self.order and notation.order and notation.order != self.order:
            message = 'column "%s" has `order: %s`, but is read with %s first, as its rows demand'
            log.warning(message, name, self.order, _FIRST[notation.order])
        if (known := Zones.fit(zones)).offsets:  # Summer time may begin among the held-out rows.
            plain = whole.iso_times(name)
            known = Zones.fit(plain[1] if plain else parse_dates(whole.distinct(name)[0]).zones)
        fitted = _statistics(name, known.local(seconds, zones), ("weekday", "month", "hour"))
        notation = notation.model_copy(update={"usual": fitted["median"]})
        return DateEncoder(notation=notation, zones=known, **fitted)

    def sort_keys(self, table: Table, name: str) -> np.ndarray:
        seconds, zones, _ = self._read(table, name, table)
        ahead = np.median(Zones.fit(zones).offsets or 0)  # for the times without a zone
        return np.where(np.isnan(zones), seconds - ahead, seconds)

    def missing(self, table: Table, name: str) -> np.ndarray:
        if plain := table.iso_times(name):
            return np.isnan(plain[0])
        cells, codes = table.distinct(name)
        return np.isnan(parse_dates(cells, self.order).seconds)[codes]


@KINDS.register("time")
class Time(ParsedKind):
    """A time of day: ``14:30``, ``14:30:05`` or ``2:30 PM``."""

    def fit(self, table: Table, name: str, whole: Table) -> TimeEncoder:
        seconds, zones = _read_times(table, name, Substitutions(), self.unreadable)
        if (known := Zones.fit(zones)).offsets:
            known = Zones.fit(parse_times(whole.distinct(name)[0]).zones)
        fitted = _statistics(name, known.local(seconds, zones) % DAY, ("hour",))
        return TimeEncoder(zones=known, unreadable=self.unreadable, **fitted)

    def sort_keys(self, table: Table, name: str) -> np.ndarray:
        return _read_times(table, name, Substitutions(), self.unreadable)[0]

    def missing(self, table: Table, name: str) -> np.ndarray:
        cells, codes = table.distinct(name)
        return np.isnan(parse_times(cells).seconds)[codes]

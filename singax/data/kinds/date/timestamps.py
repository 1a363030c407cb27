"""Parsing dates and times in their usual spellings.

pyarrow splits each cell into a day, a clock time and a zone. A million timestamps have few of each,
and only those go through ``strptime``.
"""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date, datetime
from typing import Any, Literal, NamedTuple

import numpy as np

from singax.data.kinds.cells import MISSING_MARKS

Order = Literal["dmy", "mdy", "ymd"]
ORDERS: tuple[Order, ...] = ("dmy", "mdy", "ymd")
DAY = 86_400
FIRST_YEAR = 1950
"""By default, a year of two digits is one of the hundred from this one."""

_HOURS_FROM_UTC = {
    **{"z": 0, "utc": 0, "gmt": 0, "bst": 1, "cet": 1, "cest": 2, "eet": 2, "eest": 3, "msk": 3},
    **{"ist": 5.5, "hkt": 8, "sgt": 8, "jst": 9, "kst": 9, "aest": 10, "aedt": 11},
    **{"nzst": 12, "nzdt": 13, "hst": -10, "akst": -9, "akdt": -8, "ast": -4, "adt": -3},
    **{"est": -5, "edt": -4, "cst": -6, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7},
}
_ZONE = r"(?:utc|gmt)?[+-]\d\d?(?::?\d\d)?|" + "|".join(_HOURS_FROM_UTC)
_PARTS = (
    r"^(?P<before>|.*?[\st,_]|.*[a-z]/?\d{4}:)(?P<clock>\d\d?(?::\d\d){1,2}|\d\d?\s*[ap]\.?m\.?)"
    rf"(?P<fraction>[.,]\d+)?\s*(?P<half>[ap]\.?m\.?)?\s*(?P<zone>{_ZONE})?"
    r"(?P<after>|[\s,].*)$"
)
_REWRITES = {
    "[\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}]": " ",
    r"^(\d{8})[t _]?(\d\d)(\d\d)(\d\d)([.z+-].*|)$": r"\1 \2:\3:\4\5",  # 20240301T143005
    r"^([^:]*\d) (\d\d?)\.(\d\d)\.(\d\d)\b": r"\1 \2:\3:\4",  # 01-MAR-24 02.30.05 PM
    r"^\[(.*)\]$": r"\1",  # [01/Mar/2024:14:30:05 +0100]
    r"(:.*[+-]\d\d:?\d\d) ?(\(.*\)|\[.*\]|[a-z]+)$": r"\1",  # +0100 CET, +01:00[Europe/Paris]
}
"""What turns the spellings of logs and databases into those that `_PARTS` splits."""
_CLOCKS = ("%H:%M:%S", "%H:%M", "%I:%M:%S%p", "%I:%M%p", "%I%p")
_FILLERS = re.compile(
    r"\b(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?\b|\b(of|at|the)\b"
    r"|(?<=\d)(st|nd|rd|th|t)\b|(?<=^\d{8})\.0\b|(?<=\bsep)t\b|[-/.,_'年月日]|(?<=\d{4}):"
)
_FORMATS = {
    "y n n": ["%Y %m %d"] * 3,
    "n n y": ["%d %m %Y", "%m %d %Y", ""],
    "n n n": ["%d %m %y", "%m %d %y", "%y %m %d"],
    "n b y": ["%d %b %Y"] * 3,
    "n b n": ["%d %b %y"] * 3,
    "b n y": ["%b %d %Y"] * 3,
    "b n n": ["%b %d %y"] * 3,
    "y b n": ["%Y %b %d"] * 3,
    "y n": ["%Y %m"] * 3,
    "n y": ["%m %Y"] * 3,
    "b y": ["%b %Y"] * 3,
    "y b": ["%Y %b"] * 3,
    "c": ["%Y%m%d"] * 3,
}
"""The format in each of `ORDERS`, for a day of years, short numbers, month names or 8 digits."""
_EPOCH = date(1970, 1, 1).toordinal()


class Dates(NamedTuple):
    """Parsed cells, with an array entry for each.

    Attributes:
        seconds: float64 since 1970 in UTC, or NaN. A cell without a zone is taken to be in UTC.
        wrong: The cells that are neither missing nor dates.
        order: The order that the cells settle, or else the one that was given.
        doubtful: If they settle none, the cells whose value depends on it.
        settled: Whether they settle it.
        zones: The seconds by which each cell's zone is ahead of UTC, or NaN if it states none.
    """

    seconds: np.ndarray
    wrong: np.ndarray
    order: Order | None
    doubtful: np.ndarray
    settled: bool
    zones: np.ndarray


class Times(NamedTuple):
    """Parsed times of day. The attributes are those of `Dates`, with seconds since midnight."""

    seconds: np.ndarray
    wrong: np.ndarray
    zones: np.ndarray


class _Split(NamedTuple):
    days: list[str]
    day_codes: np.ndarray
    timed: np.ndarray
    seconds: np.ndarray
    zones: np.ndarray
    missing: np.ndarray


def parse_dates(
    values: Sequence[str] | np.ndarray,
    order: Order | None = None,
    first_year: int = FIRST_YEAR,
    *,
    binding: bool = False,
    usual: float | None = None,
) -> Dates:
    """Parse one column's distinct cells. ``order`` is the one to take if they fit several.

    With ``binding``, it is taken in any case. ``usual`` is a time that the dates should be near.

    >>> dates = parse_dates(["2/1/1970", "13/1/1970", "Jan 1, 1970 1:00 AM"])
    >>> dates.order, dates.seconds.tolist()
    ('dmy', [86400.0, 1036800.0, 3600.0])
    """
    import pyarrow as pa

    from singax.data.table.strings import iso_times

    if len(values) and not binding and (plain := iso_times(pa.array(values, pa.string()))):
        none = np.zeros(len(values), bool)
        return Dates(plain[0], none, order, doubtful=none, settled=False, zones=plain[1])
    split = _split(values)
    readings = np.array([_day_numbers(day, first_year) for day in split.days]).reshape(-1, 3).T
    fitting = [order] if order and binding else _fitting_orders(readings, order, usual)
    chosen = order if order in fitting else fitting[0]
    days = readings[ORDERS.index(chosen)]
    differing = np.ptp(readings[[ORDERS.index(each) for each in fitting]], axis=0) > 0
    seconds = days[split.day_codes] * DAY + split.seconds - np.nan_to_num(split.zones)
    settled = len(fitting) == 1
    return Dates(
        seconds,
        wrong=np.isnan(seconds) & ~split.missing,
        order=chosen if settled or chosen == order else None,
        doubtful=differing[split.day_codes],
        settled=settled,
        zones=split.zones,
    )


def parse_times(values: Sequence[str] | np.ndarray) -> Times:
    """Parse times of day, such as ``14:30`` and ``2:30:05 PM``."""
    split = _split(values)
    alone = np.array([not day.strip() for day in split.days], bool)[split.day_codes] & split.timed
    seconds = np.where(alone, split.seconds - np.nan_to_num(split.zones), np.nan) % DAY
    return Times(seconds, np.isnan(seconds) & ~split.missing, split.zones)


def _split(values: Sequence[str] | np.ndarray) -> _Split:
    import pyarrow as pa
    import pyarrow.compute as pc

    cells = pc.utf8_lower(pa.array(values, pa.string()))
    for rewrite in _REWRITES.items():
        cells = pc.replace_substring_regex(cells, *rewrite)
    found = pc.extract_regex(cells, _PARTS)

    def joined(*names: str) -> Any:
        return pc.binary_join_element_wise(*(pc.struct_field(found, n) for n in names), " ")

    def each(texts: Any, parse: Callable[[Any], Any]) -> np.ndarray:
        coded = pc.dictionary_encode(texts)
        return np.asarray(parse(coded.dictionary), np.float64)[coded.indices.to_numpy()]

    fractions = pc.replace_substring(pc.fill_null(joined("fraction"), ""), ",", ".")
    fractions = pc.cast(pc.binary_join_element_wise("0", fractions, ""), pa.float64())
    days = pc.dictionary_encode(pc.coalesce(joined("before", "after"), cells))
    zones = pc.fill_null(joined("zone"), "")
    seconds = each(pc.fill_null(joined("clock", "half"), "0:00"), _clock_seconds)
    offsets = each(zones, lambda names: [_zone_seconds(name) for name in names.to_pylist()])
    return _Split(
        days.dictionary.to_pylist(),
        days.indices.to_numpy(),
        timed=np.asarray(found.is_valid()),
        seconds=np.where(np.abs(offsets) >= DAY, np.nan, seconds + fractions.to_numpy()),
        zones=offsets,
        missing=np.asarray(pc.is_in(cells, pa.array(sorted(MISSING_MARKS)))),
    )


def _clock_seconds(clocks: Any) -> np.ndarray:
    import pyarrow.compute as pc

    clocks = pc.replace_substring_regex(clocks, r"[\s.]", "")
    times = pc.coalesce(*(pc.strptime(clocks, form, "s", error_is_null=True) for form in _CLOCKS))
    return np.asarray(times.cast("int64").to_numpy(zero_copy_only=False) % DAY)


def _zone_seconds(zone: str) -> float:
    if not (offset := re.search(r"([+-])(\d\d?):?(\d\d)?$", zone)):
        return _HOURS_FROM_UTC.get(zone, np.nan) * 3600
    hours, minutes = int(offset[2]), int(offset[3] or 0)
    return (hours * 3600 + minutes * 60) * (-1 if offset[1] == "-" else 1)


def _day_numbers(text: str, first_year: int) -> list[float]:
    """The days since 1970 of a date without a time, in each of `ORDERS`, or NaN."""
    words = re.findall(r"[0-9]+|[a-z]+|\S", _FILLERS.sub(" ", text[:100]))
    sizes = {1: "n", 2: "n", 4: "y", 8: "c"}
    shape = " ".join(sizes.get(len(word), "?") if word.isdigit() else "b" for word in words)
    if len(words) == 2 and "b" not in shape and not re.search("[-/年]", text):
        shape = "?"  # 2024.5 is a number.
    formats = _FORMATS.get(shape, [""] * 3)
    if any(len(word) > 3 and word.isalpha() for word in words):
        formats = [form.replace("%b", "%B") for form in formats]
    numbers = dict.fromkeys(formats, np.nan)
    for form in filter(None, numbers):
        with suppress(ValueError):
            day = datetime.strptime(" ".join(words), form)
            if "%y" in form:
                day = day.replace(year=first_year + (day.year - first_year) % 100)
            numbers[form] = day.toordinal() - _EPOCH
    return [numbers[form] for form in formats]


def _fitting_orders(readings: np.ndarray, given: Order | None, usual: float | None) -> list[Order]:
    """The orders in which the most days are valid, from their ``readings`` in each.

    Nearly any ``15/01/24`` could be of 2015. That is considered only if it brings the days closer
    to each other, or to the time ``usual``.
    """
    valid = (~np.isnan(readings)).sum(axis=1)
    fitting = [order for order, count in zip(ORDERS, valid, strict=True) if count == valid.max()]
    if len(fitting) > 1 and "ymd" in fitting and given != "ymd" and valid.max():
        days = readings[[ORDERS.index(order) for order in fitting]]
        distances = [np.nanstd(days, axis=1)]
        if usual is not None and not given:
            distances.append(np.nanmean(np.abs(days - usual / DAY), axis=1))
        if all(2 * each[-1] >= min(each[:-1]) for each in distances):
            fitting.pop()
    return fitting

"""Parsing numbers with a currency, a percent sign or an accountant's brackets."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from singax.data.kinds.cells import is_missing
from singax.data.table import Decimal, parse_number

_SIGNS = {
    "$": "USD CAD AUD NZD MXN SGD HKD TWD ARS CLP COP",
    "¥": "JPY CNY",
    "kr": "SEK NOK DKK ISK",
    **{"US$": "USD", "C$": "CAD", "CA$": "CAD", "A$": "AUD", "AU$": "AUD", "NZ$": "NZD"},
    **{"HK$": "HKD", "S$": "SGD", "NT$": "TWD", "MX$": "MXN", "R$": "BRL", "€": "EUR", "£": "GBP"},
    **{"₹": "INR", "Rs": "INR PKR", "₩": "KRW", "₽": "RUB", "₺": "TRY", "₪": "ILS", "₫": "VND"},
    **{"₱": "PHP", "฿": "THB", "₴": "UAH", "₦": "NGN", "zł": "PLN", "Kč": "CZK", "Ft": "HUF"},
    **{"Fr": "CHF", "Rp": "IDR", "円": "JPY", "元": "CNY"},
}
_CURRENCIES = {sign: frozenset(codes.split()) for sign, codes in _SIGNS.items()}
_CODES = frozenset({"AED", "EGP", "KES", "MYR", "RON", "SAR", "ZAR"}).union(*_CURRENCIES.values())
_CURRENCIES |= {code: frozenset({code}) for code in _CODES}
_UNITS = {unit: unit for unit in ("", "%", *_CURRENCIES)} | {code.lower(): code for code in _CODES}

_AROUND_DIGITS = re.compile(r"([^0-9]*?)([.,]?[0-9](?:.*[0-9])?)([^0-9]*)")
_SIGNED = {"": 1, "+": 1, "-": -1, "()": -1}
_LAKHS = re.compile(r"[1-9][0-9]?(,[0-9]{2})+,[0-9]{3}(\.[0-9]*)?")
_MINUS = str.maketrans(dict.fromkeys("\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{FIGURE DASH}", "-"))
_INFINITY = re.compile(r"([+-]?)(inf|infinity|∞)", re.IGNORECASE)
_WRITTEN_WITH_A_POINT = ("", "%", "$", "US$", "USD", "£", "GBP")


class Amounts(NamedTuple):
    """Parsed cells, with an array entry for each.

    Attributes:
        values: float64, with percentages as fractions, and NaN where there is no number.
        units: "%", a currency's sign or code, or "".
        wrong: The cells that are neither missing nor numbers.
        decimal: The decimal mark that some cells demand, if any do.
        doubtful: If none do, the cells such as ``1.234 €``, whose value depends on the mark.
    """

    values: np.ndarray
    units: np.ndarray
    wrong: np.ndarray
    decimal: Decimal | None
    doubtful: np.ndarray


def parse_amounts(values: Sequence[str] | np.ndarray, decimal: Decimal = ".") -> Amounts:
    """Parse one column's distinct cells. ``decimal`` is the mark to take if they fit both.

    >>> parse_amounts(["1.234,5 €", "(30)", "12%", "NA"]).values.tolist()
    [1234.5, -30.0, 0.12, nan]
    """
    readings = [_readings(cell) for cell in values]
    point, comma = (np.array([each[i] for each in readings], np.float64) for i in (0, 1))
    units = np.array([each[2] for each in readings], object)
    votes = int(np.isnan(point).sum() - np.isnan(comma).sum())
    settled: Decimal | None = None
    if (np.isnan(point) != np.isnan(comma)).any():
        settled = "," if votes > 0 else "." if votes else decimal
    numbers = comma if (settled or decimal) == "," else point
    doubtful = ~np.isnan(numbers) & (point != comma) & (settled is None)
    if decimal == ".":
        doubtful[doubtful] = [
            not _is_english(values[i], units[i]) for i in np.flatnonzero(doubtful)
        ]
    wrong = np.isnan(numbers) & ~is_missing(values, marks=True)
    return Amounts(numbers, units, wrong, settled, doubtful)


def _readings(cell: str) -> tuple[float, float, str]:
    """A cell's value with a decimal point and with a decimal comma, or NaN, and its unit."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).translate(_MINUS)
    if not (parts := _AROUND_DIGITS.fullmatch(cell)):
        infinite = _INFINITY.fullmatch(cell)
        value = float(f"{infinite[1]}inf") if infinite else math.nan
        return value, value, ""
    before, digits, after = parts.groups()
    if digits[0] == "." and before[-1:].isalpha():  # Rs.50
        digits = digits[1:]
    unit = _UNITS.get(before.strip("+-( .") + after.strip("-) ."))
    sign = _SIGNED.get("".join(mark for mark in before + after if mark in "+-()"))
    if unit is None or sign is None:
        return math.nan, math.nan, ""
    if _LAKHS.fullmatch(digits):
        digits = digits.replace(",", "")
    # Dividing by 100 would round twice, and 12.3% would differ from 0.123.
    digits += "e-2" if unit == "%" else ""
    point, comma = parse_number(digits, "."), parse_number(digits, ",")
    return (
        math.nan if point is None else sign * point,
        math.nan if comma is None else sign * comma,
        unit,
    )


def _is_english(cell: str, unit: str) -> bool:
    """Whether a cell such as ``$1,234`` or ``1.234%`` is at home only with a decimal point."""
    if "." in cell:
        return unit in _WRITTEN_WITH_A_POINT
    return cell.rstrip(" )-")[-1].isdigit()


def same_unit(one: str, other: str) -> bool:
    """Whether two units may be the same, as ``$`` and ``USD`` are."""
    return one == other or bool(_CURRENCIES.get(one, set()) & _CURRENCIES.get(other, set()))


def layout(cell: str) -> str:
    """Where a cell has its unit: ``-$1,234.5`` gives ``$#``, and ``12 €`` gives ``#€``."""
    return re.sub(r"[0-9][0-9.,']*", "#", re.sub(r"[-+()\s]", "", cell.translate(_MINUS)))

"""Parsing numbers with a currency, a percent sign or an accountant's brackets."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from singax.data.kinds.cells import MISSING_MARKS
from singax.data.table import Decimal, Table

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

_AROUND_DIGITS = r"^(?P<before>\D*?)(?P<digits>[.,]?\d(?:.*\d)?)(?P<after>\D*)$"
_MARKS: tuple[Decimal, ...] = (".", ",")
_SIGNED = {"": 1, "+": 1, "-": -1, "()": -1}
_LAKHS = r"^[1-9]\d?(,\d\d)+,\d{3}(\.\d*)?$"
_ACCOUNTING_ZERO = r"^(?:(\w{0,2}\p{Sc}|[A-Z]{3}) *-|- *(\p{Sc}|[A-Z]{3}))$", r"\1 0 \2"
"""A spreadsheet's accounting format shows 0 as a dash beside the currency."""
_MINUSES = "\N{MINUS SIGN}\N{EN DASH}\N{HYPHEN}\N{FIGURE DASH}"
_INFINITY = re.compile(rf"([+{_MINUSES}-]?)(inf|infinity|∞)", re.IGNORECASE)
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
    return _with_one_mark(values, _readings(values), decimal, binding=False)


def column_amounts(
    table: Table, name: str, decimal: Decimal, *, binding: bool = False
) -> tuple[np.ndarray, np.ndarray, Amounts]:
    """A column's `Table.distinct` cells and codes, with `parse_amounts` of the cells.

    Args:
        binding: Take ``decimal`` even if most cells demand the other mark.
    """
    (cells, codes), readings = table.map_distinct(name, _readings)
    return cells, codes, _with_one_mark(cells, readings, decimal, binding=binding)


def _with_one_mark(
    values: Sequence[str] | np.ndarray,
    readings: tuple[np.ndarray, ...],
    decimal: Decimal,
    *,
    binding: bool,
) -> Amounts:
    point, comma, units, english = readings
    votes = int(np.isnan(point).sum() - np.isnan(comma).sum())
    settled: Decimal | None = None
    if binding:
        settled = decimal
    elif (np.isnan(point) != np.isnan(comma)).any():
        settled = "," if votes > 0 else "." if votes else decimal
    numbers = comma if (settled or decimal) == "," else point
    doubtful = ~np.isnan(numbers) & (point != comma) & (settled is None)
    if decimal == ".":
        doubtful &= ~english
    wrong = np.zeros(len(numbers), bool)
    for at in np.flatnonzero(np.isnan(numbers)).tolist():
        if infinite := _INFINITY.fullmatch(values[at]):
            numbers[at] = math.inf if infinite[1] in "+" else -math.inf
        else:
            wrong[at] = values[at].lower() not in MISSING_MARKS
    return Amounts(numbers, units, wrong, settled, doubtful)


def _readings(values: Sequence[str] | np.ndarray) -> tuple[np.ndarray, ...]:
    """Each cell's value with a decimal point and with a comma, or NaN, and its unit.

    The fourth array marks cells such as ``$1,234`` and ``1.234%``, which go only with a point.
    """
    if not len(values):  # A column of plain numbers asks for this, and a table may have thousands.
        return np.zeros(0), np.zeros(0), np.zeros(0, object), np.zeros(0, bool)
    import pyarrow as pa
    import pyarrow.compute as pc

    cells = pc.utf8_normalize(pa.array(values, pa.string()), "NFKC")
    cells = pc.replace_substring_regex(cells, f"[{_MINUSES}]", "-")
    cells = pc.replace_substring_regex(cells, r"^([^\d.]*[A-Za-z])\.", r"\1 ")  # Rs.50
    cells = pc.replace_substring_regex(cells, *_ACCOUNTING_ZERO)
    found = pc.extract_regex(cells, _AROUND_DIGITS)
    before, digits, after = (pc.struct_field(found, part).fill_null("") for part in range(3))
    around = pc.binary_join_element_wise(before, after, "0").dictionary_encode()
    known = [_sign_and_unit(*text.split("0")) for text in around.dictionary.to_pylist()]
    codes = around.indices.to_numpy()
    signs = np.array([sign for sign, _, _ in known])[codes]
    units = np.array([unit for _, unit, _ in known], object)[codes]
    unit_last = np.array([last for _, _, last in known], bool)[codes]
    with_point = np.array([unit in _WRITTEN_WITH_A_POINT for _, unit, _ in known], bool)[codes]
    english = np.where(np.asarray(pc.match_substring(digits, ".")), with_point, ~unit_last)
    lakhs = pc.match_substring_regex(digits, _LAKHS)
    digits = pc.if_else(lakhs, pc.replace_substring(digits, ",", ""), digits)
    # Dividing by 100 would round twice, and 12.3% would differ from 0.123.
    digits = pc.if_else(units == "%", pc.binary_join_element_wise(digits, "e-2", ""), digits)
    point, comma = (
        Table.from_arrow({"": digits}, len(digits), mark).parse("")[0] for mark in _MARKS
    )
    return signs * point, signs * comma, units, english


def _sign_and_unit(before: str, after: str) -> tuple[float, str, bool]:
    """What the text around a cell's digits says: 1, -1 or NaN; the unit; and whether it is last."""
    last = after.strip("-) .")
    unit = _UNITS.get(unicodedata.normalize("NFC", before.strip("+-( .") + last))
    sign = _SIGNED.get("".join(mark for mark in before + after if mark in "+-()"))
    return (math.nan, "", False) if unit is None or sign is None else (sign, unit, bool(last))


def same_unit(one: str, other: str) -> bool:
    """Whether two units may be the same, as ``$`` and ``USD`` are."""
    return one == other or bool(_CURRENCIES.get(one, set()) & _CURRENCIES.get(other, set()))


def layout(cell: str) -> str:
    """Where a cell has its unit: ``-$1,234.5`` gives ``$#``, and ``12 €`` gives ``#€``."""
    return re.sub(r"[0-9][0-9.,']*", "#", re.sub(rf"[-+()\s{_MINUSES}]", "", cell))

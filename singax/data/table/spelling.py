"""How a cell spells a number or a gap, as spreadsheets write them."""

import re
import unicodedata
from typing import Literal

Decimal = Literal[".", ","]

MISSING_TEXT = frozenset({"", "nan", "#n/a"})
MISSING_NUMBER = MISSING_TEXT | {"na", "n/a", "null", "none", "?", "-"}
"""Cells that stand for a missing number. In a column of text, "NA" may well be a category."""
BOOLEANS = {"false": 0, "true": 1}

MINUS = "\N{MINUS SIGN}"
_SPACES = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
GROUPING: dict[Decimal, str] = {".": "," + _SPACES, ",": "." + _SPACES}
"""The characters that may set off thousands, for each decimal mark."""
NUMBER = {
    mark: re.compile(
        rf"[+{MINUS}-]?(?:(?:[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        rf"(?:[eE][+{MINUS}-]?\d+)?",
        re.ASCII,
    )
    for mark, group in GROUPING.items()
}
_PLAIN = {mark: str.maketrans(mark + MINUS, ".-", group) for mark, group in GROUPING.items()}


def plain_number(cell: str, decimal: Decimal) -> str:
    """A number as Python spells it: with a decimal point, and no thousands separators."""
    return cell.translate(_PLAIN[decimal])


def parse_number(cell: str, decimal: Decimal) -> float | None:
    """Parse a cell such as ``-1,234.5`` with the given decimal mark. None if it is no number."""
    return float(plain_number(cell, decimal)) if NUMBER[decimal].fullmatch(cell) else None


def is_number(cell: str) -> bool:
    """Whether a cell is a number, with either a point or a comma as its decimal mark."""
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def trim_cell(cell: str) -> str:
    """A cell without the spaces around it, in Unicode's composed form."""
    return unicodedata.normalize("NFC", cell).strip()

"""Guessing the kind of an input column, or that it is no input."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from singax.base.errors import InputError
from singax.data.kinds.boolean import parse_booleans
from singax.data.kinds.date.timestamps import parse_dates, parse_times
from singax.data.kinds.text import RUNS
from singax.data.sources.image_files import is_image_name
from singax.starter.config import ColumnGuess, DateOrder
from singax.starter.tables.column import Cells, Column
from singax.starter.tables.headings import is_unnamed, words

_FEW_ROWS = 10
"""In fewer rows than this, values are all different by chance."""
_FEW_CELLS = 6
_FEW_CATEGORIES = 20
_WORD = re.compile(r"[^\W\d_]{2,}")
_WITH_A_UNIT = re.compile(r"-?\d[\d.,]* ?[^\W\d_]{1,5}\.?")
_MONTH = r"\b(jan|feb|m[aä]r|apr|ma[iy]|ju[nl]|aug|sep|o[ck]t|nov|d[eé][cz])[a-z]{0,6}\b"
_UNREAD = {
    "if these are dates, write them as 2024-01-31 to use the calendar": re.compile(
        rf"(?=.*\d\d)(?=.*{_MONTH}|.*\d{{4}}\W?[qw]\d|q\d\W|.*\d[-/.]\d\d?[-/.]\d{{4}}|\d{{4}}-\d\d-\d).{{,40}}"
    ),
    "if these are quantities, write them as plain numbers": re.compile(
        rf"[$€£]?{_WITH_A_UNIT.pattern}|\d+(:\d\d){{1,2}}(\.\d+)?"
    ),
}
"""Remarks for cells that look like dates or quantities, in a spelling that no kind reads."""
_DATE_WORDS = frozenset({"date", "datum", "fecha", "day", "dt", "dob", "birthday", "timestamp"})
_VERSIONS = frozenset({"version", "ver", "firmware", "build"})
_ORDERS = {"dmy": ", with the day first", "mdy": ", with the month first"}


def guess_input(column: Column, date_order: DateOrder | None) -> ColumnGuess:
    """Guess what a column other than the label holds.

    Args:
        date_order: The order of dates such as 01/02/2024, if no row settles it.
    """
    if is_nearly_empty(column.filled, len(column.table)):
        some = f"all but {column.filled} of its cells are empty"
        return _dropped(column, some if column.filled else "every cell is empty")
    if column.distinct == 1:
        if column.filled == len(column.table):
            return _dropped(column, f"it is always {column.cells.usual()}")
        # As a quantity it would have no spread, and any other value no bound.
        return _input(column, "category", f"either {column.cells.usual()} or empty")
    if column.is_boolean:
        return _input(column, "boolean", f"only {_two(column.cells)}", plain=True)
    if column.is_numeric:
        return _compact_dates(column) or _numbers(column)
    found = _images(column) or _dates(column, date_order) or _times(column)
    return found or _with_remark(column, _text(column) or _categories(column))


def is_nearly_empty(filled: int, rows: int) -> bool:
    """Whether a column has so few values that all of them might be held out."""
    return filled < min(_FEW_CELLS, rows / 2)


def _input(column: Column, kind: str, why: str, plain: bool = False, **options: Any) -> ColumnGuess:
    if gaps := len(column.table) - column.filled:
        why += f"; {gaps:,} empty"
    return ColumnGuess(column.name, "input", why, kind, options, plain)


def _dropped(column: Column, why: str) -> ColumnGuess:
    return ColumnGuess(column.name, "drop", why)


def _two(cells: Cells) -> str:
    no, yes = (cells.where(parse_booleans(cells.values)[0] == value) for value in (0, 1))
    return f"{no.usual()} and {yes.usual()}"


class Strays(NamedTuple):
    """How a job deals with a few unreadable cells: its options, and the end of its reason."""

    options: dict[str, Any]
    why: str

    @classmethod
    def of(cls, cells: Cells | None) -> "Strays":
        if cells is None or not cells.rows:
            return cls({}, "")
        return cls({"unreadable": "missing"}, f"; {cells.rows:,} such as {cells.usual(2)} are gaps")


def _numbers(column: Column) -> ColumnGuess:
    if column.is_whole and len(column.table) > 2:
        if why := _why_row_names(column):
            return ColumnGuess(column.name, "id", why)
        if why := _why_codes(column):
            return _input(column, "category", f"{column.distinct:,} codes, since {why}")
    recur = 2 * column.distinct <= column.filled
    if column.meaning == "code" and recur and not column.unit and not column.is_whole:  # 3.10
        return _input(column, "category", f"{column.distinct:,} codes, since its heading says so")
    strays = Strays.of(column.number_strays)
    why, plain = describe_numbers(column) + strays.why, not (column.unit or strays.options)
    if _may_count_time(column):
        why, plain = f"{why}; if these are dates, save them as dates to use the calendar", False
    return _input(column, "number", why, plain, **strays.options)


def _may_count_time(column: Column) -> bool:
    """Whether numbers under a date's heading may be a spreadsheet's days, or Unix times."""
    if not _DATE_WORDS.intersection(words(column.name)):
        return False
    least, most = np.nanmin(column.numbers), np.nanmax(column.numbers)
    return any(low <= least and most <= high for low, high in ((2e4, 6e4), (1e8, 3e12)))


def describe_numbers(column: Column) -> str:
    """The unit and the range of a column of numbers."""
    known = column.numbers[~np.isnan(column.numbers)]
    what = {"": "whole numbers" if column.is_whole else "numbers", "%": "percentages, as fractions"}
    ends = (f"{v:,.0f}" if 9999 < abs(v) < 1e15 else f"{v:.4g}" for v in (known.min(), known.max()))
    return f"{what.get(column.unit, f'amounts in {column.unit}')} from {' to '.join(ends)}"


def _why_row_names(column: Column) -> str | None:
    """Why whole numbers are IDs. Being sorted or all different is not enough: measurements are."""
    steps = np.diff(column.numbers)
    if is_unnamed(column.name) and (column.is_unique or np.mean(steps == 1) > 0.9):
        return "an unnamed column of row numbers"
    if _is_named_id(column):
        return "its heading says so, and few rows share a value"
    if (
        not column.is_unique
        or column.filled < _FEW_ROWS
        or column.meaning in ("quantity", "rating")
    ):
        return None
    if column.meaning == "counter":
        return "its heading says so, and no two rows share a value"
    if column.meaning == "code" or (column.with_leading_zero and column.filled > _FEW_CATEGORIES):
        return "codes that differ from row to row"
    first = column.name == next(iter(column.table.cells))
    start = column.numbers[0]
    counts = start in (0, 1) or (first and not 1500 <= start <= 2100)
    # A lone letter is a variable, such as the x of a curve.
    if counts and np.mean(steps == 1) > 0.95 and len(column.name) > 1:
        return "it counts the rows"
    return None


def _is_named_id(column: Column) -> bool:
    """Whether the heading names an ID, and its values have too few rows each to learn from."""
    return column.meaning == "id" and 2 * column.distinct > column.filled


def _why_codes(column: Column) -> str | None:
    if column.meaning in ("id", "code"):
        return "its heading names a code"
    if column.meaning == "group" and 2 * column.distinct <= column.filled:
        return "its heading names a group"
    if column.meaning != "quantity" and column.with_leading_zero:
        return f'"{column.with_leading_zero}" has a leading zero'
    if column.meaning is None and _looks_like_postcodes(column):
        return "they recur and have up to five digits, as postcodes do"
    return None


def _looks_like_postcodes(column: Column) -> bool:
    """Tell postcodes by their values alone, since a spreadsheet removes their leading zeros."""
    if not _FEW_CELLS <= column.distinct <= column.filled / _FEW_ROWS:
        return False
    values = np.unique(column.numbers[~np.isnan(column.numbers)])
    in_range = values[0] >= 500 and 10_000 <= values[-1] <= 99_999
    # Measurements that recur are round, or lie close together.
    return bool(in_range and np.mean(values % 5 == 0) < 0.6 and np.ptp(values) > 20 * len(values))


def _compact_dates(column: Column) -> ColumnGuess | None:
    """Whole numbers such as 20240301, if all of them are dates and the heading or the span agrees."""
    if not column.is_whole or column.words.rows or column.meaning in ("id", "code", "counter"):
        return None
    least, most = np.nanmin(column.numbers), np.nanmax(column.numbers)
    named = _DATE_WORDS.intersection(words(column.name))
    if not (least >= 1900_01_01 and most <= 2099_12_31 and (named or column.distinct >= _FEW_ROWS)):
        return None
    if parse_dates(column.cells.values).wrong.any():
        return None
    return _input(column, "date", f"dates such as {column.cells.usual()}")


def _dates(column: Column, order: DateOrder | None) -> ColumnGuess | None:
    if _VERSIONS.intersection(words(column.name)[-1:]):  # 1.2.10
        return None
    if (wrong := column.strays(parse_dates, column.cells)) is None:
        return None
    cells, strays = column.cells, Strays.of(wrong)
    dates = parse_dates(cells.values)
    why, found = f"dates such as {cells.where(~dates.wrong).usual()}", dates.order
    if dates.doubtful.any():
        if order is None:
            raise InputError(
                f'no row of column "{column.name}" tells whether the day or the month comes first '
                f"in {cells.where(dates.doubtful).usual()}",
                hint="say which: --date-order dmy, or --date-order mdy",
            )
        why, found = why + _ORDERS.get(order, "") + ", as --date-order says", order
    elif found in _ORDERS:
        why += _ORDERS[found] + ", as some rows show"
    options: dict[str, Any] = {"order": found} if found in _ORDERS or dates.doubtful.any() else {}
    return _input(column, "date", why + strays.why, **options, **strays.options)


def _times(column: Column) -> ColumnGuess | None:
    if (wrong := column.strays(parse_times, column.cells)) is None:
        return None
    strays = Strays.of(wrong)
    example = column.cells.where(~np.isin(column.cells.values, wrong.values)).usual()
    return _input(column, "time", f"times of day such as {example}{strays.why}", **strays.options)


def _images(column: Column) -> ColumnGuess | None:
    if 2 * sum(map(is_image_name, column.sample)) <= len(column.sample):
        return None
    if any("://" in cell for cell in column.sample):
        return _dropped(column, "addresses of images; download them and give their paths")
    return _input(column, "image", f"paths of images such as {column.cells.usual()}")


def _text(column: Column) -> ColumnGuess | None:
    """Free text: long cells, or mostly different ones that have words in common."""
    cells = column.cells
    repeated = cells.counts[cells.counts >= 5].sum() / cells.rows
    # Scripts without spaces have a word in about every two characters.
    sample = [re.sub(f"({RUNS.removesuffix('+')}{{2}})", r"\1 ", cell) for cell in column.sample]
    found = [_WORD.findall(cell.lower()) for cell in sample]
    length = float(np.mean([len(each) for each in found]))
    spaced = np.mean([bool(re.search(r"[\s;|,]", cell)) for cell in sample])
    if spaced < 0.2:
        return None
    sentences = length >= 4 and (column.distinct > _FEW_CATEGORIES or repeated < 0.5)
    different = list(dict(zip(sample, found, strict=True)).values())
    counts = Counter(word for each in different for word in set(each))
    common = {word for word, count in counts.items() if 3 <= count < 0.95 * len(different)}
    shared = np.mean([not common.isdisjoint(each) for each in different])
    # Where whole cells recur, they tell more than the words that a minority of them have.
    wordy = shared > (0.2 if column.is_unique else 0.5) and column.distinct > _FEW_CATEGORIES
    if not sentences and not (wordy and repeated < 0.5):
        return None
    why = f"{column.distinct:,} different texts, which share words"
    # In a few rows, the training ones may have no word in common.
    options: dict[str, Any] = {} if sum(counts[word] for word in common) > 50 else {"min_count": 1}
    why = f"free text of about {length:.0f} words" if sentences else why
    return _input(column, "text", why, **options)


def _with_remark(column: Column, guess: ColumnGuess) -> ColumnGuess:
    if guess.role == "drop" or column.distinct < _FEW_ROWS or column.meaning in ("id", "code"):
        return guess
    for remark, pattern in _UNREAD.items():
        if np.mean([bool(pattern.fullmatch(cell[:50].lower())) for cell in column.sample]) > 0.9:
            return replace(guess, reason=f"{guess.reason}; {remark}", plain=False)
    return guess


def _categories(column: Column) -> ColumnGuess:
    if _is_named_id(column) or (column.is_unique and column.filled >= _FEW_ROWS):
        if all(map(_WITH_A_UNIT.fullmatch, column.sample)):
            why = f"numbers with a unit, such as {column.cells.usual()}; remove it to use them"
            return _dropped(column, why)
        why = f"{column.distinct:,} different values in {column.filled:,} rows"
        return ColumnGuess(column.name, "id", why)
    more = ", ..." if column.distinct > 3 else ""
    why = f"{column.distinct:,} values: {column.cells.usual(3)}{more}"
    return _input(column, "category", why, plain=True)

"""Tables of named columns: parsing numbers as spreadsheets write them, and writing CSV."""

import csv
import json
import re
import unicodedata
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from decimal import Decimal as ExactNumber
from pathlib import Path
from typing import Any, Literal

import numpy as np

from singax.base.errors import InputError, suggest
from singax.base.files import replacing, writing
from singax.data.columns import LazyColumn, digest, refuse_rows

Decimal = Literal[".", ","]

MISSING_TEXT = frozenset({"", "nan", "#n/a"})
MISSING_NUMBER = MISSING_TEXT | {"na", "n/a", "null", "none", "?", "-"}
"""Cells that stand for a missing number. In a column of text, "NA" may well be a category."""
BOOLEANS = {"false": 0, "true": 1}
_MAX_COLUMNS_SHOWN = 10

_SPACES = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
_GROUPING: dict[Decimal, str] = {".": "," + _SPACES, ",": "." + _SPACES}
_NUMBER = {
    mark: re.compile(
        rf"[+-]?(?:(?:[1-9]\d{{0,2}}(?:[{group}]\d{{3}})+|\d+)(?:[{mark}]\d*)?|[{mark}]\d+)"
        r"(?:[eE][+-]?\d+)?",
        re.ASCII,
    )
    for mark, group in _GROUPING.items()
}
_PLAIN = {mark: str.maketrans(mark, ".", group) for mark, group in _GROUPING.items()}


def parse_number(cell: str, decimal: Decimal) -> float | None:
    """Parse a cell such as ``-1,234.5`` with the given decimal mark. None if it is no number."""
    cell = cell.replace("\N{MINUS SIGN}", "-")
    return float(cell.translate(_PLAIN[decimal])) if _NUMBER[decimal].fullmatch(cell) else None


def _plain_numbers(cells: list[str], decimal: Decimal) -> np.ndarray | None:
    """Parse a column quickly if it has only digits, signs and decimal marks; else give None."""
    if re.search(rf"[^0-9eE+{decimal}-]", "".join(cells)):
        return None
    try:
        plain = cells if decimal == "." else [cell.replace(",", ".") for cell in cells]
        return np.array([cell or "nan" for cell in plain], np.float64)
    except ValueError:
        return None


def is_number(cell: str) -> bool:
    """Whether a cell is a number, with either a point or a comma as its decimal mark."""
    return parse_number(cell, ".") is not None or parse_number(cell, ",") is not None


def find_column(name: str, names: Collection[str]) -> str:
    """Find the column ``name`` among ``names``, ignoring case and spaces versus underscores.

    Raises:
        InputError: No column matches, or several do.
    """
    if len(matches := _matches(name, names)) != 1:
        raise InputError(f'there is no column "{name}"', hint=suggest(name, names))
    return matches[0]


def _matches(name: str, names: Collection[str]) -> list[str]:
    if name in names:
        return [name]
    return [other for other in names if _normalised_name(other) == _normalised_name(name)]


def _normalised_name(name: str) -> str:
    return re.sub(r"[\s_]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def trim_cell(cell: str) -> str:
    """A cell without the spaces around it, in Unicode's composed form."""
    return unicodedata.normalize("NFC", cell).strip()


def is_text(values: np.ndarray) -> bool:
    """Whether an array holds strings, bytes or Python objects, and not numbers."""
    return values.dtype.kind in "OSUT"


def as_text(values: np.ndarray) -> np.ndarray:
    """Convert to an object array of strings. Both 3 and 3.0 become "3", and None becomes ""."""
    if values.dtype.kind == "f":
        cells = [str(value).removesuffix(".0") for value in values.flat]
    elif values.dtype.kind == "S":
        cells = [value.decode(errors="replace") for value in values.flat]
    elif values.dtype.kind == "O" and set(map(type, values.flat)) == {str}:
        return values
    else:
        cells = ["" if value is None else str(value) for value in values.flat]
    return np.array(cells, object).reshape(values.shape)


@dataclass(frozen=True, eq=False)
class Table(LazyColumn):
    """A table of named columns of text or numbers, which serves as one field's `Column`."""

    cells: Mapping[str, np.ndarray]
    count: int
    decimal: Decimal = "."

    @classmethod
    def from_arrow(cls, columns: Mapping[str, Any], count: int, decimal: Decimal = ".") -> "Table":
        """A table of NumPy arrays and of Arrow arrays of strings, in which a null is ""."""
        cells = {
            name: c if isinstance(c, np.ndarray) else as_text(np.array(c.to_pylist(), object))
            for name, c in columns.items()
        }
        return cls(cells, count, decimal)

    @property
    def in_memory(self) -> bool:
        return True

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, rows: np.ndarray, /) -> "Table":
        return Table({k: cells[rows] for k, cells in self.cells.items()}, len(rows), self.decimal)

    def digest(self) -> bytes:
        return b"".join(digest(_long_integers_as_floats(cells)) for cells in self.cells.values())

    def select(self, names: Iterable[str]) -> "Table":
        """A table of only the columns ``names``."""
        return Table({name: self.cells[name] for name in names}, self.count, self.decimal)

    def trimmed(self, keep: Collection[str] = ()) -> "Table":
        """A table whose strings are trimmed, so that a stray space makes no class of its own.

        Args:
            keep: The columns to leave as they are.
        """

        def trim(cells: np.ndarray) -> np.ndarray:
            found = (trim_cell(cell) if isinstance(cell, str) else cell for cell in cells)
            return np.fromiter(found, object, len(cells))

        cells = {k: c if k in keep or not is_text(c) else trim(c) for k, c in self.cells.items()}
        return Table(cells, self.count, self.decimal)

    def find(self, name: str) -> str:
        """The table's own spelling of the column ``name``. Raises `InputError` if it has none."""
        return find_column(name, self.cells)

    def find_all(self, names: Iterable[str]) -> list[str]:
        """The table's own spellings of the columns ``names``, leaving out any that it lacks."""
        return [found for name in names for found in _matches(name, self.cells)[:1]]

    def text(self, name: str) -> np.ndarray:
        """Read a column as strings, with "" for missing cells."""
        cells = as_text(self.cells[self.find(name)]).tolist()
        missing = {cell for cell in set(cells) if cell.lower() in MISSING_TEXT}
        return np.array(["" if c in missing else c for c in cells] if missing else cells, object)

    def distinct(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """A column's different cells as trimmed strings, with "" for missing ones.

        Returns:
            The strings, in no particular order, and each row's index into them, as int32.
        """
        found: dict[str, int] = {}
        texts = as_text(self.cells[self.find(name)]).tolist()
        index = {}
        for cell in dict.fromkeys(texts):
            value = "" if (value := trim_cell(cell)).lower() in MISSING_TEXT else value
            index[cell] = found.setdefault(value, len(found))
        return np.array(list(found), object), np.array([index[c] for c in texts], np.int32)

    def is_text(self, name: str) -> bool:
        """Whether a column is stored as text, as all of a CSV file's are, and not as numbers."""
        return is_text(self.cells[self.find(name)])

    def parse(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Parse a column as float64, with NaN for cells that are missing or not numbers.

        Returns:
            The values, and a mask of the cells that hold something other than a number.
        """
        cells = self.cells[self.find(name)]
        if not is_text(cells):
            return cells.astype(np.float64), np.zeros(len(cells), bool)
        texts = as_text(cells).tolist()
        if (values := _plain_numbers(texts, self.decimal)) is not None:
            return values, np.zeros(len(cells), bool)
        known = {cell: parse_number(cell, self.decimal) for cell in set(texts)}
        not_numbers = {
            c for c, value in known.items() if value is None and c.lower() not in MISSING_NUMBER
        }
        values = np.array([known[cell] for cell in texts], np.float64)
        return values, np.array([cell in not_numbers for cell in texts], bool)

    def with_booleans_as_numbers(self, name: str) -> "Table":
        """A table with 1 and 0 for true and false in a column, if it holds nothing but booleans."""
        cells = self.cells[self.find(name)]
        if not is_text(cells):
            return self
        texts, numbers = as_text(cells).tolist(), {}
        for cell in set(texts):
            word = cell.strip().lower()
            numbers[cell] = BOOLEANS.get(word, parse_number(word, self.decimal))
            if numbers[cell] not in (0, 1) and word not in MISSING_NUMBER:
                return self
        return Table({name: np.array([numbers[cell] for cell in texts], np.float64)}, self.count)

    def holds_numbers(self, name: str) -> bool:
        """Whether a column is numeric: at least half of its filled cells are numbers.

        The other cells then count as mistakes, and not as categories.
        """
        values, not_numbers = self.parse(name)
        return bool(np.count_nonzero(~np.isnan(values)) >= np.count_nonzero(not_numbers))

    def sort_keys(self, name: str) -> np.ndarray:
        """Values that sort and compare as a column's cells do, even numbers too long for float64.

        They are text, with "" for missing cells, unless all cells are numbers; then NaN is missing.
        """
        values, not_numbers = self.parse(name)
        if not_numbers.any():
            return self.text(name)
        if not (np.abs(values) >= 2**53).any():
            return values
        known = ~np.isnan(values)
        cells = as_text(self.cells[self.find(name)][known])
        plain = (c.replace("\N{MINUS SIGN}", "-").translate(_PLAIN[self.decimal]) for c in cells)
        values[known] = np.unique(list(map(ExactNumber, plain)), return_inverse=True)[1]
        return values

    def missing_cells(self, name: str) -> np.ndarray:
        """A mask of the missing cells of a column."""
        if not self.holds_numbers(name):
            return self.text(name) == ""
        values, not_numbers = self.parse(name)
        return np.isnan(values) & ~not_numbers

    def numbers(self, name: str, *, missing_ok: bool = False) -> np.ndarray:
        """Read a column as float64. A cell that is no finite float32 raises `InvalidRows`."""
        values, not_numbers = self.parse(name)
        cells = self.cells[self.find(name)]
        hint = "correct the cell; if the column holds categories, list it under `categorical`"
        refuse_rows(cells, not_numbers, f'"{{}}" is not a number, in column "{name}"', hint)
        too_large = np.abs(values) > np.finfo(np.float32).max
        refuse_rows(cells, too_large, f'{{}} is too large, in column "{name}"')
        if not missing_ok:
            refuse_missing(name, np.isnan(values))
        return values

    def matrix(self) -> np.ndarray:
        """Stack the columns as ``[rows, columns]``: int64 if all cells are whole, else float64."""
        columns = [self.numbers(name) for name in self.cells]
        values = np.stack(columns, axis=1) if columns else np.empty((self.count, 0))
        fits = (values == np.rint(values)).all() and (np.abs(values) < 2**31).all()
        return values.astype(np.int64) if fits else values


def _long_integers_as_floats(cells: np.ndarray) -> np.ndarray:
    """A column of Python's integers and None as float64, the form in stored runs' fingerprints."""
    integers = cells.dtype == object and all(isinstance(cell, int | None) for cell in cells)
    return cells.astype(np.float64) if integers else cells


def refuse_missing(name: str, missing: np.ndarray) -> None:
    """Raise `InvalidRows` for the rows in which column ``name`` has a ``missing`` cell."""
    hint = (
        "fill it in, or train with a rule: `missing: mean` or `median` fills in inputs, "
        "`missing: drop` leaves out such rows, and `unlabelled: drop` those without a label"
    )
    refuse_rows(missing, missing, f'column "{name}" is empty or NaN', hint)


def counts_by_column(counts: Mapping[str, int], examples: Mapping[str, str] | None = None) -> str:
    """Describe counts for a warning, the largest first: ``2 in "town" (such as "Bern"), ...``."""
    ordered = sorted(counts, key=lambda name: -counts[name])
    parts = []
    for name in ordered[:_MAX_COLUMNS_SHOWN]:
        parts.append(f'{counts[name]:,} in "{name}"')
        if examples and name in examples:
            parts[-1] += f" (such as {json.dumps(examples[name][:40], ensure_ascii=False)})"
    if rest := ordered[_MAX_COLUMNS_SHOWN:]:
        parts.append(f"{sum(counts[name] for name in rest):,} in {len(rest):,} more")
    return ", ".join(parts)


def write_csv(path: Path, table: Mapping[str, np.ndarray]) -> None:
    """Write columns, given by heading, to a UTF-8 CSV file. The file is replaced atomically."""
    headings = [_escape_formula(heading) for heading in table]
    columns = [
        [_escape_formula(c) for c in as_text(v)] if is_text(v) else v for v in table.values()
    ]
    # Without a BOM a spreadsheet misreads accents; with one, scripts misread the first heading.
    texts = [headings, *(column for column in columns if isinstance(column, list))]
    encoding = "utf-8" if all(cell.isascii() for text in texts for cell in text) else "utf-8-sig"
    with (
        writing(path),
        replacing(path) as scratch,
        scratch.open("w", encoding=encoding, newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(headings)
        writer.writerows(zip(*columns, strict=True))


def _escape_formula(text: str) -> str:
    """Prefix a quote to text that a spreadsheet would run as a formula (CSV injection)."""
    formula = text.startswith(("=", "+", "-", "@", "\t", "\r")) and parse_number(text, ".") is None
    return "'" + text if formula else text

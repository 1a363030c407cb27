"""Reading one sheet of an Excel workbook as a table."""

import functools
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.downloads import check_not_placeholder
from singax.base.errors import InputError, Problem, Problems, import_extra, suggest
from singax.base.files import display_path, reading
from singax.base.position import Position
from singax.data.readers.chunks import Chunk, TableFile
from singax.data.readers.tables import layout
from singax.data.readers.tables.cells import heading_text, python_cells
from singax.data.rows import RowPosition, file_position
from singax.data.table import Table, counts_by_column

log = logging.getLogger("singax")

_SAVE_AGAIN = "open it in a spreadsheet program and save it, which computes the formulas"

Header = bool | Callable[[list[str]], bool]
"""Whether the first row names the columns, or a function that decides from its cells."""
Values = dict[int, list[Any]]
"""The values of a sheet's cells, by row number."""


@dataclass(frozen=True)
class Worksheet(os.PathLike[str]):
    """The path of a workbook, together with the name of the sheet to read."""

    path: Path
    name: str

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)


class _Error(str):
    """The value of a cell that shows an error, such as ``#DIV/0!``."""


def read_xlsx(
    path: Path, sheet: str | None = None, *, header: Header = True
) -> tuple[Table, Callable[[int], RowPosition]]:
    """Read a sheet, by default the one that `choose_sheet` picks. Also returns each row's position.

    Titles, empty rows and totals are treated as in a CSV file.
    """
    chunk = _read(path, choose_sheet(path, sheet), header)
    return chunk.table, chunk.locate


def open_xlsx(path: Path, sheet: str | None = None, *, header: Header = True) -> TableFile:
    """Offer what `read_xlsx` reads in chunks. The sheet is read at once, since it is not large."""
    table, locate, lines, *_ = _read(path, choose_sheet(path, sheet), header)

    def chunk(first: int, size: int) -> Chunk:
        assert lines is not None
        rows = np.arange(first, min(first + size, len(table)))
        return Chunk(table[rows], lambda row: locate(first + row), lines[rows])

    return TableFile(len(table), lambda n: (chunk(at, n) for at in range(0, len(table), n)))


def choose_sheet(path: Path, name: str | None = None, usual: str | None = None) -> str:
    """The workbook's own spelling of the sheet ``name``.

    Without a name it is ``usual`` if there is such a sheet, and otherwise the first visible one that
    holds a table. A warning then names the other visible sheets that have cells.
    """
    with _opened(path) as book:
        names = [sheet.title for sheet in book.worksheets]
        if name is not None:
            if found := [n for n in names if n.strip().casefold() == name.strip().casefold()]:
                return name if name in found else found[0]
            cause = f'there is no sheet "{name}"'
            raise InputError(cause, file_position(path), hint=suggest(name, names))
        widths = {s.title: _widths(s) for s in book.worksheets if s.sheet_state == "visible"}
    if not (filled := [title for title in widths if widths[title]]):
        raise InputError("there are no rows", file_position(path))
    tables = [title for title in filled if sum(width > 1 for width in widths[title]) > 1]
    chosen: str = usual if usual and usual in filled else (tables or filled)[0]
    if others := ", ".join(f'"{title}"' for title in filled if title != chosen):
        cause = f'the sheet "{chosen}" is read, and not {others}; `sheet` or --sheet picks one'
        log.warning("%s", Problem(cause, file_position(path)))
    return chosen


def _widths(sheet: Any) -> list[int]:
    """The number of filled cells in each of a sheet's first rows that have any."""
    widths = []
    for _, row in _rows(sheet):
        if width := sum(cell.value is not None for cell in row):
            widths.append(width)
        if len(widths) == layout.SNIFFED_RECORDS:
            break
    return widths


@contextmanager
def _opened(path: Path, *, formulas: bool = True) -> Iterator[Any]:
    """Open a workbook, whose cells give their ``formulas`` or else those formulas' stored values."""
    with reading(path), path.open("rb") as file, warnings.catch_warnings():
        _refuse_other_formats(file.read(1 << 10), path)
        openpyxl = import_extra("openpyxl", "excel", "reading an Excel workbook")
        warnings.filterwarnings("ignore", module="openpyxl")  # of styles and charts that it skips
        try:
            book = openpyxl.load_workbook(
                file, read_only=True, data_only=not formulas, keep_links=False
            )
            with closing(book):
                if not book.worksheets:
                    raise ValueError("it has no sheet")
                yield book
        except (InputError, MemoryError):
            raise
        except Exception as error:  # openpyxl passes on whatever a damaged part provokes.
            cause = "this is not an Excel workbook, or it is damaged"
            hint = "open it in a spreadsheet program, and save it as .xlsx or CSV"
            raise InputError(cause, file_position(path), detail=str(error), hint=hint) from None


def _refuse_other_formats(start: bytes, path: Path) -> None:
    check_not_placeholder(start, path)
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        cause = "this workbook is in Excel's old .xls format, or it has a password"
        raise InputError(cause, file_position(path), hint="save it as .xlsx without one, or as CSV")


def _rows(sheet: Any) -> Iterator[tuple[int, Any]]:
    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut the table off.
    return enumerate(sheet.iter_rows(), 1)


def _values(path: Path, sheet: str, position: Callable[[int], Position]) -> Values:
    """Read a sheet's values. Only a sheet with formulas is read a second time, for their results."""
    values: Values = {}
    formulas: dict[int, list[int]] = {}
    with _opened(path) as book:
        for number, row in _rows(book[sheet]):
            if filled := [at for at, cell in enumerate(row) if cell.value is not None]:
                values[number] = [_value(cell) for cell in row[: filled[-1] + 1]]
                if places := [at for at in filled if row[at].data_type == "f"]:
                    formulas[number] = places
    if not formulas:
        return values
    with _opened(path, formulas=False) as book:
        for number, row in _rows(book[sheet]):
            for at in formulas.get(number, ()):
                if row[at].value is None and row[at].data_type != "str":  # which is an empty text
                    cause = f"the formula in cell {row[at].coordinate} has no stored value"
                    raise InputError(cause, position(number), hint=_SAVE_AGAIN)
                values[number][at] = _value(row[at])
    results = [values[number][at] for number in formulas for at in formulas[number]]
    if len(results) > 1 and all(type(result) is int and result == 0 for result in results):
        cause = f"all {len(results):,} formulas give 0, as in a workbook that a script wrote"
        log.warning("%s", Problem(cause, position(min(formulas)), hint=_SAVE_AGAIN))
    return values


def _value(cell: Any) -> Any:
    """A cell's value. A number that is shown with leading zeros, such as a zip code, keeps them."""
    value = cell.value
    if cell.data_type == "e":
        return _Error(value)
    if isinstance(value, str):
        return re.sub(r"_x000D_\n?", "\n", value) if value.strip() else None  # Excel's escaped CR
    whole = type(value) in (int, float) and value >= 0 and value % 1 == 0
    if whole and cell.has_style and (pattern := _zero_padding(cell.number_format)):
        digits = str(int(value)).zfill(pattern.count("0"))
        if len(digits) == pattern.count("0"):
            return pattern.replace("0", "{}").format(*digits)
    return value


@functools.lru_cache
def _zero_padding(number_format: str) -> str | None:
    """The zeros and separators of a format that pads with zeros, such as ``00000-0000``."""
    pattern = re.sub(r'^\[\$-\w+\]|[\\"]', "", number_format)
    return pattern if re.fullmatch(r"0[0 -]*0", pattern) else None


def _read(path: Path, sheet: str, header: Header) -> Chunk:
    """Read a sheet, and find the table in it."""
    place = f'{display_path(path)}, sheet "{sheet}"'

    def position(row: int) -> Position:
        return Position(f"{place}, row {row}")

    values, numbers = _without_empty_cells(_values(path, sheet, position))
    lines = list(values)
    start = [_record(line, values) for line in lines[: layout.SNIFFED_RECORDS]]
    titles = layout.count_title_rows(start)
    if not isinstance(header, bool):
        header = bool(start) and header(start[titles].cells)
    titles = titles if header else 0
    if not (lines := lines[titles + header :]):
        raise InputError("there are no rows", Position(place))
    names = start[titles].cells if header else list(map(str, numbers))
    layout.check_headings(names, position(start[titles].line), problems := Problems())
    problems.check()
    columns = {
        name or f"column {numbers[at]}": [values[line][at] for line in lines]
        for at, name in enumerate(names)
    }
    columns = {k: c for k, c in columns.items() if k in names or any(v is not None for v in c)}
    empty = [line for line in range(lines[0], lines[-1]) if line not in values]
    layout.warn_of_skipped_rows(position, start[:titles], empty)
    layout.warn_if_totals_are_data(
        position, _record(lines[-1], values), lambda n: any(n in values[k] for k in lines[:-1])
    )
    if header:
        layout.warn_if_header_is_data(position, start[titles])
    table = Table(_without_errors(columns, Position(place)), len(lines))
    return Chunk(table, lambda row: (Position(place), f"row {lines[row]}"), np.array(lines))


def _without_empty_cells(values: Values) -> tuple[Values, list[int]]:
    """Leave out the empty rows and columns. Also returns the other columns' numbers, from 1."""
    used = sorted({at for row in values.values() for at, v in enumerate(row) if v is not None})
    rows = {k: [row[at] if at < len(row) else None for at in used] for k, row in values.items()}
    filled = {k: row for k, row in rows.items() if row.count(None) < len(row)}
    return filled, [at - used[0] + 1 for at in used]


def _record(line: int, values: Values) -> layout.Record:
    return layout.Record(line, list(map(heading_text, values[line])))


def _without_errors(columns: dict[str, list[Any]], place: Position) -> dict[str, np.ndarray]:
    """Convert the columns. Cells that show an error are empty, with a warning."""
    errors = {name: [v for v in cells if type(v) is _Error] for name, cells in columns.items()}
    if errors := {name: found for name, found in errors.items() if found}:
        counts = {name: len(found) for name, found in errors.items()}
        listed = counts_by_column(counts, {name: found[0] for name, found in errors.items()})
        log.warning("%s", Problem(f"cells that show an error are read as empty: {listed}", place))
    return {
        name: python_cells([None if type(value) is _Error else value for value in cells])
        for name, cells in columns.items()
    }

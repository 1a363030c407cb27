"""Reading CSV files as spreadsheets save them, detecting the delimiter and the decimal mark."""

import csv
import io
import itertools
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from singax.base.errors import MAX_PROBLEMS_SHOWN, InputError, Problem, Problems
from singax.base.files import display_path
from singax.base.notices import note
from singax.base.position import Position
from singax.base.text_files import Encodings, read_text
from singax.data.readers.formats import refuse_other_formats
from singax.data.rows import RowPosition
from singax.data.table import Decimal, Table, is_number, parse_number, trim_cell

log = logging.getLogger("singax")

_DELIMITERS = "\t;,|"
_SNIFFED_RECORDS = 50
_MAX_CELL_CHARACTERS = 2**31 - 1
_TOTAL = re.compile(
    r"((grand )?totals?|sum(me)?|gesamt|totale|totaal|итого|[合总]计|合計):?", re.IGNORECASE
)


class _Record(NamedTuple):
    """One row of a CSV file, with the line that it starts on."""

    line: int
    cells: list[str]

    @property
    def filled(self) -> int:
        return len(self.cells) - self.cells.count("")


@dataclass(frozen=True)
class _Text:
    """The lines of a CSV file, with its name for errors."""

    file: str
    lines: Sequence[str]
    quoted: bool = True
    """Whether quotation marks enclose cells. If not, they are characters like any other."""

    def reader(self, lines: Iterable[str], delimiter: str, **options: Any) -> Any:
        """A `csv.reader` of some lines of this file."""
        csv.field_size_limit(_MAX_CELL_CHARACTERS)
        if not self.quoted:
            options["quoting"] = csv.QUOTE_NONE
        return csv.reader(lines, delimiter=delimiter, **options)

    def position(self, line: int) -> Position:
        return Position(self.file, line, self.lines[line - 1].rstrip("\r\n"))

    def records(self, delimiter: str, empty: list[int]) -> Iterator[_Record]:
        """Parse the rows, with cells stripped of spaces. The lines of empty ones go to ``empty``."""
        # csv.reader accepts a quote that is never closed. It then reads this extra line too.
        lines = itertools.chain(self.lines, ["\n"])
        reader = self.reader(lines, delimiter, skipinitialspace=True)
        line = 1
        try:
            for cells in reader:
                if cells and reader.line_num > len(self.lines):
                    raise csv.Error("a quoted cell never ends")
                if any(trimmed := [cell.strip() for cell in cells]):
                    yield _Record(line, trimmed)
                else:
                    empty.append(line)
                line = reader.line_num + 1
        except csv.Error as error:
            hint = "is a quotation mark left open?"
            raise InputError(f"this is not CSV: {error}", self.position(line), hint=hint) from None


def read_delimited(
    path: Path,
    *,
    delimiter: str | None = None,
    decimal: Decimal | None = None,
    header: bool | Callable[[list[str]], bool] = True,
    encoding: Encodings | None = None,
    usual_decimal: Decimal | None = None,
    prose: Collection[str] = (),
) -> tuple[Table, Callable[[int], RowPosition]]:
    """Read a CSV file as a table of text cells.

    Args:
        delimiter: By default detected.
        decimal: The decimal mark; by default detected.
        header: Whether the first row names the columns, or a function that decides from its cells.
        usual_decimal: The decimal mark to take if the file's numbers fit both.
        prose: For a file of text to tokenize, the headings that the text may have. Cells are then
            not trimmed, and the line ends in them become line feeds.

    Returns:
        The table, and a function from a row number to that row's position in the file.
    """
    refuse_other_formats(path)
    written = read_text(path, encoding)
    lines = list(io.StringIO(unicodedata.normalize("NFC", written), None if prose else ""))
    if lines and (declared := re.fullmatch(r'"?sep=(.)"?[,;\t]*[\r\n]*', lines[0], re.IGNORECASE)):
        delimiter, lines[0] = delimiter or declared[1], "\n"
    text = _Text(display_path(path), lines)
    delimiter = delimiter or _delimiter(text, prose)
    text = _with_quoting(text, delimiter) if prose else text
    empty: list[int] = []
    records = list(text.records(delimiter, empty))
    titles = _count_title_rows(records)
    if not isinstance(header, bool):
        header = bool(records) and header(records[titles].cells)
    skipped, records = (records[:titles], records[titles:]) if header else ([], records)
    if len(records) < (2 if header else 1):
        raise InputError("there are no rows", Position(text.file))
    first = records.pop(0) if header else records[0]
    names = first.cells if header else [str(i + 1) for i in range(len(first.cells))]
    cells = _columns(text, first, names, records)
    others = _without(records, {names.index(name) for name in _among(names, prose)})
    decimal = decimal or _decimal_mark(text, others, delimiter, usual_decimal)
    if prose:
        exact = _by_heading(
            names, _as_written(text, written, delimiter, first if header else None, records)
        )
        cells = {name: exact[name] for name in cells}
    _warn_of_skipped_rows(text, skipped, empty, records)
    _warn_if_totals_are_data(text, records)
    if header:
        _warn_if_header_is_data(text, first)
    starts = [record.line for record in records]
    table = Table(cells, len(records), decimal)
    return table, lambda row: (text.position(starts[row]), f"row {starts[row]}")


def _delimiter(text: _Text, prose: Collection[str]) -> str:
    """Detect the delimiter. In a single column of ``prose``, semicolons and bars are text."""
    scores = {mark: _delimiter_score(text, mark) for mark in _DELIMITERS}
    best, first = max(scores, key=scores.__getitem__), "".join(text.lines[:1]).strip().strip('"')
    one_column = _among([first], prose) or (prose and best not in first and scores[best][1] < 0.5)
    return "," if one_column else best


def _with_quoting(text: _Text, delimiter: str) -> _Text:
    """Check the quotation marks in prose, where a stray one would join rows or vanish.

    Tab-separated text often has no quoting, and is read so if its marks break CSV's rules.
    """
    lines = (re.sub('" +', '"', line) for line in text.lines)  # Spaces may follow a quoted cell.
    reader, line = text.reader(lines, delimiter, skipinitialspace=True, strict=True), 1
    try:
        for _ in reader:
            line = reader.line_num + 1
    except csv.Error:
        if delimiter != "\t":
            cause = "a cell starts with a quotation mark, and does not end with one"
            hint = 'quote the whole cell, and double the marks in it: """Yes,"" she said"'
            raise InputError(cause, text.position(line), hint=hint) from None
        note(f"{text.file}: quotation marks are read as text, since line {line} has a stray one")
        return replace(text, quoted=False)
    return text


def _among(headings: list[str], wanted: Collection[str]) -> list[str]:
    """Those of a file's ``headings`` that are ``wanted``, however they are spelled."""
    return Table(dict.fromkeys(headings, np.empty(0)), 0).find_all(wanted)


def _without(records: list[_Record], columns: Collection[int]) -> Iterable[_Record]:
    """The rows without the cells at these places."""
    if not columns:
        return records
    return (
        _Record(line, [cell for at, cell in enumerate(cells) if at not in columns])
        for line, cells in records
    )


def _as_written(
    text: _Text, content: str, delimiter: str, header: _Record | None, records: list[_Record]
) -> list[_Record]:
    """Parse rows again, with untrimmed cells. If the header is laid out with spaces, those go."""
    lines = list(io.StringIO(content, None))

    def again(record: _Record) -> list[str]:
        for skip in (False, True):  # A quotation mark after a space opens a cell only if skipped.
            rest = map(lines.__getitem__, range(record.line - 1, len(lines)))
            cells: list[str] = next(text.reader(rest, delimiter, skipinitialspace=skip))
            if list(map(trim_cell, cells)) == record.cells:
                return cells
        return record.cells

    spaced = header and any(cell != cell.strip() for cell in again(header))
    layout = " \t" if spaced else ""
    return [_Record(row.line, [cell.strip(layout) for cell in again(row)]) for row in records]


def _delimiter_score(text: _Text, delimiter: str) -> tuple[bool, float]:
    """Score a delimiter: whether it splits the first rows, then how many it splits alike."""
    records: list[_Record] = []
    with suppress(InputError):
        for record in itertools.islice(text.records(delimiter, []), _SNIFFED_RECORDS):
            records.append(record)
    widths = Counter(len(record.cells) for record in records if len(record.cells) > 1)
    alike = max(widths.values(), default=0)
    splits = 2 * alike >= len(records) or (alike > 0 and len(records[-1].cells) > 1)
    return (True, alike / len(records)) if splits and records else (False, delimiter == ",")


def _count_title_rows(records: list[_Record]) -> int:
    """Count the title rows above the header: short rows that a full row of names follows."""
    records = records[:_SNIFFED_RECORDS]
    usual = Counter(record.filled for record in records)
    width = max(usual, key=lambda filled: (usual[filled], filled), default=0)
    for at, record in enumerate(records):
        # pandas leaves the heading of its index column empty.
        if record.filled + (not record.cells[0]) >= width:
            above = max((title.filled for title in records[:at]), default=0)
            return at if above == 1 or not any(map(is_number, record.cells)) else 0
    return 0


def _warn_of_skipped_rows(
    text: _Text, titles: list[_Record], empty: list[int], records: list[_Record]
) -> None:
    """Warn of titles, and of empty rows among the data, which shift the rows of predictions."""
    if titles:
        _warn(text, titles[0].line, f"rows skipped as a title above the header: {len(titles):,}")
    if empty := [line for line in empty if records[0].line < line < records[-1].line]:
        _warn(text, empty[0], f"empty rows skipped among the data: {len(empty):,}")


def _warn_if_header_is_data(text: _Text, header: _Record) -> None:
    """Warn of a header that is mostly numbers, unless they ascend as years or positions do."""
    parsed = (parse_number(cell.replace(",", "."), ".") for cell in header.cells)
    numbers = [number for number in parsed if number is not None]
    if 2 * len(numbers) > header.filled and numbers != sorted(set(numbers)):
        _warn(
            text, header.line, "this row is taken as the header; if it is data, set `header: false`"
        )


def _warn_if_totals_are_data(text: _Text, records: list[_Record]) -> None:
    """Warn of a last row that is called a total, unless earlier rows are too."""
    line, cells = records[-1]
    name = next(filter(None, cells))
    if _TOTAL.fullmatch(name) and not any(name in other.cells for other in records[:-1]):
        _warn(text, line, f'the row "{name}" is read as data; if it sums up the others, delete it')


def _warn(text: _Text, line: int, message: str) -> None:
    log.warning("%s", Problem(message, Position(text.file, line)))


def _columns(
    text: _Text, first: _Record, names: list[str], records: list[_Record]
) -> dict[str, np.ndarray]:
    problems = Problems()
    for name, count in Counter(filter(None, names)).items():
        if count > 1:
            hint = "rename one; if this line is data and not a header, set `header: false`"
            problems.add(
                f'{count} columns are called "{name}"', text.position(first.line), hint=hint
            )
    width = max(i + 1 for i, name in enumerate(names) if name)
    for line, cells in records:
        ragged = len(cells) < width or any(cells[len(names) :])
        if ragged and len(problems.found) <= MAX_PROBLEMS_SHOWN:
            problems.add(
                f"this row has {len(cells)} cells, but line {first.line} has {width}",
                text.position(line),
                hint="quote a cell that holds the delimiter; a short last row means a cut-off file",
            )
    problems.check()
    return _by_heading(names, records)


def _by_heading(names: list[str], records: list[_Record]) -> dict[str, np.ndarray]:
    columns = itertools.zip_longest(*(record.cells for record in records), fillvalue="")
    return {
        name or f"column {i + 1}": np.array(cells, object)
        for i, (name, cells) in enumerate(zip(names, columns, strict=False))
        if name or any(cells)
    }


def _decimal_mark(
    text: _Text, records: Iterable[_Record], delimiter: str, usual: Decimal | None
) -> Decimal:
    """Detect the decimal mark: the one with which more cells parse as numbers.

    Raises:
        InputError: It is a tie, with no ``usual`` mark to settle a cell such as ``1,234``.
    """
    votes = 0
    doubtful: tuple[int, str] | None = None
    for line, cells in records:
        for cell in cells:
            if "," not in cell and "." not in cell:
                continue
            point, comma = parse_number(cell, "."), parse_number(cell, ",")
            votes += (comma is not None) - (point is not None)
            if None not in (point, comma) and ("," in cell or delimiter == ";"):
                doubtful = doubtful or (line, cell)
        if abs(votes) > 1000:
            break
    if usual and not votes:
        return usual
    if doubtful and not votes:
        line, cell = doubtful
        raise InputError(
            f'"{cell}" is ambiguous: its mark may set off decimals or thousands',
            text.position(line),
            hint='say which mark is the decimal one, with `decimal: ","` or `decimal: "."`',
        )
    return "," if votes > 0 else "."

"""How a CSV file's lines split into cells: the delimiter and the quoting, and their detection."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any, TextIO

import numpy as np

from singax.base.errors import InputError
from singax.base.notices import note
from singax.base.text_files import TextFile
from singax.data.readers.tables.layout import SNIFFED_RECORDS, Record
from singax.data.table import Table, trim_cell

_DELIMITERS = "\t;,|"
_MAX_CELL_CHARACTERS = 2**31 - 1
_DECLARATION = re.compile(r'"?sep=(.)"?[,;\t]*[\r\n]*', re.IGNORECASE)


class OpenQuote(Exception):
    """The text ends inside a quoted cell of the row that starts on ``line``."""

    def __init__(self, line: int) -> None:
        self.line = line


@dataclass(frozen=True)
class Dialect:
    """A CSV file with the rules that it is split by."""

    file: TextFile
    delimiter: str = ","
    prose: bool = False
    """Whether the file has text to tokenize, whose line ends all become line feeds."""
    quoted: bool = True
    """Whether quotation marks enclose cells. If not, they are characters like any other."""
    first_line: int = 1
    """2 if a line such as ``sep=;`` comes first."""

    @contextmanager
    def open(self, line: int | None = None) -> Iterator[TextIO]:
        """Read the text from a line on, by default from the first row."""
        with self.file.open(None if self.prose else "") as text:
            for _ in range((line or self.first_line) - 1):
                text.readline()
            yield text

    def reader(self, lines: Iterable[str], **options: Any) -> Any:
        """A `csv.reader` of some lines of this file."""
        csv.field_size_limit(_MAX_CELL_CHARACTERS)
        if not self.quoted:
            options["quoting"] = csv.QUOTE_NONE
        return csv.reader(lines, delimiter=self.delimiter, **options)

    def rows(self, lines: Iterable[str], first_line: int) -> Iterator[Record]:
        """Parse lines into rows of trimmed cells, empty rows included. May raise `OpenQuote`."""
        ended = False

        def with_end() -> Iterator[str]:
            nonlocal ended
            yield from itertools.chain(lines)  # Which has no `close` for `yield from` to call.
            ended = True

        reader, line = self.reader(with_end(), skipinitialspace=True), first_line
        for cells in reader:
            if ended:  # csv.reader accepts a quote that is never closed, after asking for more.
                raise OpenQuote(line)
            yield Record(line, list(map(trim_cell, cells)))
            line = first_line + reader.line_num

    def records(self) -> Iterator[Record]:
        """The file's rows that are not empty. May raise `OpenQuote`."""
        with self.open() as text:
            yield from (row for row in self.rows(text, self.first_line) if any(row.cells))

    def unclosed(self, line: int) -> InputError:
        """The error for an `OpenQuote` at the end of the file."""
        cause, hint = "this is not CSV: a quoted cell never ends", "is a quotation mark left open?"
        return InputError(cause, self.file.position(line), hint=hint)


def detect_dialect(file: TextFile, delimiter: str | None, prose: Collection[str]) -> Dialect:
    """Find a file's dialect. The arguments are those of `read_delimited`."""
    first = file.position(1).text or ""
    dialect = Dialect(file, prose=bool(prose))
    if declared := _DECLARATION.fullmatch(first):
        dialect, delimiter = replace(dialect, first_line=2), delimiter or declared[1]
    dialect = replace(dialect, delimiter=delimiter or _delimiter(dialect, first, prose))
    return _with_quoting(dialect) if prose else dialect


def among(headings: list[str], wanted: Collection[str]) -> list[str]:
    """Those of a file's ``headings`` that are ``wanted``, however they are spelled."""
    return Table(dict.fromkeys(headings, np.empty(0)), 0).find_all(wanted)


def _delimiter(dialect: Dialect, first_line: str, prose: Collection[str]) -> str:
    """Detect the delimiter. In a single column of ``prose``, semicolons and bars are text."""
    scores = {mark: _score(replace(dialect, delimiter=mark)) for mark in _DELIMITERS}
    best, first = max(scores, key=scores.__getitem__), first_line.strip().strip('"')
    one_column = among([first], prose) or (prose and best not in first and scores[best][1] < 0.5)
    return "," if one_column else best


def _score(dialect: Dialect) -> tuple[bool, float]:
    """Score a delimiter: whether it splits the first rows, then how many it splits alike."""
    lengths: list[int] = []
    with suppress(OpenQuote):
        for record in itertools.islice(dialect.records(), SNIFFED_RECORDS):
            lengths.append(len(record.cells))
    alike = max(Counter(length for length in lengths if length > 1).values(), default=0)
    splits = 2 * alike >= len(lengths) or (alike > 0 and lengths[-1] > 1)
    return (True, alike / len(lengths)) if splits and lengths else (False, dialect.delimiter == ",")


def _with_quoting(dialect: Dialect) -> Dialect:
    """Check the quotation marks in prose, where a stray one would join rows or vanish.

    Tab-separated text often has no quoting, and is read so if its marks break CSV's rules.
    """
    line = dialect.first_line
    with dialect.open() as text:
        lines = (re.sub('" +', '"', line) for line in text)  # Spaces may follow a quoted cell.
        reader = dialect.reader(lines, skipinitialspace=True, strict=True)
        with suppress(csv.Error):
            for _ in reader:
                line = dialect.first_line + reader.line_num
            return dialect
    if dialect.delimiter != "\t":
        cause = "a cell starts with a quotation mark, and does not end with one"
        hint = 'quote the whole cell, and double the marks in it: """Yes,"" she said"'
        raise InputError(cause, dialect.file.position(line), hint=hint)
    note(
        f"{dialect.file.name}: quotation marks are read as text, since line {line} has a stray one"
    )
    return replace(dialect, quoted=False)

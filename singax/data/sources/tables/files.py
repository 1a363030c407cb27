"""Sources of tables in files: ``csv``, ``parquet``, ``jsonl`` and ``xlsx``."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, ClassVar

import numpy as np
import pydantic

from singax.base.errors import Problems
from singax.base.options import Location, Name
from singax.base.position import Position
from singax.base.text_files import Encodings
from singax.data.columns import refuse_rows
from singax.data.encodings.base import Encoding
from singax.data.readers.delimited import read_delimited
from singax.data.readers.tables.by_suffix import check_options, table_format
from singax.data.readers.tables.json_lines import read_json_lines
from singax.data.readers.tables.parquet import read_parquet, unusable_columns
from singax.data.readers.tables.xlsx import choose_sheet, read_xlsx
from singax.data.rows import RowPosition, Rows, file_position
from singax.data.sources.base import Source, TextFileSource, register_source
from singax.data.sources.tables.base import TableSource
from singax.data.table import Decimal, Table
from singax.data.text.columns import USUAL_HEADINGS


class _InFile(Source):
    """A base class of its own puts ``path`` first among the keys of a stored job."""

    path: Location
    """The table's file."""


class TableFileSource(TableSource, _InFile):
    """Base class of the sources that read a table from a file."""

    @property
    def origin(self) -> Position:
        return file_position(self.path)

    @property
    def folder(self) -> Path:
        return self.path.parent


@register_source("csv")
class Csv(TableFileSource, TextFileSource):
    """A table in a CSV or other delimited text file, as spreadsheets save it."""

    delimiter: Annotated[str, pydantic.Field(pattern=r'^[^"\r\n]$')] | None = None
    """The character between cells. By default a comma, semicolon, tab or bar, whichever fits."""
    decimal: Decimal | None = None
    """The decimal mark. By default the one that fits the numbers."""
    header: bool = True
    """Whether a row names the columns. If not, they are called 1, 2, 3, ..."""

    def table(self) -> tuple[Table, Callable[[int], RowPosition]]:
        headings = self.stated_text.names if self.stated_text else USUAL_HEADINGS
        table, locate = read_delimited(
            self.path,
            delimiter=self.delimiter,
            decimal=self.decimal,
            header=self.header,
            encoding=self.encoding,
            prose=headings if self._expects_text else (),
        )
        return self._trimmed(table) if self._expects_text else table, locate


@register_source("parquet")
class Parquet(TableFileSource):
    """A table in a Parquet file, or in a folder of them."""

    def table(self) -> tuple[Table, Callable[[int], RowPosition]]:
        if self.typed:
            return self.typed_table()
        return read_parquet(self.path, nested=self._expects_text)

    def typed_table(self) -> tuple[Table, Callable[[int], RowPosition]]:
        table, locate = read_parquet(self.path, typed=True)
        return table.trimmed(), locate

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        if self.typed:
            return super().fit(rows)
        problems, unusable = Problems(), unusable_columns(self.path)
        for field, column in rows.columns.items():
            if field == "x" and self._expects_text:
                continue
            table = column[np.arange(1)]
            for name in table.cells:
                if name in unusable and name not in table.find_all(self.categorical):
                    problems.add(
                        f'column "{name}" holds {unusable[name]}, and not plain numbers or text',
                        hint="store it as columns of those, or list it under `drop` or `categorical`",
                    )
        problems.check()
        return super().fit(rows)


@register_source("jsonl")
class Jsonl(TableFileSource, TextFileSource):
    """A JSON Lines file: a table with an object on each line. Usual keys of text are recognised."""

    recognises_text: ClassVar[bool] = True

    def table(self) -> tuple[Table, Callable[[int], RowPosition]]:
        table, locate = read_json_lines(self.path, self.encoding, typed=self.typed)
        return self._trimmed(table), locate

    def typed_table(self) -> tuple[Table, Callable[[int], RowPosition]]:
        table, locate = read_json_lines(self.path, self.encoding, typed=True)
        return table.trimmed(), locate

    def _holds_numbers(self, table: Table, name: str) -> bool:
        nested = np.array([isinstance(cell, list | dict) for cell in table.cells[name]])
        message = f'"{name}" holds a list or an object, and not a number or text'
        refuse_rows(nested, nested, message, "give each value a key of its own, or `drop` this one")
        return super()._holds_numbers(table, name)


@register_source("xlsx")
class Xlsx(TableFileSource):
    """A table in one sheet of an Excel workbook."""

    sheet: Name | None = None
    """The sheet's name. By default the first visible sheet that holds a table."""
    header: bool = True
    """Whether a row names the columns. If not, they are called 1, 2, 3, ..."""

    @property
    def typed(self) -> bool:
        return True

    def table(self) -> tuple[Table, Callable[[int], RowPosition]]:
        table, locate = read_xlsx(self.path, self.sheet, header=self.header)
        return self._trimmed(table), locate


def table_source(
    path: Path, encoding: Encodings | None = None, sheet: str | None = None
) -> TableFileSource:
    """The source that reads a table's file, by its name. An unknown suffix means CSV.

    A workbook's source has the ``sheet`` that it reads, also if none is given.
    """
    check_options(path, encoding, sheet)
    match table_format(path):
        case "xlsx":
            return Xlsx(path=path, sheet=choose_sheet(path, sheet))
        case "parquet":
            return Parquet(path=path)
        case "jsonl":
            return Jsonl(path=path, encoding=encoding)
    return Csv(path=path, encoding=encoding)

"""Choosing the reader of a table by its file's name."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from singax.base.errors import InputError
from singax.base.text_files import Encodings
from singax.data.readers.chunks import TableFile
from singax.data.readers.tables.json_lines import open_json_lines, read_json_lines
from singax.data.readers.tables.parquet import open_parquet, read_parquet
from singax.data.readers.tables.xlsx import open_xlsx, read_xlsx
from singax.data.rows import RowPosition, file_position
from singax.data.table import Table

TableFormat = Literal["csv", "jsonl", "parquet", "xlsx"]

_FORMATS: dict[str, TableFormat] = {
    **dict.fromkeys((".csv", ".tsv", ".csv.gz", ".tsv.gz"), "csv"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json", ".jsonl.gz", ".ndjson.gz", ".json.gz"), "jsonl"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    # An old .xls file is not read, but the reader of workbooks says what to do with it.
    **dict.fromkeys((".xlsx", ".xlsm", ".xls"), "xlsx"),
}


def table_format(path: Path) -> TableFormat | None:
    """The type of source that reads a table of this name; None if the name is not a table's."""
    name = path.name.lower()
    return next((found for suffix, found in _FORMATS.items() if name.endswith(suffix)), None)


def check_options(path: Path, encoding: Encodings | None, sheet: str | None) -> None:
    """Refuse an encoding or a sheet that was given for a file that has none."""
    if sheet is not None and table_format(path) != "xlsx":
        raise InputError("--sheet is for an Excel workbook, and this is none", file_position(path))
    if encoding is not None and table_format(path) in ("parquet", "xlsx"):
        raise InputError("--encoding is for a text file, and this is none", file_position(path))


@dataclass(frozen=True)
class TypedFile:
    """A table whose cells have types: JSON Lines, a workbook, or a Parquet file or folder.

    Attributes:
        typed: See `arrow_cells`, as for ``nested``. A workbook is always read so.
        header: For a workbook, decides from its first row whether that is a header.
    """

    path: Path
    typed: bool
    nested: bool = False
    encoding: Encodings | None = None
    sheet: str | None = None
    header: bool | Callable[[list[str]], bool] = True

    @property
    def needs_trimming(self) -> bool:
        """Whether training trims the cells of such a file."""
        return self.typed or table_format(self.path) in ("jsonl", "xlsx")

    def read(self) -> tuple[Table, Callable[[int], RowPosition]]:
        """Read the whole table. Also returns a function from a row number to its position."""
        match table_format(self.path):
            case "jsonl":
                return read_json_lines(self.path, self.encoding, typed=self.typed)
            case "xlsx":
                return read_xlsx(self.path, self.sheet, header=self.header)
        return read_parquet(self.path, typed=self.typed, nested=self.nested)

    def open(self) -> TableFile:
        """Open the table, to read it in chunks."""
        match table_format(self.path):
            case "jsonl":
                return open_json_lines(self.path, self.encoding, typed=self.typed)
            case "xlsx":
                return open_xlsx(self.path, self.sheet, header=self.header)
        return open_parquet(self.path, typed=self.typed, nested=self.nested)

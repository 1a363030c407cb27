"""Choosing the reader of a table by its file's name."""

from pathlib import Path
from typing import Literal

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

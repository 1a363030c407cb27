"""`Table`, the in-memory form of every tabular format, and the parsing of its cells."""

from singax.data.table.cells import as_text, is_text
from singax.data.table.spelling import (
    BOOLEANS,
    MISSING_NUMBER,
    MISSING_TEXT,
    Decimal,
    is_number,
    parse_number,
    trim_cell,
)
from singax.data.table.table import Table, counts_by_column, find_column, refuse_missing

__all__ = [
    "BOOLEANS",
    "MISSING_NUMBER",
    "MISSING_TEXT",
    "Decimal",
    "Table",
    "as_text",
    "counts_by_column",
    "find_column",
    "is_number",
    "is_text",
    "parse_number",
    "refuse_missing",
    "trim_cell",
]

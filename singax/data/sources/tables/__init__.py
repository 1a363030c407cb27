"""Sources of tables: in files of four formats, and in memory."""

from singax.data.sources.tables.base import TableSource
from singax.data.sources.tables.files import Csv, Jsonl, Parquet, Xlsx, table_source
from singax.data.sources.tables.frame import Frame

__all__ = [
    "Csv",
    "Frame",
    "Jsonl",
    "Parquet",
    "TableSource",
    "Xlsx",
    "table_source",
]

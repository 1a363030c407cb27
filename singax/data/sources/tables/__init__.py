"""Sources of tables: in files of four formats, and in memory."""

from singax.data.sources.tables.base import TableSource, find_near_duplicates, looks_like_ids
from singax.data.sources.tables.files import Csv, Jsonl, Parquet, Xlsx, table_source
from singax.data.sources.tables.frame import Frame

__all__ = [
    "Csv",
    "Frame",
    "Jsonl",
    "Parquet",
    "TableSource",
    "Xlsx",
    "find_near_duplicates",
    "looks_like_ids",
    "table_source",
]

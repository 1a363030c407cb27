"""Telling whether a file is a table, and choosing the source that reads it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from singax.data.readers.tables.by_suffix import table_format
from singax.data.sources.tables import TableSource, Xlsx, table_source
from singax.starter.config import Choices


def is_table(path: Path, labels: Sequence[str]) -> bool:
    """Whether a file is a table: by its suffix, or because its label columns are named."""
    named = bool(labels) and path.is_file() and path.suffix.lower() != ".npz"
    return table_format(path) is not None or named


def table_reader(path: Path, choices: Choices) -> tuple[TableSource, dict[str, Any]]:
    """The source for a table's file, and the keys by which a job names it."""
    reader = table_source(path, choices.encoding, choices.sheet)
    keys: dict[str, Any] = {"type": reader.type_name, "path": path}
    if isinstance(reader, Xlsx):
        keys["sheet"] = reader.sheet
    return reader, keys | ({"encoding": choices.encoding} if choices.encoding else {})

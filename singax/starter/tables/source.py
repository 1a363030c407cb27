"""Telling whether a file is a table, and choosing the source that reads it."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.data.kinds.cells import is_missing
from singax.data.readers.tables import layout
from singax.data.readers.tables.by_suffix import table_format
from singax.data.rows import RowPosition
from singax.data.sources.tables import Csv, TableSource, Xlsx, table_source
from singax.data.table import Table, parse_number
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


def read_table(reader: TableSource) -> tuple[TableSource, Table, Callable[[int], RowPosition]]:
    """Read a table. The source that is returned has ``header: false`` if its first row is data."""
    if not isinstance(reader, Csv | Xlsx):
        return reader, *reader.typed_table()
    headless = reader.model_copy(update={"header": False})
    try:
        with _without_layout_warnings():
            table, locate = reader.typed_table()
    except InputError:  # Perhaps for two equal headings.
        with suppress(InputError):
            table, locate = headless.typed_table()
            first = [table[np.arange(1)].text(name)[0] for name in table.cells]
            if _is_a_row(first, table[np.arange(1, len(table))]):
                return headless, table, locate
        raise
    if _is_a_row(list(table.cells), table):
        return headless, *headless.typed_table()
    return reader, table, locate


@contextmanager
def _without_layout_warnings() -> Iterator[None]:
    """Hold back warnings about the header. Opening the job's data gives those that still apply."""

    def wanted(record: logging.LogRecord) -> bool:
        return record.pathname != layout.__file__

    layout.log.addFilter(wanted)
    try:
        yield
    finally:
        layout.log.removeFilter(wanted)


def _is_a_row(cells: list[str], table: Table) -> bool:
    """Whether ``cells`` have a likely value above each column of numbers, and do not number them."""
    parsed = [parse_number(cell, table.decimal) for cell in cells]
    numbers = np.array([number for number in parsed if number is not None])
    steps = np.unique(np.diff(numbers))
    if not len(numbers) or (len(steps) == 1 and abs(steps[0]) == 1):
        return False
    likely = []
    for name, cell, number in zip(table.cells, cells, parsed, strict=True):
        values = table.parse(name)[0]
        if not table.holds_numbers(name) or not len(values := values[np.isfinite(values)]):
            continue
        if number is None and not (is_missing([cell], marks=True)[0] or cell.startswith("column ")):
            return False
        if number is not None:
            likely.append(abs(number - np.median(values)) <= 1.5 * np.ptp(values))
    return bool(likely and np.mean(likely) > 0.8)

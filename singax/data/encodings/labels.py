"""The encoding of several yes-or-no label columns, for multi-label classification."""

from typing import Any, Literal

import numpy as np

from singax.data.columns import refuse_rows
from singax.data.encodings.base import Field, TextEncoding, as_numbers
from singax.data.table import Table, is_text

_WORDS = {"false": "0", "true": "1", "no": "0", "yes": "1"}


def _as_digits(table: Table, name: str) -> Table:
    """A table of one column, with 1 and 0 in place of its words for yes and no."""
    cells = table.cells[table.find(name)]
    if is_text(cells):
        cells = np.array([_WORDS.get(cell.lower(), cell) for cell in table.text(name)], object)
    return Table({name: cells}, len(table), table.decimal)


def is_yes_or_no(table: Table, name: str) -> bool:
    """Whether a column's numbers are all 0 or 1, or words such as true and false.

    As in `Table.holds_numbers`, a minority of other text counts as mistakes.
    """
    values, not_numbers = _as_digits(table, name).parse(name)
    filled = values[~np.isnan(values)]
    return bool(len(filled) > np.count_nonzero(not_numbers) and np.isin(filled, (0, 1)).all())


class Labels(TextEncoding):
    """The encoding of label columns of 0 and 1, true and false, or yes and no, as float32."""

    kind: Literal["labels"] = "labels"
    names: tuple[str, ...]

    @property
    def field(self) -> Field:
        return Field(self.shape, np.dtype(np.float32), role="labels")

    @property
    def headings(self) -> tuple[str, ...]:
        return self.names

    def encode(self, name: str, values: Any) -> np.ndarray:
        if not isinstance(values, Table):
            return as_numbers(name, values, self.shape).astype(np.float32)
        return np.stack([_numbers(values, each) for each in self.names], 1).astype(np.float32)


def _numbers(table: Table, name: str) -> np.ndarray:
    """A label column as numbers. Any is allowed: a loss may ignore one, or take soft labels."""
    column = _as_digits(table, name)
    message, hint = f'"{{}}" is no label, in column "{name}"', "write 1 or 0, or true or false"
    refuse_rows(column.cells[name], column.parse(name)[1], message, hint)
    return column.numbers(name)

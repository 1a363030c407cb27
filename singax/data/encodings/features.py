"""The encoding of a table's numeric and categorical columns as one feature vector."""

from typing import Any, Literal

import numpy as np

from singax.base.errors import InputError, Problems, suggest
from singax.base.options import Options
from singax.data.columns import InvalidRows, RowError, refuse_rows
from singax.data.encodings.base import Field, TextEncoding, as_float32, look_up, match_shape
from singax.data.table import Table, refuse_missing


class Quantity(Options):
    """A numeric column, encoded as ``(value - mean) / std``. ``fill`` replaces missing values."""

    name: str
    mean: float = 0.0
    std: float = 1.0
    fill: float | None = None

    def encode(self, table: Table) -> np.ndarray:
        values = table.numbers(self.name, missing_ok=self.fill is not None)
        if self.fill is not None:
            values = np.where(np.isnan(values), self.fill, values)
        return ((values - self.mean) / self.std)[:, None]


class Category(Options):
    """A categorical column, one-hot encoded. A missing or unseen value, if allowed, is all 0."""

    name: str
    categories: tuple[str, ...]
    missing_ok: bool = False
    unseen_ok: bool = False

    def encode(self, table: Table) -> np.ndarray:
        text = table.text(self.name)
        numbers = look_up(text, {name: i for i, name in enumerate(self.categories)})
        if not self.missing_ok:
            refuse_missing(self.name, text == "")
        if not self.unseen_ok and (unseen := (numbers < 0) & (text != "")).any():
            refuse_rows(
                text,
                unseen,
                f'the category "{{}}" of column "{self.name}" is not in the training rows',
                f"{suggest(text[unseen][0], self.categories)} (`unseen: zeros` allows new ones)",
            )
        return numbers[:, None] == np.arange(len(self.categories))


class Features(TextEncoding):
    """The encoding of table columns as one float32 vector a row.

    Columns are found by name, and concatenated in the order that they had in training.
    """

    kind: Literal["features"] = "features"
    columns: tuple[Quantity | Category, ...]

    @property
    def field(self) -> Field:
        return Field(self.shape, np.dtype(np.float32))

    @property
    def headings(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    def encode(self, name: str, values: Any) -> np.ndarray:
        table = values if isinstance(values, Table) else self._as_table(name, np.asarray(values))
        parts = []
        errors: list[RowError] = []
        problems = Problems()
        for column in self.columns:
            with problems.gather():
                try:
                    parts.append(as_float32(column.name, column.encode(table)))
                except InvalidRows as error:
                    errors.extend(error.errors)
        problems.check()
        if errors:
            raise InvalidRows(errors)
        return np.concatenate(parts, axis=1).reshape(len(table), *self.shape)

    def _as_table(self, name: str, values: np.ndarray) -> Table:
        if values.ndim == 0:
            raise InputError(f"{name} came from a table in training", hint="give a CSV file")
        columns = match_shape(name, values, (len(self.columns),)).T
        return Table(dict(zip(self.headings, columns, strict=True)), len(values))

    def restore(self, values: np.ndarray) -> np.ndarray:
        quantities = [column for column in self.columns if isinstance(column, Quantity)]
        if len(quantities) < len(self.columns):
            return values
        return values * np.array([q.std for q in quantities]) + [q.mean for q in quantities]

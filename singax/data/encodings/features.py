"""The encoding of a table's numeric and categorical columns as one feature vector."""

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

import numpy as np

from singax.base.errors import InputError, Problems, suggest
from singax.base.options import Options
from singax.data.columns import InvalidRows, RowError, refuse_rows
from singax.data.encodings.base import Encoding, Field, TextEncoding, as_float32, match_shape
from singax.data.encodings.spelling import NameIndex
from singax.data.encodings.substitutions import Substitutions
from singax.data.table import Table, refuse_missing

_EXPANDED_AT_ONCE = 1 << 24
"""A table with more encoded values than this is one-hot encoded only as its rows are taken."""
_NET_PRECISION = 1e-5
"""Roughly how exact a float32 net's estimates are, in standard deviations."""


class Quantity(Options):
    """A numeric column, encoded as ``(value - mean) / std``. ``fill`` replaces missing values."""

    name: str
    mean: float = 0.0
    std: float = 1.0
    fill: float | None = None

    @property
    def width(self) -> int:
        return 1

    @property
    def float32_step(self) -> float:
        """The gap between neighbouring float32 numbers at the mean, in standard deviations."""
        return float(np.spacing(np.float32(abs(self.mean)))) / self.std

    @property
    def _may_be_boolean(self) -> bool:
        """Whether the statistics allow that the training rows held only 0 and 1."""
        constant_or_unscaled = self.mean in (0, 1) and self.std == 1
        return constant_or_unscaled or math.isclose(
            self.std**2, self.mean * (1 - self.mean), rel_tol=1e-6
        )

    def encode(self, table: Table, replaced: Substitutions) -> np.ndarray:
        """The standardised value of each row, as float32."""
        if self._may_be_boolean:
            table = table.with_booleans_as_numbers(self.name)
        values = table.numbers(self.name, missing_ok=self.fill is not None)
        if self.fill is not None:
            replaced.add("missing", self.name, np.isnan(values))
            values = np.where(np.isnan(values), self.fill, values)
        return as_float32(self.name, (values - self.mean) / self.std)


class Category(Options):
    """A categorical column, one-hot encoded. A missing or unseen value, if allowed, is all 0."""

    name: str
    categories: tuple[str, ...]
    missing_ok: bool = False
    unseen_ok: bool = False

    @property
    def width(self) -> int:
        return len(self.categories)

    @cached_property
    def _index(self) -> NameIndex:
        return NameIndex(self.categories)

    def encode(self, table: Table, replaced: Substitutions) -> np.ndarray:
        """The index of each row's category, or -1 if it has none."""
        cells, codes = table.distinct(self.name, trim=False)
        numbers, missing = self._index.look_up(cells)[codes], (cells == "")[codes]
        unseen = (numbers < 0) & ~missing
        if not self.missing_ok:
            refuse_missing(self.name, missing)
        text = cells[codes] if unseen.any() else None
        if text is not None and not self.unseen_ok:
            refuse_rows(
                text,
                unseen,
                f'the category "{{}}" of column "{self.name}" is not in the training rows',
                f"{suggest(text[unseen][0], self.categories)} (`unseen: zeros` allows new ones)",
            )
        replaced.add("missing", self.name, missing)
        replaced.add("unseen", self.name, unseen, text)
        return numbers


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
        return self._expand(self._encode_columns(name, values, Substitutions()))

    def encode_all(
        self, name: str, values: Any, replaced: Substitutions
    ) -> Callable[[np.ndarray], np.ndarray]:
        parts = self._encode_columns(name, values, replaced)
        width = math.prod(self.shape)
        if width == len(parts) or len(values) * width <= _EXPANDED_AT_ONCE:
            return self._expand(parts).__getitem__
        return lambda rows: self._expand([part[rows] for part in parts])

    def _encode_columns(self, name: str, values: Any, replaced: Substitutions) -> list[np.ndarray]:
        """Encode each column as one number a row, and raise the mistakes of all of them together."""
        table = values if isinstance(values, Table) else self._as_table(name, np.asarray(values))
        parts = []
        errors: list[RowError] = []
        problems = Problems()
        for result in table.start(lambda column: column.encode(table, replaced), self.columns):
            with problems.gather():
                try:
                    parts.append(result())
                except InvalidRows as error:
                    errors.extend(error.errors)
        problems.check()
        if errors:
            raise InvalidRows(errors)
        return parts

    def _expand(self, parts: list[np.ndarray]) -> np.ndarray:
        """Join encoded columns to ``[rows, *shape]``, with category indices as one-hot vectors."""
        if all(isinstance(column, Quantity) for column in self.columns):
            # Writing whole columns into a long array would pass over all its memory for each.
            return np.ascontiguousarray(np.stack(parts).T).reshape(len(parts[0]), *self.shape)
        result, start = np.zeros((len(parts[0]), math.prod(self.shape)), np.float32), 0
        for column, part in zip(self.columns, parts, strict=True):
            if isinstance(column, Category):
                rows = np.flatnonzero(part >= 0)
                result[rows, start + part[rows]] = 1
            else:
                result[:, start] = part
            start += column.width
        return result.reshape(len(result), *self.shape)

    def _as_table(self, name: str, values: np.ndarray) -> Table:
        if values.ndim == 0:
            raise InputError(f"{name} came from a table in training", hint="give a CSV file")
        columns = match_shape(name, values, (len(self.columns),)).T
        return Table(dict(zip(self.headings, columns, strict=True)), len(values))

    def restore(self, values: np.ndarray) -> np.ndarray:
        """Undo the standardisation: in float32, or in float64 if that would blur the results."""
        quantities = [column for column in self.columns if isinstance(column, Quantity)]
        if len(quantities) < len(self.columns):
            return values
        restored = values * np.array([q.std for q in quantities]) + [q.mean for q in quantities]
        coarse = any(quantity.float32_step > _NET_PRECISION for quantity in quantities)
        return restored if coarse else restored.astype(np.float32)


def standard_deviations(encoding: Encoding) -> dict[str, float]:
    """Each column's standard deviation by heading, if the encoding standardises numeric columns."""
    columns = encoding.columns if isinstance(encoding, Features) else ()
    scales = {column.name: column.std for column in columns if isinstance(column, Quantity)}
    return scales if len(scales) == len(columns) and set(scales.values()) != {1} else {}

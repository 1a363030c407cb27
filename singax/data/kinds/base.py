"""`Kind`, which says in a job what a column holds, and `Encoder`, which is fitted to the column."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any, Literal, Self

import numpy as np

from singax.base.errors import InputError
from singax.base.options import Options
from singax.base.registry import Component, Registry
from singax.data.encodings.base import Encoding
from singax.data.encodings.substitutions import Substitutions
from singax.data.table import Table


class Encoder(Options):
    """Base class of the fitted conversions of one column to its part of a table's fields.

    `read` does all the work on cells, and `expand` is arithmetic, which an export can trace.
    """

    name: str
    """The column's heading."""

    @property
    @abstractmethod
    def widths(self) -> dict[str, int]:
        """The number of positions that the column fills in each field."""

    @property
    def table_rows(self) -> range:
        """The rows of an embedding table that the column's indices use."""
        return range(0)

    @abstractmethod
    def read(self, table: Table, replaced: Substitutions) -> np.ndarray:
        """Parse the column to plain values, as `describe` tells. Bad cells raise `InvalidRows`."""

    @abstractmethod
    def expand(self, values: Any, xp: Any = np) -> dict[str, Any]:
        """Turn plain values into ``[rows, width]`` for each field, with NumPy or `jax.numpy`."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """The column's kind, and how a cell becomes its plain value, as data for JSON."""

    def settled(self, tables: Iterable[Table]) -> Self:
        """A copy that reads all the chunks of one file alike, such as all with the day first."""
        return self


class Kind(Component):
    """Base class of the kinds of column that the ``columns`` key of a table source can name."""

    def fit(self, table: Table, name: str, whole: Table) -> Encoder:
        """Fit an input column's encoder to the training rows, ``table``.

        Args:
            whole: The file's rows before any were held out. They settle only how the column is
                spelled and which fields it fills, so that neither depends on the split.
        """
        raise InputError(f'column "{name}" is an input, so it cannot be "{self.type_name}"')

    def fit_label(self, table: Table, name: str, whole: Table) -> Encoding:
        """Fit the encoding of a label column."""
        raise InputError(
            f'column "{name}" is the label, so it cannot be "{self.type_name}"',
            hint="a label is a number, a category, a boolean or labels",
        )

    def missing(self, table: Table, name: str) -> np.ndarray:
        """A mask of the rows in which a label column has no label."""
        return table.text(name) == ""

    def sort_keys(self, table: Table, name: str) -> np.ndarray:
        """Values to group or order the rows by, whatever the spelling. Missing is NaN or ""."""
        return table.sort_keys(name)


KINDS = Registry("column", Kind)


Unreadable = Literal["error", "missing"]


class ParsedKind(Kind):
    """Base class of the kinds whose cells must be in some notation."""

    unreadable: Unreadable = "error"
    """What a stray word such as ``unknown`` is: an error, or a missing value that is counted."""


def no_values(name: str) -> InputError:
    """The error for a column that is empty in all the training rows."""
    return InputError(
        f'column "{name}" has no values', hint="move it from `columns` to `drop`, or fill it in"
    )

"""`Rows`: the raw columns that a source read, with the file and line of each row for errors."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from singax.base.errors import InputError, Problem
from singax.base.files import display_path
from singax.base.position import Position
from singax.data.columns import Column, InvalidRows, Subset

RowPosition = tuple[Position, str]
"""Where a row came from: its file, perhaps with a line, and words for it, such as "row 12"."""


def file_position(path: Path) -> Position:
    """The position of a whole file, for an error that has no line."""
    return Position(display_path(path))


@dataclass(frozen=True, eq=False)
class Rows:
    """The raw rows of one split, before encoding: a column of equal length for each field."""

    columns: Mapping[str, Column]
    origin: Position
    """The file or folder that the rows came from."""
    locate: Callable[[int, str], RowPosition] | None = None
    """Maps a row number and a field to their position. By default, that row of ``origin``."""
    ids: tuple[str, Column] | None = None
    """The heading and the values of an ID column, which is copied to the predictions."""
    keys: Mapping[str, Column] = field(default_factory=dict)
    """The columns that a `Holdout` may group or order by, if not the fields: a table's own."""
    consecutive: bool = False
    """Whether each row continues the one before, as the windows of a text do."""
    random_windows: bool = False
    """Whether training reads such rows from any token on, and not only from each row's first."""

    def __post_init__(self) -> None:
        counts = {name: len(column) for name, column in self.columns.items()}
        if len(set(counts.values())) > 1:
            raise InputError(
                "the fields differ in their number of rows",
                self.origin,
                detail=", ".join(f"{name} has {count}" for name, count in counts.items()),
                hint="the first axis of every field counts the rows",
            )
        if not any(counts.values()):
            raise InputError("there are no rows", self.origin)

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def position(self, row: int, name: str) -> RowPosition:
        """Where field ``name`` of a row came from."""
        return self.locate(row, name) if self.locate else (self.origin, f"row {row}")

    def where(self, keep: np.ndarray) -> "Rows":
        """Keep the rows where a mask is true. Errors still give their original positions."""
        first, count = int(keep.argmax()), np.count_nonzero(keep)
        unbroken = keep[first : first + count].all()
        return self.take(range(first, first + count) if unbroken else np.flatnonzero(keep))

    def take(self, rows: np.ndarray | range) -> "Rows":
        """Keep the rows with these numbers. Errors still give their original positions."""
        return replace(
            self,
            columns={name: Subset(column, rows) for name, column in self.columns.items()},
            locate=lambda row, name: self.position(int(rows[row]), name),
            ids=self.ids and (self.ids[0], Subset(self.ids[1], rows)),
            keys={name: Subset(column, rows) for name, column in self.keys.items()},
        )

    @contextmanager
    def locating_errors(self, name: str, rows: np.ndarray | None = None) -> Iterator[None]:
        """Add the file and line to errors that are raised about the field ``name``.

        Args:
            rows: The row numbers that the code inside works on, if not all.
        """
        try:
            yield
        except InvalidRows as error:
            found = []
            for offset, message, hint in error.errors:
                index = offset if rows is None else int(rows[offset])
                position, row = self.position(index, name)
                prefix = f"{row}: " if position.line is None else ""
                found.append(Problem(prefix + message, position, hint=hint, row=index))
            raise InputError.of(found) from None
        except InputError as error:
            raise InputError.of(
                replace(found, position=found.position or self.origin) for found in error.problems
            ) from None

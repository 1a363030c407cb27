"""Rows as a source read them: columns of equal length that know where they came from."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from singax.base.errors import InputError, Problem, Problems
from singax.base.files import display_path
from singax.base.position import Position
from singax.data.columns import Column, FlawedRows, Picked

Place = tuple[Position, str]
"""A file, perhaps with a line, and the row within it in words: "row 12"."""


def file_position(path: Path) -> Position:
    return Position(display_path(path))


@dataclass(frozen=True, eq=False)
class Rows:
    """The fields of a set before anything is fitted or encoded."""

    columns: Mapping[str, Column]
    origin: Position
    locate: Callable[[int, str], Place] | None = None
    """The place of a field of a row, where that is more than its index in ``origin``."""
    ids: tuple[str, Column] | None = None
    """A heading and a name for each row, which predictions repeat."""
    keys: Mapping[str, Column] = field(default_factory=dict)
    """What else rows can be split by: a table's own columns."""
    consecutive: bool = False
    """Whether each row continues the one before, as the windows of a text do."""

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

    def place(self, row: int, name: str) -> Place:
        return self.locate(row, name) if self.locate else (self.origin, f"row {row}")

    def where(self, keep: np.ndarray) -> "Rows":
        """The rows in which a mask holds. Errors still name their places in the whole."""
        first, count = int(keep.argmax()), np.count_nonzero(keep)
        unbroken = keep[first : first + count].all()
        rows = range(first, first + count) if unbroken else np.flatnonzero(keep)
        return replace(
            self,
            columns={name: Picked(column, rows) for name, column in self.columns.items()},
            locate=lambda row, name: self.place(int(rows[row]), name),
            ids=self.ids and (self.ids[0], Picked(self.ids[1], rows)),
            keys={name: Picked(column, rows) for name, column in self.keys.items()},
        )

    @contextmanager
    def blaming(self, name: str, rows: np.ndarray | None = None) -> Iterator[None]:
        """Give a file and row to whatever is found wrong with field ``name`` of ``rows``."""
        try:
            yield
        except FlawedRows as error:
            found = []
            for place, message, hint in error.flaws:
                position, row = self.place(place if rows is None else int(rows[place]), name)
                prefix = f"{row}: " if position.line is None else ""
                found.append(Problem(prefix + message, position, hint=hint))
            raise InputError.of(found) from None
        except InputError as error:
            raise InputError.of(
                replace(found, position=found.position or self.origin) for found in error.problems
            ) from None


def labelled_files(read: Callable[[Path], Column], path: Path, labels: Path | None) -> Rows:
    """x from one file and y from another."""
    paths = {"x": path} | ({"y": labels} if labels else {})
    problems = Problems()
    columns = {}
    for name, file in paths.items():
        with problems.gather():
            columns[name] = read(file)
    problems.check()
    return Rows(
        columns,
        file_position(path),
        lambda row, name: (file_position(paths.get(name, path)), f"row {row}"),
    )

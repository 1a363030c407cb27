"""`Frame`, the source of a table that a Python program passes in."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any

import pydantic

from singax.base.errors import InputError, Problems
from singax.base.position import Position
from singax.data.readers.tables.frames import read_frame
from singax.data.rows import RowPosition
from singax.data.sources.base import register_source
from singax.data.sources.python import Unsaved
from singax.data.sources.tables.base import TableSource
from singax.data.table import Table

_ORIGIN = Position("<frame>")


def as_table(rows: Any, more: Mapping[Any, Any] | None = None) -> Table | None:
    """Copy a table in memory, so that later changes to it do not reach the job."""
    if rows is None or isinstance(rows, Table):
        return rows
    problems = Problems()
    with problems.gather(_ORIGIN):
        table = read_frame(rows, more)
    problems.check()
    return table


@register_source("frame")
class Frame(TableSource):
    """A source of a table in memory, from Python only: ``Frame(rows=frame, label="price")``.

    ``rows`` is a pandas or Polars frame, an Arrow table, a list of dicts or a dict of columns. The
    other keys are those of a table in a file, such as ``label``, ``id`` and ``columns``.
    """

    rows: Annotated[Unsaved, pydantic.BeforeValidator(lambda rows: as_table(rows))] = None

    @property
    def origin(self) -> Position:
        return _ORIGIN

    @property
    def typed(self) -> bool:
        return True

    def table(self) -> tuple[Table, Callable[[int], RowPosition]]:
        if self.rows is None:
            raise InputError(
                "this data was a frame in a Python program, and a job file does not hold it",
                hint="give it again: singax.train(run, data=frame) resumes, and "
                'singax.load(run, overrides={"data.train.rows": frame}) evaluates. Or save it as '
                "Parquet, for `eval --data FILE` or `check --set data.train.type=parquet "
                "--set data.train.path=FILE`",
            )
        return self._trimmed(self.rows), lambda row: (_ORIGIN, f"row {row}")

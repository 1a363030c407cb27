"""`TableField`: the encoding of x, flags, categories or words, to which several columns add."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from singax.base.errors import InputError, Problems
from singax.data.columns import InvalidRows, RowError
from singax.data.encodings.base import Encoding, Field, TextEncoding
from singax.data.encodings.substitutions import Substitutions
from singax.data.kinds.base import Encoder
from singax.data.kinds.boolean import BooleanEncoder
from singax.data.kinds.category import CategoryEncoder
from singax.data.kinds.date import DateEncoder, TimeEncoder
from singax.data.kinds.number import NotationVotes, NumberEncoder
from singax.data.kinds.text import TextEncoder
from singax.data.table import Table

FIELDS = {"x": "float32", "flags": "float32", "categories": "int32", "words": "int32"}
"""The type of each field that columns can fill."""
_ROWS_AT_ONCE = 1 << 14
"""So many rows are expanded together, and stay in a processor's cache meanwhile."""

AnyEncoder = Annotated[
    NumberEncoder | BooleanEncoder | CategoryEncoder | DateEncoder | TimeEncoder | TextEncoder,
    pydantic.Field(discriminator="kind"),
]
Reader = Callable[[np.ndarray], np.ndarray]


class TableField(TextEncoding):
    """One field of a table that has ``columns``: the parts of its columns, side by side."""

    kind: Literal["columns"] = "columns"
    part: Literal["x", "flags", "categories", "words"]
    columns: tuple[AnyEncoder, ...]

    @property
    def field(self) -> Field:
        return Field(self.shape, np.dtype(FIELDS[self.part]))

    @property
    def headings(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.columns)

    @property
    def size(self) -> int:
        """The number of rows that an embedding table of this field needs."""
        return max(column.table_rows.stop for column in self.columns)

    @property
    def positions(self) -> dict[str, slice]:
        """The positions that each column fills, by heading."""
        found, start = {}, 0
        for column in self.columns:
            found[column.name] = slice(start, start := start + column.widths.get(self.part, 0))
        return found

    def encode(self, name: str, values: Any) -> np.ndarray:
        return self.encode_all(name, values, Substitutions())(np.arange(len(values)))

    def encode_all(self, name: str, values: Any, replaced: Substitutions) -> Reader:
        return encode_table({name: self}, values, replaced)[name]


def table_fields(encodings: Mapping[str, Encoding]) -> dict[str, TableField]:
    """Those of a schema's encodings that are made of ``columns``."""
    return {name: each for name, each in encodings.items() if isinstance(each, TableField)}


def encoders(encodings: Mapping[str, Encoding]) -> list[Encoder]:
    """The encoder of each input column, once."""
    fields = table_fields(encodings).values()
    return list({column.name: column for field in fields for column in field.columns}.values())


def settled_fields(
    fields: Mapping[str, TableField], tables: Iterable[Table]
) -> dict[str, TableField]:
    """`Encoding.settled` for all of a table's fields, whose numbers share one pass over it."""
    found = {column.name: column.settled(tables) for column in encoders(fields)}
    votes = {name: NotationVotes(c) for name, c in found.items() if isinstance(c, NumberEncoder)}
    for table in tables if votes else ():
        if not any(map(table.is_text, votes)):  # The format stores numbers, and not their spelling.
            break
        for each in votes.values():
            each.add(table)
    found |= {name: each.settled() for name, each in votes.items()}
    return {
        name: field.model_copy(update={"columns": tuple(found[c.name] for c in field.columns)})
        for name, field in fields.items()
    }


def positions(encodings: Mapping[str, Encoding]) -> dict[str, dict[str, slice]]:
    """For each input column by heading, the positions that it fills in each field."""
    found: dict[str, dict[str, slice]] = {}
    for name, field in table_fields(encodings).items():
        for heading, places in field.positions.items():
            if places.stop > places.start:
                found.setdefault(heading, {})[name] = places
    return found


@contextmanager
def gathering() -> Iterator[Callable[[], Any]]:
    """Give a context manager for the work on one column, and raise all their mistakes together."""
    problems, errors = Problems(), list[RowError]()

    @contextmanager
    def column() -> Iterator[None]:
        with problems.gather():
            try:
                yield
            except InvalidRows as error:
                errors.extend(error.errors)

    yield column
    problems.check()
    if errors:
        raise InvalidRows(errors)


def encode_table(
    fields: Mapping[str, TableField], table: Any, replaced: Substitutions
) -> dict[str, Reader]:
    """Encode a table, reading each column once. Returns for each field a function of row numbers."""
    if not isinstance(table, Table):
        headings = ", ".join(column.name for column in encoders(fields)[:20])
        raise InputError(
            "the model was trained on a table, and finds its columns by name",
            hint=f"give a table or a dictionary with the columns {headings}",
        )
    # Flags are kept as bytes, which take a quarter of the memory.
    arrays = {
        name: np.zeros((len(table), *f.shape), bool if f.part == "flags" else f.field.dtype)
        for name, f in fields.items()
    }
    places, columns, plain = positions(fields), encoders(fields), []
    with gathering() as gather:
        for result in table.start(lambda column: column.read(table, replaced), columns):
            with gather():
                plain.append(result())

    def expand(first: int) -> None:
        rows = slice(first, first + _ROWS_AT_ONCE)
        for column, values in zip(columns, plain, strict=True):
            parts = column.expand(values[rows])
            for name, where in places.get(column.name, {}).items():
                arrays[name][rows, where] = parts[fields[name].part]

    table.map(expand, range(0, len(table), _ROWS_AT_ONCE))
    return {name: _reader(arrays[name], field.field.dtype) for name, field in fields.items()}


def _reader(array: np.ndarray, dtype: np.dtype[Any]) -> Reader:
    return lambda rows: array[rows].astype(dtype, copy=False)

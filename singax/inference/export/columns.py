"""The inputs of an exported table model whose job lists its ``columns``.

The user parses the cells, and the program does the rest. It takes ``x``, with one float64 for each
column, and ``words``, with the text columns' indices. float32 could not tell a timestamp's minute.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.data.encodings.base import Encoding
from singax.data.kinds.base import Encoder
from singax.data.kinds.category import MISSING, OTHER, CategoryEncoder
from singax.data.kinds.cells import MISSING_MARKS
from singax.data.kinds.date import DateEncoder
from singax.data.kinds.fields import TableField, encoders, table_fields
from singax.data.kinds.number import NumberEncoder
from singax.data.kinds.text import TextEncoder
from singax.layers.layer import Arrays, Spec

_Piece = tuple[Sequence[Encoder], Mapping[str, Array]]
"""Some columns, and for each field their parts of it, side by side."""


class ColumnInputs:
    """The inputs that stand for those of ``encodings`` that are made of a table's columns.

    Args:
        listed: The headings in the job's order, which the inputs keep.

    Attributes:
        fields: Those encodings by name. Empty for any other model.
    """

    def __init__(self, encodings: Mapping[str, Encoding], listed: Iterable[str]) -> None:
        self.fields = table_fields(encodings)
        places = {heading.casefold(): place for place, heading in enumerate(listed)}
        columns = sorted(
            encoders(encodings), key=lambda c: places.get(c.name.casefold(), len(places))
        )
        self._texts = [column for column in columns if isinstance(column, TextEncoder)]
        self._plain = [column for column in columns if not isinstance(column, TextEncoder)]

    @property
    def rows(self) -> dict[str, Spec]:
        """The shape and type of one row of each input."""
        rows = {
            "x": Spec((len(self._plain),), np.dtype(np.float64)),
            "words": Spec((sum(text.length for text in self._texts),), np.dtype(np.int32)),
        }
        return {name: row for name, row in rows.items() if row.shape[0]}

    def describe(self) -> dict[str, Any]:
        """The metadata of each input."""
        plain, texts = list(map(_describe, self._plain)), list(map(_describe, self._texts))
        missing = sorted(MISSING_MARKS)
        inputs = {
            "x": {
                "kind": "columns",
                "dtype": "float64",
                "columns": plain,
                "missing_cells": missing,
            },
            "words": {"kind": "words", "dtype": "int32", "columns": texts},
        }
        return {name: inputs[name] for name in self.rows}

    def encode(self, batch: Arrays) -> dict[str, Array]:
        """Compute the net's fields from the inputs, as `encode_table` does from the cells."""
        pieces = list(self._pieces(batch))
        return {name: _joined(field, pieces, batch) for name, field in self.fields.items()}

    def _pieces(self, batch: Arrays) -> Iterator[_Piece]:
        alike: dict[Any, list[int]] = {}
        for place, column in enumerate(self._plain):
            if isinstance(column, NumberEncoder):
                rule = column.scaling.model_dump_json(exclude={"centre", "factor"})
                alike.setdefault((rule, column.flagged), []).append(place)
            else:
                values = batch["x"][:, place]
                codes = isinstance(column, CategoryEncoder)
                yield [column], column.expand(_as_codes(values) if codes else values, jnp)
        for places in alike.values():
            numbers: list[Any] = [self._plain[place] for place in places]
            yield numbers, _expand_together(numbers, _take(batch["x"], places))
        start = 0
        for text in self._texts:
            yield (
                [text],
                text.expand(batch["words"][:, start : (start := start + text.length)], jnp),
            )


def _describe(column: Encoder) -> dict[str, Any]:
    about = {"name": column.name, **column.describe()}
    if getattr(getattr(column, "notation", column), "unreadable", None) == "missing":
        about["unreadable"] = "missing"
    if isinstance(column, DateEncoder) and column.notation.order:
        about["order"] = column.notation.order
    return about


def _joined(field: TableField, pieces: Sequence[_Piece], batch: Arrays) -> Array:
    """Join the columns' parts of one field, and put them in the field's order."""
    own = [(group, parts[field.part]) for group, parts in pieces if field.part in parts]
    if not own:  # Only held-out rows had gaps, so their flag is always 0.
        return jnp.zeros((batch["x"].shape[0], *field.shape), field.field.dtype)
    places, numbers = field.positions, np.arange(field.shape[0])
    order = np.concatenate([numbers[places[column.name]] for group, _ in own for column in group])
    joined = jnp.concatenate([part.astype(field.field.dtype) for _, part in own], axis=1)
    return _take(joined, np.argsort(order).tolist())


def _as_codes(values: Array) -> Array:
    """Category codes as int32. NaN is a gap too, and any other number an unseen category."""
    whole = (values == jnp.floor(values)) & (jnp.abs(values) < 2**30)
    return jnp.where(whole, values, jnp.where(jnp.isnan(values), MISSING, OTHER)).astype(np.int32)


def _expand_together(columns: Sequence[NumberEncoder], values: Array) -> dict[str, Array]:
    """Expand number columns ``[batch, columns]`` at once, so that the graph does not grow with them.

    One encoder gets all their statistics as arrays, and its arithmetic broadcasts.
    """
    statistics = [(c.scaling.centre, c.scaling.factor, c.median, *c.bounds) for c in columns]
    centre, factor, median, *bounds = np.array(statistics).T
    scaling = columns[0].scaling.model_copy(update={"centre": centre, "factor": factor})
    stacked = columns[0].model_copy(update={"scaling": scaling, "median": median, "bounds": bounds})
    parts = stacked.expand(values, jnp)
    return {
        name: jnp.swapaxes(part, 1, 2).reshape(values.shape[0], -1) for name, part in parts.items()
    }


def _take(x: Array, places: Sequence[int]) -> Array:
    """Some columns of an array, as a slice if they are neighbours."""
    if list(places) == list(range(places[0], places[-1] + 1)):
        return x[:, places[0] : places[-1] + 1]
    return x[:, np.array(places, np.int32)]

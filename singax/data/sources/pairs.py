"""Pairs of rows, for siamese nets."""

from dataclasses import replace
from typing import Annotated

import numpy as np
import pydantic

from singax.base.errors import InputError
from singax.base.options import Count
from singax.data.columns import Column, Picked
from singax.data.encodings.base import Encoding, Numbers
from singax.data.holdout import label_values
from singax.data.order import uniform
from singax.data.rows import Rows
from singax.data.sources.base import Source, read_rows, register_source

_CLASS = "class of x"


@register_source("pairs")
class Pairs(Source):
    """x and x2 are rows of another source; y is 1 if they are of one class and 0 if not.

    Rows are held out before they are paired, so no row is on both sides of a split.
    """

    source: Source
    """Any source with classes in y."""
    per_row: Annotated[Count, pydantic.Field(le=1000)] = 2
    """Each row is x in this many pairs of each kind. The seed fixes its partners."""

    def read(self) -> Rows:
        return read_rows(self.source)

    def following(self, train: Source) -> Source:
        inner = train.source if isinstance(train, Pairs) else train
        return self.model_copy(update={"source": self.source.following(inner)})

    def arrange(self, rows: Rows, seed: int) -> Rows:
        labels = label_values(rows)
        if labels is None or "x" not in rows.columns or len(set(labels.tolist())) < 2:
            raise InputError("pairs need a field x, and two or more classes in y", rows.origin)
        first, second, same = _draw(np.unique(labels, return_inverse=True)[1], self.per_row, seed)
        columns: dict[str, Column] = {
            "x": Picked(rows.columns["x"], first),
            "x2": Picked(rows.columns["x"], second),
            "y": same.astype(np.int32),
            _CLASS: Picked(rows.columns["y"], first),
        }
        return Rows(
            columns,
            rows.origin,
            lambda row, name: rows.place(int((second if name == "x2" else first)[row]), "x"),
            keys=rows.keys,
        )

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        singles = replace(rows, columns={"x": rows.columns["x"], "y": rows.columns[_CLASS]})
        x = self.source.fit(singles)["x"]
        return {"x": x, "x2": x, "y": Numbers(shape=(), dtype="int32")}


def _draw(classes: np.ndarray, per_row: int, seed: int) -> tuple[np.ndarray, ...]:
    """The two rows of each pair and whether they match. A class of one row has no matches."""
    by_class = np.argsort(classes, kind="stable")
    sizes = np.bincount(classes)
    pair = np.arange(2 * per_row * len(classes))
    first, same = pair // 2 % len(classes), pair % 2 == 0
    size, start = sizes[classes[first]], (np.cumsum(sizes) - sizes)[classes[first]]
    draw = uniform(pair, seed, "pairs")
    # In the sorted order, count on from the row itself within its class, or from the class's end.
    within = (np.argsort(by_class)[first] - start + 1 + (draw * (size - 1)).astype(int)) % size
    beyond = (start + size + (draw * (len(classes) - size)).astype(int)) % len(classes)
    second = by_class[np.where(same, start + within, beyond)]
    keep = first != second
    return first[keep], second[keep], same[keep]

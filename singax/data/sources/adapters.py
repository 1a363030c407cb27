"""Sources that wrap other sources: ``adapted``, ``joined`` and ``pairs``."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import pydantic

from singax.base.errors import InputError, suggest
from singax.base.options import Count, Name
from singax.data.columns import Column, Subset
from singax.data.encodings.base import Encoding, Numbers
from singax.data.encodings.channels_first import ChannelOrder, ChannelsFirst, ChannelsLast
from singax.data.encodings.pixels import Pixels
from singax.data.holdout import label_values
from singax.data.rows import Rows
from singax.data.shuffle import uniform
from singax.data.sources.base import Source, read_rows, register_source
from singax.data.sources.synthetic import Dummy

_CLASS = "class of x"
"""The extra field in which `Pairs` keeps the labels that its source is fitted on."""


@register_source("adapted")
class Adapted(Source):
    """Another source, adapted to an imported net: fields renamed, and images channels-first."""

    source: Source
    """The source to adapt."""
    fields: Annotated[Mapping[Name, Name], pydantic.Field(min_length=1)]
    """The source's field to use for each of the net's, as in ``{data: x, label: y}``."""
    channels: Literal["last", "first"] = "last"
    """Where the source's x has its channels. If they are first, it is not transposed."""
    pixels: ChannelOrder | None = None
    """Scale pixels to 0 to 255, with their channels in this order. By default they are kept."""
    shape: tuple[Count, ...] | None = None
    """Reshape each row of x to this, after its channels are moved first."""

    def read(self) -> Rows:
        return read_rows(self.source)

    def following(self, train: Source) -> Source:
        inner = train.source if isinstance(train, Adapted) else train
        return self.model_copy(update={"source": self.source.following(inner)})

    def arrange(self, rows: Rows, seed: int) -> Rows:
        inner = self.source.arrange(rows, seed)
        if missing := [name for name in self.fields.values() if name not in inner.columns]:
            message = f'there is no field "{missing[0]}"'
            raise InputError(message, inner.origin, hint=suggest(missing[0], inner.columns))
        # `fit` needs the source's own columns. A leading space gives them names that no net has.
        columns = {ours: inner.columns[theirs] for ours, theirs in self.fields.items()}
        columns |= {name: ChannelsLast(columns[name]) for name in self._images}
        return replace(
            inner,
            columns=columns | {f" {name}": column for name, column in inner.columns.items()},
            locate=lambda row, name: inner.position(row, self.fields.get(name, name.strip())),
        )

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        own = {name[1:]: column for name, column in rows.columns.items() if name[0] == " "}
        fitted = self.source.fit(replace(rows, columns=own))
        return {
            ours: self._channels_first(fitted[theirs]) if ours in self._images else fitted[theirs]
            for ours, theirs in self.fields.items()
        }

    @property
    def _images(self) -> list[str]:
        return [ours for ours, theirs in self.fields.items() if theirs in ("x", "x2")]

    def _channels_first(self, images: Encoding) -> Encoding:
        if self.channels == "first":
            if self.pixels or self.shape:
                raise InputError("`pixels` and `shape` are for an x whose channels are last")
            return ChannelsFirst(shape=images.shape)
        moved = len(images.shape) == 3 or self.shape or self.pixels
        if not moved or not isinstance(images, Pixels | Numbers):
            return images
        shape = self.shape or (images.shape[-1], *images.shape[:-1])
        if math.prod(shape) != math.prod(images.shape):
            raise InputError(f"a row of x is {list(images.shape)}, and cannot become {list(shape)}")
        factor = 255 if self.pixels and isinstance(images, Pixels) else 1
        return ChannelsFirst(shape=shape, images=images, factor=factor, order=self.pixels or "rgb")


@register_source("joined")
class Joined(Source):
    """The fields of several sources together, as when images and targets are in separate files."""

    sources: Annotated[tuple[Source, ...], pydantic.Field(min_length=2)]
    """Sources with the same number of rows and different fields. A ``dummy`` repeats as needed."""

    def read(self) -> Rows:
        parts = self._parts()
        real = [rows for source, rows in parts if not isinstance(source, Dummy)]
        first = real[0] if real else parts[0][1]
        columns: dict[str, Column] = {}
        owners: dict[str, Rows] = {}
        for source, rows in parts:
            if rows.random_windows:
                raise InputError("a joined source cannot have `windows: random`")
            if rows.consecutive and getattr(source, "tokenizer", None):
                raise InputError("a joined source cannot have a `text` source with a `tokenizer`")
            for name, column in rows.columns.items():
                if name in columns and name[0] != " ":
                    raise InputError(f'two of the sources have a field "{name}"')
                if isinstance(source, Dummy):
                    column = Subset(column, np.arange(len(first)) % len(rows))
                columns[name], owners[name] = column, rows
        return Rows(
            columns, first.origin, lambda row, name: owners.get(name, first).position(row, name)
        )

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        fitted: dict[str, Encoding] = {}
        for source, own in self._parts():
            chosen = {name: rows.columns[name] for name in own.columns}
            fitted |= source.fit(
                own if isinstance(source, Adapted) else replace(rows, columns=chosen)
            )
        return fitted

    def _parts(self) -> list[tuple[Source, Rows]]:
        return [(source, source.arrange(read_rows(source), 0)) for source in self.sources]


@register_source("pairs")
class Pairs(Source):
    """Pairs for a siamese net: x and x2 are rows of a source, and y is 1 if their classes match.

    Otherwise y is 0. Rows are held out before they are paired, so no row is in two splits.
    """

    source: Source
    """The source of the rows to pair, with classes in y."""
    per_row: Annotated[Count, pydantic.Field(le=1000)] = 2
    """The number of matching pairs, and of non-matching ones, in which each row is x. The seed
    fixes its partners.
    """

    def read(self) -> Rows:
        return read_rows(self.source)

    def following(self, train: Source) -> Source:
        inner = train.source if isinstance(train, Pairs) else train
        return self.model_copy(update={"source": self.source.following(inner)})

    def arrange(self, rows: Rows, seed: int) -> Rows:
        labels = label_values(rows)
        if labels is None or "x" not in rows.columns or len(set(labels.tolist())) < 2:
            raise InputError("pairs need a field x, and two or more classes in y", rows.origin)
        _, classes = np.unique(labels, return_inverse=True)
        first, second, same = _draw_pairs(classes, self.per_row, seed)
        columns: dict[str, Column] = {
            "x": Subset(rows.columns["x"], first),
            "x2": Subset(rows.columns["x"], second),
            "y": same.astype(np.int32),
            _CLASS: Subset(rows.columns["y"], first),
        }
        return Rows(
            columns,
            rows.origin,
            lambda row, name: rows.position(int((second if name == "x2" else first)[row]), "x"),
            keys=rows.keys,
        )

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        singles = replace(rows, columns={"x": rows.columns["x"], "y": rows.columns[_CLASS]})
        x = self.source.fit(singles)["x"]
        return {"x": x, "x2": x, "y": Numbers(shape=(), dtype="int32")}


def _draw_pairs(classes: np.ndarray, per_row: int, seed: int) -> tuple[np.ndarray, ...]:
    """Draw pairs of rows. Returns the first rows, the second rows and whether they match.

    A class with only one row has no matching pairs.
    """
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

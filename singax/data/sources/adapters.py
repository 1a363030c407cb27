"""Sources made of other sources, which feed an imported net under its own names."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Literal

import numpy as np
import pydantic

from singax.base.errors import InputError, suggest
from singax.base.options import Count, Name
from singax.data.columns import Column, Picked
from singax.data.encodings.base import Encoding, Numbers, Pixels
from singax.data.encodings.channels_first import ChannelOrder, ChannelsFirst, ChannelsLast
from singax.data.rows import Rows
from singax.data.sources.base import Source, read_rows, register_source
from singax.data.sources.synthetic import Dummy


@register_source("adapted")
class Adapted(Source):
    """Another source's fields under other names, with its x turned to [channels, height, width]."""

    source: Source
    fields: Annotated[Mapping[Name, Name], pydantic.Field(min_length=1)]
    """The source's field behind each of ours: ``{data: x, label: y}``."""
    channels: Literal["last", "first"] = "last"
    """Where the source's x has its channels. If they are first already, it stays as it is."""
    pixels: ChannelOrder | None = None
    """Bring pixels to 0 to 255, with their channels in this order. By default values stay."""
    shape: tuple[Count, ...] | None = None
    """The shape that a row of x gets instead, with its values channel after channel."""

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
        # The source's own columns stay, under names that no net has, for it to be fitted on.
        columns = {ours: inner.columns[theirs] for ours, theirs in self.fields.items()}
        columns |= {name: ChannelsLast(columns[name]) for name in self._images}
        return replace(
            inner,
            columns=columns | {f" {name}": column for name, column in inner.columns.items()},
            locate=lambda row, name: inner.place(row, self.fields.get(name, name.strip())),
        )

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        own = {name[1:]: column for name, column in rows.columns.items() if name[0] == " "}
        fitted = self.source.fit(replace(rows, columns=own))
        return {
            ours: self._planes(fitted[theirs]) if ours in self._images else fitted[theirs]
            for ours, theirs in self.fields.items()
        }

    @property
    def _images(self) -> list[str]:
        return [ours for ours, theirs in self.fields.items() if theirs in ("x", "x2")]

    def _planes(self, images: Encoding) -> Encoding:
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
    """The fields of several sources side by side, as when images and targets lie apart."""

    sources: Annotated[tuple[Source, ...], pydantic.Field(min_length=2)]
    """They have the same number of rows, and different fields. A ``dummy`` repeats as needed."""

    def read(self) -> Rows:
        parts = self._parts()
        real = [rows for source, rows in parts if not isinstance(source, Dummy)]
        first, columns, owners = (real or [parts[0][1]])[0], dict[str, Column](), {}
        for source, rows in parts:
            for name, column in rows.columns.items():
                if name in columns and name[0] != " ":
                    raise InputError(f'two of the sources have a field "{name}"')
                if isinstance(source, Dummy):
                    column = Picked(column, np.arange(len(first)) % len(rows))
                columns[name], owners[name] = column, rows
        return Rows(
            columns, first.origin, lambda row, name: owners.get(name, first).place(row, name)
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

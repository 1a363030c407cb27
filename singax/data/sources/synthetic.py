"""Made-up data, for checking and timing a net whose real data is elsewhere."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated

import jax
import numpy as np
import pydantic

from singax.base.errors import InputError
from singax.base.options import Count, Name, Natural
from singax.base.position import Position
from singax.data.columns import Column, LazyColumn, spans
from singax.data.encodings.base import Encoding, Numbers
from singax.data.encodings.channels_first import ChannelOrder, channels_first
from singax.data.order import uniform
from singax.data.readers.images import Size
from singax.data.rows import Rows
from singax.data.sources.base import Source, register_source
from singax.layers import Initializer

_MAX_VALUES = 1 << 28

RowShapes = Annotated[
    Mapping[Name, Annotated[tuple[Count, ...], pydantic.Field(max_length=8)]],
    pydantic.Field(min_length=1),
]


@register_source("random")
class Random(Source):
    """Seeded noise: x is uniform in [0, 1) or is tokens, and y has nothing to do with it."""

    shape: Annotated[tuple[Count, ...], pydantic.Field(min_length=1, max_length=8)]
    """The shape of one row of x."""
    classes: Count | None = None
    """y is a class below this, one per token if x is tokens. Without it, y is a float."""
    vocab: Count | None = None
    """Makes x tokens below this."""
    rows: Count = 1024
    """How many rows there are."""
    seed: Natural = 0
    """Another seed gives other rows."""

    def read(self) -> Mapping[str, Column]:
        _check_size(self.rows, self.shape)
        label_shape = self.shape if self.vocab and self.classes else ()
        return {
            "x": self._draw("x", self.shape, self.vocab),
            "y": self._draw("y", label_shape, self.classes),
        }

    def _draw(self, name: str, shape: tuple[int, ...], below: int | None) -> np.ndarray:
        values = np.empty(self.rows * math.prod(shape), np.int32 if below else np.float32)
        for places in spans(len(values), 1 << 16):
            values[places] = uniform(places, self.seed, name) * (below or 1)
        return values.reshape(self.rows, *shape)


@register_source("dummy")
class Dummy(Source):
    """Fields that are filled as parameters are, like those of Caffe's DummyData layer."""

    fields: RowShapes
    """The shape of one row of each field."""
    fill: Mapping[Name, Initializer] = {}
    """An initialiser for each field that is not all zeros. It is drawn from once."""
    rows: Count = 256
    """How many rows there are."""

    def read(self) -> Mapping[str, Column]:
        if unknown := self.fill.keys() - self.fields.keys():
            raise InputError(f'"{min(unknown)}" is filled, but is not among the fields')
        for shape in self.fields.values():
            _check_size(self.rows, shape)
        return {
            name: _Filled(self.rows, shape, self.fill.get(name), seed)
            for seed, (name, shape) in enumerate(self.fields.items())
        }

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        return {name: Numbers(shape=shape, dtype="float32") for name, shape in self.fields.items()}


@register_source("declared")
class Declared(Source):
    """No data: only what a net takes. It serves to check, draw and time a net, and to predict."""

    fields: RowShapes
    """The shape of one row of each field."""
    pixels: ChannelOrder | None = None
    """That the first field is images, [channels, height, width] from 0 to 255, in this order of
    channels. Without it, image files are refused."""
    size: Size | None = None
    """What image files are stretched to before their middle is cut out. By default none is."""
    rows: Count = 256
    """How many rows of zeros stand in for the data."""

    def read(self) -> Rows:
        for shape in self.fields.values():
            _check_size(1, shape)
        columns = {name: _Filled(self.rows, shape) for name, shape in self.fields.items()}
        return Rows(columns, Position("<declared>"))

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        (name, shape), *_ = self.fields.items()
        if (self.pixels or self.size) and (len(shape) != 3 or shape[0] not in (1, 3)):
            raise InputError(f"{name} is {list(shape)}, which is no image of 1 or 3 channels")
        if self.size and (self.size[0] < shape[1] or self.size[1] < shape[2]):
            raise InputError(f"the size {list(self.size)} is less than {name}'s {list(shape[1:])}")
        fitted = {
            name: Numbers(shape=shape, dtype="float32") for name, shape in self.fields.items()
        }
        ours = name == "x" and not self.pixels  # our own nets' images are channels last
        return {**fitted, **({} if ours else {name: channels_first(shape, self.pixels, self.size)})}


@dataclass(frozen=True, eq=False)
class _Filled(LazyColumn):
    """It is drawn only when it is read, since JAX's devices are fixed once it has computed."""

    rows: int
    shape: tuple[int, ...]
    fill: Initializer | None = None
    seed: int = 0

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        return self._drawn[rows] if self.fill else np.zeros((len(rows), *self.shape), np.float32)

    @cached_property
    def _drawn(self) -> np.ndarray:
        assert self.fill
        return np.asarray(self.fill(jax.random.key(self.seed), (self.rows, *self.shape)))

    def digest(self) -> bytes:
        return repr((self.rows, self.shape, self.fill)).encode()


def _check_size(rows: int, shape: tuple[int, ...]) -> None:
    if rows * math.prod(shape) > _MAX_VALUES:
        message = f"{rows} rows of shape {list(shape)} are too many values to make up"
        raise InputError(message, hint="lower `rows`" if rows > 1 else None)

"""Made-up data, for checking and timing a net whose real data is elsewhere."""

import math
from collections.abc import Mapping
from typing import Annotated

import numpy as np
import pydantic

from singax.base.errors import InputError
from singax.base.options import Count, Natural
from singax.data.columns import Column, spans
from singax.data.order import uniform
from singax.data.source import Source, register_source

_MAX_VALUES = 1 << 28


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
        if self.rows * math.prod(self.shape) > _MAX_VALUES:
            raise InputError(
                f"{self.rows} rows of shape {list(self.shape)} are too many values to make up",
                hint="lower `rows`",
            )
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

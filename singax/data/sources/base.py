"""What a source of data is, and the registry of those that a job can name."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from singax.base.errors import InputError
from singax.base.position import Position
from singax.base.registry import Component, Registry
from singax.data.columns import Column
from singax.data.encodings.base import Encoding, Pixels, fit_array
from singax.data.rows import Rows


class Source(Component):
    """Options that say where rows lie, and a method that reads them::

        @register_source("spiral")
        class Spiral(Source):
            rows: int = 1000

            def read(self):
                t = np.linspace(0, 10, self.rows)
                return {"x": np.stack([t * np.cos(t), t * np.sin(t)], axis=1), "y": t}

    Give paths the type `singax.base.options.Location`.
    """

    shared: ClassVar[tuple[str, ...]] = ()
    """The options that validation and test sources take over from the training source."""

    @abstractmethod
    def read(self) -> Mapping[str, Column] | Rows:
        """Each field as an array whose first axis counts rows, the same every time.

        To stream, give any object with ``__len__`` and a ``__getitem__`` that takes an array of
        row numbers.
        """

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        """How each field is encoded, judged by the training rows alone."""
        return {name: fit_array(column) for name, column in rows.columns.items()}

    def arrange(self, rows: Rows, seed: int) -> Rows:
        """Make examples of the rows of one split, for those that join several rows."""
        return rows

    def following(self, train: "Source") -> "Source":
        """This source with the `shared` options of the training source."""
        if train.shared != self.shared:
            return self
        options = {name: getattr(train, name) for name in self.shared}
        for name, value in options.items():
            if getattr(self, name) not in (value, type(self).model_fields[name].default):
                raise InputError(
                    f'"{name}" differs from that of the training data',
                    hint="leave it out here: the training data's setting holds for every set",
                )
        return self.model_copy(update=options)


class PixelSource(Source):
    """A source whose x is images in [0, 1], which were integers from 0 to ``white``."""

    white: ClassVar[int] = 255

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        encodings = super().fit(rows)
        return encodings | {"x": Pixels(shape=encodings["x"].shape, white=self.white)}


def read_rows(source: Source) -> Rows:
    found = source.read()
    return found if isinstance(found, Rows) else as_rows(found, Position(f"<{source.type_name}>"))


def as_rows(fields: Mapping[str, Any], origin: Position) -> Rows:
    """Rows from arrays, from what NumPy can make arrays of, and from columns that stream."""
    columns: dict[str, Column] = {}
    for name, values in fields.items():
        eager = isinstance(values, list | tuple | range) or hasattr(values, "__array__")
        try:
            columns[name] = np.asarray(values) if eager else values
            len(columns[name])
        except (TypeError, ValueError):
            raise InputError(
                f"{name} is not an array of rows that all have one shape",
                origin,
                hint="the first axis of every field counts the rows",
            ) from None
    return Rows(columns, origin)


SOURCES = Registry("source", Source)  # type: ignore[type-abstract]
register_source = SOURCES.register

"""The `Source` base class, and the registry of the sources that a job can name."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from singax.base.errors import InputError
from singax.base.position import Position
from singax.base.registry import Component, Registry
from singax.base.text_files import Encodings, or_unicode
from singax.data.columns import Column
from singax.data.encodings.base import Encoding, infer_encoding
from singax.data.encodings.pixels import Pixels
from singax.data.rows import Rows


class Source(Component):
    """Base class of data sources, which read the rows of a split.

    A source's annotated attributes are its keys in a job file::

        @register_source("spiral")
        class Spiral(Source):
            rows: int = 1000

            def read(self):
                t = np.linspace(0, 10, self.rows)
                return {"x": np.stack([t * np.cos(t), t * np.sin(t)], axis=1), "y": t}

    Give paths the type `singax.base.options.Location`.
    """

    shared: ClassVar[tuple[str, ...]] = ()
    """The keys that the validation and test sources inherit from the training source."""

    @abstractmethod
    def read(self) -> Mapping[str, Column] | Rows:
        """Read the data, as an array for each field with the rows on the first axis.

        Every call must give the same rows. To stream a field, give any object with ``__len__`` and
        a ``__getitem__`` that takes an array of row numbers.
        """

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        """Choose and fit each field's encoding, from the training rows alone."""
        return {name: infer_encoding(column) for name, column in rows.columns.items()}

    def arrange(self, rows: Rows, seed: int) -> Rows:
        """Turn the rows of one split into examples, after any rows were held out.

        The default keeps them as they are; ``pairs`` combines them two by two.
        """
        return rows

    def following(self, train: "Source") -> "Source":
        """Copy this validation or test source with the `shared` keys of the training source."""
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


class TextFileSource(Source):
    """Base class of sources that read a text file."""

    encoding: Encodings | None = None
    """The text file's encoding, such as ``cp1251``, or a list of those that it may have. By default
    UTF-8, UTF-16 or Windows-1252; in other sets, the training data's takes the place of the last.
    """

    def following(self, train: Source) -> Source:
        encoding = self.encoding or or_unicode(stated_encoding(train))
        return super().following(train).model_copy(update={"encoding": encoding})


def stated_encoding(source: Source) -> Encodings | None:
    """The ``encoding`` key of a source, or of the one that it wraps."""
    if isinstance(inner := getattr(source, "source", None), Source):
        return stated_encoding(inner)
    return source.encoding if isinstance(source, TextFileSource) else None


class PixelSource(Source):
    """Base class of sources whose x is images in [0, 1], scaled from integers up to ``white``."""

    white: ClassVar[int] = 255

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        encodings = super().fit(rows)
        return encodings | {"x": Pixels(shape=encodings["x"].shape, white=self.white)}


def read_rows(source: Source) -> Rows:
    """Call a source's ``read``, and wrap the result in `Rows` if it is a plain mapping."""
    found = source.read()
    if not (isinstance(found, Rows) or hasattr(found, "items")):
        kind = type(source).__name__
        raise InputError(f"{kind}.read should return arrays by field, not {type(found).__name__}")
    return found if isinstance(found, Rows) else as_rows(found, Position(f"<{source.type_name}>"))


def as_rows(fields: Mapping[str, Any], origin: Position) -> Rows:
    """Make `Rows` from a mapping of arrays, array-likes such as lists, or streaming columns."""
    columns: dict[str, Column] = {}
    for name, values in fields.items():
        eager = isinstance(values, list | tuple | range | set) or hasattr(values, "__array__")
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

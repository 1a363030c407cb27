"""The `Encoding` base class, and the encodings of numbers and class labels."""

import logging
import math
import re
from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

import numpy as np

from singax.base.errors import InputError, suggest
from singax.base.options import Options
from singax.base.position import Position
from singax.data.columns import Column, all_rows, refuse_rows
from singax.data.encodings.spelling import WHOLE_NUMBER, NameIndex
from singax.data.encodings.substitutions import Substitutions
from singax.data.readers.images import ImageFiles
from singax.data.table import BOOLEANS, Table, as_text, is_text, refuse_missing
from singax.layers.masks import PADDING as PADDING

log = logging.getLogger("singax")

Shape = tuple[int, ...]
Role = Literal["values", "image", "mask", "labels"]


@dataclass(frozen=True)
class Field:
    """The shape and type of one row of a data field.

    Attributes:
        dtype: float32 or int32.
        classes: For class labels or tokens, the text that each number stands for.
        role: What the values are: an ``image``, a ``mask`` with a label for each of an image's
            pixels, several yes-or-no ``labels``, or any other ``values``.
        padded: Whether rows are int32 sequences of different lengths, filled up with `PADDING` to
            ``shape[0]``. A batch may be cut to any length that keeps the other values.
    """

    shape: Shape
    dtype: np.dtype[Any]
    classes: tuple[str, ...] | None = None
    role: Role = "values"
    padded: bool = False


class Encoding(Options):
    """Base class of the fitted conversions of one field's raw values to numbers."""

    shape: Shape
    """The shape of one encoded row."""

    @property
    @abstractmethod
    def field(self) -> Field:
        """The shape, type and class names of an encoded row."""

    @abstractmethod
    def encode(self, name: str, values: Any) -> np.ndarray:
        """Encode some rows of raw values as ``[rows, *shape]``. Errors call the field ``name``."""

    def bind(self, name: str, column: Column) -> Callable[[np.ndarray], np.ndarray]:
        """Make a function that reads rows of ``column`` by number and encodes them."""
        return lambda rows: self.encode(name, column[rows])

    def settled(self, tables: Iterable[Table], origin: Position) -> Self:
        """This encoding, fixed in whatever it would guess from a whole table that comes in chunks.

        Args:
            tables: The field's columns in each chunk. They are read only as far as they are asked for.
            origin: The table's file.
        """
        return self

    def restore(self, values: np.ndarray) -> np.ndarray:
        """Decode encoded values, or a net's predictions of them, to the data's original form."""
        return values

    @property
    def headings(self) -> tuple[str, ...]:
        """The headings of the table columns that the field is made from, if any."""
        return ()


class TextEncoding(Encoding):
    """Base class of encodings that process strings, which is too slow to repeat per batch.

    A `Dataset` therefore encodes a column that is in memory once, with `encode_all`.
    """

    def encode_all(
        self, name: str, values: Any, replaced: Substitutions
    ) -> Callable[[np.ndarray], np.ndarray]:
        """Encode rows at once, and make a function that gives the results by row number.

        Values that are filled in or unknown are counted in ``replaced``.
        """
        return self.encode(name, values).__getitem__


def match_shape(name: str, values: np.ndarray, shape: Shape, *, flat: bool = False) -> np.ndarray:
    """Reshape ``values`` to ``[rows, *shape]``, adding or dropping only axes of size 1.

    Args:
        flat: Also accept rows that are flattened to one axis.

    Raises:
        InputError: The rows have another shape.
    """
    found = values.shape[1:]
    if found == shape:
        return values
    same = [n for n in found if n != 1] == [n for n in shape if n != 1]
    if same or (flat and found == (math.prod(shape),)):
        return values.reshape(len(values), *shape)
    swapped = len(found) == 3 and (*found[1:], found[0]) == shape
    raise InputError(
        f"a row of {name} has shape {list(found)}, but {list(shape)} in training",
        hint="images are [height, width, channels]" if swapped else "the first axis counts rows",
    )


def as_numbers(name: str, values: Any, shape: Shape, *, flat: bool = False) -> np.ndarray:
    """Raw values as a numeric array of ``[rows, *shape]``. Text and image files are refused."""
    if isinstance(values, ImageFiles):
        raise InputError(
            f"{name} was an array in training, so it is not known how to prepare image files",
            hint="give arrays with the training data's shape and range of values",
        )
    array = values.matrix() if isinstance(values, Table) else np.asarray(values)
    if array.dtype.kind not in "biuf":
        kind = "text" if is_text(array) else array.dtype.name
        raise InputError(f"{name} holds {kind}, where numbers are needed")
    return match_shape(name, array, shape, flat=flat or isinstance(values, Table))


def as_float32(name: str, values: np.ndarray) -> np.ndarray:
    """Cast to float32. Rows that hold NaN or infinity afterwards raise `InvalidRows`."""
    floats = values
    if values.dtype != np.float32:
        with np.errstate(over="ignore"):
            floats = values.astype(np.float32)
    # For a single row, a search of the bytes takes a fraction of the time of `all`.
    if values.dtype.kind == "f" and 0 in np.isfinite(floats).tobytes():
        hint = "NaN and infinity cannot be learned from; correct or remove the row"
        refuse_rows(values, ~np.isfinite(floats), f"{name} holds {{}}, not a finite float32", hint)
    return floats


def _as_int32(name: str, values: np.ndarray) -> np.ndarray:
    if values.dtype == np.int32:
        return values
    with np.errstate(invalid="ignore"):
        integers = values.astype(np.int32, copy=False)
    hint = "the field is one of integers; save it as floats everywhere if it holds quantities"
    refuse_rows(values, integers != values, f"{name} holds {{}}, not a 32-bit whole number", hint)
    return integers


class Numbers(Encoding):
    """The encoding of numeric arrays: a cast to ``dtype``."""

    kind: Literal["numbers"] = "numbers"
    dtype: Literal["float32", "int32"]
    offset: tuple[float, ...] = ()
    """For each channel, a number to subtract in float64 first, so that float32 keeps the
    differences between large values. Only a field that a transform centres has one.
    """

    @property
    def field(self) -> Field:
        return Field(self.shape, np.dtype(self.dtype))

    def encode(self, name: str, values: Any) -> np.ndarray:
        cast = as_float32 if self.dtype == "float32" else _as_int32
        array = as_numbers(name, values, self.shape)
        return cast(name, array - np.array(self.offset) if self.offset else array)


def natural_order(names: Iterable[str]) -> tuple[str, ...]:
    """Sort the distinct names: numerically if all are whole numbers, else as text."""
    distinct = sorted(set(names))
    numeric = all(re.fullmatch(r"-?[0-9]{1,18}", name) for name in distinct)
    return tuple(sorted(distinct, key=int) if numeric else distinct)


def look_up(text: np.ndarray, numbers: dict[str, int], default: int = -1) -> np.ndarray:
    """Map each string of an array to its int32 in ``numbers``, or to ``default``."""
    found = (numbers.get(word, default) for word in text.flat)
    return np.fromiter(found, np.int32, text.size).reshape(text.shape)


class Classes(TextEncoding):
    """The encoding of class labels as their indices in ``names``.

    Numeric labels are taken to be indices already, unless some of the names are numbers.
    """

    kind: Literal["classes"] = "classes"
    names: tuple[str, ...]
    column: str | None = None
    """The heading of the label column, if the labels came from a table."""

    @property
    def field(self) -> Field:
        return Field(self.shape, np.dtype(np.int32), self.names)

    @property
    def headings(self) -> tuple[str, ...]:
        return () if self.column is None else (self.column,)

    @cached_property
    def _index(self) -> NameIndex:
        return NameIndex(self.names)

    def _are_indices(self, labels: np.ndarray) -> bool:
        if labels.dtype == bool and any(name.lower() in BOOLEANS for name in self.names):
            return False
        return not is_text(labels) and not any(map(WHOLE_NUMBER.fullmatch, self.names))

    def encode(self, name: str, values: Any) -> np.ndarray:
        if isinstance(values, Table):
            name = next(iter(values.cells))
            cells, codes = values.distinct(name, trim=False)
            refuse_missing(name, (cells == "")[codes])
            if not self.shape and ((known := self._index.look_up(cells)) >= 0).all():
                return np.asarray(known[codes])
            values = cells[codes]
        array = match_shape(name, np.asarray(values), self.shape)
        if self._are_indices(array):
            known = np.isin(array, np.arange(len(self.names)))
            refuse_rows(
                array, ~known, f"{name} holds {{}}, but there are {len(self.names)} classes"
            )
            return array.astype(np.int32)
        text = as_text(array)
        refuse_rows(text, text == "", f"{name} is empty")
        numbers = self._index.look_up(text)
        if (unseen := numbers < 0).any():
            message = f'the class "{{}}" of {name} is not in the training rows'
            refuse_rows(text, unseen, message, suggest(text[unseen][0], self.names))
        return numbers

    def restore(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "f":  # Scores, and not class numbers.
            return values
        # A net may have more outputs than there are classes. A bare number could be a class's name.
        spare = (f"unused_{n}" for n in range(len(self.names), int(values.max(initial=0)) + 1))
        return np.array([*self.names, *spare], object)[values.astype(np.int64)]


def infer_encoding(column: Column) -> Encoding:
    """Choose an array's encoding: classes for text, int32 for integers, else float32.

    uint8 rows of two or more axes are taken for images, and become float32.
    """
    first = np.asarray(column[np.arange(1)])
    shape = first.shape[1:]
    if is_text(first):
        names = natural_order(as_text(all_rows(column)).flat)
        if garbled := [name for name in names if "\N{REPLACEMENT CHARACTER}" in name]:
            message = 'the class "%s" has bytes that are not UTF-8, so classes may have merged'
            log.warning(message, garbled[0])
        return Classes(shape=shape, names=names)
    image = first.dtype == np.uint8 and len(shape) >= 2
    integers = first.dtype.kind in "biu" and not image
    return Numbers(shape=shape, dtype="int32" if integers else "float32")

"""Running text, and its tokens, cut into windows for predicting the next token."""

import unicodedata
from collections import Counter
from dataclasses import replace
from typing import Annotated, ClassVar, Literal, Self

import numpy as np
import pydantic

from singax.base.errors import InputError
from singax.base.files import decode_text, reading
from singax.base.options import Count, Location
from singax.base.position import Position
from singax.data.columns import Column, FileArray, spans
from singax.data.encodings.base import Encoding
from singax.data.encodings.vocabulary import UNKNOWN, Unit, Vocabulary, tokenise
from singax.data.rows import Place, Rows, file_position
from singax.data.sources.base import Source, register_source
from singax.data.sources.numpy_files import read_npy


def windows(tokens: Column, length: int, origin: Position) -> dict[str, Column]:
    """x as rows of ``length`` tokens, and y as the same one token later. A remainder is dropped."""
    count = (len(tokens) - 1) // length
    if count < 1:
        message = f"there are {len(tokens)} tokens, too few for one row of {length} and its label"
        raise InputError(message, origin, hint="lower `length`")
    if isinstance(tokens, FileArray):
        rows = replace(tokens, shape=(count, length))
        return {"x": rows, "y": replace(rows, offset=rows.offset + rows.dtype.itemsize)}
    flat = np.asarray(tokens)
    x, y = (flat[shift : shift + count * length].reshape(count, length) for shift in (0, 1))
    return {"x": x, "y": y}


@register_source("text")
class Text(Source):
    """A text file: x is ``length`` tokens, and y is the token after each."""

    shared: ClassVar[tuple[str, ...]] = ("unit", "length", "vocab", "unseen")

    path: Location
    """The file."""
    unit: Unit = "character"
    """What a token is. Punctuation marks and line ends count as words."""
    length: Count = 64
    """The tokens in a row."""
    vocab: Annotated[Count, pydantic.Field(ge=2)] | None = None
    """At most this many tokens, ``<unk>`` among them. The rarest are left out."""
    unseen: Literal["unknown", "error"] = "unknown"
    """A token that is not in the vocabulary becomes ``<unk>``, number 0, or is an error."""

    @pydantic.model_validator(mode="after")
    def _room_for_the_rest(self) -> Self:
        if self.vocab and self.unseen == "error":
            raise ValueError('"vocab" leaves tokens out, so "unseen" cannot be "error"')
        return self

    def read(self) -> Rows:
        with reading(self.path):
            text = decode_text(self.path.read_bytes(), self.path)
        text = unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))
        tokens, origin = tokenise(text, self.unit), file_position(self.path)

        def locate(row: int, _: str) -> Place:
            line = 1 + np.count_nonzero(tokens[: row * self.length] == "\n")
            return origin, f"row {row} (from line {line})"

        return Rows(windows(tokens, self.length, origin), origin, locate, consecutive=True)

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        counts: Counter[str] = Counter(rows.columns["x"][np.arange(1)][0, :1].tolist())
        for some in spans(len(rows), 4096):
            counts.update(rows.columns["y"][some].ravel().tolist())
        if self.unseen == "error":
            tokens = sorted(counts)
        else:
            del counts[UNKNOWN]
            common = counts.most_common(self.vocab and self.vocab - 1)
            tokens = [UNKNOWN, *sorted(token for token, _ in common)]
        vocabulary = Vocabulary(shape=(self.length,), unit=self.unit, tokens=tuple(tokens))
        return {"x": vocabulary, "y": vocabulary}


@register_source("tokens")
class Tokens(Source):
    """One long run of token numbers on disk: x is ``length`` of them, and y the one after each."""

    shared: ClassVar[tuple[str, ...]] = ("length",)

    path: Location
    """A ``.npy`` file of one axis, or a file of bare integers."""
    length: Count = 64
    """The tokens in a row."""
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None
    """The type of bare integers, little-endian. A ``.npy`` file says its own."""

    def read(self) -> Rows:
        origin = file_position(self.path)

        def locate(row: int, name: str) -> Place:
            first = row * self.length + (name == "y")
            return origin, f"row {row} (tokens {first} to {first + self.length - 1})"

        tokens = self._array(origin) if self.path.suffix == ".npy" else self._bare(origin)
        return Rows(windows(tokens, self.length, origin), origin, locate, consecutive=True)

    def _array(self, origin: Position) -> Column:
        tokens = read_npy(self.path)
        first = tokens[np.arange(1)]
        if first.ndim != 1 or first.dtype.kind not in "iu":
            hint = "`type: npy` reads rows of any shape"
            raise InputError("this is not one axis of integers", origin, hint=hint)
        if self.dtype not in (None, first.dtype.name):
            raise InputError(f"the file holds {first.dtype.name}, not {self.dtype}", origin)
        return tokens

    def _bare(self, origin: Position) -> Column:
        with reading(self.path):
            size = self.path.stat().st_size
        if self.dtype is None:
            hint = "give it, as in `dtype: uint16`"
            raise InputError("a bare file does not say the type of its integers", hint=hint)
        dtype = np.dtype(self.dtype).newbyteorder("<")
        if size % dtype.itemsize:
            raise InputError(f"the file is cut off, or does not hold {self.dtype}", origin)
        return FileArray(self.path, dtype, (size // dtype.itemsize,))

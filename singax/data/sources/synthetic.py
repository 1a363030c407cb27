"""Sources of synthetic data, to check and time a net without its real data."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Literal

import jax
import numpy as np
import pydantic

from singax.base.errors import InputError
from singax.base.options import Count, Name, Natural, Options, Positive
from singax.base.position import Position
from singax.data.columns import Column, LazyColumn, index_chunks
from singax.data.encodings.base import Encoding, Numbers
from singax.data.encodings.channels_first import ChannelOrder, ChannelsFirst, channels_first
from singax.data.encodings.ids import PaddedIds
from singax.data.encodings.pixels import Pixels
from singax.data.readers.resizing import Resize, Size
from singax.data.rows import Rows
from singax.data.shuffle import uniform
from singax.data.sources.base import Source, register_source
from singax.data.text.choice import Bpe, TokenizerChoice, load_tokenizer
from singax.data.text.sequences import Ragged
from singax.data.text.token_ids import TokenIds
from singax.layers import Initializer

_MAX_VALUES = 1 << 28
_DECLARED_TOKENS = 128
_TOKEN_PARTS: dict[str, Literal["ids", "mask", "types"]] = {
    "input_ids": "ids",
    "attention_mask": "mask",
    "token_type_ids": "types",
}

RowShapes = Annotated[
    Mapping[Name, Annotated[tuple[Count, ...], pydantic.Field(max_length=8)]],
    pydantic.Field(min_length=1),
]


@register_source("random")
class Random(Source):
    """Seeded random data: x is uniform in [0, 1) or is tokens, and y is independent of it."""

    shape: Annotated[tuple[Count, ...], pydantic.Field(min_length=1, max_length=8)]
    """The shape of one row of x."""
    classes: Count | None = None
    """The number of classes in y, which has one for each token if x is tokens. Without it, y is a
    float.
    """
    vocab: Count | None = None
    """The vocabulary size. With it, x is token ids instead of floats."""
    min_length: Count | None = None
    """Gives each row of tokens a random length of at least this, and pads it with the id 0."""
    rows: Count = 1024
    """The number of rows."""
    seed: Natural = 0
    """The seed of the random values."""

    def read(self) -> Mapping[str, Column]:
        _check_size(self.rows, self.shape)
        label_shape = self.shape if self.vocab and self.classes else ()
        shortest = self.min_length
        x = self._padded(shortest) if shortest else self._draw("x", self.shape, self.vocab)
        return {"x": x, "y": self._draw("y", label_shape, self.classes)}

    def _padded(self, shortest: int) -> np.ndarray:
        if len(self.shape) != 1 or not self.vocab or self.vocab < 2:
            raise InputError("min_length needs a shape of one axis, and a vocab of at least 2")
        (longest,) = self.shape
        if shortest > longest:
            raise InputError(f"min_length is {shortest}, and a row has only {longest} tokens")
        lengths = shortest + self._draw("length", (1,), longest - shortest + 1)
        tokens = 1 + self._draw("x", self.shape, self.vocab - 1)
        return np.where(np.arange(longest) < lengths, tokens, 0)

    def _draw(self, name: str, shape: tuple[int, ...], below: int | None) -> np.ndarray:
        values = np.empty(self.rows * math.prod(shape), np.int32 if below else np.float32)
        for places in index_chunks(len(values), 1 << 16):
            values[places] = uniform(places, self.seed, name) * (below or 1)
        return values.reshape(self.rows, *shape)


@register_source("dummy")
class Dummy(Source):
    """Fields that are filled by parameter initializers, like Caffe's DummyData layer."""

    fields: RowShapes
    """The shape of one row of each field."""
    fill: Mapping[Name, Initializer] = {}
    """The initializer of each field that is not all zeros. Its values are drawn once."""
    rows: Count = 256
    """The number of rows."""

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


class NormalisedImages(Options):
    """How image files become a ``[channels, height, width]`` input that is already normalised."""

    resize: Resize = "crop"
    """How they are resized, as in an ``images`` source."""
    mean: tuple[float, ...]
    """The number to subtract from each RGB channel, whose white is 1."""
    std: tuple[Positive, ...]
    """The number to divide each channel by after that."""

    def encoding(self, shape: tuple[int, ...]) -> ChannelsFirst:
        """The encoding of an input whose rows have this shape."""
        if {len(self.mean), len(self.std)} - {1, shape[0]}:
            raise InputError(f"mean and std need one number for each of the {shape[0]} channels")
        pixels = Pixels(shape=(*shape[1:], shape[0]), resize=self.resize)
        return ChannelsFirst(shape=shape, images=pixels, normalise=(self.mean, self.std))


@register_source("declared")
class Declared(Source):
    """Input shapes without data, which are enough to check, draw and time a net, and to predict."""

    fields: RowShapes
    """The shape of one row of each field."""
    pixels: ChannelOrder | None = None
    """The channel order of the first field, if it is images, [channels, height, width] from 0 to
    255. Without it, image files are refused.
    """
    size: Size | None = None
    """The size that image files are stretched to before a centre crop. By default they are
    stretched to the field's size.
    """
    images: NormalisedImages | None = None
    """In place of ``pixels`` and ``size``: how image files are resized and normalised for the first
    field. Arrays are taken as they are.
    """
    tokens: Literal["input", "documents"] | None = None
    """The fields ``input_ids``, ``attention_mask``, ``token_type_ids`` and a ``y`` of their shape are
    padded sequences, which may be shorter than declared. With ``documents``, ``y`` is the next token.
    """
    tokenizer: TokenizerChoice = None
    """With ``tokens``: the tokenizer that turns strings into those fields."""
    length: Count | None = None
    """With ``tokenizer``: the most tokens that a string is cut to. By default the fields' length."""
    rows: Count = 256
    """The number of rows of zeros that stand in for the data."""

    def read(self) -> Rows:
        for shape in self.fields.values():
            _check_size(1, shape)
        columns: dict[str, Column] = {
            name: _Filled(self.rows, shape) for name, shape in self.fields.items()
        }
        for name in self._token_fields():
            (limit,) = self.fields[name]
            offsets = np.arange(self.rows + 1) * min(limit, _DECLARED_TOKENS)
            values = np.broadcast_to(np.int32(name == "attention_mask"), offsets[-1])
            columns[name] = Ragged(values, offsets, limit)
        return Rows(columns, Position("<declared>"))

    def _token_fields(self) -> list[str]:
        """The fields that hold one number for each token."""
        if not self.tokens:
            if self.tokenizer or self.length:
                raise InputError('"tokenizer" and "length" go with "tokens"')
            return []
        if len(shape := self.fields.get("input_ids", ())) != 1:
            raise InputError('"tokens" needs the field input_ids, with one axis')
        return [name for name in (*_TOKEN_PARTS, "y") if self.fields.get(name) == shape]

    def _token_encodings(self) -> dict[str, Encoding]:
        names, shape = self._token_fields(), self.fields["input_ids"]
        found: dict[str, Encoding] = {
            name: PaddedIds(shape=shape, part=_TOKEN_PARTS.get(name, "labels")) for name in names
        }
        if isinstance(self.tokenizer, Bpe):
            raise InputError("there is no text to train a tokenizer on", hint="name a tokenizer")
        if self.tokenizer and self.tokens:
            tokenizer = load_tokenizer(self.tokenizer)
            ids = TokenIds(shape=shape, tokenizer=tokenizer, form=self.tokens, cut_at=self.length)
            found |= {name: ids.with_part(_TOKEN_PARTS[name]) for name in names if name != "y"}
            if self.tokens == "documents" and "y" in names:
                found["y"] = ids.with_part("next")
        return found

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        (name, shape), *_ = self.fields.items()
        if self.images and (self.pixels or self.size):
            raise InputError('"images" takes the place of "pixels" and "size"')
        is_image = len(shape) == 3 and shape[0] in (1, 3)
        if (self.pixels or self.size or self.images) and not is_image:
            raise InputError(f"{name} is {list(shape)}, which is no image of 1 or 3 channels")
        if self.size and (self.size[0] < shape[1] or self.size[1] < shape[2]):
            raise InputError(f"the size {list(self.size)} is less than {name}'s {list(shape[1:])}")
        fitted: dict[str, Encoding] = {
            name: Numbers(shape=shape, dtype="float32") for name, shape in self.fields.items()
        }
        if self.tokens:
            fitted |= self._token_encodings()
        elif self.images:
            fitted[name] = self.images.encoding(shape)
        elif name != "x" or self.pixels:  # A plain x is a native net's input, and is channels-last.
            fitted[name] = channels_first(shape, self.pixels, self.size)
        return fitted


@dataclass(frozen=True, eq=False)
class _Filled(LazyColumn):
    """A column of zeros, or of values from an initializer.

    The values are drawn on the first read, since JAX's devices are fixed once it has computed
    anything.
    """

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

"""Sources that read SINGA's data files as its input layers do: unscaled, and channels first."""

import math
from pathlib import Path
from typing import Annotated, ClassVar, Self

import numpy as np
import pydantic

from singax.base.errors import InputError
from singax.base.files import reading
from singax.base.options import Count, Location, Name
from singax.base.position import Position
from singax.data.columns import windows
from singax.data.encodings.base import Encoding, Numbers
from singax.data.encodings.channels_first import channels_first
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.readers.kvfile import RecordColumn, number_lines, record_file, row_shape
from singax.data.rows import Rows, file_position
from singax.data.sources.base import Source, TextFileSource, register_source

_Shape = Annotated[tuple[Count, ...], pydantic.Field(min_length=1, max_length=8)]


class _Store(Source):
    """Base class of SINGA's sources of labelled values."""

    shared: ClassVar[tuple[str, ...]] = ("fields",)

    fields: Annotated[tuple[Name, ...], pydantic.Field(min_length=1, max_length=2)] = (
        "data",
        "label",
    )
    """The field name of the values, and optionally that of the labels."""

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        name, *labels = self.fields
        with rows.locating_errors(name):
            shape = rows.columns[name][np.arange(1)].shape[1:]
        return {
            name: channels_first(shape, "rgb"),
            **dict.fromkeys(labels, Numbers(shape=(), dtype="int32")),
        }


@register_source("singa_records")
class SingaRecords(_Store):
    """A SINGA key-value file of records: their values as stored, and their labels."""

    path: Location
    """A key-value file, or the folder of a shard."""
    shape: _Shape | None = None
    """The shape of one row. By default the first record's own."""

    def read(self) -> Rows:
        file = record_file(self.path)
        records = RecordColumn(file, self.shape)
        columns = dict(zip(self.fields, (records, records.labels), strict=False))
        return Rows(columns, file_position(file))


@register_source("singa_csv")
class SingaCsv(_Store, TextFileSource):
    """SINGA's CSV input: lines of numbers with no header, each a label and then a row's values."""

    path: Location
    """The text file."""
    shape: _Shape
    """The shape of one row."""
    separator: Annotated[str, pydantic.Field(min_length=1)] = ","
    """The characters that separate numbers. Spaces always do."""
    labelled: bool = True
    """Whether a line starts with a label."""

    @pydantic.model_validator(mode="after")
    def _has_its_labels(self) -> Self:
        if not self.labelled and len(self.fields) > 1:
            raise ValueError("the lines have no label, so give one name in fields")
        return self

    def read(self) -> Rows:
        places, lines, size = [], [], math.prod(self.shape)
        expected = size + 1 if self.labelled else size
        for at, numbers in number_lines(self.path, self.separator, self.encoding):
            if len(numbers) != expected:
                wanted = f"a label and {size} values" if self.labelled else f"{size} values"
                raise InputError(f"the line has {len(numbers)} numbers, not {wanted}", at)
            places.append(at)
            lines.append(numbers)
        if not lines:
            raise InputError("there are no rows", file_position(self.path))
        matrix = np.stack(lines)
        values = matrix[:, -size:].reshape(-1, *row_shape(self.shape))
        columns = dict(zip(self.fields, (values, matrix[:, 0]), strict=False))
        return Rows(columns, file_position(self.path), lambda row, _: (places[row], f"row {row}"))


@register_source("singa_text")
class SingaText(Source):
    """SINGA's text input, with bytes as tokens: x is ``length`` tokens, and y the next of each."""

    shared: ClassVar[tuple[str, ...]] = ("length", "vocab")

    path: Location
    """The text file."""
    vocab: Location
    """The vocabulary file, which has each byte once. A byte's index in it is its token id."""
    length: Count = 50
    """The number of tokens in a row."""

    def read(self) -> Rows:
        with reading(self.path):
            text = np.frombuffer(self.path.read_bytes(), np.uint8)
        numbers, origin = np.full(256, -1, np.int16), file_position(self.path)
        known = read_vocabulary(self.vocab)
        numbers[list(known)] = range(len(known))
        tokens = numbers[text]
        if len(tokens) and tokens.min() < 0:
            first = int(tokens.argmin())
            line = 1 + np.count_nonzero(text[:first] == ord("\n"))
            cause = f"the byte {chr(text[first])!a} is not in {self.vocab.name}"
            raise InputError(cause, Position(origin.file, int(line)))
        return Rows(windows(tokens, self.length, origin), origin, consecutive=True)

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        tokens = tuple(map(chr, read_vocabulary(self.vocab)))
        vocabulary = Vocabulary(
            shape=(self.length,), unit="character", tokens=tokens, carries_state=True
        )
        return {"x": vocabulary, "y": vocabulary}


def read_vocabulary(path: Path) -> bytes:
    """Read a SINGA vocabulary file: each byte that is a token, in the order of their ids."""
    with reading(path), path.open("rb") as file:
        written = file.read(259)
    known = bytes(dict.fromkeys(written))
    # An editor may have ended the file with one more line break.
    if not known or written.removeprefix(known).strip(b"\r\n") or not written.startswith(known):
        raise InputError("a vocabulary should have each character once", file_position(path))
    return known

"""Sources for next-token prediction, ``text`` and ``tokens``, which cut a sequence into rows."""

import logging
import unicodedata
from collections import Counter
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pydantic

from singax.base.errors import InputError, Problem
from singax.base.files import reading
from singax.base.options import Count, Location
from singax.base.position import Position
from singax.base.text_files import Encodings, read_text
from singax.data.columns import Column, FileArray, all_rows, index_chunks, windows
from singax.data.encodings.base import Encoding
from singax.data.encodings.vocabulary import UNKNOWN, Unit, Vocabulary, tokenise
from singax.data.readers.numpy_files import read_npy
from singax.data.rows import RowPosition, Rows, file_position
from singax.data.sources.adapters import Joined
from singax.data.sources.base import Source, TextFileSource, register_source
from singax.data.text.choice import Bpe, TokenizerChoice, load_tokenizer
from singax.data.text.token_ids import TokenIds
from singax.data.text.tokenizer import split_text

log = logging.getLogger("singax")

Windows = Literal["consecutive", "random"]

_PIECES = 4096
_MAX_PIECE_CHARACTERS = 1 << 14


@register_source("text")
class Text(TextFileSource):
    """A text file for language modelling: x is ``length`` tokens, and y is the next of each."""

    shared: ClassVar[tuple[str, ...]] = ("unit", "tokenizer", "length", "vocab", "unseen")

    path: Location
    """The text file."""
    unit: Unit = "character"
    """The unit of tokenization. Punctuation marks and line ends count as words."""
    tokenizer: TokenizerChoice = None
    """In place of ``unit``: a tokenizer.json, a model's folder or name, or ``{type: bpe}``."""
    length: Count = 64
    """The number of tokens in a row."""
    windows: Windows = "consecutive"
    """Where training rows start: each at the end of the one before, or at ``random`` tokens."""
    vocab: Annotated[Count, pydantic.Field(ge=2)] | None = None
    """The largest vocabulary size, ``<unk>`` included. The rarest tokens are left out."""
    unseen: Literal["unknown", "error"] = "unknown"
    """What a token outside the vocabulary becomes: ``<unk>``, whose id is 0, or an error."""
    _split_marks: bool = False

    @pydantic.model_validator(mode="after")
    def _vocab_needs_unknown(self) -> Self:
        if self.vocab and self.unseen == "error":
            raise ValueError('"vocab" leaves tokens out, so "unseen" cannot be "error"')
        for key in ("unit", "vocab", "unseen") if self.tokenizer else ():
            if getattr(self, key) != Text.model_fields[key].default:
                raise ValueError(f'"{key}" is for characters and words, and not for a "tokenizer"')
        return self

    def read(self) -> Rows:
        return self.pieces() if self.tokenizer else self._rows(self._tokens())

    def _text(self) -> str:
        return read_text(self.path, self.encoding).replace("\r\n", "\n").replace("\r", "\n")

    def pieces(self) -> Rows:
        """The text in pieces, of which some can be held out before a tokenizer is trained.

        `Dataset` tokenizes those of a split, and cuts the tokens into rows.
        """
        text = self._text()
        size = min(len(text) // _PIECES + 1, _MAX_PIECE_CHARACTERS)
        columns = {"x": np.array(list(split_text(text, size)), object)}
        random = self.windows == "random"
        return Rows(columns, file_position(self.path), consecutive=True, random_windows=random)

    def _tokens(self) -> np.ndarray:
        text = unicodedata.normalize("NFC", self._text())
        return tokenise(text, self.unit, split_marks=self._split_marks)

    def _rows(self, tokens: np.ndarray) -> Rows:
        origin = file_position(self.path)

        def locate(row: int, _: str) -> RowPosition:
            line = 1 + np.count_nonzero(tokens[: row * self.length] == "\n")
            return origin, f"row {row} (from line {line})"

        columns, random = windows(tokens, self.length, origin), self.windows == "random"
        return Rows(columns, origin, locate, consecutive=True, random_windows=random)

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        if self.tokenizer is None:
            return self._fit_vocabulary(rows)
        if isinstance(self.tokenizer, Bpe):
            tokenizer = self.tokenizer.train(all_rows(rows.columns["x"]), chat=False, pairs=False)
        else:
            tokenizer = load_tokenizer(self.tokenizer)
        x = TokenIds(shape=(self.length,), tokenizer=tokenizer, form="running", padded=False)
        return {"x": x, "y": x.with_part("next")}

    def _fit_vocabulary(self, rows: Rows) -> dict[str, Encoding]:
        counts: Counter[str] = Counter(rows.columns["x"][np.arange(1)][0, :1].tolist())
        for some in index_chunks(len(rows), 4096):
            counts.update(rows.columns["y"][some].ravel().tolist())
        if self.unseen == "error":
            tokens = sorted(counts)
        else:
            del counts[UNKNOWN]
            common = counts.most_common(self.vocab and self.vocab - 1)
            tokens = [UNKNOWN, *sorted(token for token, _ in common)]
        vocabulary = Vocabulary(
            shape=(self.length,),
            unit=self.unit,
            tokens=tuple(tokens),
            split_marks=self._split_marks,
            carries_state=True,
        )
        return {"x": vocabulary, "y": vocabulary}


def with_word_rule(source: Source, vocabulary: Vocabulary | TokenIds | None) -> Source:
    """Make a text source, or those inside ``source``, split words as a fitted vocabulary does."""
    if not (isinstance(vocabulary, Vocabulary) and vocabulary.split_marks):
        return source
    inner: dict[str, Any] = {}
    if isinstance(wrapped := getattr(source, "source", None), Source):
        inner["source"] = with_word_rule(wrapped, vocabulary)
    if isinstance(source, Joined):
        inner["sources"] = tuple(with_word_rule(part, vocabulary) for part in source.sources)
    source = source.model_copy(update=inner)
    if isinstance(source, Text):
        source._split_marks = True
    return source


def read_new_text(
    path: Path, vocabulary: Vocabulary, encoding: Encodings | None, *, labelled: bool
) -> Rows:
    """Read a text for a trained model. Unless ``labelled``, warn if its end gets no prediction."""
    (length,) = vocabulary.shape
    source = Text(path=path, unit=vocabulary.unit, length=length, encoding=encoding)
    source._split_marks = vocabulary.split_marks
    rows = source._rows(tokens := source._tokens())
    if not labelled and (rest := (len(tokens) - 1) % length):
        cause = f"the last {rest} of {len(tokens):,} tokens are skipped: a row takes {length}"
        log.warning("%s", Problem(cause, rows.origin))
    return rows


@register_source("tokens")
class Tokens(Source):
    """A file of token ids for language modelling: x is ``length`` ids, and y the next of each."""

    shared: ClassVar[tuple[str, ...]] = ("length",)

    path: Location
    """A one-dimensional ``.npy`` file, or a raw binary file of integers."""
    length: Count = 64
    """The number of tokens in a row."""
    windows: Windows = "consecutive"
    """Where training rows start: each at the end of the one before, or at ``random`` tokens."""
    dtype: Literal["uint8", "uint16", "uint32", "int32", "int64"] | None = None
    """The integer type of a raw file, little-endian. A ``.npy`` file records its own."""

    def read(self) -> Rows:
        origin = file_position(self.path)

        def locate(row: int, name: str) -> RowPosition:
            first = row * self.length + (1 if name == "y" else 0)
            return origin, f"row {row} (tokens {first} to {first + self.length - 1})"

        tokens = (
            self._read_npy(origin) if self.path.suffix.lower() == ".npy" else self._read_raw(origin)
        )
        columns, random = windows(tokens, self.length, origin), self.windows == "random"
        return Rows(columns, origin, locate, consecutive=True, random_windows=random)

    def _read_npy(self, origin: Position) -> Column:
        tokens = read_npy(self.path)
        first = tokens[np.arange(1)]
        if first.ndim != 1 or first.dtype.kind not in "iu":
            hint = "`type: npy` reads rows of any shape"
            raise InputError("this is not one axis of integers", origin, hint=hint)
        if self.dtype not in (None, first.dtype.name):
            raise InputError(f"the file holds {first.dtype.name}, not {self.dtype}", origin)
        return tokens

    def _read_raw(self, origin: Position) -> Column:
        with reading(self.path):
            size = self.path.stat().st_size
        if self.dtype is None:
            hint = "give it, as in `dtype: uint16`"
            raise InputError("a bare file does not say the type of its integers", hint=hint)
        dtype = np.dtype(self.dtype).newbyteorder("<")
        if size % dtype.itemsize:
            raise InputError(f"the file is cut off, or does not hold {self.dtype}", origin)
        return FileArray(self.path, dtype, (size // dtype.itemsize,))

"""The encoding of text as a tokenizer's ids."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from singax.base.errors import InputError
from singax.base.notices import warn_of_rows
from singax.base.position import Position
from singax.data.columns import Column, all_rows, refuse_rows, windows
from singax.data.encodings.base import PADDING, Encoding, Field, match_shape
from singax.data.rows import Rows
from singax.data.table import Table, as_text, is_text
from singax.data.text import sequences
from singax.data.text.chat import parse_chats, render_chats
from singax.data.text.sequences import Part, Sequences
from singax.data.text.tokenizer import Tokenizer

Form = Literal["input", "documents", "answers", "chats", "running"]
_NOT_TEXT = (list, tuple, dict, bytes, np.ndarray)
_SURROGATE = re.compile("[\ud800-\udfff]")


class TokenIds(Encoding):
    """The encoding of text as a tokenizer's ids, in rows of at most ``shape[0]`` tokens.

    `tokenize_rows` turns the text into ids beforehand, once for all the fields that it gives.
    """

    kind: Literal["token_ids"] = "token_ids"
    tokenizer: Tokenizer
    form: Form = "input"
    """What a row is: a text or pair as the ``input`` of a classifier or an encoder; or for a
    language model a document, a prompt with its answer, a chat, or a window of running text.
    """
    part: Part = "ids"
    """What this field holds of the row."""
    columns: tuple[str, ...] = ()
    """The headings of the table columns that the text came from."""
    padded: bool = True
    """Whether rows differ in length. Windows of running text do not."""
    cut_at: int | None = None
    """The most tokens of a text, where that is fewer than a row of ids may have."""

    @property
    def field(self) -> Field:
        return Field(self.shape, np.dtype(np.int32), padded=self.padded)

    @property
    def headings(self) -> tuple[str, ...]:
        return self.columns if self.part == "ids" else ()

    @property
    def size(self) -> int:
        """The number of token ids."""
        return self.tokenizer.size

    @property
    def text_length(self) -> int:
        """The most tokens that a text is cut to."""
        return min(self.cut_at or self.shape[0], self.shape[0])

    def with_part(self, part: Part) -> "TokenIds":
        """The encoding of another field that the same text gives."""
        return self.model_copy(update={"part": part})

    def encode(self, name: str, values: Any) -> np.ndarray:
        array = np.asarray(values)
        if array.dtype.kind not in "biuf":
            raise InputError(f"{name} holds text, where numbers are needed")
        array = match_shape(name, array, self.shape)
        with np.errstate(invalid="ignore"):
            ids = array.astype(np.int32, copy=False)
        wrong = (ids != array) | (ids < (PADDING if self.padded else 0))
        refuse_rows(array, wrong, f"{name} holds {{}}, which is no token id")
        return ids

    def restore(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "f" or self.part in ("types", "mask"):
            return values
        ids, places = np.unique(values, return_inverse=True)
        texts = [self.tokenizer.decode([number], special=True) for number in ids]
        return np.array(texts, object)[places].reshape(values.shape)

    def encode_text(self, text: str) -> np.ndarray:
        """The int32 ids that a language model continues a text or prompt from, of any length.

        They have the tokenizer's start token if it adds one, and never an end token.
        """
        (encoded,) = self.tokenizer.encode_plain([text])
        return np.array(self.tokenizer.marks[0] + encoded.ids, np.int32)

    def encode_chat(self, messages: Sequence[Mapping[str, Any]]) -> np.ndarray:
        """The int32 ids of a chat, followed by the prompt for the assistant's turn."""
        with Rows({"x": np.zeros(1)}, Position("<messages>")).locating_errors("x"):
            ((text, _),) = render_chats(self.tokenizer, parse_chats([messages]))
        (encoded,) = self.tokenizer.encode_plain([text])
        return np.array(encoded.ids, np.int32)

    def decode_text(self, numbers: np.ndarray) -> str:
        """Turn a sequence of ids back into text, without padding and special tokens."""
        return self.tokenizer.decode(np.ravel(numbers).tolist())

    def shown(self, ids: np.ndarray) -> str:
        """A row as the net reads it, for people: a pair keeps the token between its texts."""
        before, after = map(len, self.tokenizer.marks)
        ids = ids[ids != PADDING]
        return self.tokenizer.decode(ids[before : len(ids) - after], special=True)

    def tokenize(self, values: Table | np.ndarray, *, targets: bool = True) -> Sequences:
        """Tokenize a table's text columns, or an array with a text or two in each row.

        Args:
            targets: Whether a language model's targets are needed. If not, a document is a prompt.
        """
        columns, length, tokenizer = self._cells(values), self.text_length, self.tokenizer
        if self.form == "chats":
            found = sequences.chats(tokenizer, parse_chats(list(*columns.values())), length)
            return Sequences.of(found, self.shape[0])
        texts = [checked_texts(name, cells) for name, cells in columns.items()]
        if self.form == "input":
            found = sequences.inputs(tokenizer, texts, length)
        elif self.form == "answers" or not targets:
            found = sequences.answers(tokenizer, texts[0], texts[1] if texts[1:] else None, length)
        else:
            found = sequences.documents(tokenizer, texts[0], length)
        return Sequences.of(found, self.shape[0])

    def _cells(self, values: Table | np.ndarray) -> dict[str, np.ndarray]:
        """The text columns by heading. An answer may be left out, to be predicted."""
        if not self.padded:
            hint = (
                "give rows of token ids, or start the net with an embed layer, which masks padding"
            )
            raise InputError(f"this net reads only rows of {self.shape[0]} tokens", hint=hint)
        if isinstance(values, Table):
            cells = dict(values.cells)
        else:
            cells = dict(zip("123", values.reshape(len(values), -1).T, strict=False))
        counts = {"input": (len(self.columns),) if self.columns else (1, 2), "answers": (1, 2)}
        if len(cells) not in (allowed := counts.get(self.form, (1,))):
            wanted = " or ".join({1: "one text", 2: "a pair of texts"}[n] for n in allowed)
            raise InputError(f"a row should be {wanted}", hint="give a list of strings or of pairs")
        return cells


def checked_texts(name: str, cells: np.ndarray) -> list[str]:
    """A column's cells as strings. Raises `InvalidRows` for those that are no text."""
    if cells.dtype.kind in "Of":
        other = np.array([isinstance(cell, _NOT_TEXT) for cell in cells], bool)
        message = f'"{name}" holds a list, an object or bytes, and not text'
        refuse_rows(other, other, message, "a chat belongs under `messages`")
        missing = np.array([_is_missing(cell) for cell in cells], bool)
        hint = "fill it in; in training, `missing: drop` leaves out such rows"
        refuse_rows(missing, missing, f'"{name}" is missing', hint)
    texts: list[str] = as_text(cells).tolist()
    broken = np.array([not t.isascii() and bool(_SURROGATE.search(t)) for t in texts], bool)
    refuse_rows(broken, broken, f'"{name}" has half of a surrogate pair, which is no character')
    return texts


def _is_missing(cell: Any) -> bool:
    """Whether a cell is None, or NaN or pandas' NA."""
    return not isinstance(cell, str) and str(cell) in ("None", "nan", "<NA>")


def tokenize_rows(rows: Rows, encodings: Mapping[str, Encoding]) -> Rows:
    """Replace the text in ``rows`` by token ids, and add the other fields that it gives.

    Rows in which a language model has nothing to predict are dropped, with a warning.
    """
    fields = {name: each for name, each in encodings.items() if isinstance(each, TokenIds)}
    for name, encoding in fields.items():
        column = rows.columns.get(name)
        if encoding.part != "ids" or column is None or not _holds_text(column):
            continue
        parts = {n: e.part for n, e in fields.items() if n == name or n not in rows.columns}
        if encoding.form == "running" and rows.consecutive:
            rows = _windows(rows, name, encoding, parts)
            continue
        targets = "next" in parts.values()
        with rows.locating_errors(name):
            found = encoding.tokenize(all_rows(column), targets=targets)
        columns = {field: found.part(part) for field, part in parts.items()}
        rows = replace(rows, columns={**rows.columns, **columns})
        kept = found.has_targets() if targets else np.ones(len(rows), bool)
        length = encoding.text_length
        _warn(rows, name, found.cut & kept, f"cut to the limit of {length:,} tokens")
        if not kept.all():
            rows = _without_empty_targets(rows, name, encoding, kept, found.cut)
    return rows


def _holds_text(column: Column) -> bool:
    first = column[np.arange(1)]
    return isinstance(first, Table) or (isinstance(first, np.ndarray) and is_text(first))


def _warn(rows: Rows, name: str, marked: np.ndarray, fate: str) -> None:
    if count := int(np.count_nonzero(marked)):
        at, row = rows.position(int(marked.argmax()), name)
        first = row if at.line is None else f"line {at.line}"
        warn_of_rows(f"rows are {fate}; the first is {{}}", count, len(rows), first, rows.origin)


def _without_empty_targets(
    rows: Rows, name: str, encoding: TokenIds, kept: np.ndarray, cut: np.ndarray
) -> Rows:
    late = f"the answer starts after the first {encoding.shape[0]:,} tokens"
    lacking = {"chats": "there is no turn of the assistant", "answers": "there is no answer"}
    empty = lacking.get(encoding.form, "there is no text")
    if not kept.any():
        cause, hint = (late, "raise `length`") if cut.any() else (empty, None)
        raise InputError(f"no row has a token to predict: {cause}", rows.origin, hint=hint)
    _warn(rows, name, ~kept & cut, f"dropped, as {late} (`length`)")
    _warn(rows, name, ~kept & ~cut, f"dropped, as {empty}")
    return rows.where(kept)


def _windows(rows: Rows, name: str, encoding: TokenIds, parts: Mapping[str, str]) -> Rows:
    """Tokenize the pieces of a running text, and cut it into rows."""
    (length,) = encoding.shape
    with rows.locating_errors(name):
        tokens = encoding.tokenizer.encode_pieces(all_rows(rows.columns[name]))
    cut = windows(tokens, length, rows.origin)
    columns = {field: cut["x" if part == "ids" else "y"] for field, part in parts.items()}
    return replace(rows, columns=columns, locate=None)

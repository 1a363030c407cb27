"""Tokenizing rows of text into sequences of different lengths: a net's input, and its targets."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np

from singax.base.errors import InputError
from singax.data.columns import LazyColumn, digest
from singax.data.encodings.base import PADDING
from singax.data.text.chat import Messages, render_chats
from singax.data.text.tokenizer import Tokenizer, head

Part = Literal["ids", "types", "mask", "next"]
"""What a field has at each token: its id, which text of a pair it is in, 1, or the next id."""


@dataclass(frozen=True, eq=False)
class Ragged(LazyColumn):
    """Sequences that are stored end to end, and padded to ``length`` when they are read."""

    values: np.ndarray
    offsets: np.ndarray
    length: int

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        padded = np.full((len(rows), self.length), PADDING, np.int32)
        starts, ends = self.offsets[rows].tolist(), self.offsets[rows + 1].tolist()
        for row, start, end in zip(padded, starts, ends, strict=True):
            row[: end - start] = self.values[start:end]
        return padded

    def cut_to(self, rows: np.ndarray) -> "Ragged":
        """The same sequences, padded only to the length of the longest of ``rows``."""
        return replace(self, length=int((self.offsets[rows + 1] - self.offsets[rows]).max()))

    def digest(self) -> bytes:
        return digest(self.values) + digest(self.offsets)


class Tokenized(NamedTuple):
    """One row. ``second`` has its token types, or for a language model its targets."""

    ids: list[int]
    second: list[int]
    cut: bool


@dataclass(frozen=True)
class Sequences:
    """Many `Tokenized` rows, stored compactly. ``cut`` is a mask of the rows."""

    ids: Ragged
    second: Ragged
    cut: np.ndarray

    @classmethod
    def of(cls, rows: Iterable[Tokenized], length: int) -> "Sequences":
        ids, second, ends, cut = array("i"), array("i"), array("q", [0]), array("b")
        for row in rows:
            ids.extend(row.ids)
            second.extend(row.second)
            ends.append(len(ids))
            cut.append(row.cut)
        parts = (Ragged(np.asarray(values), np.asarray(ends), length) for values in (ids, second))
        return cls(next(parts), next(parts), np.asarray(cut).astype(bool))

    def part(self, name: Part) -> Ragged:
        if name == "mask":
            return Ragged(np.ones(len(self.ids.values), np.int8), self.ids.offsets, self.ids.length)
        return self.ids if name == "ids" else self.second

    def has_targets(self) -> np.ndarray:
        """A mask of the rows in which a language model has a token to predict."""
        return np.asarray(np.maximum.reduceat(self.second.values, self.second.offsets[:-1]) >= 0)


def inputs(tokenizer: Tokenizer, columns: Sequence[list[str]], length: int) -> Iterator[Tokenized]:
    """Texts or pairs, as the input of a classifier or an encoder."""
    for encoded in tokenizer.encode_inputs(zip(*columns, strict=True), length):
        ids = encoded.ids or _empty(tokenizer)
        yield Tokenized(ids, encoded.type_ids or [0], bool(encoded.overflowing))


def documents(tokenizer: Tokenizer, texts: list[str], length: int) -> Iterator[Tokenized]:
    """Texts in which every token is predicted, and then the end token."""
    start, end = tokenizer.marks[0], _end_token(tokenizer)
    for encoded in tokenizer.encode_plain(head(text, length + 1) for text in texts):
        ids = _ended(start + encoded.ids, end)
        yield _shifted(tokenizer, ids, ids, length)


def answers(
    tokenizer: Tokenizer, prompts: list[str], replies: list[str] | None, length: int
) -> Iterator[Tokenized]:
    """Prompts with their answers, of which only the answer and the end token are predicted.

    The two are tokenized apart, so that a prompt has the ids that it has in generation.
    """
    start = tokenizer.marks[0]
    first, second = (
        tokenizer.encode_plain(head(text, length + 1) for text in texts)
        for texts in (prompts, replies or [])
    )
    for encoded in first:
        prompt = start + encoded.ids or _empty(tokenizer)
        answer = _ended(next(second).ids, _end_token(tokenizer)) if replies else []
        yield _shifted(tokenizer, prompt + answer, [PADDING] * len(prompt) + answer, length)


def chats(tokenizer: Tokenizer, messages: Sequence[Messages], length: int) -> Iterator[Tokenized]:
    """Chats, of which only the assistant's turns are predicted, each with its end token."""
    rendered = list(render_chats(tokenizer, messages))
    texts = [head(text, length + 1) for text, _ in rendered]
    encodings = tokenizer.encode_plain(texts, offsets=True)
    for chat, text, (whole, turns), encoded in zip(
        messages, texts, rendered, encodings, strict=True
    ):
        ids = encoded.ids
        targets = _turn_targets(tokenizer, encoded, turns)
        if chat[-1]["role"] == "assistant" and text == whole:  # Drop what follows the last target.
            ids = ids[: max(np.flatnonzero(targets >= 0), default=len(ids)) + 1]
        yield _shifted(tokenizer, ids, targets[: len(ids)].tolist(), length)


def _turn_targets(tokenizer: Tokenizer, encoded: Any, turns: list[tuple[int, int]]) -> np.ndarray:
    """The ids of the tokens that lie in ``turns``, and `PADDING` for the others."""
    ids = np.array(encoded.ids, np.int32)
    starts, ends = np.reshape(encoded.offsets, (-1, 2)).T
    targets = np.full_like(ids, PADDING)
    for start, end in turns:
        inside = np.flatnonzero((ends > start) & (starts < end))
        # The model stops at its end token, and so never writes the line end that may follow.
        if len(stops := inside[np.isin(ids[inside], tokenizer.end_tokens)]):
            inside = inside[inside <= stops[-1]]
        targets[inside] = ids[inside]
    return targets


def _shifted(tokenizer: Tokenizer, ids: list[int], targets: list[int], length: int) -> Tokenized:
    """Pair each token with the next one's target. A last token that is predicted is not read."""
    read = ids[:-1] if targets and targets[-1] != PADDING else ids
    following = [*targets[1 : length + 1], PADDING][: max(len(read), 1)]
    return Tokenized(read[:length] or _empty(tokenizer), following[:length], len(read) > length)


def _ended(ids: list[int], end: int) -> list[int]:
    return ids if ids[-1:] == [end] else [*ids, end]


def _end_token(tokenizer: Tokenizer) -> int:
    if not tokenizer.end_tokens:
        hint = 'name it as "eos_token" in a tokenizer_config.json beside tokenizer.json'
        raise InputError("the tokenizer has no end token, which a language model needs", hint=hint)
    return tokenizer.end_tokens[0]


def _empty(tokenizer: Tokenizer) -> list[int]:
    """What stands for a text without tokens, since a net cannot read nothing."""
    if tokenizer.start_token is not None:
        return [tokenizer.start_token]
    return list(tokenizer.end_tokens[:1]) or [0]

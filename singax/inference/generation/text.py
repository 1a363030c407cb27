"""The text on both sides of a language model: prompts to token ids, and new ids to text."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from singax.base.errors import InputError
from singax.data.encodings.vocabulary import UNKNOWN, Vocabulary
from singax.data.text.token_ids import TokenIds

Messages: TypeAlias = Sequence[Mapping[str, Any]]
Ids: TypeAlias = Sequence[int] | np.ndarray
Prompt: TypeAlias = str | Messages | Ids


def is_ids(prompt: Prompt) -> bool:
    """Whether a prompt is a sequence of token ids, as opposed to text or messages."""
    return not isinstance(prompt, str) and not _is_chat(prompt)


def _is_chat(prompt: Prompt) -> bool:
    return isinstance(prompt, list | tuple) and any(isinstance(each, Mapping) for each in prompt)


def as_chat(prompt: Prompt, chat: bool | None, vocabulary: Any) -> Messages | None:
    """The messages that a prompt stands for, or None if it is to be continued as it is."""
    if not isinstance(prompt, str):
        if chat not in (None, _is_chat(prompt)):
            raise InputError("chat is for a prompt that is a string")
        return prompt if _is_chat(prompt) else None  # type: ignore[return-value]
    if chat is None:
        chat = isinstance(vocabulary, TokenIds) and vocabulary.form == "chats"
    return [{"role": "user", "content": prompt}] if chat else None


def encode_chat(messages: Messages, vocabulary: Vocabulary | TokenIds | None) -> list[int]:
    """The ids of a chat in the tokenizer's template, up to the start of the assistant's turn."""
    if not isinstance(vocabulary, TokenIds) or not vocabulary.tokenizer.settings.get(
        "chat_template"
    ):
        hint = "give a plain prompt, without --chat"
        raise InputError("the model has no chat template", hint=hint)
    return list(map(int, vocabulary.encode_chat(messages)))


def encode_plain(prompt: Any, vocabulary: Vocabulary | TokenIds | None) -> list[int]:
    """The ids of a text or a sequence of ids. Without a vocabulary, a text spells out its ids."""
    if not isinstance(prompt, str):
        ids = np.asarray(prompt, object)
        if ids.ndim != 1 or not all(isinstance(each, int | np.integer) for each in ids):
            raise InputError(
                "a prompt should be a string, a list of messages or a list of token ids"
            )
        return list(map(int, ids))
    if vocabulary:
        if isinstance(vocabulary, TokenIds) and re.search("[\ud800-\udfff]", prompt):
            raise InputError("the prompt is not valid UTF-8")
        return list(map(int, vocabulary.encode_text(prompt)))
    words = prompt.strip().strip("[]").replace(",", " ").split()
    if not all(re.fullmatch("-?[0-9]{1,10}", word) for word in words):
        raise InputError(
            "the model has no tokenizer, so the prompt should be token ids",
            hint='write them as in "15 7 42"; for text, name a `tokenizer` in the job\'s data',
        )
    return list(map(int, words))


def printable_ids(vocabulary: Vocabulary | TokenIds | None, count: int) -> np.ndarray:
    """Those of a model's ``count`` ids that stand for some text, and so may be generated."""
    if isinstance(vocabulary, Vocabulary):
        return np.flatnonzero(np.array(vocabulary.tokens[:count], object) != UNKNOWN)
    return np.arange(min(vocabulary.size, count) if vocabulary else count)


def decoder_of(vocabulary: Vocabulary | TokenIds | None) -> Callable[[Sequence[int]], str]:
    """The function from ids to their text, which without a vocabulary lists the ids."""
    if vocabulary is None:
        return lambda ids: " ".join(map(str, ids))
    return lambda ids: vocabulary.decode_text(np.array(ids, np.int64))


def pieces(
    decode: Callable[[Sequence[int]], str], before: Sequence[int], ids: Iterable[int]
) -> Iterator[str]:
    """Yield the text that ``ids`` add to the tokens ``before`` them, as each character completes.

    A token's text may depend on its neighbours, so it is decoded together with the previous piece.
    """
    previous, pending = list(before), list[int]()
    known = text = decode(previous)
    for number in ids:
        pending.append(number)
        text = decode(previous + pending)
        if len(text) > len(known) and not text.endswith("\N{REPLACEMENT CHARACTER}"):
            yield text[len(known) :]
            previous, pending = pending, []
            known = text = decode(previous)
    if rest := text[len(known) :]:
        yield rest

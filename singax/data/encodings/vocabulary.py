"""Splitting text into characters or words, and the encoding of those as token ids."""

import re
import unicodedata
from collections.abc import Callable
from functools import cached_property
from typing import Any, Literal

import numpy as np

from singax.base.errors import InputError
from singax.data.columns import refuse_rows
from singax.data.encodings.base import Field, TextEncoding, look_up, match_shape
from singax.data.encodings.substitutions import Substitutions, warn_of_substitutions
from singax.data.table import as_text, is_text

Unit = Literal["character", "word"]
UNKNOWN = "<unk>"
# Joiners and the soft hyphen are invisible parts of a word, and skin tones are parts of an emoji.
_ATTACHED = re.compile("[\u00ad\u180e\u200c\u200d\u2060\U0001f3fb-\U0001f3ff]")


def tokenise(text: str, unit: Unit, *, split_marks: bool = False) -> np.ndarray:
    """Split a text into characters, or into words, punctuation marks and line ends.

    Args:
        split_marks: Cut words at their combining marks and joiners, which become tokens.
    """
    if unit == "character":
        return np.frombuffer(text.encode("utf-32-le", "replace"), "<U1")
    # Python's \w leaves out combining marks, such as the vowel signs of Indic scripts.
    characters = set() if split_marks or text.isascii() else set(text)
    marks = "".join(
        c for c in characters if unicodedata.category(c)[0] == "M" or _ATTACHED.match(c)
    )
    word = rf"\w[\w{marks}]*"
    symbol = rf"\S(?:\u200d[^\w\s]|[{marks}])*" if marks else r"\S"
    return np.array(re.findall(rf"<unk>|{word}(?:['\u2019]{word})*|{symbol}|\n", text), object)


class Vocabulary(TextEncoding):
    """The encoding of text as indices in ``tokens``. "<unk>", if present, stands for others."""

    kind: Literal["vocabulary"] = "vocabulary"
    unit: Unit
    tokens: tuple[str, ...]
    split_marks: bool = True
    """Whether words are cut at combining marks, as in stored vocabularies that lack this field."""
    carries_state: bool = False
    """Whether a recurrent net generates from all the text so far. In stored vocabularies that lack
    this field, it reads only the last row's length of it.
    """

    @property
    def field(self) -> Field:
        return Field(self.shape, np.dtype(np.int32), self.tokens)

    @property
    def size(self) -> int:
        """The number of token ids."""
        return len(self.tokens)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {token: number for number, token in enumerate(self.tokens)}

    def _look_up(self, tokens: np.ndarray) -> np.ndarray:
        unknown = self._numbers.get(UNKNOWN, -1)
        if tokens.dtype != "<U1":
            return look_up(as_text(tokens), self._numbers, unknown)
        characters = {ord(token): n for token, n in self._numbers.items() if len(token) == 1}
        by_code_point = np.full(0x110000, unknown, np.int32)
        by_code_point[list(characters)] = list(characters.values())
        return by_code_point[tokens.view("<u4")]

    def encode(self, name: str, values: Any) -> np.ndarray:
        array = match_shape(name, np.asarray(values), self.shape)
        if not is_text(array):
            known = np.isin(array, np.arange(len(self.tokens)))
            refuse_rows(
                array, ~known, f"{name} holds {{}}, but there are {len(self.tokens)} tokens"
            )
            return array.astype(np.int32)
        numbers = self._look_up(array)
        message = f'the {self.unit} "{{}}" is not in the training text'
        refuse_rows(array, numbers < 0, message, "`unseen: unknown` gives all such one number")
        return numbers

    def encode_all(
        self, name: str, values: Any, replaced: Substitutions
    ) -> Callable[[np.ndarray], np.ndarray]:
        numbers, tokens = self.encode(name, values), np.asarray(values)
        if is_text(tokens):
            self._count_unknown(name, tokens.reshape(numbers.shape), numbers, replaced)
        return numbers.__getitem__

    def _count_unknown(
        self, name: str, tokens: np.ndarray, numbers: np.ndarray, replaced: Substitutions
    ) -> None:
        unknown = as_text(tokens[numbers == self._numbers.get(UNKNOWN, -1)])
        replaced.add("unknown", name, unknown != UNKNOWN, unknown)

    def restore(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "f":  # Scores, and not token numbers.
            return values
        tokens = np.array([*self.tokens, UNKNOWN], object)
        return tokens[np.minimum(values.astype(np.int64), len(self.tokens))]

    def encode_text(self, text: str) -> np.ndarray:
        """Tokenize a text of any length, and return its int32 token ids."""
        text = unicodedata.normalize("NFC", text)
        tokens = tokenise(text, self.unit, split_marks=self.split_marks)
        numbers = self._look_up(tokens)
        if (numbers < 0).any():
            unseen = tokens[numbers < 0][0]
            raise InputError(f'the {self.unit} "{unseen}" is not in the training text')
        replaced = Substitutions()
        self._count_unknown("prompt", tokens, numbers, replaced)
        warn_of_substitutions({"input": replaced})
        return numbers

    def decode_text(self, numbers: np.ndarray) -> str:
        """Turn a sequence of token ids back into text. Words are joined by spaces."""
        tokens = self.restore(np.asarray(numbers, np.int64).reshape(-1))
        if self.unit == "character":
            return "".join(tokens)
        return re.sub(r" ?\n ?", "\n", " ".join(tokens))

"""Splitting text into characters or words, and the encoding of those as token ids."""

import re
from functools import cached_property
from typing import Any, Literal

import numpy as np

from singax.base.errors import InputError
from singax.data.columns import refuse_rows
from singax.data.encodings.base import Field, TextEncoding, look_up, match_shape
from singax.data.table import as_text, is_text

Unit = Literal["character", "word"]
UNKNOWN = "<unk>"


def tokenise(text: str, unit: Unit) -> np.ndarray:
    """Split a text into characters, or into words, punctuation marks and line ends."""
    if unit == "character":
        return np.frombuffer(text.encode("utf-32-le", "replace"), "<U1")
    return np.array(re.findall(r"<unk>|\w+(?:['\u2019]\w+)*|\S|\n", text), object)


class Vocabulary(TextEncoding):
    """The encoding of text as indices in ``tokens``. "<unk>", if present, stands for others."""

    kind: Literal["vocabulary"] = "vocabulary"
    unit: Unit
    tokens: tuple[str, ...]

    @property
    def field(self) -> Field:
        return Field(self.shape, np.dtype(np.int32), self.tokens)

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

    def restore(self, values: np.ndarray) -> np.ndarray:
        if values.dtype.kind == "f":  # Scores, and not token numbers.
            return values
        tokens = np.array([*self.tokens, UNKNOWN], object)
        return tokens[np.minimum(values.astype(np.int64), len(self.tokens))]

    def encode_text(self, text: str) -> np.ndarray:
        """Tokenize a text of any length, and return its int32 token ids."""
        tokens = tokenise(text, self.unit)
        numbers = self._look_up(tokens)
        if (numbers < 0).any():
            unseen = tokens[numbers < 0][0]
            raise InputError(f'the {self.unit} "{unseen}" is not in the training text')
        return numbers

    def decode_text(self, numbers: np.ndarray) -> str:
        """Turn a sequence of token ids back into text. Words are joined by spaces."""
        tokens = self.restore(np.asarray(numbers, np.int64).reshape(-1))
        if self.unit == "character":
            return "".join(tokens)
        return re.sub(r" ?\n ?", "\n", " ".join(tokens))

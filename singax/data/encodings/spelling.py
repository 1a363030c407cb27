"""Finding a category or class by name, however another program has spelt it."""

import re
import unicodedata
from collections.abc import Callable, Hashable, Sequence
from decimal import Decimal
from functools import cached_property, partial

import numpy as np

from singax.data.table import BOOLEANS

# Only whole numbers are compared by value, since 1.1 and 1.10 may well be two versions or codes.
WHOLE_NUMBER = re.compile(r"[+-]?[0-9]+(\.0*|(\.[0-9]+)?e\+[0-9]{2})?")
_LONG_NUMBER = re.compile(r"-?[0-9]{17,20}")


class NameIndex:
    """The index of each of some names, which also recognises other spellings of them.

    An exact match wins. Failing that, a text is compared with plain spacing and in one Unicode
    form, then without letter case, then by its value as a whole number or a boolean. A text that
    fits several names equally well matches none.

    >>> NameIndex(["True", "a", "A"]).look_up(np.array(["TRUE", "1.0", " A", "b"])).tolist()
    [0, 0, 2, -1]
    """

    def __init__(self, names: Sequence[str]) -> None:
        self._exact = {name: index for index, name in enumerate(names)}

    def look_up(self, text: np.ndarray) -> np.ndarray:
        """Map each string of an array to its name's int32 index, or to -1."""
        words = text.ravel().tolist()
        found = {word: self._index(word) for word in set(words)}
        return np.fromiter(map(found.__getitem__, words), np.int32, text.size).reshape(text.shape)

    def _index(self, word: str) -> int:
        if word in self._exact:
            return self._exact[word]
        for form, indices in self._by_form:
            if (index := indices.get(form(word))) is not None:
                return index
        # A name such as 4.611686018427388e+18 is what float64 has left of a long number.
        return self._exact.get(str(float(word)), -1) if _LONG_NUMBER.fullmatch(word) else -1

    @cached_property
    def _by_form(self) -> list[tuple[Callable[[str], Hashable], dict[Hashable, int]]]:
        """Ever looser forms of a text, each with the names in that form; -1 where two collide."""
        values = (_value(name, booleans=False) for name in self._exact)
        # Among counts such as 0, 1 and 2, "true" is not another way to write 1.
        booleans = all(value in (0, 1) for value in values if isinstance(value, Decimal))
        forms: list[Callable[[str], Hashable]] = [_trimmed, _caseless]
        forms.append(partial(_value, booleans=booleans))
        found = []
        for form in forms:
            indices: dict[Hashable, int] = {}
            for name, index in self._exact.items():
                key = form(name)
                indices[key] = -1 if key in indices else index
            found.append((form, indices))
        return found


def _trimmed(text: str) -> str:
    return unicodedata.normalize("NFD", " ".join(text.split()))


def _caseless(text: str) -> str:
    return _trimmed(_trimmed(text).casefold())


def _value(text: str, *, booleans: bool) -> Decimal | str:
    """The whole number that a text stands for, or else its caseless form."""
    text = _caseless(text)
    if booleans and text in BOOLEANS:
        return Decimal(BOOLEANS[text])
    return Decimal(text) if WHOLE_NUMBER.fullmatch(text) else text

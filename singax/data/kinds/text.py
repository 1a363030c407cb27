"""The column kind ``text``: a bag of words, as indices into a vocabulary of the training rows."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable
from functools import cache, cached_property
from typing import Any, Literal

import numpy as np

from singax.base.errors import InputError
from singax.base.options import Count
from singax.data.encodings.base import PADDING
from singax.data.encodings.substitutions import Substitutions
from singax.data.kinds.base import KINDS, Encoder, Kind
from singax.data.kinds.cells import MISSING_WORDS
from singax.data.table import Table

_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
"""Thai, Lao, Burmese, Khmer, Japanese and Chinese; and Korean, which joins particles to words."""
_MARKS = "\u0300-\u036f\u0591-\u05c7\u064b-\u065f\u0900-\u0963\u0966-\u0dff"
"""Accents and the Indic scripts, whose vowel signs are no letters to a regular expression."""
_SYMBOLS = "\u2600-\u27bf\U0001f300-\U0001faff"
WORDS = f"(?:[^\\W{_UNSPACED}]|[{_MARKS}])+|[{_SYMBOLS}]"
RUNS = f"[{_UNSPACED}]+"


@cache
def _analyser(words: str, runs: str) -> Callable[[str], list[str]]:
    """A function from a cell to its different terms, in the order of their first use."""
    from sklearn.feature_extraction.text import CountVectorizer

    by_word = CountVectorizer(token_pattern=words, lowercase=False).build_analyzer()
    by_character = CountVectorizer(analyzer="char", ngram_range=(1, 2)).build_analyzer()

    def terms(cell: str) -> list[str]:
        text = unicodedata.normalize("NFKC", cell).casefold()
        if text in MISSING_WORDS:
            return []
        pieces = [] if text.isascii() else re.findall(runs, text)
        return list(dict.fromkeys(by_word(text) + [t for run in pieces for t in by_character(run)]))

    return terms


class TextEncoder(Encoder):
    """The indices of a text's different words in ``words``, padded with -1."""

    kind: Literal["text"] = "text"
    vocabulary: tuple[str, ...]
    length: int
    start: int = 0
    """The index of the vocabulary's first word in the shared table."""
    word_pattern: str = WORDS
    run_pattern: str = RUNS
    """Text without spaces, whose terms are its characters and their pairs."""

    @property
    def widths(self) -> dict[str, int]:
        return {"words": self.length}

    @property
    def table_rows(self) -> range:
        return range(self.start, self.start + len(self.vocabulary))

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {word: number for number, word in enumerate(self.vocabulary)}

    def read(self, table: Table, replaced: Substitutions) -> np.ndarray:
        cells, codes = table.distinct(self.name)
        terms, numbers = _analyser(self.word_pattern, self.run_pattern), self._numbers
        values = np.full((len(cells), self.length), PADDING, np.int32)
        counts = np.zeros(len(cells), np.int64)
        for row, cell in enumerate(cells):
            known = [numbers[term] for term in terms(cell) if term in numbers]
            counts[row] = len(known)
            values[row, : len(known)] = known[: self.length]
        replaced.add("no words", self.name, (counts == 0)[codes])
        replaced.add("cut", self.name, (counts > self.length)[codes])
        return values[codes]

    def expand(self, values: Any, xp: Any = np) -> dict[str, Any]:
        known = (values >= 0) & (values < len(self.vocabulary))
        return {"words": xp.where(known, values + self.start, PADDING)}

    def describe(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "terms": "case-fold the text in Unicode's NFKC form; take the matches of word_pattern, "
            "then for each match of run_pattern its characters and then their adjacent pairs; keep "
            "each term's first use, if it is in the vocabulary; cut or pad the indices to length",
            "word_pattern": self.word_pattern,
            "run_pattern": self.run_pattern,
            "vocabulary": self.vocabulary,
            "length": self.length,
            "padding": PADDING,
            "missing_cells": sorted(MISSING_WORDS),
        }


@KINDS.register("text")
class Text(Kind):
    """Free text, as the set of its words. In scripts without spaces, characters and their pairs."""

    min_count: Count = 2
    """Words that fewer training rows have are left out."""
    max: Count = 50_000
    """The most words in the vocabulary. The less frequent ones are left out."""
    length: Count | None = None
    """The most different words in a row. By default what 99% of the rows need, from 16 to 512."""

    def fit(self, table: Table, name: str, whole: Table) -> TextEncoder:
        cells, codes = table.distinct(name)
        terms = _analyser(WORDS, RUNS)
        counts, sizes = Counter[str](), np.zeros(len(cells))
        for at, (cell, rows) in enumerate(zip(cells, np.bincount(codes).tolist(), strict=True)):
            found = terms(cell)
            counts.update(found if rows == 1 else dict.fromkeys(found, rows))
            sizes[at] = len(found)
        frequent = (word for word, count in counts.items() if count >= self.min_count)
        if not (words := sorted(frequent, key=lambda word: (-counts[word], word))[: self.max]):
            raise InputError(
                f'column "{name}" has no word that {self.min_count} training rows share',
                hint="move it from `columns` to `drop`, or lower its `min_count`",
            )
        length = self.length or int(np.clip(np.quantile(sizes[codes], 0.99), 16, 512))
        return TextEncoder(name=name, vocabulary=tuple(words), length=min(length, len(words)))

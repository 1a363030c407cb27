"""The column kind ``category``: one-hot flags for a few values, and indices for many."""

import re
import unicodedata
from collections import Counter
from collections.abc import Container, Iterable
from decimal import Decimal as ExactNumber
from functools import cached_property
from typing import Any, Literal

import numpy as np

from singax.base.errors import InputError
from singax.base.notices import note
from singax.base.options import Count
from singax.data.encodings.base import Classes, natural_order
from singax.data.encodings.substitutions import Substitutions
from singax.data.kinds.base import KINDS, Encoder, Kind, no_values
from singax.data.kinds.cells import MISSING_WORDS, class_name, is_missing
from singax.data.table import BOOLEANS, Decimal, Table

MAX_ONE_HOT = 8
OTHER, MISSING = -1, -2
"""The plain values of a rare or unseen category, and of a gap."""
POOLED_SHARE = 0.02
"""The least share of the training rows from which the index of rare and unseen values learns."""

_NUMBER = re.compile(r"[+-]?([0-9]{1,30}(\.[0-9]{0,30})?|\.[0-9]{1,30})(e[+-][0-9]{2})?")
_DOTTED = re.compile(r"[0-9]+\.[0-9]+")
_WITH_COMMA = re.compile(r"[+-]?[0-9]+,[0-9]+")
SPELLING = (
    "compare in Unicode's NFKC form, case-folded, with runs of white space as one space and none at "
    "the ends; write numbers without leading zeros or zeros after the point, true as 1, false as 0; "
    "but a number keeps its zeros after the point if it is among the categories with them"
)


def _spelling(cell: str, decimal: Decimal = ".", apart: Container[str] = ()) -> str:
    """A cell's plain spelling. The numbers in ``apart`` keep their final zeros."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", cell).casefold())
    cell = " ".join(cell.lower().split())
    if decimal == "," and _WITH_COMMA.fullmatch(cell):
        cell = cell.replace(",", ".")
    if not _NUMBER.fullmatch(cell):
        return str(BOOLEANS.get(cell, cell))
    digits = format(ExactNumber(cell) or ExactNumber(0), "f")
    return digits.rstrip("0").rstrip(".") if "." in digits and digits not in apart else digits


def codes_with_zeros(cells: Iterable[str]) -> set[str]:
    """The cells such as ``1.10`` that stand beside ``1.1``, as versions and diagnoses do."""
    codes = {f"{ExactNumber(cell):f}" for cell in cells if _DOTTED.fullmatch(cell)}
    return {code for code in codes if code.endswith("0") and code.rstrip("0") in codes}


def category_key(cell: str, decimal: Decimal = ".", apart: Container[str] = ()) -> str:
    """The one spelling of all the cells that are the same category, or "" for a missing one.

    >>> [category_key(cell) for cell in ("New  York", "00501", "501.0", "TRUE", "None")]
    ['new york', '501', '501', '1', '']
    """
    key = _spelling(cell, decimal, apart)
    return "" if key in MISSING_WORDS else key


def _keys(
    table: Table, name: str, apart: Container[str]
) -> tuple[np.ndarray, list[str], np.ndarray]:
    """A column's distinct cells, their keys, and each row's index into them."""
    cells, codes = table.distinct(name)
    return cells, [category_key(cell, table.decimal, apart) for cell in cells], codes


def _no_label(table: Table, name: str) -> np.ndarray:
    """Mask a label's distinct cells such as ``NA``. Among words, ``None`` and ``-`` are classes."""
    cells = table.distinct(name)[0]
    gaps = is_missing(cells, marks=True)
    if not table.holds_numbers(name):
        gaps &= [cell.lower() not in ("none", "-", "--") for cell in cells]
    return gaps


def _count(keys: list[str], codes: np.ndarray) -> Counter[str]:
    counts: Counter[str] = Counter()
    for key, count in zip(keys, np.bincount(codes).tolist(), strict=True):
        counts[key] += count
    return counts


def _note_merged(name: str, cells: np.ndarray, keys: list[str]) -> None:
    first: dict[str, str] = {}
    spellings = sorted(zip(cells, keys, strict=True))
    if merged := [(first[k], c) for c, k in spellings if k and first.setdefault(k, c) != c]:
        example = " and ".join(f'"{cell[:40]}"' for cell in merged[0])
        note(f'column "{name}": spellings taken for another: {len(merged):,}, such as {example}')


def _kept_apart(table: Table, name: str) -> set[str]:
    """A column's `codes_with_zeros`, of which a note tells."""
    if apart := codes_with_zeros(table.distinct(name)[0]):
        pair = f'"{min(apart).rstrip("0")}" and "{min(apart)}"'
        note(f'column "{name}" has both {pair}, so such codes are different categories')
    return apart


class CategoryEncoder(Encoder):
    """One-hot flags, or an index into the shared table: a category's, the pooled one, or a gap's."""

    kind: Literal["category"] = "category"
    categories: tuple[str, ...]
    """The `category_key` of each value that has a flag or an index of its own."""
    flagged: bool
    """Whether gaps have one too. If training had too few to learn from, they count as rare."""
    one_hot: bool
    pooled: bool = False
    """Whether training had rare values."""
    start: int = 0
    """The column's first index in the shared table, which is that of rare and unseen values."""
    dropout: float = 0.0
    """The chance that a training step gives a row that index, so that it learns the average."""

    @property
    def widths(self) -> dict[str, int]:
        return {"flags": len(self.categories) + self.flagged} if self.one_hot else {"categories": 1}

    @property
    def table_rows(self) -> range:
        size = 0 if self.one_hot else 1 + len(self.categories) + self.flagged
        return range(self.start, self.start + size)

    @cached_property
    def _numbers(self) -> dict[str, int]:
        return {key: number for number, key in enumerate(self.categories)} | {"": MISSING}

    def read(self, table: Table, replaced: Substitutions) -> np.ndarray:
        cells, keys, codes = _keys(table, self.name, self._numbers)
        values = np.array([self._numbers.get(key, OTHER) for key in keys], np.int32)[codes]
        replaced.add("gap" if self.flagged else "new gap", self.name, values == MISSING)
        if (others := values == OTHER).any():
            replaced.add("rare" if self.pooled else "new category", self.name, others, cells[codes])
        return values

    def expand(self, values: Any, xp: Any = np) -> dict[str, Any]:
        count = len(self.categories)
        known = xp.where((values >= 0) & (values < count), values, OTHER)
        numbers = (xp.where(values == MISSING, count, known) if self.flagged else known)[:, None]
        if self.one_hot:
            return {"flags": numbers == xp.arange(count + self.flagged)}
        return {"categories": self.start + 1 + numbers}

    def describe(self) -> dict[str, Any]:
        codes = {"other": OTHER, "missing": MISSING, "missing_cells": sorted(MISSING_WORDS)}
        return {"kind": self.kind, "categories": self.categories, "spelling": SPELLING, **codes}


class CategoryClasses(Classes):
    """The encoding of a label of the kind ``category``. A class has its most frequent spelling."""

    kind: Literal["category_classes"] = "category_classes"  # type: ignore[assignment]

    @cached_property
    def _by_spelling(self) -> dict[str, str]:
        apart = codes_with_zeros(self.names)
        return {_spelling(name, apart=apart): name for name in self.names}

    def encode(self, name: str, values: Any) -> np.ndarray:
        if isinstance(values, Table):
            (name,) = values.cells
            cells, codes = values.distinct(name)
            names = self._by_spelling
            found = [names.get(_spelling(cell, values.decimal, names), cell) for cell in cells]
            numbers = self._index.look_up(np.array(found, object))
            if (numbers >= 0).all() and all(found):
                return np.asarray(numbers[codes])
            values = Table({name: np.array(found, object)[codes]}, len(values))
        return super().encode(name, values)


@KINDS.register("category")
class Category(Kind):
    """One of any number of values. Letter case, spaces and leading zeros make no difference."""

    min_count: Count | None = None
    """Values with fewer training rows are pooled. By default 2, or 1 in a one-hot column."""
    max: Count = 100_000
    """The most values to keep apart. The less frequent ones are pooled."""

    def fit(self, table: Table, name: str, whole: Table) -> CategoryEncoder:
        apart = _kept_apart(whole, name)
        cells, keys, codes = _keys(table, name, apart)
        counts = _count(keys, codes)
        gaps = counts.pop("", 0)
        if not counts:
            raise no_values(name)
        _note_merged(name, cells, keys)
        one_hot = min(len(set(_keys(whole, name, apart)[1]) - {""}), self.max) <= MAX_ONE_HOT
        least = self.min_count or (1 if one_hot else 2)
        frequent = sorted((k for k in counts if counts[k] >= least), key=lambda k: (-counts[k], k))
        kept = frequent[: self.max]
        flagged = gaps >= least or (one_hot and not kept)
        rare = counts.total() - sum(counts[key] for key in kept)
        return CategoryEncoder(
            name=name,
            categories=natural_order(kept),
            flagged=flagged,
            one_hot=one_hot,
            pooled=rare > 0,
            dropout=0 if one_hot else max(POOLED_SHARE - rare / len(table), 0),
        )

    def fit_label(self, table: Table, name: str, whole: Table) -> CategoryClasses:
        if self != Category():
            message = f'the label "{name}" keeps all its classes, so it has no `min_count` or `max`'
            raise InputError(message)
        cells, codes = whole.distinct(name)  # A split by time or group may hold out a whole class.
        apart = _kept_apart(whole, name)
        keys = [_spelling(cell, whole.decimal, apart) for cell in cells]
        trained = set(table.distinct(name)[0])
        dropped = _no_label(whole, name) & [cell not in trained for cell in cells]
        keys = ["" if gap else key for key, gap in zip(keys, dropped, strict=True)]
        _note_merged(name, cells, keys)
        names: dict[str, str] = {}
        for _, cell, key in sorted(zip(-np.bincount(codes), cells, keys, strict=True)):
            names.setdefault(key, class_name(cell))
        ordered = tuple(names[key] for key in natural_order(names) if key)
        return CategoryClasses(shape=(), names=ordered, column=name)

    def missing(self, table: Table, name: str) -> np.ndarray:
        return np.asarray(_no_label(table, name)[table.distinct(name)[1]])

    def sort_keys(self, table: Table, name: str) -> np.ndarray:
        keys, codes = _distinct_sort_keys(table, name)
        return np.asarray(keys[codes])

    def ranks(self, table: Table, name: str) -> np.ndarray:
        """Each row's place among the different `sort_keys`, with no work on strings for each row."""
        keys, codes = _distinct_sort_keys(table, name)
        return np.asarray(np.unique(keys, return_inverse=True)[1][codes])


def _distinct_sort_keys(table: Table, name: str) -> tuple[np.ndarray, np.ndarray]:
    cells, codes = table.distinct(name)
    apart = codes_with_zeros(cells)
    keys = [_spelling(cell, table.decimal, apart) for cell in cells]
    # Whole numbers, such as years, must sort by their value.
    if all(re.fullmatch(r"-?[0-9]{1,15}|", key) for key in keys):
        return np.array([key or "nan" for key in keys], np.float64), codes
    return np.array(keys, object), codes

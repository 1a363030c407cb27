"""The column kind ``boolean``: yes and no, however they are spelled."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from singax.data.encodings.base import Classes
from singax.data.encodings.labels import Labels
from singax.data.encodings.substitutions import Substitutions
from singax.data.kinds.base import KINDS, Encoder, ParsedKind, Unreadable, no_values
from singax.data.kinds.cells import class_name, is_missing, stray_words
from singax.data.table import Table, refuse_missing

_PAIRS = [
    *[("no", "yes"), ("n", "y"), ("false", "true"), ("f", "t"), ("off", "on")],
    *[("0", "1"), ("0.0", "1.0"), ("0,0", "1,0"), ("0.00", "1.00"), ("0,00", "1,00")],
    # Spreadsheets save their booleans in the user's language.
    *[("falsch", "wahr"), ("faux", "vrai"), ("falso", "verdadero"), ("onwaar", "waar")],
    *[("nein", "ja"), ("non", "oui")],
]
_WORDS = {word: value for pair in _PAIRS for value, word in enumerate(pair)}


def parse_booleans(values: Sequence[str] | np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Parse cells as 0, 1 or NaN, and mask those that are neither missing nor booleans."""
    numbers = np.array([_WORDS.get(cell.lower(), np.nan) for cell in values], np.float64)
    return numbers, np.isnan(numbers) & ~is_missing(values, marks=True)


def read_booleans(
    table: Table, name: str, replaced: Substitutions, unreadable: Unreadable
) -> np.ndarray:
    """Read a column as 0, 1 and NaN for gaps. Other cells raise `InvalidRows`."""
    cells, codes = table.distinct(name)
    values, wrong = parse_booleans(cells)
    hint = "write yes or no, true or false, or 1 or 0, or list the column as a `category`"
    stray_words(name, cells, codes, wrong, replaced, unreadable, expected="a boolean", hint=hint)
    return values[codes]


def _read_labels(table: Table, name: str) -> np.ndarray:
    values = read_booleans(table, name, Substitutions(), "error")
    refuse_missing(name, np.isnan(values))
    return values


class BooleanEncoder(Encoder):
    """A flag, and if training had gaps, another for them."""

    kind: Literal["boolean"] = "boolean"
    usual: bool
    """The more frequent value, which a gap gets."""
    varies: bool
    """Whether training had both values. If not, nothing was learned about the other."""
    flagged: bool
    unreadable: Unreadable = "error"

    @property
    def widths(self) -> dict[str, int]:
        return {"flags": 1 + self.flagged}

    def read(self, table: Table, replaced: Substitutions) -> np.ndarray:
        values = read_booleans(table, self.name, replaced, self.unreadable)
        replaced.add("gap" if self.flagged else "new gap", self.name, np.isnan(values))
        if not self.varies:
            replaced.add("new value", self.name, values == (not self.usual))
        return values

    def expand(self, values: Any, xp: Any = np) -> dict[str, Any]:
        gaps = xp.isnan(values)
        flag = xp.where(gaps | (not self.varies), self.usual, values != 0)
        return {"flags": xp.stack([flag, gaps][: 1 + self.flagged], axis=1)}

    def describe(self) -> dict[str, Any]:
        return {"kind": self.kind, "false": 0, "true": 1, "cells": _WORDS, "missing": "NaN"}


class BooleanClasses(Classes):
    """The encoding of a label of the kind ``boolean``: class 0 is no, and class 1 is yes."""

    kind: Literal["boolean_classes"] = "boolean_classes"  # type: ignore[assignment]

    def encode(self, name: str, values: Any) -> np.ndarray:
        if not isinstance(values, Table):
            values = Table({name: np.asarray(values).reshape(len(values))}, len(values))
        return _read_labels(values, next(iter(values.cells))).astype(np.int32)


class BooleanLabels(Labels):
    """The encoding of several labels of the kind ``boolean``."""

    kind: Literal["boolean_labels"] = "boolean_labels"  # type: ignore[assignment]

    def encode(self, name: str, values: Any) -> np.ndarray:
        if isinstance(values, Table):
            values = np.stack([_read_labels(values, each) for each in self.names], axis=1)
        return super().encode(name, values)


@KINDS.register("boolean")
class Boolean(ParsedKind):
    """Yes or no: also ``Y`` and ``N``, ``true`` and ``false``, or 1 and 0, in any letter case."""

    def fit(self, table: Table, name: str, whole: Table) -> BooleanEncoder:
        values = read_booleans(table, name, Substitutions(), self.unreadable)
        if not len(known := values[~np.isnan(values)]):
            raise no_values(name)
        return BooleanEncoder(
            name=name,
            usual=bool(known.mean() > 0.5),
            varies=bool(np.ptp(known)),
            flagged=len(known) < len(values),
            unreadable=self.unreadable,
        )

    def fit_label(self, table: Table, name: str, whole: Table) -> BooleanClasses:
        cells, codes = whole.distinct(name)
        values, counts = parse_booleans(cells)[0], np.bincount(codes)
        names = []
        for value, default in enumerate(("false", "true")):
            spellings = zip(-counts[values == value], cells[values == value], strict=True)
            names.append(class_name(min(spellings, default=(0, default))[1]))
        return BooleanClasses(shape=(), names=tuple(names), column=name)

    def missing(self, table: Table, name: str) -> np.ndarray:
        cells, codes = table.distinct(name)
        values, wrong = parse_booleans(cells)
        return (np.isnan(values) & ~(wrong & (self.unreadable == "error")))[codes]

    def sort_keys(self, table: Table, name: str) -> np.ndarray:
        return read_booleans(table, name, Substitutions(), self.unreadable)

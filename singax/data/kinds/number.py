"""The column kind ``number``: quantities, also with a currency, a percent sign or brackets."""

import re
from collections import Counter
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from singax.base.errors import InputError
from singax.base.options import Options
from singax.data.columns import refuse_rows
from singax.data.encodings.features import Features, Quantity
from singax.data.encodings.substitutions import Substitutions
from singax.data.kinds.amounts import Amounts, column_amounts, layout, same_unit
from singax.data.kinds.base import KINDS, Encoder, ParsedKind, Unreadable, no_values
from singax.data.kinds.cells import stray_words
from singax.data.kinds.scaling import Scale, Scaling, quantiles
from singax.data.table import Decimal, Table, refuse_missing

_LARGEST = float(np.finfo(np.float32).max)
_SAMPLED_VALUES = 100_000
_NOT_A_FRACTION = 2
"""Bare numbers above this, or this many times training's percentages, look like 12 for 12%."""
_GROUPED = re.compile(r"\D*[1-9]\d{0,2}[.,]\d{3}\D*")


def _has_fraction(values: np.ndarray) -> np.ndarray:
    return np.asarray(values > np.floor(values))


def thinned(ordered: np.ndarray) -> np.ndarray:
    """Sorted values at evenly spaced ranks, with both ends, which are enough to find quantiles."""
    if len(ordered) <= _SAMPLED_VALUES:
        return ordered
    return np.asarray(ordered[np.linspace(0, len(ordered) - 1, _SAMPLED_VALUES + 1, dtype=int)])


class _Written(NamedTuple):
    """The cells of a column that are not plain numbers: their rows, and their distinct values."""

    length: int
    rows: np.ndarray
    cells: np.ndarray
    codes: np.ndarray
    amounts: Amounts

    def where(self, chosen: np.ndarray) -> np.ndarray:
        """A mask of the column's rows, from one of the distinct values."""
        mask = np.zeros(self.length, bool)
        mask[self.rows] = chosen[self.codes]
        return mask

    def unit_counts(self) -> Counter[str]:
        """The number of rows with each unit."""
        units, rows = self.amounts.units, np.bincount(self.codes)
        return Counter({unit: int(rows[units == unit].sum()) for unit in {*units} - {""}})

    def usual_unit(self) -> str:
        """The most frequent unit, if any cell has one."""
        return _most_common(self.unit_counts())


def _most_common(counts: Counter[str]) -> str:
    return max(sorted(counts), key=counts.__getitem__, default="")


class Notation(Options):
    """How a column's numbers were written in training, which other files are checked against."""

    unit: str = ""
    """A currency or "%", if the cells had one."""
    decimal: Decimal | None = None
    """The decimal mark for cells that fit both."""
    layout: str | None = None
    """If that mark was not stated, it holds only for cells that have their unit in this place."""
    binding: bool = False
    """Whether all the chunks of a file have settled the mark, so that cells must agree."""
    magnitude: float = 0.0
    """The size that 99% of the values stayed within."""
    whole: bool = False
    """Whether all were whole numbers."""
    unreadable: Unreadable = "error"

    def fitted(self, table: Table, name: str) -> Self:
        """A copy with the unit, and the decimal mark, that most of a column's cells have."""
        values, written = self.parse(table, name)
        unit = written.usual_unit()
        if unit == "%":
            values = values[written.where(written.amounts.units == "%")]
        sample = values[:: 1 + len(values) // _SAMPLED_VALUES]
        sizes = np.abs(sample[np.isfinite(sample)])
        found = {"unit": unit, "magnitude": quantiles(sizes, 0.99)[0] if len(sizes) else 0.0}
        found["whole"] = not (_has_fraction(sample).any() or _has_fraction(values).any())
        if written.amounts.decimal and not self.decimal:
            counts = np.bincount(written.codes) * ~np.isnan(written.amounts.values)
            usual = layout(written.cells[counts.argmax()])
            found |= {"decimal": written.amounts.decimal, "layout": usual}
        return self.model_copy(update=found)

    def parse(self, table: Table, name: str) -> tuple[np.ndarray, _Written]:
        """A column's values, with NaN for gaps and bad cells, and what was no plain number."""
        values, others = table.parse(name)
        stated = None if self.layout else self.decimal
        written = self._parse_rows(table, name, np.flatnonzero(others))
        if (written.amounts.decimal or stated or table.decimal) != table.decimal:
            # The column's mark is not the file's, so cells such as 1,234 must be read again.
            rows = np.arange(len(table)) if table.is_text(name) else written.rows
            written = self._parse_rows(table, name, rows)
        if len(written.rows):
            values = values.copy()
            values[written.rows] = written.amounts.values[written.codes]
        return values, written

    def _parse_rows(self, table: Table, name: str, rows: np.ndarray) -> _Written:
        some, decimal = table.select([table.find(name)])[rows], self.decimal or table.decimal
        cells, codes, amounts = column_amounts(some, name, decimal, binding=self.binding)
        doubtful = amounts.doubtful
        if not self.decimal:
            doubtful = doubtful & (table.decimal == ".")  # A comma is never the mere default.
        elif not self.layout or all(layout(cell) == self.layout for cell in cells[doubtful]):
            doubtful = np.zeros_like(doubtful)
        else:
            return Notation()._parse_rows(table, name, rows)
        return _Written(len(table), rows, cells, codes, amounts._replace(doubtful=doubtful))

    def read(self, table: Table, name: str, replaced: Substitutions) -> np.ndarray:
        """Read a column as float64, with NaN for gaps. Bad cells raise `InvalidRows`."""
        values, written = self.parse(table, name)
        amounts = written.amounts

        def refuse(bad: np.ndarray, cause: str, hint: str | None = None) -> None:
            if bad.any():
                refuse_rows(table.text(name), bad, f'"{{}}" {cause}, in column "{name}"', hint)

        if amounts.wrong.any():
            hint = "correct the cell, or list the column as a `category`"
            rows = table.text(name), np.arange(len(table)), written.where(amounts.wrong)
            stray_words(name, *rows, replaced, self.unreadable, expected="a number", hint=hint)
        hint = 'write it with decimals, or train with {type: number, decimal: ","} or "."'
        refuse(written.where(amounts.doubtful), "has a mark for decimals or for thousands", hint)
        hint = "training had whole numbers; leave the mark out, or write more or fewer decimals"
        refuse(self._may_be_thousands(table, name, values), "may be in the thousands", hint)
        refuse(np.isfinite(values) & ((values > _LARGEST) | (values < -_LARGEST)), "is too large")
        unit = self.unit or written.usual_unit()
        others = [each for each in set(amounts.units) if each and not same_unit(each, unit)]
        foreign = written.where(np.isin(amounts.units, others))
        refuse(foreign, f'is not in "{unit}" like the rest', "convert it to one unit, or drop it")
        if unit == "%":
            percent = written.where(amounts.units == "%")
            bad, guessed = self._without_percent_on_one_side(values, percent)
            hint = "write all with % or all without, as in training; 12% is 0.12"
            refuse(bad, "may be a percentage or a fraction", hint)
            replaced.add("percent", name, guessed)
        return values

    def _may_be_thousands(self, table: Table, name: str, values: np.ndarray) -> np.ndarray:
        """Mask the cells such as ``1.234``, if training had only whole numbers such as 1234."""
        if not self.whole or self.magnitude < 500 or (self.decimal and not self.layout):
            return np.zeros(len(values), bool)
        found = _has_fraction(values) & (np.abs(values) < self.magnitude / 500)
        if found.any():
            found[found] = [bool(_GROUPED.fullmatch(cell)) for cell in table.text(name)[found]]
        return np.asarray(found)

    def _without_percent_on_one_side(
        self, values: np.ndarray, percent: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows that differ from training by a % sign: those to refuse, and those to report."""
        if self.unit != "%":
            return percent & (self.magnitude > _NOT_A_FRACTION), percent
        bare = ~percent & np.isfinite(values) & (values != 0)
        limit = _NOT_A_FRACTION * self.magnitude
        return bare & (np.abs(values) > limit), bare


class NotationVotes:
    """A count of the units and decimal marks of a column, over all the chunks of one file."""

    def __init__(self, encoder: "NumberEncoder") -> None:
        self._encoder = encoder
        self._units, self._marks = Counter[str](), Counter[str]()
        self._demanded = False

    def add(self, table: Table) -> None:
        """Count the next chunk."""
        values, written = self._encoder.notation.parse(table, self._encoder.name)
        self._units += written.unit_counts()
        fractions = _has_fraction(values)
        if mark := written.amounts.decimal:
            self._marks[mark] += max(int(fractions.sum()), 1)
            self._demanded = True
        else:  # Plain numbers have the file's mark.
            self._marks[table.decimal] += int(fractions.sum() - fractions[written.rows].sum())

    def settled(self) -> "NumberEncoder":
        """The encoder, bound to the currency and the mark of most rows, as in a whole file."""
        notation, found = self._encoder.notation, dict[str, Any]()
        if not notation.unit and (unit := _most_common(self._units)) != "%":
            found["unit"] = unit
        if self._demanded:
            found |= {"decimal": _most_common(self._marks), "layout": None, "binding": True}
        return self._encoder.model_copy(update={"notation": notation.model_copy(update=found)})


class NumberEncoder(Encoder):
    """A quantity in ``x``, and if training had gaps, a flag for them."""

    kind: Literal["number"] = "number"
    notation: Notation
    scaling: Scaling
    median: float
    """The value for a gap."""
    bounds: tuple[float, float]
    """The least and the greatest training value, which stand in for infinities."""
    flagged: bool

    @property
    def widths(self) -> dict[str, int]:
        return {"x": 1} | ({"flags": 1} if self.flagged else {})

    def read(self, table: Table, replaced: Substitutions) -> np.ndarray:
        values = self.notation.read(table, self.name, replaced)
        replaced.add("gap" if self.flagged else "new gap", self.name, np.isnan(values))
        replaced.add("infinite", self.name, np.isinf(values))
        return values

    def expand(self, values: Any, xp: Any = np) -> dict[str, Any]:
        gaps = xp.isnan(values)[:, None]
        finite = xp.where(xp.isinf(values), xp.clip(values, *self.bounds), values)[:, None]
        x = self.scaling.apply(xp.where(gaps, self.median, finite), xp)
        return {"x": x} | ({"flags": gaps} if self.flagged else {})

    def describe(self) -> dict[str, Any]:
        unit = "fraction, so 12% is 0.12" if self.notation.unit == "%" else self.notation.unit
        return {"kind": self.kind, "missing": "NaN"} | ({"unit": unit} if unit else {})


class NumberLabels(Features):
    """The encoding of label columns of the kind ``number``."""

    kind: Literal["number_labels"] = "number_labels"  # type: ignore[assignment]
    notations: tuple[Notation, ...]

    @property
    def percentages(self) -> list[str]:
        """The headings of the labels that were written with a percent sign."""
        return [h for h, n in zip(self.headings, self.notations, strict=True) if n.unit == "%"]

    def _encode_columns(self, name: str, values: Any, replaced: Substitutions) -> list[np.ndarray]:
        if isinstance(values, Table):
            plain = {}
            for heading, notation in zip(self.headings, self.notations, strict=True):
                plain[heading] = notation.read(values, heading, replaced)
                refuse_missing(heading, np.isnan(plain[heading]))
            values = Table(plain, len(values))
        return super()._encode_columns(name, values, replaced)


@KINDS.register("number")
class Number(ParsedKind):
    """A quantity: ``1234.5``, ``$1,234.50``, ``1.234,5 €``, ``(30)`` for -30 or ``12%`` for 0.12."""

    scale: Scale | None = None
    """``robust`` (median, interquartile range and a soft clip), ``standard`` (mean and standard
    deviation) or ``none``. By default an input's is ``robust``, and a label's ``standard``.
    """
    decimal: Decimal | None = None
    """The decimal mark, for a column whose cells all fit both, as ``1.234 €`` does."""

    @property
    def _notation(self) -> Notation:
        return Notation(decimal=self.decimal, unreadable=self.unreadable)

    def _read(self, table: Table, name: str, whole: Table) -> tuple[Notation, np.ndarray]:
        """The column's notation, and its values. The encoder reports the bad cells."""
        notation = self._notation.fitted(whole, name)
        values = notation.parse(table, name)[0]
        if not ((values >= -_LARGEST) & (values <= _LARGEST)).any():
            notation.read(table, name, Substitutions())
            raise no_values(name)
        return notation, values

    def fit(self, table: Table, name: str, whole: Table) -> NumberEncoder:
        notation, values = self._read(table, name, whole)
        ordered = np.sort(values)  # NaN comes last.
        known = ordered[ordered.searchsorted(-_LARGEST) : ordered.searchsorted(_LARGEST, "right")]
        scale = self.scale or "robust"
        return NumberEncoder(
            name=name,
            notation=notation,
            scaling=Scaling.fit(known if scale == "standard" else thinned(known), scale),
            median=quantiles(known, 0.5)[0],
            bounds=(known[0], known[-1]),
            flagged=bool(np.isnan(ordered[-1])),
        )

    def fit_label(self, table: Table, name: str, whole: Table) -> NumberLabels:
        if self.scale == "robust":
            message = f'the label "{name}" cannot have `scale: robust`, which clips its values'
            raise InputError(message, hint="use `standard` or `none`")
        notation, values = self._read(table, name, whole)
        known, column = values[np.abs(values) <= _LARGEST], Quantity(name=name)
        if self.scale != "none":
            column = Quantity(name=name, mean=known.mean(), std=known.std() if np.ptp(known) else 1)
        return NumberLabels(shape=(), columns=(column,), notations=(notation,))

    def missing(self, table: Table, name: str) -> np.ndarray:
        values, written = self._notation.parse(table, name)
        return np.isnan(values) & ~written.where(
            written.amounts.wrong & (self.unreadable == "error")
        )

    def sort_keys(self, table: Table, name: str) -> np.ndarray:
        if not table.parse(name)[1].any():
            return table.sort_keys(name)
        return self._notation.fitted(table, name).read(table, name, Substitutions())

    def values(self, table: Table, name: str) -> np.ndarray:
        """A column as float64, with NaN for gaps and for cells that are no numbers."""
        return self._notation.parse(table, name)[0]

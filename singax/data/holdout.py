"""Splitting validation or test rows off the training data."""

from datetime import UTC, datetime
from typing import Annotated, Any, Self

import numpy as np
import pydantic

from singax.base.errors import InputError
from singax.base.notices import note
from singax.base.options import Count, Name, Options
from singax.data.columns import all_rows, refuse_rows
from singax.data.kinds import Boolean, Category
from singax.data.kinds.listing import listed_label
from singax.data.readers.images import ImageFiles
from singax.data.rows import Rows
from singax.data.shuffle import random_bits, uniform
from singax.data.table import Table, as_text, find_column, is_number, is_text, refuse_missing
from singax.data.table.cells import Coded

_MAX_NUMBERED_CLASSES = 100_000
_FEW_CLASSES = 50
"""Whole-number labels with more values than this are likelier to be counts than classes."""


class Holdout(Options):
    """A validation or test split that is taken from the training data.

    By default the rows are drawn at random from the seed, stratified by class; of running text, the
    end is taken. In a job file, a bare number means ``{fraction: number}``.
    """

    fraction: Annotated[float, pydantic.Field(gt=0, lt=1)] | None = None
    """The fraction of all the rows to hold out."""
    folds: Annotated[Count, pydantic.Field(ge=2)] | None = None
    """In place of ``fraction``, the number of folds of a cross-validation."""
    fold: Count | None = None
    """Which of the ``folds`` is held out, from 1."""
    group: Name | None = None
    """A column or field to group by: rows with the same value stay in the same split."""
    time: Name | None = None
    """A column or field of numbers or dates: the latest rows are held out. Dates are ISO ones,
    unless the source lists their column under ``columns``.
    """

    @pydantic.model_validator(mode="after")
    def _one_rule(self) -> Self:
        if self.group and self.time:
            raise ValueError('give "group" or "time", not both')
        if (self.fraction is None) == (self.folds is None):
            raise ValueError('give either "fraction", or "folds" and "fold"')
        if (self.folds is None) != (self.fold is None):
            raise ValueError('"folds" and "fold" go together; singax sweep --folds tries each')
        if (self.fold or 0) > (self.folds or 0):
            raise ValueError(f"there is no fold {self.fold} among {self.folds}")
        return self

    def divide(
        self, rows: Rows, total: int, *key: int | str, exact: bool = True
    ) -> tuple[Rows, Rows]:
        """The rows that are held out, and those left to train on. The arguments are `choose`'s."""
        if self.folds is None or self.fold is None:
            held = self.choose(rows, total, *key, exact=exact)
            return rows.where(held), rows.where(~held)
        folds = self._fold_numbers(rows, self.folds, *key, exact=exact)
        held = folds == self.fold
        return rows.where(held), rows.where(folds < self.fold if self.time else ~held)

    def _fold_numbers(self, rows: Rows, count: int, *key: int | str, exact: bool) -> np.ndarray:
        """Each row's fold, from 1 to ``count``. Rows of 0 are only ever trained on."""
        if count > len(rows):
            raise InputError(f"{len(rows):,} rows cannot be divided into {count:,} folds")
        if self.group:
            groups = _key_values(rows, self.group, exact)
            folds = _folds_of_groups(groups, _classes(rows, exact), count, *key)
        elif self.time:
            folds = _periods(_times(rows, self.time, exact), count + 1)
        elif rows.consecutive:
            folds = np.arange(len(rows)) * count // len(rows) + 1
        else:
            folds = _stratified_folds(rows, count, *key, exact=exact)
        if not np.bincount(folds, minlength=count + 1)[0 if self.time else 1 :].all():
            by = self.group or self.time
            raise InputError(
                f"the rows cannot be divided into {count:,} folds: one would be empty",
                hint=f'"{by}" has too few different values' if by else "ask for fewer",
            )
        return folds

    def choose(self, rows: Rows, total: int, *key: int | str, exact: bool = True) -> np.ndarray:
        """Select a ``fraction`` of the rows to hold out, as a boolean mask over ``rows``.

        Args:
            total: The number of rows before any were held out, which ``fraction`` refers to.
            key: The seed of the random draw.
            exact: See `Schema.exact_keys`.
        """
        assert self.fraction
        count = max(round(self.fraction * total), 1)
        if count >= len(rows):
            held = np.ones(len(rows), bool)
        elif self.group:
            held = _by_group(_key_values(rows, self.group, exact), count, *key)
        elif self.time:
            held = _latest(_times(rows, self.time, exact), count)
        elif rows.consecutive:
            held = np.zeros(len(rows), bool)
            held[-count:] = True
        else:
            held = stratified(_classes(rows, exact), count, *key)
        if held.all() or not held.any():
            by = f' by "{self.group or self.time}"' if self.group or self.time else ""
            raise InputError(
                f"{self.fraction:g} of the rows cannot be held out{by}: one side would be empty",
                hint=f"there are {len(rows)} rows to divide",
            )
        return held


def stratified(classes: np.ndarray, count: int, *key: int | str) -> np.ndarray:
    """Draw a stratified sample of ``count`` rows, as a boolean mask.

    Rows are taken at even intervals from a list that is sorted by class and shuffled within each
    class, so every class gets its share, rounded up or down. No class loses its last row.

    Args:
        classes: Each row's class, as a number from 0.
    """
    size = len(classes)
    order = _shuffled_by_class(classes, *key)
    offset = int(uniform(np.arange(1), *key, "offset")[0] * size)
    held = np.zeros(size, bool)
    held[order[(np.arange(count) * size + offset) // count]] = True
    emptied = np.bincount(classes, ~held) == 0
    firsts = order[np.flatnonzero(np.diff(classes[order], prepend=-1))]
    held[firsts[emptied[classes[firsts]]]] = False
    if not held.any():  # Every row that was drawn is alone in its class.
        held[order[np.bincount(classes)[classes[order]] > 1][:1]] = True
    return held


def _shuffled_by_class(classes: np.ndarray, *key: int | str) -> np.ndarray:
    """The row numbers, sorted by class and at random within each."""
    order = np.argsort(random_bits(np.arange(len(classes)), *key))  # No two rows' bits are equal.
    small = classes.astype(np.min_scalar_type(classes.max()))  # NumPy sorts these by radix.
    return order[np.argsort(small[order], kind="stable")]


def _ranks(values: np.ndarray) -> np.ndarray:
    """Each value's place among the different ones, in sorted order."""
    if values.dtype != object:
        return np.unique(values, return_inverse=True)[1]
    distinct, codes = Coded.of(values.tolist())
    return np.unique(distinct, return_inverse=True)[1][codes]


def label_values(rows: Rows, exact: bool = True) -> np.ndarray | None:
    """Numbers or text that tell the labels, field y, apart. None unless each row has one."""
    if "y" not in rows.columns:
        return None
    first = rows.columns["y"][np.arange(1)]
    if isinstance(first, ImageFiles):  # Masks.
        return None
    if (len(first.cells) if isinstance(first, Table) else np.size(first)) != 1:
        return None
    keys = rows.keys.get(next(iter(first.cells))) if isinstance(first, Table) else None
    return _as_vector(all_rows(keys or rows.columns["y"]), exact)


def _as_vector(values: Any, exact: bool) -> np.ndarray:
    if isinstance(values, Table):
        (name,) = values.cells
        if exact:
            return values.sort_keys(name)
        return values.parse(name)[0] if values.holds_numbers(name) else values.text(name)
    array = np.asarray(values).reshape(len(values))
    return as_text(array) if is_text(array) else array


def _classes(rows: Rows, exact: bool) -> np.ndarray:
    """Number each row's class from 0. All are 0 if there are no labels or they are not classes."""
    if "y" in rows.columns and isinstance(kind := listed_label(rows), Category):
        table = all_rows(rows.columns["y"])
        return kind.ranks(table, next(iter(table.cells)))
    labels = label_values(rows, exact)
    if labels is not None and (is_text(labels) or (labels == np.floor(labels)).all()):
        classes = _ranks(labels)
        few = classes.max() < min(len(rows) // 3, _MAX_NUMBERED_CLASSES)
        if is_text(labels) or few or isinstance(listed_label(rows), Boolean):
            return classes
    return np.zeros(len(rows), np.int64)


def _key_values(rows: Rows, name: str, exact: bool) -> np.ndarray:
    """Read the column or field that a split groups or orders by. No value may be missing."""
    columns = rows.keys or rows.columns
    values = all_rows(columns[find_column(name, columns)])
    if not isinstance(values, Table) and np.size(values) != len(rows):
        raise InputError(f'rows cannot be split by "{name}", which is not one value a row')
    return _without_missing(rows, name, _as_vector(values, exact))


def _without_missing(rows: Rows, name: str, values: np.ndarray) -> np.ndarray:
    with rows.locating_errors(name):
        refuse_missing(name, values == "" if is_text(values) else np.isnan(values))
    return values


def _times(rows: Rows, name: str, exact: bool) -> np.ndarray:
    values = _key_values(rows, name, exact)
    if not is_text(values):
        return values
    times = np.array([_timestamp(value) for value in values])
    wrong = np.isnan(times)
    # In a column of numbers, the mistakes are the few words that made it one of text.
    if wrong.any() and (words := wrong & [not is_number(value) for value in values]).any():
        wrong = words
    with rows.locating_errors(name):
        hint = "write dates as 2024-01-31 or 2024-01-31 14:30, since 01/02/2024 is ambiguous"
        refuse_rows(values, wrong, f'"{{}}" in column "{name}" is not an ISO date', hint)
    return times


def _timestamp(text: str) -> float:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        return np.nan
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()


def _latest(times: np.ndarray, count: int) -> np.ndarray:
    """Mask the ``count`` latest rows, and any that tie with them."""
    return times >= np.sort(times)[-count]


def _by_group(values: np.ndarray, count: int, *key: int | str) -> np.ndarray:
    """Mask whole groups, in a shuffled order, until their size is nearest to ``count`` rows."""
    groups = _ranks(values)
    sizes = np.bincount(groups)
    order = np.argsort(random_bits(np.arange(len(sizes)), *key))
    taken = np.argmin(np.abs(np.cumsum(sizes[order])[: max(len(sizes) - 1, 1)] - count)) + 1
    return np.isin(groups, order[:taken])


def _stratified_folds(rows: Rows, count: int, *key: int | str, exact: bool) -> np.ndarray:
    """Deal the rows to the folds in turn, class by class. A class's only row goes to no fold."""
    classes, labels = _classes(rows, exact), label_values(rows, exact)
    sizes = np.bincount(classes)
    order = _shuffled_by_class(classes, *key)
    if labels is not None and _are_classes(rows, labels, len(sizes)):
        order = order[sizes[classes[order]] > 1]
    if lone := len(rows) - len(order):
        note(f"{lone:,} row(s) are alone in their class, so every fold trains on them")
    folds = np.zeros(len(rows), np.int64)
    folds[order] = np.arange(len(order)) % count + 1
    return folds


def _are_classes(rows: Rows, labels: np.ndarray, count: int) -> bool:
    """Whether labels with ``count`` different values are classes, and not quantities or sets."""
    if kind := listed_label(rows):
        return isinstance(kind, Category | Boolean)
    return is_text(labels) or count <= _FEW_CLASSES


def _folds_of_groups(
    values: np.ndarray, classes: np.ndarray, count: int, *key: int | str
) -> np.ndarray:
    """Give each group, largest first, to the fold that has the least of its classes so far."""
    groups = _ranks(values)
    sizes = np.bincount(groups)
    members = np.split(classes[np.argsort(groups, kind="stable")], np.cumsum(sizes)[:-1])
    # Rare classes count for more. In integers, ties fall alike on every machine.
    weights = 16 * len(classes) // np.bincount(classes)
    taken, rows = np.zeros((count, len(weights)), np.int64), np.zeros(count, np.int64)
    folds = np.zeros(len(sizes), np.int64)
    for group in np.lexsort((random_bits(np.arange(len(sizes)), *key), -sizes)):
        own = members[group]
        folds[group] = fold = np.lexsort((rows, taken[:, own] @ weights[own]))[0]
        np.add.at(taken[fold], own, 1)
        rows[fold] += len(own)
    return folds[groups] + 1


def _periods(times: np.ndarray, count: int) -> np.ndarray:
    """Number ``count`` consecutive periods from 0, with about equally many rows. Ties stay together."""
    starts = np.sort(times)[np.arange(1, count) * len(times) // count]
    return np.searchsorted(starts, times, side="right")

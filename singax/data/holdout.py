"""Holding part of the training data out, for validation or testing."""

from datetime import UTC, datetime
from typing import Annotated, Any, Self

import numpy as np
import pydantic

from singax.base.errors import InputError
from singax.base.options import Name, Options
from singax.data.columns import all_rows, refuse
from singax.data.order import noise, uniform
from singax.data.rows import Rows
from singax.data.table import Table, as_text, find_column, is_text, refuse_missing

_MAX_NUMBERED_CLASSES = 100_000


class Holdout(Options):
    """A part of the training data: drawn by the seed, with each class in proportion.

    Of running text it is the end. A bare number means ``{fraction: number}``.
    """

    fraction: Annotated[float, pydantic.Field(gt=0, lt=1)]
    """The share of all the rows."""
    group: Name | None = None
    """A column or field; rows that share its value stay on one side."""
    time: Name | None = None
    """A column or field of numbers or ISO dates; the latest rows are held out."""

    @pydantic.model_validator(mode="after")
    def _one_rule(self) -> Self:
        if self.group and self.time:
            raise ValueError('give "group" or "time", not both')
        return self

    def choose(self, rows: Rows, total: int, *key: int | str) -> np.ndarray:
        """Which of ``rows`` are held out, where ``total`` rows were there to begin with."""
        count = max(round(self.fraction * total), 1)
        if count >= len(rows):
            held = np.ones(len(rows), bool)
        elif self.group:
            held = _by_group(_key_values(rows, self.group), count, *key)
        elif self.time:
            held = _latest(_times(rows, self.time), count)
        elif rows.consecutive:
            held = np.zeros(len(rows), bool)
            held[-count:] = True
        else:
            held = stratified(_classes(rows), count, *key)
        if held.all() or not held.any():
            by = f' by "{self.group or self.time}"' if self.group or self.time else ""
            raise InputError(
                f"{self.fraction:g} of the rows cannot be held out{by}: one side would be empty",
                hint=f"there are {len(rows)} rows to divide",
            )
        return held


def stratified(classes: np.ndarray, count: int, *key: int | str) -> np.ndarray:
    """A mask of ``count`` rows that has each class's share, rounded up or down.

    It takes rows at even intervals from a list that is sorted by class and shuffled within each.
    No class loses its last row.
    """
    size = len(classes)
    order = np.lexsort((noise(np.arange(size), *key), classes))
    offset = int(uniform(np.arange(1), *key, "offset")[0] * size)
    held = np.zeros(size, bool)
    held[order[(np.arange(count) * size + offset) // count]] = True
    emptied = np.bincount(classes, ~held) == 0
    firsts = order[np.flatnonzero(np.diff(classes[order], prepend=-1))]
    held[firsts[emptied[classes[firsts]]]] = False
    return held


def label_values(rows: Rows) -> np.ndarray | None:
    """The field y as numbers or text, if it has one value a row."""
    if "y" not in rows.columns:
        return None
    first = rows.columns["y"][np.arange(1)]
    if (len(first.cells) if isinstance(first, Table) else np.size(first)) != 1:
        return None
    return _vector(all_rows(rows.columns["y"]))


def _vector(values: Any) -> np.ndarray:
    if isinstance(values, Table):
        (name,) = values.cells
        return values.parse(name)[0] if values.holds_numbers(name) else values.text(name)
    array = np.asarray(values).reshape(len(values))
    return as_text(array) if is_text(array) else array


def _classes(rows: Rows) -> np.ndarray:
    """Each row's class as a number from 0; all 0 if the labels are quantities."""
    labels = label_values(rows)
    if labels is not None and (is_text(labels) or (labels == np.floor(labels)).all()):
        distinct, classes = np.unique(labels, return_inverse=True)
        if is_text(labels) or len(distinct) <= min(len(rows) // 3, _MAX_NUMBERED_CLASSES):
            return classes
    return np.zeros(len(rows), np.int64)


def _key_values(rows: Rows, name: str) -> np.ndarray:
    columns = rows.keys or rows.columns
    values = all_rows(columns[find_column(name, columns)])
    if isinstance(values, Table):
        return _present(rows, name, _vector(values))
    if np.size(values) != len(rows):
        raise InputError(f'rows cannot be split by "{name}", which is not one value a row')
    return _present(rows, name, _vector(values))


def _present(rows: Rows, name: str, values: np.ndarray) -> np.ndarray:
    with rows.blaming(name):
        refuse_missing(name, values == "" if is_text(values) else np.isnan(values))
    return values


def _times(rows: Rows, name: str) -> np.ndarray:
    values = _key_values(rows, name)
    if not is_text(values):
        return values
    times = np.array([_timestamp(value) for value in values])
    with rows.blaming(name):
        hint = "write dates as 2024-01-31 or 2024-01-31 14:30, since 01/02/2024 is ambiguous"
        refuse(values, np.isnan(times), f'"{{}}" in column "{name}" is not an ISO date', hint)
    return times


def _timestamp(text: str) -> float:
    try:
        time = datetime.fromisoformat(text)
    except ValueError:
        return np.nan
    return (time if time.tzinfo else time.replace(tzinfo=UTC)).timestamp()


def _latest(times: np.ndarray, count: int) -> np.ndarray:
    """The last ``count`` rows, and any that tie with them."""
    return times >= np.sort(times)[-count]


def _by_group(values: np.ndarray, count: int, *key: int | str) -> np.ndarray:
    """Whole groups in a shuffled order, as many as come nearest to ``count`` rows."""
    _, groups, sizes = np.unique(values, return_inverse=True, return_counts=True)
    order = np.argsort(noise(np.arange(len(sizes)), *key))
    taken = np.argmin(np.abs(np.cumsum(sizes[order])[: max(len(sizes) - 1, 1)] - count)) + 1
    return np.isin(groups, order[:taken])

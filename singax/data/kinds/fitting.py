"""Fitting the encodings of a table whose job lists its ``columns``."""

from collections.abc import Mapping

import numpy as np

from singax.base.errors import InputError
from singax.data.columns import Column, all_rows
from singax.data.encodings.base import Encoding
from singax.data.kinds.base import Encoder, Kind
from singax.data.kinds.boolean import Boolean, BooleanLabels, parse_booleans
from singax.data.kinds.category import Category
from singax.data.kinds.fields import FIELDS, TableField, gathering
from singax.data.kinds.listing import unsplit
from singax.data.kinds.number import Number, NumberLabels
from singax.data.table import Table


def fit_inputs(kinds: Mapping[str, Kind], column: Column) -> dict[str, Encoding]:
    """Fit the input columns, which ``kinds`` has by heading. Returns each field's encoding."""
    table, whole = all_rows(column), unsplit(column)
    fitted: list[Encoder] = []
    with gathering() as gather:
        for result in table.start(lambda name: kinds[name].fit(table, name, whole), kinds):
            with gather():
                fitted.append(result())
    encodings: dict[str, Encoding] = {}
    for part in FIELDS:
        if columns := _in_one_table([each for each in fitted if part in each.widths]):
            width = sum(each.widths[part] for each in columns)
            encodings[part] = TableField(shape=(width,), part=part, columns=columns)  # type: ignore[arg-type]
        elif part == "flags" and (spare := _first_with_gaps(fitted, kinds, whole)):
            # Another split has flags, and the same net must fit both. This one is always 0.
            encodings[part] = TableField(shape=(1,), part="flags", columns=(spare,))  # type: ignore[arg-type]
    return encodings


def _in_one_table(columns: list[Encoder]) -> tuple[Encoder, ...]:
    """Give each column that has indices its own range of the shared embedding table."""
    placed, start = [], 0
    for column in columns:
        placed.append(column.model_copy(update={"start": start}) if column.table_rows else column)
        start += len(column.table_rows)
    return tuple(placed)


def _first_with_gaps(
    fitted: list[Encoder], kinds: Mapping[str, Kind], whole: Table
) -> Encoder | None:
    """The first quantity that has gaps in the whole file."""
    quantities = (each for each in fitted if "x" in each.widths)
    return next((q for q in quantities if kinds[q.name].missing(whole, q.name).any()), None)


def label_kind(table: Table, name: str, several: bool) -> Kind:
    """The kind of a label that ``columns`` does not list. Plain numbers may be class numbers."""
    values, others = table.parse(name)
    if several and not parse_booleans(table.distinct(name)[0])[1].any():
        return Boolean()
    if not others.any():
        return Number(scale="none")
    amounts = ~np.isnan(Number().values(table, name))
    if amounts.sum() < (others & ~amounts).sum():
        return Category()
    return Number(scale="standard" if (amounts & np.isnan(values)).any() else "none")


def fit_labels(kinds: Mapping[str, Kind], column: Column) -> Encoding:
    """Fit the label columns, which ``kinds`` has by heading."""
    table, whole = all_rows(column), unsplit(column)
    if len(kinds) > 1 and all(isinstance(kind, Boolean) for kind in kinds.values()):
        return BooleanLabels(shape=(len(kinds),), names=tuple(kinds))
    fitted = [kind.fit_label(table, name, whole) for name, kind in kinds.items()]
    if len(fitted) == 1:
        return fitted[0]
    numbers = [each for each in fitted if isinstance(each, NumberLabels)]
    if len(numbers) < len(fitted):
        found = ", ".join(f'"{name}" is {kind.type_name}' for name, kind in kinds.items())
        raise InputError("several labels are all numbers, or all booleans", detail=found)
    return NumberLabels(
        shape=(len(numbers),),
        columns=tuple(each.columns[0] for each in numbers),
        notations=tuple(each.notations[0] for each in numbers),
    )

"""Assigning the columns of a table to the fields of a net."""

from collections.abc import Callable
from dataclasses import replace

from singax.base.errors import InputError, suggest
from singax.base.position import Position
from singax.data.columns import Column
from singax.data.encodings.base import Classes, Numbers
from singax.data.kinds.fields import table_fields
from singax.data.rows import RowPosition, Rows
from singax.data.schema import Schema
from singax.data.table import Table
from singax.inference import text_inputs
from singax.inference.inputs.fields import input_name, is_from_text, label_name, token_encoding

LABEL_HEADINGS = ("label", "class", "target", "y")


def table_rows(
    table: Table,
    origin: Position,
    locate: Callable[[int], RowPosition],
    schema: Schema,
    names: list[str],
    *,
    trim: bool = False,
) -> Rows:
    """Assign a table's columns to the fields by heading. The rest go to the input field.

    Args:
        trim: Trim the cells as training does, apart from the text for a tokenizer.
    """
    written, table = table, table.trimmed() if trim else table
    ids = table.find_all([schema.id_column or "id"])
    taken, listed = list(ids), table_fields(schema.encodings)
    columns: dict[str, Column] = {}
    for name, encoding in schema.encodings.items():
        if name == input_name(names) or is_from_text(schema, name) or name in listed:
            continue
        usual = table.find_all([name, *(LABEL_HEADINGS if name == label_name(schema) else ())])[:1]
        found = table.find_all(encoding.headings) if encoding.headings else usual
        taken += found
        if found:
            columns[name] = table.select(found)
        elif name in names:
            heading = (*encoding.headings, name)[0]
            raise InputError(
                f'there is no column "{heading}"', origin, hint=suggest(heading, table.cells)
            )
    tokens = token_encoding(schema)
    by_heading = schema.encoding(input_name(names)).headings and not tokens
    inputs = written if tokens else table
    rest = inputs.select(name for name in table.cells if by_heading or name not in taken)
    columns[input_name(names)] = text_inputs.text_columns(rest, tokens, origin) if tokens else rest
    rows = Rows(
        columns,
        origin,
        lambda row, _: locate(row),
        ids=(ids[0], table.cells[ids[0]]) if ids else None,
        keys={name: written.select([name]) for name in written.cells},
    )
    return _with_class_numbers(rows, schema) if label_name(schema) in names else rows


def _with_class_numbers(rows: Rows, schema: Schema) -> Rows:
    """Number a table's labels by ``data.class_names``, if it gives those names and no numbers."""
    label = str(label_name(schema))
    column, encoding = rows.columns.get(label), schema.encodings[label]
    numbered = schema.class_names and isinstance(encoding, Numbers) and not encoding.shape
    if not numbered or not isinstance(column, Table) or column.holds_numbers(*column.cells):
        return rows
    with rows.locating_errors(label):
        numbers = Classes(shape=(), names=schema.class_names).encode(label, column)
    return replace(rows, columns={**rows.columns, label: numbers})

"""From a table to the ``data`` section of its job, with the reason for each guess."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError, Problems
from singax.data.encodings.base import Field
from singax.data.kinds import KINDS
from singax.data.kinds.image import image_folder
from singax.data.load import open_to_check
from singax.data.readers.tables.cells import nested_columns
from singax.data.rows import Rows
from singax.data.section import DataSection
from singax.data.sources.tables import TableSource
from singax.data.table import Table
from singax.starter.config import Choices, ColumnGuess, InferredConfig, Task, quoted, some_quoted
from singax.starter.images import image_column
from singax.starter.tables.column import Column, Guessed
from singax.starter.tables.inputs import guess_input, is_nearly_empty
from singax.starter.tables.label import guess_labels, likely_label, named_label
from singax.starter.tables.leaks import find_leaks
from singax.starter.tables.source import read_table
from singax.starter.tables.split import held_out, split_by_time

_FEW_ROWS_OF_A_CLASS = 3
_ADD_MODEL = (
    "Text is read as a bag of words. A pretrained model, which reads only the text, often does "
    "better: add --model sentence-transformers/all-MiniLM-L6-v2 to this command."
)


def table_config(reader: TableSource, keys: dict[str, Any], choices: Choices) -> InferredConfig:
    """Guess the job's settings for a table, and open its data once to find any bad cell.

    Args:
        reader: The source of the table, in a file or in memory.
        keys: That source as a job writes it, such as its ``type`` and ``path``.
    """
    problems, guesses = Problems(), list[str]()
    with problems.gather(reader.origin):
        task, columns, section = _data_section(reader, keys, choices, guesses)
        data = open_to_check(DataSection.model_validate(section))
    problems.check()
    schema, found = data.schema, tuple(guess for _, guess in columns)
    y = schema.fields["y"]
    offer, on_time = split_by_time(columns, {k: v for k, v in section.items() if k != "train"})
    guesses += [*_rare_classes(task, columns), *on_time]
    if task == "regression" and any(g.role == "label" and c.unit == "%" for c, g in columns):
        guesses.insert(0, "Predictions and errors of a percentage are fractions: 0.12 for 12%.")
    if _is_mostly_text(found):
        guesses.append(_ADD_MODEL)
    return InferredConfig(
        data=section,
        task=task,
        input_shape=schema.fields[schema.input_name].shape,
        outputs=len(y.classes) if y.classes else math.prod(y.shape),
        rows=len(data.train),
        guesses=(_describe_task(task, y, found), *guesses),
        schema=schema,
        train=data.train,
        columns=found,
        warnings=tuple(find_leaks(columns)),
        split_by_time=offer,
    )


def _data_section(
    reader: TableSource, keys: dict[str, Any], choices: Choices, guesses: list[str]
) -> tuple[Task, list[Guessed], dict[str, Any]]:
    """The task, the columns with the labels first, and the section. Sentences go to ``guesses``."""
    reader, table, locate = read_table(reader)
    if getattr(reader, "header", True) is False:
        keys = keys | {"header": False}
        guesses.append("The first row is no header, so the columns are called 1, 2, and so on.")
    stem = Path(keys.get("path", "")).name.partition(".")[0]
    task, columns = _guess_columns(table, choices, stem, guesses)
    labelled = _labelled_rows(table, [g for _, g in columns if g.role == "label"], guesses)
    shares = held_out(len(labelled), guesses, classes=task == "classification")
    columns = [(column, _unless_empty(column, guess, labelled)) for column, guess in columns]
    rows = Rows({"x": table}, reader.origin, lambda row, _: locate(row))
    columns = _with_one_id(_with_one_image(columns, rows, guesses))
    source = keys | _role_keys([guess for _, guess in columns])
    if len(labelled) < len(table):
        source["unlabelled"] = "drop"
    source["columns"] = {guess.name: guess.entry for _, guess in columns if guess.kind}
    return task, columns, {"train": source, **shares}


def _guess_columns(
    table: Table, choices: Choices, stem: str, guesses: list[str]
) -> tuple[Task, list[Guessed]]:
    """The task, and a guess for each column. A sentence for a guessed label goes to ``guesses``."""
    columns = {name: Column(table, name) for name in table.cells}
    labels = list(dict.fromkeys(map(table.find, choices.labels)))
    found = {n: ColumnGuess(n, "drop", "--drop says so") for n in map(table.find, choices.drop)}
    if both := [name for name in labels if name in found]:
        raise InputError(f'the column "{both[0]}" is given as both --label and --drop')
    nested = nested_columns(table)
    why = ""
    if not labels and (named := named_label([c for n, c in columns.items() if n not in found])):
        labels, why = [named.name], "its heading says so"
    problems = Problems()
    for name in (name for name in columns if name not in labels and name not in found):
        with problems.gather():
            if name in nested:
                found[name] = ColumnGuess(name, "drop", f"it holds {nested[name]}")
            else:
                found[name] = guess_input(columns[name], choices.date_order)
    problems.check()
    inputs = [(columns[n], found[n]) for n in columns if n in found and found[n].role == "input"]
    if not labels:
        likely, why = likely_label(inputs, stem)
        labels = [likely.name]
    if why:
        guesses.append(
            f'The column "{labels[0]}" is the label, since {why}; --label names another.'
        )
    others = [column for column, _ in inputs if column.name not in labels]
    task, kinds = guess_labels([columns[name] for name in labels], others, choices.task, nested)
    found |= {guess.name: guess for guess in kinds}
    if choices.date_order and not any("--date-order" in each.reason for each in found.values()):
        guesses.append("--date-order is not used, since no column's dates are in doubt.")
    ordered = [*labels, *(name for name in columns if name not in labels)]
    return task, [(columns[name], found[name]) for name in ordered]


def _with_one_image(columns: list[Guessed], rows: Rows, guesses: list[str]) -> list[Guessed]:
    """Give the first column of images that exist its options. The others are no inputs."""
    found: list[Guessed] = []
    for column, guess in columns:
        if guess.kind == "image":
            names = [cell.replace("\\", "/") for cell in column.sample]
            folder = image_folder(Path(rows.origin.file).absolute(), names)
            if not any(os.path.lexists(folder / name) for name in names):
                why = f"no file such as {column.cells.usual()} is found beside the table"
                guess = ColumnGuess(column.name, "id" if column.is_unique else "drop", why)
            elif any(earlier.kind == "image" for _, earlier in found):
                guess = ColumnGuess(column.name, "drop", "only one column of images can be read")
            else:
                guess = replace(guess, options=image_column(rows, column.name, guesses))
        found.append((column, guess))
    return found


def _with_one_id(columns: list[Guessed]) -> list[Guessed]:
    """Keep the best of the ID columns to name the rows, drop the others, and require an input."""
    ids = [column for column, guess in columns if guess.role == "id"]
    if not any(guess.role == "input" for _, guess in columns):
        reasons = [f'"{g.name}": {g.reason}' for _, g in columns if g.role != "label"]
        hint = "a table needs a column of numbers, categories, dates or text beside its label"
        raise InputError("no column is left as an input", detail="\n".join(reasons[:20]), hint=hint)
    best = max(
        ids,
        key=lambda each: (each.distinct, each.meaning != "counter", each.meaning == "id"),
        default=None,
    )
    return [
        (
            c,
            replace(g, role="drop", reason=f"another ID: {g.reason}")
            if c in ids and c is not best
            else g,
        )
        for c, g in columns
    ]


def _role_keys(guesses: Sequence[ColumnGuess]) -> dict[str, Any]:
    names = {r: [g.name for g in guesses if g.role == r] for r in ("label", "id", "drop")}
    return {role: n if role == "drop" or n[1:] else n[0] for role, n in names.items() if n}


def _labelled_rows(table: Table, labels: Sequence[ColumnGuess], guesses: list[str]) -> np.ndarray:
    """The numbers of the rows to keep. A sentence on those without a label goes to ``guesses``."""
    gaps = np.any([KINDS.parse(each.entry).missing(table, each.name) for each in labels], axis=0)
    if (count := np.count_nonzero(gaps)) and labels[0].kind == "labels":
        how = "to drop them instead, add `unlabelled: drop`"
        guesses.append(f"{count:,} rows with an empty label have none of the labels; {how}.")
        return np.arange(len(table))
    if count:
        guesses.append(f"Rows without a label are dropped: {count:,} of {len(table):,}.")
        marks = sorted(filter(None, table[np.flatnonzero(gaps)].distinct(labels[0].name)[0]))
        if marks and labels[0].kind == "category":
            guesses[-1] += f" If {quoted(marks)} is a class, remove `unlabelled: drop`."
    return np.flatnonzero(~gaps)


def _unless_empty(column: Column, guess: ColumnGuess, labelled: np.ndarray) -> ColumnGuess:
    """Drop an input that has its values only in rows without a label."""
    if guess.role != "input" or len(column.table) in (len(labelled), column.filled):
        return guess
    if not is_nearly_empty(int((~np.isnan(column.keys(labelled))).sum()), len(labelled)):
        return guess
    return ColumnGuess(column.name, "drop", "it is empty in nearly all rows that have a label")


def _describe_task(task: Task, y: Field, guesses: Sequence[ColumnGuess]) -> str:
    if task == "classification" and y.classes:
        return f"There are {len(y.classes):,} classes: {some_quoted(list(y.classes), 8)}."
    if task == "multi_label":
        return f"Each row has {y.shape[0]:,} labels of yes or no, taken as independent."
    names = [guess.name for guess in guesses if guess.role == "label"]
    return f"This is a regression on {some_quoted(names, 8)}; --task overrules that."


def _rare_classes(task: Task, columns: Sequence[Guessed]) -> list[str]:
    if task != "classification":
        return []
    cells = columns[0][0].cells
    if not len(rare := sorted(cells.values[cells.counts < _FEW_ROWS_OF_A_CLASS])):
        return []
    return [
        f"Classes with only one or two rows can be neither learned nor tested well: "
        f"{some_quoted(rare, 8)}. One row of each stays in the training set."
    ]


def _is_mostly_text(guesses: Sequence[ColumnGuess]) -> bool:
    kinds = [guess.kind for guess in guesses if guess.role == "input"]
    return 3 * kinds.count("text") >= len(kinds)

"""From a table to the ``data`` section of its job, with the reason for each guess."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError, Problems
from singax.data.kinds import KINDS
from singax.data.kinds.image import image_folder
from singax.data.load import open_data
from singax.data.readers.tables.cells import nested_columns
from singax.data.rows import Rows
from singax.data.section import DataSection
from singax.data.sources.tables import TableSource
from singax.data.table import Table
from singax.starter.config import Choices, ColumnGuess, InferredConfig, Task, quoted, some_quoted
from singax.starter.images import image_column
from singax.starter.tables.column import Column, Guessed
from singax.starter.tables.inputs import guess_input
from singax.starter.tables.label import guess_labels, likely_label, named_label
from singax.starter.tables.leaks import find_leaks
from singax.starter.tables.source import read_table
from singax.starter.tables.split import held_out, split_by_time

log = logging.getLogger("singax")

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
        with _without_warnings_of("layout"):  # Opening the data gives those that still apply.
            reader, table, locate = read_table(reader)
        if getattr(reader, "header", True) is False:
            keys = keys | {"header": False}
            guesses.append("The first row is no header, so the columns are called 1, 2, and so on.")
        stem = Path(keys.get("path", "")).name.partition(".")[0]
        task, columns = _guess_columns(table, choices, stem, guesses)
        rows = Rows({"x": table}, reader.origin, lambda row, _: locate(row))
        columns = _with_one_id(_with_one_image(columns, rows, guesses))
        source = keys | _role_keys([guess for _, guess in columns])
        if count := _unlabelled_rows(table, [g for _, g in columns if g.role == "label"], guesses):
            source["unlabelled"] = "drop"
        shares, sentences = held_out(len(table) - count, classes=task == "classification")
        source["columns"] = {guess.name: guess.entry for _, guess in columns if guess.kind}
        section = {"train": source, **shares}
        with _without_warnings_of("substitutions"):  # The columns' reasons count their gaps.
            data = open_data(DataSection.model_validate(section), seed=0)
    problems.check()
    y = data.schema.fields["y"]
    outputs = len(y.classes) if y.classes else int(np.prod(y.shape))
    offer, on_time = split_by_time(columns, shares)
    config = InferredConfig(
        data=section,
        task=task,
        input_shape=data.schema.fields[data.schema.input_name].shape,
        outputs=outputs,
        rows=len(data.train),
        guesses=(),
        schema=data.schema,
        train=data.train,
        columns=tuple(guess for _, guess in columns),
        warnings=tuple(find_leaks(columns)),
        split_by_time=offer,
    )
    guesses = [_describe_task(config), *guesses, *_rare_classes(task, columns), *sentences]
    if _is_mostly_text(config.columns):
        guesses.append(_ADD_MODEL)
    return replace(config, guesses=(*guesses, *on_time))


@contextmanager
def _without_warnings_of(module: str) -> Iterator[None]:
    def wanted(record: logging.LogRecord) -> bool:
        return record.module != module

    log.addFilter(wanted)
    try:
        yield
    finally:
        log.removeFilter(wanted)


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
    best = max(ids, key=lambda each: (each.distinct, each.meaning == "id"), default=None)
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


def _unlabelled_rows(table: Table, labels: Sequence[ColumnGuess], guesses: list[str]) -> int:
    """The number of rows to drop for lack of a label. A sentence on them goes to ``guesses``."""
    gaps = np.any([KINDS.parse(each.entry).missing(table, each.name) for each in labels], axis=0)
    if not (count := int(np.count_nonzero(gaps))):
        return 0
    if labels[0].kind == "labels":
        how = "to drop them instead, add `unlabelled: drop`"
        guesses.append(f"{count:,} rows with an empty label have none of the labels; {how}.")
        return 0
    guesses.append(f"Rows without a label are dropped: {count:,} of {len(table):,}.")
    marks = sorted(filter(None, table[np.flatnonzero(gaps)].distinct(labels[0].name)[0]))
    if marks and labels[0].kind == "category":
        guesses[-1] += f" If {quoted(marks)} is a class, remove `unlabelled: drop`."
    return count


def _describe_task(config: InferredConfig) -> str:
    names = [guess.name for guess in config.columns if guess.role == "label"]
    if config.task == "classification":
        classes = list(config.schema.fields["y"].classes or ())
        return f"There are {len(classes):,} classes: {some_quoted(classes, 8)}."
    if config.task == "multi_label":
        return f"Each row has {config.outputs:,} labels of yes or no, taken as independent."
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

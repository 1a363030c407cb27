"""Guessing which column is the label, and whether it holds classes, quantities or several labels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from singax.base.errors import InputError
from singax.data.columns import random_rows
from singax.data.kinds.date.timestamps import parse_dates
from singax.data.kinds.label_sets import SEPARATORS, list_items, split_labels
from singax.data.sources.image_files import is_image_name
from singax.starter.config import ColumnGuess, Task
from singax.starter.tables.column import SAMPLED_CELLS, Column, Guessed, ranks
from singax.starter.tables.headings import words
from singax.starter.tables.inputs import Strays, describe_numbers

_LABELS = ("label", "target", "y", "labels", "outcome", "survived", "churn", "churned", "class")
_LIKELY_LABELS = ("species", "diagnosis", "attrition", "exited", "fraud", "sentiment", "response")
_LABEL_KINDS = ("number", "boolean", "category")
_FEW_VALUES = 10
_MAX_RATING = 11
_MAX_UNTESTED_CLASSES = 40
_MAX_GUESSED_CLASSES = 1000
_SAMPLED_ROWS = 5000
_TO_GENERATE = "to generate text, add --model HuggingFaceTB/SmolLM2-135M-Instruct"
_TO_SEGMENT = (
    "to segment images, give a folder that has images/ beside masks/, or a .txt file with the paths "
    "of an image and its mask on each line"
)


def named_label(columns: Sequence[Column]) -> Column | None:
    """The column whose heading says that it is the label, if there is one."""
    by_heading = {column.name.casefold(): column for column in columns if column.distinct > 1}
    if "x" in by_heading and by_heading.get("y") is not columns[-1]:  # Coordinates.
        by_heading.pop("y", None)
    return next((by_heading[name] for name in _LABELS if name in by_heading), None)


def likely_label(columns: Sequence[Guessed], stem: str) -> tuple[Column, str]:
    """Choose a label among columns that were guessed as inputs. Also returns the reason.

    Args:
        stem: The file's name without its suffixes.
    """
    usable = [
        column
        for column, guess in columns
        if column.distinct > 1
        and (column.is_numeric or guess.kind == "text" or column.distinct <= _most_classes(column))
        and (_separator(column) if guess.kind == "text" else guess.kind in _LABEL_KINDS)
    ]
    usable = [each for each in usable if 2 * each.filled > len(each.table)] or usable
    if not usable:
        hint = f"name one with --label; {_TO_GENERATE}"
        raise InputError("no column holds classes or numbers to predict", hint=hint)
    for column in () if usable[-1].is_boolean else usable:
        if "".join(words(column.name)) in _LIKELY_LABELS:
            return column, "its heading is a usual one for a label"
        if column.name.casefold() == stem.casefold():
            return column, "the file is named after it"
    return usable[-1], "it is the last that can be one"


def guess_labels(
    labels: Sequence[Column], inputs: Sequence[Column], task: Task | None, nested: Mapping[str, str]
) -> tuple[Task, list[ColumnGuess]]:
    """The task, which is ``task`` if that is given, and the kind of each label column.

    Args:
        nested: The columns that hold lists or the like, each with a word for that.
    """
    for column in labels:
        if (held := nested.get(column.name)) == "lists" and len(labels) == 1:
            if task not in (None, "multi_label"):
                cause = f'the label "{column.name}" holds lists'
                raise InputError(f"--task {task} does not suit: {cause}")
            return "multi_label", [_label(column, "labels", "a list of labels in each cell")]
        if held:
            raise InputError(f'the label "{column.name}" holds {held}, and no classes or numbers')
        if not column.filled:
            raise InputError(f'the label "{column.name}" is empty in every row')
        if column.distinct > _most_classes(column) and all(map(is_image_name, column.sample)):
            raise InputError(f'the label "{column.name}" holds paths of images', hint=_TO_SEGMENT)
    if task == "segmentation":
        raise InputError("--task segmentation needs masks, and this is a table", hint=_TO_SEGMENT)
    if len(labels) > 1:
        return _several_columns(labels, task)
    (column,) = labels
    separator = _separator(column) if task in (None, "multi_label") else None
    if task == "multi_label" or separator:
        return "multi_label", [_label_sets(column, separator)]
    if column.distinct < 2:
        raise InputError(f'the label "{column.name}" never changes, so there is nothing to learn')
    if task:
        classes, why = task == "classification", f"--task {task} says so"
    else:
        classes, why = _holds_classes(column, inputs)
    if classes:
        return "classification", [_classes(column, why, asked=bool(task))]
    return "regression", [_quantity(column, why)]


def _label(column: Column, kind: str, why: str, **options: str) -> ColumnGuess:
    return ColumnGuess(column.name, "label", why, kind, options)


def _several_columns(labels: Sequence[Column], task: Task | None) -> tuple[Task, list[ColumnGuess]]:
    if task == "classification":
        hint = "give one --label; for several of yes and no, use --task multi-label"
        raise InputError("--task classification predicts one column", hint=hint)
    others = [column for column in labels if not column.holds_booleans]
    if not others and task != "regression":
        return "multi_label", [_label(each, "boolean", "yes or no") for each in labels]
    hint = "several labels are all numbers, or all yes or no"
    if task == "multi_label":
        cause = f'column "{others[0].name}" holds {others[0].cells.usual(3)}, and not yes or no'
        raise InputError(f"--task multi-label does not suit: {cause}", hint=hint)
    if classes := [column for column in [*others, *labels] if not column.is_numeric]:
        cause = f'column "{classes[0].name}" holds classes, so it cannot be one of several labels'
        raise InputError(cause, hint=hint)
    return "regression", [_quantity(each, "one of several") for each in labels]


def _quantity(column: Column, why: str) -> ColumnGuess:
    if not column.is_numeric:
        column = replace(column, said_to_be_numbers=True)
    if not column.is_numeric:
        cause = f'the label "{column.name}" holds {column.words.usual(3)}, and not numbers'
        raise InputError(f"--task regression does not suit: {cause}", hint="write them as numbers")
    strays = Strays.of(column.number_strays)
    reason = f"{describe_numbers(column)}; a quantity, since {why}{strays.why}"
    return _label(column, "number", reason, **strays.options)


def _most_classes(column: Column, share: float = 0.5) -> float:
    """The most values that can be classes: a ``share`` of the rows, or a few if any recur."""
    return max(min(_FEW_VALUES, column.filled - 1), share * column.filled)


def _classes(column: Column, why: str, asked: bool) -> ColumnGuess:
    if column.distinct > _most_classes(column, 0.9 if asked else 0.5):
        cause = f"has {column.distinct:,} different values in {column.filled:,} rows"
        hint = f"name a --label of classes or numbers; {_TO_GENERATE}"
        if column.is_numeric:
            hint = "predict it with --task regression, or group its values first"
        elif not parse_dates(column.sample).wrong.any():
            hint = "to predict a date, give it as a number, such as the days since another column"
        raise InputError(f'the label "{column.name}" {cause}, too many for classes', hint=hint)
    kind = "boolean" if column.is_boolean else "category"
    return _label(column, kind, f"classes, since {why}")


def _holds_classes(column: Column, inputs: Sequence[Column]) -> tuple[bool, str]:
    """Whether a label holds classes and not a quantity, and why."""
    if not column.is_numeric:
        return True, "it holds words"
    if column.distinct == 2:
        return True, "it has two values"
    if not column.is_whole:
        return False, f"it has the unit {column.unit}" if column.unit else "it has fractions"
    if column.meaning == "quantity":
        return False, "its heading names one"
    if column.distinct > max(column.filled / 2, 3):
        return False, "it has many values"
    if column.meaning in ("id", "code", "group"):
        return True, "its heading names a class"
    if column.with_leading_zero:
        return True, f'"{column.with_leading_zero}" has a leading zero'
    if column.meaning == "rating":
        few = column.distinct <= _MAX_RATING
        return few, f"it is a rating with {'few' if few else 'many'} steps"
    return _by_frequencies(column, inputs)


def _by_frequencies(column: Column, inputs: Sequence[Column]) -> tuple[bool, str]:
    """Tell class numbers, which are all in use from 0 or 1 on, from counts, which thin out."""
    values, counts = np.unique(column.numbers[~np.isnan(column.numbers)], return_counts=True)
    if len(values) > min(_MAX_GUESSED_CLASSES, max(column.filled / 4, 3)):
        return False, "it has many values"
    tail = counts[-max(len(counts) // 5, 1) :].mean()
    thins_out = tail < 0.1 * counts.max() and tail <= 0.5 * np.median(counts)
    if len(values) <= _FEW_VALUES and not (thins_out and values[0] == 0 and len(values) > 4):
        return True, "it has few values"
    ordered = _follows_inputs(column, inputs)
    if ordered is False:
        return True, "rows with neighbouring values are no more alike than others"
    if thins_out:
        return False, "large values get rarer, as counts do"
    numbered = values[0] in (0, 1) and len(values) >= 0.9 * (values[-1] - values[0] + 1)
    if numbered and (len(values) <= _MAX_UNTESTED_CLASSES or not ordered):
        return True, f"the numbers from {values[0]:.0f} to {values[-1]:.0f} are all in use"
    return False, "it rises or falls with the inputs" if ordered else "it has many values"


def _follows_inputs(column: Column, inputs: Sequence[Column]) -> bool | None:
    """Whether the inputs' means change steadily with the label. None if they hardly change.

    This compares the variance that the label explains as classes with what it explains as a line.
    """
    labelled = np.flatnonzero(~np.isnan(column.numbers))
    rows = labelled[random_rows(len(labelled), _SAMPLED_ROWS)]
    _, classes, counts = np.unique(column.numbers[rows], return_inverse=True, return_counts=True)
    chance = (len(counts) - 1) / (len(rows) - 1)
    as_classes = as_line = 0.0
    for each in (each for each in inputs if each.is_numeric):
        x = ranks(each.numbers[rows])
        if not x.std():
            continue
        x = (x - x.mean()) / x.std()
        explained = (np.bincount(classes, x) ** 2 / counts).sum() / len(rows)
        if (beyond_chance := (explained - chance) / (1 - chance)) > 0.25:
            as_classes += beyond_chance
            as_line += np.corrcoef(x, classes)[0, 1] ** 2
    if not as_classes or 0.35 < as_line / as_classes < 0.6:
        return None
    return bool(as_line / as_classes >= 0.6)


def _separator(column: Column) -> str | None:
    """The mark between several labels in a cell, if the same labels occur in several mixtures."""
    if column.is_numeric:
        return None
    cells = column.cells
    some = cells.values[np.argsort(-cells.counts, kind="stable")[:SAMPLED_CELLS]]
    if all(list_items(cell) is not None for cell in some):
        return SEPARATORS[0]
    for mark in SEPARATORS:
        parts = [split_labels(cell, mark) for cell in some]
        uses = Counter(part for each in parts for part in each)
        mixed = [each for each in parts if len(each) > 1]
        if not mixed or np.mean([uses[part] > 1 for each in mixed for part in each]) < 0.7:
            continue
        # "Salem, OR" and "Salem, MA" are classes: only a list varies in length.
        if mark != "," or len(set(map(len, parts))) > 1:
            return mark
    return None


def _label_sets(column: Column, separator: str | None) -> ColumnGuess:
    if separator is None:
        marks = (
            mark for mark in (*SEPARATORS, *"/+ ") if any(mark in cell for cell in column.sample)
        )
        separator = next(marks, None)
    if separator is None and (column.is_numeric or column.is_boolean):
        raise InputError(
            f'--task multi-label does not suit: the label "{column.name}" holds '
            f"single values, such as {column.cells.usual()}",
            hint='repeat --label for each column of yes and no, or write cells such as "red;large"',
        )
    separator = separator or SEPARATORS[0]
    example = next((c for c in column.sample if len(split_labels(c, separator)) > 1), None)
    why = "any number of labels in a cell" + (f', such as "{example[:40]}"' if example else "")
    return _label(column, "labels", why, separator=separator)

"""The job that `singax.fit` trains: the one that `singax init` would write, without the file."""

import logging
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

import numpy as np

from singax.base.errors import InputError, Problems, suggest
from singax.base.notices import note
from singax.data.readers.tables.cells import heading_text
from singax.data.readers.tables.frames import is_frame
from singax.data.sources.tables import Frame
from singax.data.sources.tables.frame import as_table
from singax.job.document import parse_value
from singax.starter.augmentation import augmented
from singax.starter.config import Choices, DateOrder, InferredConfig, printable
from singax.starter.job_file import job_lines, job_text
from singax.starter.tables.config import table_config

log = logging.getLogger("singax")

_TASKS = ("classification", "regression", "multi-label", "segmentation")


def starter_job(
    data: Any, label: Any, task: str | None, drop: Any, date_order: str | None
) -> dict[str, Any]:
    """Guess a job's document, and log the guesses. `singax.fit` describes the arguments."""
    choices = Choices(
        task=_one_of("task", task, _TASKS),
        drop=_headings(drop),
        date_order=_one_of("date_order", date_order, get_args(DateOrder)),
    )
    if isinstance(data, str | os.PathLike):
        if _are_values(label):
            raise InputError("the label of a file is one of its columns", hint="give its heading")
        text, config = job_text(Path(data), replace(choices, labels=_headings(label)), Path.cwd())
        document = _parsed(text)
    else:
        document, config = _frame_job(data, label, choices)
    for guess in config.guesses:
        note(printable(guess))
    for column in config.columns:
        note(printable(f'column "{column.name}": {column.kind or column.role}; {column.reason}'))
    for warning in config.warnings:
        log.warning("%s", printable(warning))
    return document


def _frame_job(data: Any, label: Any, choices: Choices) -> tuple[dict[str, Any], InferredConfig]:
    values = _label_columns(label) if _are_values(label) else {}
    table = as_table(data, values)
    if table is None:
        raise InputError("there is no data to train on")
    choices = replace(choices, labels=_headings(list(values) or label))
    config = augmented(table_config(Frame(rows=table), {"type": "frame", "rows": table}, choices))
    source = {key: value for key, value in config.data["train"].items() if key != "rows"}
    lines = job_lines(replace(config, data=config.data | {"train": source}), Path("frame"), Path())
    document = _parsed("\n".join(lines))
    document["data"]["train"]["rows"] = table
    return document, config


def _parsed(text: str) -> dict[str, Any]:
    document: dict[str, Any] = parse_value(text, "<fit>", problems := Problems())
    problems.check()
    return document


def _one_of(name: str, value: str | None, options: tuple[str, ...]) -> Any:
    if value is not None and value not in options:
        raise InputError(f'there is no {name} "{value}"', hint=suggest(str(value), options))
    return value and value.replace("-", "_")


def _headings(given: Any) -> list[str]:
    """One heading, several or none, as a list of text."""
    if given is None:
        return []
    several = isinstance(given, Iterable) and not isinstance(given, str)
    return list(map(heading_text, given if several else [given]))


def _are_values(label: Any) -> bool:
    """Whether ``label`` is each row's label, as scikit-learn's ``y``, and not headings."""
    if isinstance(label, list | tuple | range):
        return len(set(map(str, label))) < len(label) or not all(isinstance(v, str) for v in label)
    return is_frame(label) or getattr(label, "ndim", 0) > 0 or hasattr(label, "to_numpy")


def _label_columns(values: Any) -> dict[Any, Any]:
    """The labels by heading: their own, or ``label``, or ``label_0``, ``label_1``, ..."""
    if is_frame(values):
        return {name: values[name] for name in getattr(values, "column_names", values.columns)}
    if isinstance(values, np.ndarray) and values.ndim == 2:
        return {f"label_{at}": column for at, column in enumerate(values.T)}
    name = getattr(values, "name", None)
    return {name if isinstance(name, str) and name else "label": values}

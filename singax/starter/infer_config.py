"""Inferring a job's ``data`` section and its task from a user's file or folder."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError, Problems
from singax.base.files import reading
from singax.base.text_files import codec_name
from singax.data.encodings.masks import VOID
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.load import Data, open_data
from singax.data.readers.formats import refuse_other_formats
from singax.data.readers.numpy_files import npz_keys
from singax.data.readers.tables.by_suffix import check_options
from singax.data.rows import file_position
from singax.data.section import DataSection
from singax.data.sources.base import SOURCES, TextFileSource
from singax.data.sources.image_list import is_image_list
from singax.data.table import find_column
from singax.data.text.token_ids import TokenIds
from singax.inference.inputs import LABEL_HEADINGS
from singax.starter.config import Choices, InferredConfig, Task, quoted, task_flag
from singax.starter.images import folder_section, image_source, mask_classes
from singax.starter.tables.config import table_config
from singax.starter.tables.source import is_table, table_reader

ChooseSources = Callable[[Path, Choices, list[str]], dict[str, Any]]

_HELD_OUT = 0.15
_MAX_GUESSED_CLASSES = 20


def infer_config(
    path: Path, choices: Choices | None = None, choose: ChooseSources | None = None
) -> InferredConfig:
    """Inspect a table, an ``.npz`` archive, a text or images, and infer a job's settings.

    The inferred section is opened once, so any mistake in the data is reported here.

    Args:
        choose: Makes the data section for a pretrained model, in place of the usual guesses.
    """
    path, choices = path.absolute(), choices or Choices()
    with reading(path):
        path.stat()
    problems = Problems()
    with problems.gather(file_position(path)):
        if choices.encoding is not None:
            codec_name(choices.encoding)
        if choose is None and is_table(path, choices.labels):
            return table_config(*table_reader(path, choices), choices)
        check_options(path, None, choices.sheet)
        if unused := [flag for flag in choices.flags if flag in ("--drop", "--date-order")]:
            why = "has no use with --model" if choose else "is for a table, and this is none"
            raise InputError(f"{unused[0]} {why}")
        config = _config(path, choices, choose or data_section)
    problems.check()
    return config


def _config(path: Path, choices: Choices, choose: ChooseSources) -> InferredConfig:
    guesses: list[str] = []
    section = choose(path, choices, guesses)
    if choices.encoding is not None:
        if not issubclass(SOURCES[section["train"]["type"]], TextFileSource):
            raise InputError("--encoding is for a text file, and this is none")
        section["train"]["encoding"] = choices.encoding
    for name in ("validation", "test"):
        if name not in section:
            section[name] = _HELD_OUT
            guesses.append(f"{_HELD_OUT:.0%} of the rows are held out as the {name} set.")
    data = open_data(DataSection.model_validate(section), seed=0)
    task, outputs, why = _infer_task(data, section["train"], choices.task)
    if choices.task not in (None, task):
        raise InputError(f"--task {task_flag(choices.task)} does not suit this data", hint=why)
    shape = data.schema.fields["x"].shape
    ordered = {name: section[name] for name in DataSection.model_fields if section.get(name)}
    ignore = None
    if task == "segmentation" and outputs <= VOID and VOID in mask_classes(data):
        ignore = VOID
        guesses.append(f"Pixels with the label {VOID} are ignored.")
    elif task == "multi_label" and -1 in _label_values(data):
        ignore = -1
        guesses.append("A label of -1 is taken as unknown, and ignored.")
    rows, told = len(data.train), (why, *guesses)
    return InferredConfig(
        ordered, task, shape, outputs, rows, told, data.schema, data.train, ignore
    )


def data_section(
    path: Path, choices: Choices, guesses: list[str], size: int | None = None
) -> dict[str, Any]:
    """Choose the sources for data that is no table, appending any guess to ``guesses``.

    Args:
        size: The side of images, instead of a guess.
    """
    labels, encoding, task = choices.labels, choices.encoding, choices.task
    suffix = path.suffix.lower()
    if suffix == ".npz":
        if len(set(labels)) > 1:
            hint = "stack them in one array of [rows, labels]"
            raise InputError("only one array of an .npz file can be the label", hint=hint)
        guesses.append("The inputs are brought to mean 0 and deviation 1.")
        label = labels[0] if labels else None
        return _npz_section(path, label, guesses) | {"transforms": ["normalise"]}
    if labels:
        raise InputError("a folder has no column to be the label: its subfolders are the classes")
    if path.is_dir():
        return folder_section(path, guesses, size, task)
    if suffix == ".tar":
        return {"train": image_source({"type": "tar", "path": path}, guesses, size)}
    if suffix not in (".txt", ".md", ".lst"):
        refuse_other_formats(path)
        hint = (
            "give a folder of images, or a .csv, .xlsx, .parquet, .jsonl, .npz, .tar or .txt file"
        )
        raise InputError("cannot tell from its name what kind of data this is", hint=hint)
    if is_image_list(path, encoding):
        stated = {"encoding": encoding} if encoding else {}
        return {
            "train": image_source(
                {"type": "image_list", "path": path, **stated}, guesses, size, task
            )
        }
    guesses.append("The file is read as running text; for a table, name its label column.")
    return {"train": {"type": "text", "path": path, "unit": "character", "length": 64}}


def _infer_task(data: Data, source: dict[str, Any], asked: Task | None) -> tuple[Task, int, str]:
    """Infer the task from the labels, or take the ``asked`` one where they allow it.

    Returns:
        The task, the number of outputs, and the reason.
    """
    schema = data.schema
    if "y" not in schema.fields:
        size = math.prod(schema.fields["x"].shape)
        return "reconstruction", size, "There are no labels, so the net learns to rebuild x."
    y, summary = schema.fields["y"], schema.summaries.get("y")
    if asked == "regression" and not y.classes and y.role != "mask":
        return asked, math.prod(y.shape), "The labels are taken as quantities, as --task says."
    if classes := mask_classes(data):
        count = len(y.classes) if y.classes else 1 + max(classes - {VOID})
        return "segmentation", count, f"The masks give each pixel one of {count} classes."
    if isinstance(tokens := schema.encodings["y"], TokenIds):
        return "language_model", tokens.size, "The model learns to predict each next token."
    if y.classes and isinstance(schema.vocabulary, Vocabulary):
        return "language_model", len(y.classes), "The net predicts each next character."
    if y.classes:
        shown = quoted(list(y.classes[:8]))
        if len(y.classes) > 8:
            shown += ", ..."
        return "classification", len(y.classes), f"There are {len(y.classes)} classes: {shown}."
    size = math.prod(y.shape)
    several = y.role == "labels" or (y.dtype == np.int32 and summary and summary.one_hot)
    several = several or (asked == "multi_label" and len(y.shape) == 1)
    if asked == "classification" and summary and summary.one_hot:
        return asked, size, f"Each row marks one of {size} classes."
    # Without a 0, -1 stands for no and cannot be ignored.
    if several and ((found := _label_values(data)) <= {0, 1} or found == {-1, 0, 1}):
        return "multi_label", size, f"Each row has {size} labels of 0 or 1, taken as independent."
    if size == 1 and summary and summary.largest and "standardise" not in source:
        most = len(data.train) // 5 if y.dtype == np.int32 else _MAX_GUESSED_CLASSES
        if asked == "classification" or summary.largest < max(most, _MAX_GUESSED_CLASSES):
            why = f"The labels are whole numbers up to {summary.largest}, taken as classes."
            return "classification", summary.largest + 1, why
    return "regression", size, "The labels are taken as quantities, not as classes."


def _label_values(data: Data) -> set[float]:
    return {value for _, y in data.train.chunks("y") for value in np.unique(y).tolist()}


def _npz_section(path: Path, label: str | None, guesses: list[str]) -> dict[str, Any]:
    keys = npz_keys(path)
    by_case = {key.lower(): key for key in keys}
    if {"x_train", "y_train"} <= by_case.keys() and not label:
        return {
            name: {"type": "npz", "path": path, "fields": {f: by_case[f"{f}_{end}"] for f in "xy"}}
            for name, end in (("train", "train"), ("validation", "val"), ("test", "test"))
            if {f"x_{end}", f"y_{end}"} <= by_case.keys()
        }
    usual = (by_case[name] for name in (*LABEL_HEADINGS, "labels") if name in by_case)
    y = find_column(label, keys) if label else next(usual, keys[1] if len(keys) == 2 else None)
    x = by_case.get("x") or next((key for key in keys if key != y), None)
    if x is None:
        raise InputError("there is no array to be the input")
    fields = {"x": x} | ({"y": y} if y else {})
    if sorted(keys) == list(fields) == list(fields.values()):
        return {"train": {"type": "npz", "path": path}}
    guesses.extend(f'The array "{key}" is {field}.' for field, key in fields.items())
    return {"train": {"type": "npz", "path": path, "fields": fields}}

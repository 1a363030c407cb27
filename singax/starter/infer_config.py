"""Inferring a job's ``data`` section and its task from a user's file or folder."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from singax.base.errors import InputError, Problems
from singax.base.files import reading
from singax.data.columns import sample_rows
from singax.data.load import Data, open_data
from singax.data.readers.numpy_files import npz_keys
from singax.data.rows import file_position
from singax.data.section import DataSection
from singax.data.sources.base import SOURCES, read_rows
from singax.data.sources.image_files import is_image_list
from singax.data.sources.tables import Csv, Parquet, find_near_duplicates, looks_like_ids
from singax.data.table import Table, find_column
from singax.inference.inputs import LABEL_HEADINGS

Task = Literal["classification", "regression", "language_model", "reconstruction"]

_HELD_OUT = 0.15
_MAX_GUESSED_CLASSES = 20
_MAX_SIDE = 64
_ID_HEADING = re.compile(
    r"(?i:(.*[ _.-])?(id|n[or]\.?|#)|index|row|number|unnamed: 0|column 1)|.*[a-z](Id|ID)"
)
_DATE = re.compile(r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){1,2})([ T]\d.*)?")


@dataclass(frozen=True)
class InferredConfig:
    """What `infer_config` found out about some data: how to read it, and what to predict."""

    data: dict[str, Any]
    """The job's ``data`` section, with only the keys that matter. Paths are absolute `Path`s."""
    task: Task
    input_shape: tuple[int, ...]
    outputs: int
    """The number of classes, tokens or values to predict."""
    rows: int
    """The number of training rows."""
    guesses: tuple[str, ...]
    """A sentence for each thing that the user should check."""


def infer_config(path: Path, label: str | None = None) -> InferredConfig:
    """Inspect a table, an ``.npz`` archive, a text or images, and infer a job's settings.

    The inferred section is opened once, so any mistake in the data is reported here.

    Args:
        label: The column or array that holds the labels. By default it is guessed.
    """
    path = path.absolute()
    with reading(path):
        path.stat()
    guesses: list[str] = []
    problems = Problems()
    with problems.gather(file_position(path)):
        section = _data_section(path, label, guesses)
        for name in ("validation", "test"):
            if name not in section:
                section[name] = _HELD_OUT
                guesses.append(f"{_HELD_OUT:.0%} of the rows are held out as the {name} set.")
        data = open_data(DataSection.model_validate(section), seed=0)
    problems.check()
    task, outputs, why = _infer_task(data, section["train"])
    shape = data.schema.fields["x"].shape
    ordered = {name: section[name] for name in DataSection.model_fields if name in section}
    return InferredConfig(ordered, task, shape, outputs, len(data.train), (why, *guesses))


def _data_section(path: Path, label: str | None, guesses: list[str]) -> dict[str, Any]:
    """Choose the sources from the kind of file or folder, appending any guess to ``guesses``."""
    suffix = path.suffix.lower()
    if suffix == ".npz":
        guesses.append("The inputs are brought to mean 0 and deviation 1.")
        return _npz_section(path, label, guesses) | {"transforms": ["normalise"]}
    if suffix == ".parquet" or suffix in (".csv", ".tsv") or (label and path.is_file()):
        return {"train": _table_source(path, label, guesses)}
    if label:
        raise InputError("a folder has no column to be the label: its subfolders are the classes")
    if path.is_dir():
        return _folder_section(path, guesses)
    if suffix == ".tar":
        return {"train": _image_source({"type": "tar", "path": path}, guesses)}
    if suffix not in (".txt", ".md", ".lst"):
        hint = "give a .csv, .tsv, .parquet, .npz, .tar or .txt file, or a folder of images"
        raise InputError("cannot tell from its name what kind of data this is", hint=hint)
    if is_image_list(path):
        return {"train": _image_source({"type": "image_list", "path": path}, guesses)}
    guesses.append("The file is read as running text; for a table, name its label column.")
    return {"train": {"type": "text", "path": path, "unit": "character", "length": 64}}


def _infer_task(data: Data, source: dict[str, Any]) -> tuple[Task, int, str]:
    """Infer the task from the labels. Returns it, the number of outputs, and the reason."""
    schema = data.schema
    if "y" not in schema.fields:
        size = math.prod(schema.fields["x"].shape)
        return "reconstruction", size, "There are no labels, so the net learns to rebuild x."
    y, summary = schema.fields["y"], schema.summaries.get("y")
    if y.classes and schema.vocabulary:
        return "language_model", len(y.classes), "The net predicts each next character."
    if y.classes:
        shown = _quoted(list(y.classes[:8]))
        if len(y.classes) > 8:
            shown += ", ..."
        return "classification", len(y.classes), f"There are {len(y.classes)} classes: {shown}."
    size = math.prod(y.shape)
    if size == 1 and summary and summary.largest and "standardise" not in source:
        most = len(data.train) // 5 if y.dtype == np.int32 else _MAX_GUESSED_CLASSES
        if summary.largest < max(most, _MAX_GUESSED_CLASSES):
            why = f"The labels are whole numbers up to {summary.largest}, taken as classes."
            return "classification", summary.largest + 1, why
    return "regression", size, "The labels are taken as quantities, not as classes."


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


def _folder_section(path: Path, guesses: list[str]) -> dict[str, Any]:
    if (path / "data.mdb").exists():
        return {"train": {"type": "lmdb", "path": path}}
    if any(path.glob("*.tar")):
        return {"train": _image_source({"type": "tar", "path": path}, guesses)}
    if (path / "test_batch.bin").exists():
        return {
            name: {"type": "cifar10", "path": path, "split": name} for name in ("train", "test")
        }
    if not (path / "train").is_dir():
        return {"train": _image_source({"type": "images", "path": path}, guesses)}
    section = {"train": _image_source({"type": "images", "path": path / "train"}, guesses)}
    names = {"val": "validation", "valid": "validation", "validation": "validation", "test": "test"}
    for folder, name in names.items():
        if any((path / folder).glob("*/*")):
            section[name] = {"type": "images", "path": path / folder}
            guesses.append(f"The folder {folder} is the {name} set.")
    return section


def _image_source(source: dict[str, Any], guesses: list[str]) -> dict[str, Any]:
    """Add a ``size`` to an image source if its images are large or differ in size."""
    rows = read_rows(SOURCES.parse(source))
    sample = sample_rows(len(rows))
    with rows.locating_errors("x", sample):
        sizes = sorted({shape[:2] for shape in rows.columns["x"][sample].shapes()})
    if len(sizes) == 1 and max(sizes[0]) <= _MAX_SIDE:
        return source
    side = min(int(np.median(np.min(sizes, axis=1))), _MAX_SIDE)
    guesses.append(f"The middle of each image is resized to {side}x{side}; more is slower.")
    return source | {"size": side}


def _table_source(path: Path, label: str | None, guesses: list[str]) -> dict[str, Any]:
    """Infer a table source's keys: its label, ID and categorical columns, and missing values."""
    reader = Parquet if path.suffix.lower() == ".parquet" else Csv
    table, _ = reader(path=path).table()
    if label is None:
        usual = table.find_all(LABEL_HEADINGS)
        label = usual[0] if usual else list(table.cells)[-1]
        guesses.append(f'The column "{label}" is the label; --label names another.')
    label = table.find(label)
    source: dict[str, Any] = {"type": reader.type_name, "path": path, "label": label}
    inputs = _pick_inputs(table, [name for name in table.cells if name != label], source, guesses)
    if categories := [name for name in inputs if not table.holds_numbers(name)]:
        source["unseen"] = "zeros"
        guesses.append(f"Categories are in {_quoted(categories)}; a new one counts as none.")
    for name in categories:
        if pair := find_near_duplicates(table.text(name)):
            source.setdefault("categorical", []).append(name)
            guesses.append(f'In "{name}", {_quoted(list(pair))} are kept apart; should they be?')
    if unlabelled := np.count_nonzero(table.missing_cells(label)):
        source["unlabelled"] = "drop"
        guesses.append(f"Rows without a label are dropped: {unlabelled:,} of {len(table):,}.")
    if incomplete := [name for name in inputs if table.missing_cells(name).any()]:
        source["missing"] = "median"
        guesses.append(
            f"Empty cells in {_quoted(incomplete)} are filled in from the training rows."
        )
    if table.holds_numbers(label):
        distinct = np.unique(table.parse(label)[0][~table.missing_cells(label)])
        few = len(distinct) <= min(_MAX_GUESSED_CLASSES, max(len(table) // 5, 2))
        if few and (distinct == np.rint(distinct)).all():
            source.setdefault("categorical", []).append(label)
        else:
            source["standardise"] = ["x", "y"]
    return source


def _pick_inputs(
    table: Table, names: list[str], source: dict[str, Any], guesses: list[str]
) -> list[str]:
    """Return the input columns, and list the others under ``id`` or ``drop`` in ``source``."""
    inputs = []
    for name in names:
        text, numbers = table.text(name), table.holds_numbers(name)
        distinct = len(set(text))
        unique = distinct == len(table) and (_ID_HEADING.fullmatch(name) or not numbers)
        if unique and "id" not in source:
            source["id"] = name
            guesses.append(f'The column "{name}" names the rows, and is no input.')
        elif distinct == 1 or unique or (not numbers and looks_like_ids(text)):
            source.setdefault("drop", []).append(name)
            why = "never changes" if distinct == 1 else f"has {distinct} different values"
            guesses.append(f'The column "{name}" {why}, and is dropped.')
        elif not numbers and all(_DATE.fullmatch(cell) for cell in text if cell):
            source.setdefault("drop", []).append(name)
            guesses.append(f'The column "{name}" holds dates, and is dropped.')
        else:
            inputs.append(name)
    return inputs


def _quoted(names: list[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)

"""Inferring a job's ``data`` section and its task from a user's file or folder."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np

from singax.base.errors import InputError, Problems
from singax.base.files import reading
from singax.base.text_files import codec_name
from singax.data.encodings.labels import is_yes_or_no
from singax.data.encodings.masks import VOID, Masks
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.load import Data, open_data
from singax.data.readers.formats import refuse_other_formats
from singax.data.readers.json_lines import JSON_LINES_SUFFIXES
from singax.data.readers.numpy_files import npz_keys
from singax.data.readers.parquet import unusable_columns
from singax.data.rows import file_position
from singax.data.section import DataSection
from singax.data.sources.base import SOURCES, TextFileSource
from singax.data.sources.image_list import is_image_list
from singax.data.sources.tables import (
    Csv,
    Jsonl,
    Parquet,
    TableSource,
    find_near_duplicates,
    looks_like_ids,
)
from singax.data.table import Table, find_column
from singax.data.text.token_ids import TokenIds
from singax.inference.inputs import LABEL_HEADINGS
from singax.starter.images import folder_sources, image_source

Task = Literal[
    "classification",
    "multi_label",
    "segmentation",
    "regression",
    "language_model",
    "reconstruction",
]

ChooseSources = Callable[[Path, list[str], str | None, list[str]], dict[str, Any]]

_ADD_MODEL = (
    "add --model sentence-transformers/all-MiniLM-L6-v2 to classify it, "
    "or --model HuggingFaceTB/SmolLM2-135M-Instruct to generate it"
)
_HELD_OUT = 0.15
_MAX_GUESSED_CLASSES = 20
_MAX_MASK_CLASSES = 32
ID_HEADING = re.compile(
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
    ignore: int | None = None
    """The label that the loss and the metrics should leave out."""


def infer_config(
    path: Path,
    label: str | Sequence[str] | None = None,
    encoding: str | None = None,
    choose: ChooseSources | None = None,
) -> InferredConfig:
    """Inspect a table, an ``.npz`` archive, a text or images, and infer a job's settings.

    The inferred section is opened once, so any mistake in the data is reported here.

    Args:
        label: The columns, or the one array, to predict. By default one is guessed.
        encoding: The encoding of a text file, which the section then states.
        choose: Makes the data section, in place of `data_section`.
    """
    path = path.absolute()
    with reading(path):
        path.stat()
    guesses: list[str] = []
    problems = Problems()
    with problems.gather(file_position(path)):
        if encoding is not None:
            codec_name(encoding)
        labels = [label] if isinstance(label, str) else list(label or ())
        section = (choose or data_section)(path, labels, encoding, guesses)
        if encoding is not None:
            if not issubclass(SOURCES[section["train"]["type"]], TextFileSource):
                raise InputError("--encoding is for a text file, and this is none")
            section["train"]["encoding"] = encoding
        for name in ("validation", "test"):
            if name not in section:
                section[name] = _HELD_OUT
                guesses.append(f"{_HELD_OUT:.0%} of the rows are held out as the {name} set.")
        data = open_data(DataSection.model_validate(section), seed=0)
    problems.check()
    task, outputs, why = _infer_task(data, section["train"])
    shape = data.schema.fields["x"].shape
    ordered = {name: section[name] for name in DataSection.model_fields if section.get(name)}
    ignore = None
    if task == "segmentation" and outputs <= VOID and VOID in _mask_classes(data):
        ignore = VOID
        guesses.append(f"Pixels with the label {VOID} are ignored.")
    elif task == "multi_label" and -1 in _label_values(data):
        ignore = -1
        guesses.append("A label of -1 is taken as unknown, and ignored.")
    return InferredConfig(ordered, task, shape, outputs, len(data.train), (why, *guesses), ignore)


def data_section(
    path: Path, labels: list[str], encoding: str | None, guesses: list[str], size: int | None = None
) -> dict[str, Any]:
    """Choose the sources from the kind of file or folder, appending any guess to ``guesses``.

    Args:
        size: The side of images, instead of a guess.
    """
    suffix = path.suffix.lower()
    if suffix == ".npz":
        if len(set(labels)) > 1:
            hint = "stack them in one array of [rows, labels]"
            raise InputError("only one array of an .npz file can be the label", hint=hint)
        guesses.append("The inputs are brought to mean 0 and deviation 1.")
        label = labels[0] if labels else None
        return _npz_section(path, label, guesses) | {"transforms": ["normalise"]}
    if is_table(path, labels):
        return {"train": _table_source(path, labels, encoding, guesses)}
    if labels:
        raise InputError("a folder has no column to be the label: its subfolders are the classes")
    if path.is_dir():
        return _folder_section(path, guesses, size)
    if suffix == ".tar":
        return {"train": image_source({"type": "tar", "path": path}, guesses, size)}
    if suffix not in (".txt", ".md", ".lst"):
        refuse_other_formats(path)
        hint = "give a .csv, .tsv, .parquet, .jsonl, .npz, .tar or .txt file, or a folder of images"
        raise InputError("cannot tell from its name what kind of data this is", hint=hint)
    if is_image_list(path, encoding):
        stated = {"encoding": encoding} if encoding else {}
        return {
            "train": image_source({"type": "image_list", "path": path, **stated}, guesses, size)
        }
    guesses.append("The file is read as running text; for a table, name its label column.")
    return {"train": {"type": "text", "path": path, "unit": "character", "length": 64}}


def _infer_task(data: Data, source: dict[str, Any]) -> tuple[Task, int, str]:
    """Infer the task from the labels. Returns it, the number of outputs, and the reason."""
    schema = data.schema
    if "y" not in schema.fields:
        size = math.prod(schema.fields["x"].shape)
        return "reconstruction", size, "There are no labels, so the net learns to rebuild x."
    y, summary = schema.fields["y"], schema.summaries.get("y")
    if classes := _mask_classes(data):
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
    # Without a 0, -1 stands for no and cannot be ignored.
    if several and ((found := _label_values(data)) <= {0, 1} or found == {-1, 0, 1}):
        return "multi_label", size, f"Each row has {size} labels of 0 or 1, taken as independent."
    if size == 1 and summary and summary.largest and "standardise" not in source:
        most = len(data.train) // 5 if y.dtype == np.int32 else _MAX_GUESSED_CLASSES
        if summary.largest < max(most, _MAX_GUESSED_CLASSES):
            why = f"The labels are whole numbers up to {summary.largest}, taken as classes."
            return "classification", summary.largest + 1, why
    return "regression", size, "The labels are taken as quantities, not as classes."


def _mask_classes(data: Data) -> set[int]:
    """The class numbers in y, if it is mask files or an array of a class for each pixel."""
    masks, x, y = data.schema.encodings["y"], data.schema.raw["x"], data.schema.raw["y"]
    if isinstance(masks, Masks):
        return set(range(len(masks.levels)) if masks.renumbered else masks.levels)
    if len(x.shape) != 3 or y.shape not in (x.shape[:2], (*x.shape[:2], 1)):
        return set()
    found: set[float] = set()
    for _, values in data.train.chunks("y"):
        found.update(np.unique(values).tolist())
        if not found <= {*range(_MAX_MASK_CLASSES), VOID}:  # such as depths, or a target image
            return set()
    return set(map(int, found)) if len(found - {VOID}) > 1 else set()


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


def _folder_section(path: Path, guesses: list[str], size: int | None) -> dict[str, Any]:
    if (path / "data.mdb").exists():
        return {"train": {"type": "lmdb", "path": path}}
    if any(path.glob("*.tar")):
        return {"train": image_source({"type": "tar", "path": path}, guesses, size)}
    if (path / "test_batch.bin").exists():
        return {
            name: {"type": "cifar10", "path": path, "split": name} for name in ("train", "test")
        }
    return folder_sources(path, guesses, size)


def is_table(path: Path, labels: Sequence[str]) -> bool:
    """Whether a file is a table: by its suffix, or because its label columns are named."""
    suffixes = (".parquet", ".csv", ".tsv", *JSON_LINES_SUFFIXES)
    return path.suffix.lower() in suffixes or bool(labels and path.is_file())


def table_reader(path: Path, encoding: str | None) -> TableSource:
    """The source for a table's file, by its suffix."""
    if path.suffix.lower() == ".parquet":
        return Parquet(path=path)
    kind = Jsonl if path.suffix.lower() in JSON_LINES_SUFFIXES else Csv
    return kind(path=path, encoding=encoding)


def _table_source(
    path: Path, labels: list[str], encoding: str | None, guesses: list[str]
) -> dict[str, Any]:
    """Infer a table source's keys: its label, ID and categorical columns, and missing values."""
    reader = table_reader(path, encoding)
    table, _ = reader.table()
    if reader.model_copy(update={"label": tuple(labels)}).text_columns(table):
        raise InputError("the rows are text, which needs a pretrained model", hint=_ADD_MODEL)
    unusable = unusable_columns(path) if isinstance(reader, Parquet) else {}
    usable = [name for name in table.cells if name not in unusable]
    if not labels:
        usual = table.find_all(LABEL_HEADINGS)
        labels = usual[:1] or (usable or list(table.cells))[-1:]
        guesses.append(f'The column "{labels[0]}" is the label; --label names another.')
    labels = list(dict.fromkeys(map(table.find, labels)))
    label = labels[0] if len(labels) == 1 else labels
    source: dict[str, Any] = {"type": reader.type_name, "path": path, "label": label}
    for name, kind in unusable.items():
        if name not in labels:
            source.setdefault("drop", []).append(name)
            guesses.append(f'The column "{name}" holds {kind}, and is dropped.')
    inputs = _pick_inputs(table, [name for name in usable if name not in labels], source, guesses)
    if not inputs and any(holds_sentences(table, name) for name in usable if name not in labels):
        raise InputError(
            "the only inputs are text, which needs a pretrained model", hint=_ADD_MODEL
        )
    if categories := [name for name in inputs if not table.holds_numbers(name)]:
        source["unseen"] = "zeros"
        guesses.append(f"Categories are in {quoted(categories)}; a new one counts as none.")
    for name in categories:
        if pair := find_near_duplicates(table.text(name)):
            source.setdefault("categorical", []).append(name)
            guesses.append(f'In "{name}", {quoted(list(pair))} are kept apart; should they be?')
    if unlabelled := np.any([table.missing_cells(name) for name in labels], axis=0).sum():
        source["unlabelled"] = "drop"
        guesses.append(f"Rows without a label are dropped: {unlabelled:,} of {len(table):,}.")
    if incomplete := [name for name in inputs if table.missing_cells(name).any()]:
        source["missing"] = "median"
        guesses.append(f"Empty cells in {quoted(incomplete)} are filled in from the training rows.")
    set_label_kind(table, labels, source)
    return source


def set_label_kind(table: Table, labels: list[str], source: dict[str, Any]) -> None:
    """Have ``source`` read a numeric label as classes, or standardise labels that are quantities."""
    label, *others = labels
    if others:
        if not all(is_yes_or_no(table, name) for name in labels):
            source["standardise"] = ["x", "y"]
    elif table.holds_numbers(label):
        distinct = np.unique(table.parse(label)[0][~table.missing_cells(label)])
        few = len(distinct) <= min(_MAX_GUESSED_CLASSES, max(len(table) // 5, 2))
        if few and (distinct == np.rint(distinct)).all():
            source.setdefault("categorical", []).append(label)
        else:
            source["standardise"] = ["x", "y"]


def holds_sentences(table: Table, name: str) -> bool:
    """Whether a column is free text: mostly different cells, with several words or a long run."""
    cells = [cell for cell in table.text(name)[:1000] if cell]
    if not cells or len(set(cells)) <= min(len(cells) // 4, _MAX_GUESSED_CLASSES):
        return False
    sample = "".join(cells[:100])  # dates and amounts have several words too
    wordy = sum(map(is_sentence, cells))
    return 2 * wordy >= len(cells) and 4 * sum(map(str.isdigit, sample)) < len(sample)


def is_sentence(cell: str) -> bool:
    """Whether a cell has several words, or a long run of a script that may have no spaces."""
    return len(cell.split()) > 2 or (len(cell) > 7 and not cell.isascii())


def _pick_inputs(
    table: Table, names: list[str], source: dict[str, Any], guesses: list[str]
) -> list[str]:
    """Return the input columns, and list the others under ``id`` or ``drop`` in ``source``."""
    inputs = []
    for name in names:
        text, numbers = table.text(name), table.holds_numbers(name)
        distinct = len(set(text))
        unique = distinct == len(table) and (ID_HEADING.fullmatch(name) or not numbers)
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


def quoted(names: list[str]) -> str:
    return ", ".join(f'"{name}"' for name in names)

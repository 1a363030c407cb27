"""The data section for a table."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.data.encodings.labels import is_yes_or_no
from singax.data.readers.tables.json_lines import JSON_LINES_SUFFIXES
from singax.data.readers.tables.parquet import unusable_columns
from singax.data.sources.tables import (
    Csv,
    Jsonl,
    Parquet,
    TableSource,
    find_near_duplicates,
    looks_like_ids,
)
from singax.data.table import Table
from singax.inference.inputs import LABEL_HEADINGS
from singax.starter.config import quoted

_ADD_MODEL = (
    "add --model sentence-transformers/all-MiniLM-L6-v2 to classify it, "
    "or --model HuggingFaceTB/SmolLM2-135M-Instruct to generate it"
)
_MAX_GUESSED_CLASSES = 20
ID_HEADING = re.compile(
    r"(?i:(.*[ _.-])?(id|n[or]\.?|#)|index|row|number|unnamed: 0|column 1)|.*[a-z](Id|ID)"
)
_DATE = re.compile(r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3(\d\d){1,2})([ T]\d.*)?")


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


def table_source(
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

"""The guesses of `singax init --model` about text: which columns hold it, and what to predict."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.data.encodings.labels import is_yes_or_no
from singax.data.readers.formats import refuse_binary_formats
from singax.data.sources.tables import Csv, Jsonl
from singax.data.table import Table, parse_number
from singax.data.text.columns import TextColumns, text_columns, usual_columns
from singax.inference.inputs import LABEL_HEADINGS
from singax.starter.config import Choices, Task, quoted, task_flag
from singax.starter.tables.column import Column
from singax.starter.tables.headings import meaning
from singax.starter.tables.label import guess_labels
from singax.starter.tables.source import is_table, table_reader

_FEW_CLASSES = 20
_WINDOW = 128
_FEWEST_BYTES = 200
_MAX_ROW = 512
_HELD_OUT = 0.1
_ENOUGH_HELD_OUT_BYTES = 30_000
_ENOUGH_HELD_OUT_ROWS = 500
_CAUSAL = "to generate text, choose a causal language model such as distilbert/distilgpt2"


@dataclass(frozen=True)
class TextModel:
    """What the choice of a text source depends on.

    Attributes:
        title: The model's name in messages.
        tokenizer: Where its tokenizer is.
        max_length: The most tokens that it is meant to read.
        causal: Whether it can predict the next token.
    """

    title: str
    tokenizer: str | Path
    max_length: int
    causal: bool

    def data_section(self, path: Path, choices: Choices, guesses: list[str]) -> dict[str, Any]:
        """Choose the sources for a table or a file of running text."""
        if is_table(path, choices.labels):
            return self._table_section(path, choices, guesses)
        if path.is_dir() or path.suffix.lower() in (".npz", ".tar"):
            hint = "give a .csv, .tsv, .parquet, .jsonl or .txt file; for images, a model of images"
            raise InputError(f"{self.title} reads text, and this is no file of text", hint=hint)
        refuse_binary_formats(path, "text")
        if not self.causal:
            hint = f"to classify, give a table and its --label; {_CAUSAL}"
            raise InputError(f"this is running text, which {self.title} cannot continue", hint=hint)
        if (size := path.stat().st_size) < _FEWEST_BYTES:
            raise InputError(f"the text has only {size} bytes, which is too little to learn from")
        length = min(_WINDOW, self.max_length, max(size // 200, 2))  # a few fit in the held-out end
        guesses.append(f"The file is running text, read in random windows of {length} tokens.")
        source = {"type": "text", "path": path, "length": length, "windows": "random"}
        return self._with_validation(source, _ENOUGH_HELD_OUT_BYTES / size, guesses)

    def supplied(self, source: dict[str, Any]) -> dict[str, Any]:
        """The keys that the ``pretrained`` entry gives to a source, and that a job need not have."""
        keys: dict[str, Any] = {"tokenizer": self.tokenizer}
        if source["type"] != "text" and self.max_length <= _MAX_ROW:
            keys["length"] = self.max_length
        return keys

    def _table_section(self, path: Path, choices: Choices, guesses: list[str]) -> dict[str, Any]:
        reader, source = table_reader(path, choices)
        labels = choices.labels
        if not isinstance(reader, Jsonl):  # so that it keeps line ends and lists in its cells
            reader = reader.model_copy(update={"tokenizer": self.tokenizer})
        table, _ = reader.table()
        if isinstance(reader, Csv) and _header_is_a_row(table):
            table, _ = reader.model_copy(update={"header": False}).table()
            source["header"] = False
            guesses.append("The first row is no header, so the columns are called 1, 2, and so on.")
        columns = self._columns(table, tuple(dict.fromkeys(map(table.find, labels))))
        _check_labels(table, columns)
        source |= _column_keys(columns)
        guesses.append(_describe(columns, guessed_label=not labels))
        _leave_out_others(table, columns, source, guesses)
        _leave_out_gaps(table, columns, source, guesses)
        if self.max_length > _MAX_ROW:
            source["length"] = _MAX_ROW
        if columns.form != "input":
            return self._with_validation(source, _ENOUGH_HELD_OUT_ROWS / len(table), guesses)
        source |= _label_keys(table, columns.labels, choices.task)
        guesses.append(
            f"{_HELD_OUT:.0%} of the rows are held out to validate, and as many to test."
        )
        return {"train": source | self.supplied(source), "validation": _HELD_OUT, "test": _HELD_OUT}

    def _with_validation(
        self, source: dict[str, Any], enough: float, guesses: list[str]
    ) -> dict[str, Any]:
        """The section of a language model, for which a little held-out text is enough."""
        share = min(_HELD_OUT, float(f"{enough:.1g}"))
        guesses.append(f"{100 * share:g}% of the text is held out as the validation set.")
        return {"train": source | self.supplied(source), "validation": share, "test": None}

    def _columns(self, table: Table, labels: tuple[str, ...]) -> TextColumns:
        """The columns of text and of labels: by their headings if these are usual, else by content."""
        labels = labels or tuple(table.find_all(LABEL_HEADINGS)[:1])
        others = table.select(name for name in table.cells if name not in labels)
        found = usual_columns(others, labels) or self._by_content(others, labels)
        if found.labels and self.causal and holds_sentences(table, found.labels[0]):
            return TextColumns("answers", (found.names[0], found.labels[0]))
        if found.labels or (self.causal and found.form != "input"):
            return found
        rest = table.select(name for name in table.cells if name not in found.names)
        if found.form in ("input", "documents") and (labels := _guess_labels(rest)):
            return text_columns(found.names, labels)
        if self.causal:
            return TextColumns("answers", found.names)
        raise InputError(
            f"there is no label for the text in {quoted(list(found.names))}, "
            f"and {self.title} cannot generate text",
            hint=f"to classify, name the --label column; {_CAUSAL}",
        )

    def _by_content(self, table: Table, labels: tuple[str, ...]) -> TextColumns:
        """The column of free text or, of several, the two longest."""
        for name, cells in table.cells.items() if not labels else ():
            if isinstance(cells[0], list) and any(isinstance(each, dict) for each in cells[0]):
                return TextColumns("chats", (name,))
        words = [n for n in table.cells if not _is_nested(table, n) and not table.holds_numbers(n)]
        if not words:
            raise InputError(f"{self.title} reads text, and no column but the label holds any")
        by_length = sorted(words, key=lambda name: -sum(map(len, table.text(name)[:1000])))
        chosen = [name for name in by_length if holds_sentences(table, name)][:2] or by_length[:1]
        return text_columns(tuple(name for name in words if name in chosen), labels)


def holds_sentences(table: Table, name: str) -> bool:
    """Whether a column is free text: mostly different cells, with several words or a long run."""
    cells = [cell for cell in table.text(name)[:1000] if cell]
    if not cells or len(set(cells)) <= min(len(cells) // 4, _FEW_CLASSES):
        return False
    sample = "".join(cells[:100])  # dates and amounts have several words too
    wordy = sum(map(is_sentence, cells))
    return 2 * wordy >= len(cells) and 4 * sum(map(str.isdigit, sample)) < len(sample)


def is_sentence(cell: str) -> bool:
    """Whether a cell has several words, or a long run of a script that may have no spaces."""
    return len(cell.split()) > 2 or (len(cell) > 7 and not cell.isascii())


def _names_rows(heading: str) -> bool:
    return meaning(heading) in ("id", "counter") or heading.lower() == "number"


def _header_is_a_row(table: Table) -> bool:
    """Whether the headings are a sentence and a label, like the cells below them."""
    has_text = any(is_sentence(name) and holds_sentences(table, name) for name in table.cells)
    return has_text and any(
        parse_number(name, ".") is not None or name in table.text(name) for name in table.cells
    )


def _is_nested(table: Table, name: str) -> bool:
    return any(isinstance(cell, list | dict) for cell in table.cells[name][:1000])


def _check_labels(table: Table, columns: TextColumns) -> None:
    for name in (name for name in columns.labels if not _is_nested(table, name)):
        values = set(table.text(name)) - {""}
        if len(values) < 2 and len(columns.labels) == 1:
            raise InputError(f'the label "{name}" never changes, so there is nothing to learn')
        if len(values) > 0.9 * len(table) and not table.holds_numbers(name):
            cause = f'the label "{name}" has {len(values):,} different texts in {len(table):,} rows'
            raise InputError(cause, hint=f"name a column of classes or numbers; {_CAUSAL}")


def _label_keys(table: Table, labels: tuple[str, ...], task: Task | None) -> dict[str, Any]:
    """The keys that have a numeric label read as classes, or standardised as a quantity."""
    label, *others = labels
    if others:
        yes_or_no = task != "regression" and all(is_yes_or_no(table, name) for name in labels)
        return {} if yes_or_no else {"standardise": ["y"]}
    if task == "multi_label":
        message = f"with --model, --task {task_flag(task)} needs a column for each label"
        raise InputError(message, hint="repeat --label for each column of yes and no")
    if task is None and (_is_nested(table, label) or not table.holds_numbers(label)):
        return {}
    if task is None and _numbers_classes(table, label):
        task = "classification"
    if guess_labels([Column(table, label)], [], task, {})[0] == "regression":
        return {"standardise": ["y"]}
    return {"categorical": [label]} if table.holds_numbers(label) else {}


def _numbers_classes(table: Table, name: str) -> bool:
    """Whether a column holds each of 0, 1, 2, ... several times, as a data set's class ids do."""
    values = table.parse(name)[0]
    distinct = np.unique(values[~np.isnan(values)])
    numbered = table.holds_numbers(name) and np.array_equal(distinct, np.arange(len(distinct)))
    return numbered and 2 * len(distinct) <= len(table)


def _guess_labels(table: Table) -> tuple[str, ...]:
    """All the columns if they are several of yes and no; else the last of classes or numbers."""
    names = [name for name in table.cells if not (_names_rows(name) or _is_nested(table, name))]
    if len(names) > 1 and all(is_yes_or_no(table, name) for name in names):
        return tuple(names)
    counts = {name: len(set(table.text(name))) for name in names}
    usable = (
        n
        for n in names
        if counts[n] > 1 and (table.holds_numbers(n) or 2 * counts[n] <= len(table))
    )
    return tuple(usable)[-1:]


def _column_keys(columns: TextColumns) -> dict[str, Any]:
    if columns.form == "answers":
        return dict(zip(("prompt", "answer"), columns.names, strict=True))
    keys = {
        "messages" if columns.form == "chats" else "text": columns.names,
        "label": columns.labels,
    }
    return {key: list(names) if names[1:] else names[0] for key, names in keys.items() if names}


def _describe(columns: TextColumns, *, guessed_label: bool) -> str:
    first, last = (f'"{columns.names[at]}"' for at in (0, -1))
    if columns.form == "chats":
        return f"The chats are in {first}, and the model learns the assistant's turns."
    if columns.form == "answers":
        return f"The model learns to answer the prompts in {first} with {last}."
    if columns.form == "documents":
        return f"The model learns to write the texts in {first}; to classify them, give --label."
    text = (
        f"The text is in {first}" if first == last else f"The texts {first} and {last} are a pair"
    )
    label = f", and the label in {quoted(list(columns.labels))}; --label names another"
    return f"{text}{label}." if guessed_label else f"{text}."


def _leave_out_others(
    table: Table, columns: TextColumns, source: dict[str, Any], guesses: list[str]
) -> None:
    """List the columns that the model does not read under ``id`` or ``drop``."""
    others = [name for name in table.cells if name not in (*columns.names, *columns.labels)]
    named = (name for name in others if _names_rows(name))
    if ids := next((name for name in named if len(set(table.text(name))) == len(table)), None):
        source["id"] = ids
        guesses.append(f'The column "{ids}" names the rows, and is no input.')
    if dropped := [name for name in others if name != ids]:
        source["drop"] = dropped
        guesses.append(f"The other columns are not used: {quoted(dropped)}.")


def _leave_out_gaps(
    table: Table, columns: TextColumns, source: dict[str, Any], guesses: list[str]
) -> None:
    """Have ``source`` drop the rows that lack a label or a text."""
    unlabelled = [table.missing_cells(name) for name in columns.labels]
    empty = [table.text(name) == "" for name in columns.names]
    if count := np.any(unlabelled + empty, axis=0).sum():
        source["missing"] = "drop"
        guesses.append(f"Rows with an empty cell are dropped: {count:,} of {len(table):,}.")

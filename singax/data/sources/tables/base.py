"""`TableSource`: the keys, the reading and the fitting that all sources of tables share."""

import logging
import unicodedata
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

import numpy as np
import pydantic

from singax.base.errors import InputError, Problem, Problems
from singax.base.notices import note
from singax.base.options import ONE_OR_LIST, Count, Name
from singax.base.position import Position
from singax.data.columns import all_rows
from singax.data.encodings.base import Classes, Encoding, natural_order
from singax.data.encodings.features import Category, Features, Quantity
from singax.data.encodings.labels import Labels, is_yes_or_no
from singax.data.kinds import Kind
from singax.data.kinds.fitting import fit_inputs, fit_labels, label_kind
from singax.data.kinds.image import ImagePath, fit_image
from singax.data.kinds.listing import kinds_by_heading, kinds_of, with_sort_keys
from singax.data.readers.tables.cells import nested_columns
from singax.data.rows import RowPosition, Rows
from singax.data.sources.base import Source
from singax.data.table import Table, counts_by_column, find_column
from singax.data.text.choice import TokenizerChoice
from singax.data.text.columns import (
    TextColumns,
    fit_text,
    text_columns,
    usual_columns,
)

log = logging.getLogger("singax")

MAX_GUESSED_CATEGORIES = 1000
_INSTEAD_WITH_COLUMNS = {
    "categorical": "list the column there as a category",
    "missing": 'gaps are always filled in, and "unlabelled: drop" drops rows without a label',
    "unseen": "new categories are always scored",
    "standardise": 'a column listed there as a number is scaled, and has the option "scale"',
} | dict.fromkeys(
    ("text", "prompt", "answer", "messages", "tokenizer", "length"),
    'list the column there as text, or leave "columns" out to use a tokenizer',
)


Names = Annotated[tuple[Name, ...], ONE_OR_LIST]


def _are_too_many(distinct: int, rows: int) -> bool:
    """Whether a column of text has too many different values to be one of categories."""
    return distinct > MAX_GUESSED_CATEGORIES or distinct > max(rows // 2, 20)


def find_near_duplicates(names: Iterable[str]) -> tuple[str, str] | None:
    """Find two names that differ only in case, Unicode form or a final dot, if there are any.

    Names of one or two letters are skipped, since short codes may well differ by case.
    """
    seen: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name).casefold().rstrip(".")
        if len(plain) > 2 and seen.setdefault(plain, name) != name:
            return seen[plain], name
    return None


def _without_gaps(rows: Rows, gaps: Mapping[str, np.ndarray]) -> Rows:
    """Drop the rows in which one of some columns has a gap, with a warning."""
    counts = {name: int(mask.sum()) for name, mask in gaps.items() if mask.any()}
    if not counts:
        return rows
    if (dropped := np.any(list(gaps.values()), axis=0)).all():
        raise InputError("every row has an empty cell, so all are dropped", rows.origin)
    cause = f"{dropped.sum():,} of {len(rows):,} rows are dropped for an empty cell"
    log.warning("%s", Problem(f"{cause}: {counts_by_column(counts)}", rows.origin))
    return rows.where(~dropped)


def _check_scalars(inputs: Table, problems: Problems) -> None:
    for name, kind in nested_columns(inputs).items():
        problems.add(
            f'column "{name}" holds {kind}, and not plain numbers or text',
            hint="store it as columns of those, or list it under `drop`",
        )


def _mixed_labels(table: Table, text: list[str]) -> InputError:
    """The error for several label columns, of which those in ``text`` do not hold numbers."""
    others = [name for name in table.cells if not is_yes_or_no(table, name)]
    cause = f'column "{text[0]}" holds yes and no, but "{others[0]}" holds other numbers'
    if classes := [name for name in others if name in text]:
        cause = f'column "{classes[0]}" holds classes, so it cannot be one of several labels'
    return InputError(cause, hint="several labels are all numbers, or all yes or no")


class TableSource(Source):
    """Base class of tabular sources: y is the label column, and x a vector of the others.

    With ``text``, ``prompt`` or ``messages``, x is the token ids of those columns instead.
    """

    shared: ClassVar[tuple[str, ...]] = (
        *("label", "id", "drop", "columns", "categorical"),
        *("missing", "unlabelled", "unseen", "standardise"),
        *("text", "prompt", "answer", "messages", "tokenizer", "length"),
    )

    recognises_text: ClassVar[bool] = False
    """Whether columns with the usual headings of text are tokenized, although no key says so."""

    label: Names = ()
    """The column to predict, or several of numbers or of yes and no. A text column holds classes."""
    id: Name | None = None
    """A column that identifies the rows. It is not an input, and is copied to the predictions."""
    drop: Names = ()
    """Columns to leave out."""
    columns: Annotated[Mapping[Name, Kind], pydantic.Field(min_length=1)] | None = None
    """The input columns, and perhaps the label, each with its kind: ``number``, ``boolean``,
    ``category``, ``date``, ``time``, ``text``, ``image`` or ``labels``, or ``{type: kind, ...}``.
    """
    categorical: Names = ()
    """Columns that are categorical although they look numeric. Text columns are detected."""
    missing: Literal["error", "drop", "mean", "median"] = "error"
    """What to do with an empty cell: raise an error, drop its row, or fill it with the column's
    mean or median (a category with all zeros).
    """
    unlabelled: Literal["error", "drop"] = "error"
    """What to do with a row that has no label. ``missing: drop`` drops it too."""
    unseen: Literal["error", "zeros"] = "error"
    """What to do with an input category that the training rows lack: an error, or all zeros."""
    standardise: tuple[Literal["x", "y"], ...] = ("x",)
    """The fields whose numeric columns are scaled to mean 0 and standard deviation 1."""
    text: Names = ()
    """A column of text to tokenize, or a pair. One without a ``label`` trains a language model."""
    prompt: Name | None = None
    """A column of prompts for a language model, which is not trained to predict them."""
    answer: Name | None = None
    """The column of the prompts' answers, which it is trained to predict."""
    messages: Name | None = None
    """A column of chats: lists of messages, each with a ``role`` and a ``content``."""
    tokenizer: TokenizerChoice = None
    """A tokenizer.json, a model's folder or name, or by default ``{type: bpe}``."""
    length: Count | None = None
    """The most tokens in a row. By default the limit of the tokenizer's model, or else 512."""

    @pydantic.field_validator(*_INSTEAD_WITH_COLUMNS)
    @classmethod
    def _not_with_columns(cls, value: object, info: pydantic.ValidationInfo) -> object:
        key = str(info.field_name)
        if info.data.get("columns") and (value or cls.model_fields[key].default):
            raise ValueError(f'it does not go with "columns": {_INSTEAD_WITH_COLUMNS[key]}')
        return value

    @pydantic.model_serializer(mode="wrap")
    def _without_replaced_keys(self, dump: pydantic.SerializerFunctionWrapHandler) -> Any:
        """Beside ``columns``, leave out the defaults that would be untrue, and refused."""
        keys = dump(self)
        return {k: keys[k] for k in keys if not (self.columns and k in _INSTEAD_WITH_COLUMNS)}

    @pydantic.model_validator(mode="after")
    def _one_kind_of_text(self) -> Self:
        if len(self.text) > 2:
            raise ValueError('"text" is one column or a pair')
        if bool(self.prompt) != bool(self.answer):
            raise ValueError('"prompt" and "answer" go together')
        if len(keys := [key for key in ("text", "prompt", "messages") if getattr(self, key)]) > 1:
            raise ValueError(f'give "{keys[0]}" or "{keys[1]}", not both')
        if self.label and (self.prompt or self.messages):
            raise ValueError(f'with "{keys[0]}" the next token is predicted, and not a "label"')
        return self

    @property
    def stated_text(self) -> TextColumns | None:
        """The columns of text that the keys name."""
        if self.prompt and self.answer:
            return TextColumns("answers", (self.prompt, self.answer))
        if self.messages:
            return TextColumns("chats", (self.messages,))
        return text_columns(self.text, self.label) if self.text else None

    @property
    def _expects_text(self) -> bool:
        return bool(self.stated_text or self.tokenizer or self.length)

    def text_columns(self, table: Table) -> TextColumns | None:
        """The columns to tokenize: those that the keys name, or else those with usual headings."""
        if self.stated_text or self.columns or not (self._expects_text or self.recognises_text):
            return self.stated_text
        taken = table.find_all([*self.drop, *self.categorical, *self.label, self.id or ""])
        found = usual_columns(table.select(n for n in table.cells if n not in taken), self.label)
        if found is None and self._expects_text:
            raise InputError(
                "it is not known which column holds the text to tokenize",
                detail=f"the columns are {', '.join(list(table.cells)[:20])}",
                hint="name it with `text`, with `prompt` and `answer`, or with `messages`",
            )
        return found

    def _trimmed(self, table: Table) -> Table:
        """A table with trimmed cells, apart from the text, in which a space changes the tokens."""
        try:
            text = self.text_columns(table)
        except InputError:  # `read` reports it, and `singax init` goes on to guess the columns.
            text = None
        return table.trimmed(keep=table.find_all(text.names if text else ()))

    @property
    @abstractmethod
    def origin(self) -> Position:
        """The table's file, or a name for it, for messages."""

    @property
    def folder(self) -> Path:
        """The folder that paths in the table's cells start from."""
        return Path.cwd()

    @property
    def typed(self) -> bool:
        """Whether typed values are read as a CSV file of them would be; see `arrow_cells`."""
        return self.columns is not None

    @abstractmethod
    def table(self) -> tuple[Table, Callable[[int], RowPosition]]:
        """Read the table. Also returns a function from a row number to its position."""

    def typed_table(self) -> tuple[Table, Callable[[int], RowPosition]]:
        """Read the table as it is read under ``columns``, even if that key is not given yet."""
        return self.table()

    def read(self) -> Rows:
        table, locate = self.table()
        if self.columns:
            return self._read_listed(table, locate)
        problems = Problems()
        with problems.gather(self.origin):
            text = self.text_columns(table)
            labels = [table.find(name) for name in (text.labels if text else self.label)]
            ids = table.find_all([self.id] if self.id else [])
            left_out = {*labels, *ids, *table.find_all(self.drop)}
            others = [name for name in table.cells if name not in left_out]
            inputs = table.select(text.among(table, others) if text else others)
        problems.check()
        rows = Rows(
            {"x": inputs} | ({"y": table.select(labels)} if labels else {}),
            self.origin,
            lambda row, _: locate(row),
            ids=(ids[0], table.column(ids[0])) if ids else None,
            keys={name: table.select([name]) for name in table.cells},
        )
        needed = labels if self.unlabelled == "drop" else []
        if self.missing == "drop":
            needed = [*inputs.cells, *labels]
        cells = table.select(needed).trimmed() if text else table.select(needed)
        return _without_gaps(rows, {name: cells.missing_cells(name) for name in needed})

    def _read_listed(self, table: Table, locate: Callable[[int], RowPosition]) -> Rows:
        """Read a table with ``columns``. The raw x is all its inputs, whichever fields they fill."""
        problems = Problems()
        with problems.gather(self.origin):
            inputs, labels = self._kinds(table)
        problems.check()
        ids = table.find_all([self.id] if self.id else [])
        rows = Rows(
            {"x": table.select(inputs)} | ({"y": table.select(labels)} if labels else {}),
            self.origin,
            lambda row, _: locate(row),
            ids=(ids[0], table.column(ids[0])) if ids else None,
            keys={name: table.select([name]) for name in table.cells},
        )
        needed = labels if self.unlabelled == "drop" else {}
        gaps = {name: kind.missing(table, name) for name, kind in needed.items()}
        return _without_gaps(with_sort_keys(rows, table, inputs | labels), gaps)

    def _kinds(self, table: Table) -> tuple[dict[str, Kind], dict[str, Kind]]:
        """The kinds of the inputs and of the labels, by the table's own headings."""
        inputs = kinds_by_heading(self.columns or {}, table.cells)
        names = [table.find(name) for name in self.label]
        labels = {n: inputs.get(n) or label_kind(table, n, len(names) > 1) for n in names}
        inputs = {name: kind for name, kind in inputs.items() if name not in labels}
        for key, left_out in (("drop", self.drop), ("id", [self.id] if self.id else [])):
            for name in filter(inputs.__contains__, table.find_all(left_out)):
                message = f'column "{name}" is under both `columns` and `{key}`'
                raise InputError(message, hint="list it under one of them")
        if not inputs:
            raise InputError(
                "no column is left as an input", hint="list the inputs under `columns`"
            )
        return inputs, labels

    def _fit_listed(self, rows: Rows) -> dict[str, Encoding]:
        inputs, labels = kinds_of(rows, "x"), kinds_of(rows, "y")
        used = [*self.drop, *([self.id] if self.id else []), *inputs, *labels]
        known = {find_column(name, rows.keys) for name in used}
        if unused := [f'"{name}"' for name in rows.keys if name not in known]:
            shown = ", ".join(unused[:20]) + (", ..." if len(unused) > 20 else "")
            cause = f"columns that are not read, since `columns` does not list them: {shown}"
            log.warning("%s", Problem(cause, rows.origin, hint="list each there or under `drop`"))
        cells = {name: kind for name, kind in inputs.items() if not isinstance(kind, ImagePath)}
        encodings = fit_inputs(cells, rows.columns["x"]) | fit_image(inputs, rows)
        return encodings | ({"y": fit_labels(labels, rows.columns["y"])} if labels else {})

    def _holds_numbers(self, table: Table, name: str) -> bool:
        return name not in table.find_all(self.categorical) and table.holds_numbers(name)

    def fit(self, rows: Rows) -> dict[str, Encoding]:
        problems = Problems()
        for name in (*self.drop, *self.categorical, *([self.id] if self.id else [])):
            with problems.gather():
                find_column(name, rows.keys)
        if self.typed and not self._expects_text:
            _check_scalars(all_rows(rows.columns["x"]), problems)
        problems.check()
        if self.columns:
            return self._fit_listed(rows)
        inputs = all_rows(rows.columns["x"])
        headings = Table(dict.fromkeys(rows.keys or inputs.cells, np.empty(0)), 0)
        if text := self.text_columns(headings):
            self._check_text_keys(text, headings)
            encodings = fit_text(inputs, text.form, self.tokenizer, self.length)
        else:
            encodings = {"x": self._fit_inputs(inputs)}
        if text.labels if text else self.label:
            encodings["y"] = self._fit_labels(all_rows(rows.columns["y"]))
        elif "y" in self.standardise:
            raise InputError("there is no y to standardise", hint="name the `label` column")
        return encodings

    def _check_text_keys(self, text: TextColumns, table: Table) -> None:
        """Refuse keys that text has no use for, and tell which columns are read."""
        if self.missing in ("mean", "median") or self.unseen == "zeros":
            key = "unseen" if self.unseen == "zeros" else "missing"
            raise InputError(f'"{key}: {getattr(self, key)}" has no meaning for text')
        if not self.stated_text:
            note(f"{Path(self.origin.file).name} is read with {text}")
        text.note_unused(table, [*self.drop, self.id or ""], Path(self.origin.file).name)

    def _fit_inputs(self, table: Table) -> Features:
        if not table.cells:
            raise InputError("no column is left as an input")
        problems = Problems()
        columns: list[Quantity | Category] = []
        for result in table.start(lambda name: self._fit_input(table, name), table.cells):
            with problems.gather():
                columns.append(result())
        problems.check()
        width = sum(column.width for column in columns)
        return Features(shape=(width,), columns=tuple(columns))

    def _fit_input(self, table: Table, name: str) -> Quantity | Category:
        if self._holds_numbers(table, name):
            return self._fit_numeric(table, name, "x")
        return self._fit_categorical(table, name)

    def _fit_labels(self, table: Table) -> Encoding:
        text = [name for name in table.cells if not self._holds_numbers(table, name)]
        several = len(table.cells) > 1 and "y" not in self.standardise
        if several and all(is_yes_or_no(table, name) for name in table.cells):
            return Labels(shape=(len(table.cells),), names=tuple(table.cells))
        if not text:
            columns = tuple(self._fit_numeric(table, name, "y") for name in table.cells)
            return Features(shape=(len(columns),) if len(columns) > 1 else (), columns=columns)
        if several:
            raise _mixed_labels(table, text)
        if "y" in self.standardise:
            raise InputError(f'column "{text[0]}" holds classes, which cannot be standardised')
        return Classes(shape=(), names=self._distinct(table, text[0]), column=text[0])

    def _fit_numeric(self, table: Table, name: str, field: str) -> Quantity:
        values, _ = table.parse(name)
        # Invalid cells are left for the encoding, which names their rows.
        values = values[np.abs(values) <= np.finfo(np.float32).max]
        if not len(values):
            raise InputError(f'column "{name}" has no values', hint="list it under `drop`")
        rule = {"mean": np.mean, "median": np.median}.get(self.missing) if field == "x" else None
        fill = float(rule(values)) if rule else None  # type: ignore[operator]
        if field not in self.standardise:
            return Quantity(name=name, fill=fill)
        std = values.std() if np.ptp(values) else 1.0
        return Quantity(name=name, mean=values.mean(), std=std, fill=fill)

    def _distinct(self, table: Table, name: str) -> tuple[str, ...]:
        values = natural_order(filter(None, table.distinct(name, trim=False)[0]))
        if name not in table.find_all(self.categorical) and (pair := find_near_duplicates(values)):
            raise InputError(
                f'column "{name}" has both "{pair[0]}" and "{pair[1]}"',
                hint="spell them alike, or list the column under `categorical` to keep them apart",
            )
        return values

    def _fit_categorical(self, table: Table, name: str) -> Category:
        cells, codes = table.distinct(name, trim=False)
        if name not in table.find_all(self.categorical) and _are_too_many(len(cells), len(table)):
            raise InputError(
                f'column "{name}" holds text such as "{max(cells[codes[:20]])}", '
                f"with {len(cells)} different values in {len(table)} rows",
                hint="write it as plain numbers, or list it under `text`, `drop`, `id` or `categorical`",
            )
        return Category(
            name=name,
            categories=self._distinct(table, name),
            missing_ok=self.missing in ("mean", "median"),
            unseen_ok=self.unseen == "zeros",
        )

"""Which columns of a table are text for a tokenizer, and fitting their encodings."""

import logging
from collections.abc import Collection, Iterator
from typing import NamedTuple

from singax.base.errors import InputError
from singax.base.notices import note
from singax.data.encodings.base import Encoding
from singax.data.table import Table
from singax.data.text.chat import parse_chats
from singax.data.text.choice import Bpe, TokenizerChoice, load_tokenizer
from singax.data.text.token_ids import Form, TokenIds, checked_texts

log = logging.getLogger("singax")

DEFAULT_LENGTH = 512

_USUAL_INPUTS = (
    *(("text",), ("sentence",), ("sentence1", "sentence2")),
    *(("text1", "text2"), ("premise", "hypothesis")),
)
_USUAL_ANSWERS = (
    *(("prompt", "answer"), ("prompt", "completion"), ("prompt", "response")),
    *(("question", "answer"), ("instruction", "response"), ("instruction", "output")),
)
USUAL_HEADINGS = ("messages", *(name for each in _USUAL_INPUTS + _USUAL_ANSWERS for name in each))


class TextColumns(NamedTuple):
    """What the rows of a table of text are, and the headings of their text and their labels."""

    form: Form
    names: tuple[str, ...]
    labels: tuple[str, ...] = ()

    def __str__(self) -> str:
        """The keys of a source that name these columns."""
        if self.form == "answers":
            return f"prompt: {self.names[0]}, answer: {self.names[1]}"
        keys = {"messages" if self.form == "chats" else "text": self.names, "label": self.labels}
        return ", ".join(
            f"{key}: {names[0] if len(names) == 1 else '[' + ', '.join(names) + ']'}"
            for key, names in keys.items()
            if names
        )

    def among(self, table: Table, inputs: Collection[str]) -> list[str]:
        """The table's spellings of the text columns, which must be among its ``inputs``."""
        names = [table.find(name) for name in self.names]
        for name in names:
            if name not in inputs or names.count(name) > 1:
                raise InputError(f'the text column "{name}" is named twice')
        return names

    def note_unused(self, table: Table, known: Collection[str], file: str) -> None:
        """Tell of the columns that the net does not get, other than those ``known`` to be so."""
        used = table.find_all([*self.names, *self.labels, *known])
        if unused := [f'"{name}"' for name in table.cells if name not in used]:
            shown = ", ".join(unused if len(unused) <= 8 else [*unused[:8], "..."])
            note(f"the net reads only the text of {file}, and not {shown}")


def usual_columns(table: Table, labels: tuple[str, ...]) -> TextColumns | None:
    """Find text columns by their usual headings. With ``labels``, only a classifier's are taken."""

    def first(choices: Collection[tuple[str, ...]]) -> tuple[str, ...]:
        found = (tuple(table.find_all(n)) for n in choices if len(table.find_all(n)) == len(n))
        return next(found, ())

    if not labels and (names := first([("messages",)])):
        return TextColumns("chats", names)
    if not labels and (names := first(_USUAL_ANSWERS)):
        return TextColumns("answers", names)
    labels, names = labels or first([("label",)]), first(_USUAL_INPUTS)
    return text_columns(names, labels) if names else None


def text_columns(names: tuple[str, ...], labels: tuple[str, ...]) -> TextColumns:
    """The columns of ``text``. One without a label holds documents for a language model."""
    return TextColumns("input" if labels or len(names) == 2 else "documents", names, labels)


def fit_text(
    table: Table, form: Form, choice: TokenizerChoice, length: int | None
) -> dict[str, Encoding]:
    """The encodings of the fields that a table's text gives: x, and token types or next tokens."""
    choice, pairs = choice or Bpe(), form == "input" and len(table.cells) == 2
    for name in table.cells if form == "input" else ():
        empty = sum(not text.strip() for text in checked_texts(name, table.cells[name]))
        if empty == len(table):
            raise InputError(f'column "{name}" has no text')
        if empty:
            message = '%s of %s training rows have no text in "%s"; `missing: drop` drops them'
            log.warning(message, f"{empty:,}", f"{len(table):,}", name)
    if isinstance(choice, Bpe):
        tokenizer = choice.train(list(_texts(table, form)), chat=form == "chats", pairs=pairs)
    else:
        tokenizer = load_tokenizer(choice)
    shape = (length or tokenizer.max_length or DEFAULT_LENGTH,)
    x = TokenIds(shape=shape, tokenizer=tokenizer, form=form, columns=tuple(table.cells))
    if form != "input":
        return {"x": x, "y": x.with_part("next")}
    return {"x": x, "token_type_ids": x.with_part("types")} if pairs else {"x": x}


def _texts(table: Table, form: Form) -> Iterator[str]:
    for name, cells in table.cells.items():
        if form != "chats":
            yield from checked_texts(name, cells)
            continue
        for chat in parse_chats(list(cells)):
            yield from (f"{each['role']}\n{each.get('content', '')}" for each in chat)

"""Reading strings as the input of a model that has a tokenizer."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError, Problem, suggest
from singax.base.notices import note
from singax.base.position import Position
from singax.base.text_files import Encodings, read_text
from singax.data.columns import all_rows
from singax.data.rows import Rows, file_position
from singax.data.sources.text import Text
from singax.data.table import Table, is_text
from singax.data.text.columns import usual_columns
from singax.data.text.sequences import Ragged
from singax.data.text.token_ids import TokenIds

log = logging.getLogger("singax")


def as_texts(given: Any, tokens: TokenIds) -> Table | None:
    """A list of strings, of pairs or of chats as a table. None for anything else, such as ids."""
    if hasattr(given, "__array__"):
        array = np.asarray(given)
        given = array.tolist() if is_text(array) else None
    if not isinstance(given, list | tuple) or not given:
        return None
    first = given[0][0] if isinstance(given[0], list | tuple) and given[0] else given[0]
    if not isinstance(first, str | bytes | dict):
        return None
    if tokens.form == "chats":
        rows = [(_as_chat(row),) for row in given]
    elif isinstance(first, dict):
        hint = "give a list of strings or of pairs, or a dictionary of columns"
        raise InputError("this model reads texts, and not chats or records", hint=hint)
    else:
        rows = [tuple(row) if isinstance(row, list | tuple) else (row,) for row in given]
    if odd := [at for at, row in enumerate(rows) if len(row) != len(rows[0])]:
        counts = f"{len(rows[odd[0]])} texts, and row 0 has {len(rows[0])}"
        raise InputError(f"row {odd[0]} has {counts}", Position("<input>"))
    names = ["text", *(f"text {number + 1}" for number in range(1, len(rows[0])))]
    columns = zip(names, zip(*rows, strict=True), strict=True)
    return Table(
        {name: np.fromiter(cells, object, len(rows)) for name, cells in columns}, len(rows)
    )


def _as_chat(row: Any) -> Any:
    """A string stands for the user's first message."""
    return [{"role": "user", "content": row}] if isinstance(row, str) else row


def as_cells(name: str, column: Any) -> np.ndarray:
    """A column as an array, in which strings keep their own lengths and chats stay lists."""
    if hasattr(column, "__array__") and np.ndim(column) == 1:
        return np.asarray(column)
    if not isinstance(column, list | tuple | range):
        raise InputError(f'"{name}" is not a list with a value for each row', Position("<input>"))
    return np.fromiter(column, object, len(column))


def text_columns(table: Table, tokens: TokenIds, origin: Position) -> Table:
    """The columns to tokenize: those of the training data, or those with the usual headings.

    A table of one column may call it anything.
    """
    found = table.find_all(tokens.columns)
    prompt_alone = tokens.form == "answers" and found == table.find_all(tokens.columns[:1])
    if found and (prompt_alone or len(found) == len(tokens.columns)):
        return table.select(found)
    usual = usual_columns(table, ("label",) if tokens.form in ("input", "documents") else ())
    names: Sequence[str] = usual.names if usual else tuple(table.cells)
    if tokens.columns:
        count = 1 if tokens.form == "answers" and len(names) == 1 else len(tokens.columns)
        fits = len(names) == count and (usual is not None or count == 1)
    else:
        fits = len(names) in (1, 2) if usual or tokens.form == "input" else len(names) == 1
    if not fits:
        lacking = next((name for name in tokens.columns if not table.find_all([name])), "text")
        raise InputError(
            f'there is no column "{lacking}"', origin, hint=suggest(lacking, table.cells)
        )
    if tokens.columns or not usual:
        what = (
            "column {} is read as the text" if len(names) == 1 else "columns {} are read as a pair"
        )
        note(str(Problem("the " + what.format(" and ".join(f'"{n[:40]}"' for n in names)), origin)))
    return table.select(names)


def read_lines(path: Path, tokens: TokenIds, main: str, encoding: Encodings | None) -> Rows:
    """Read a text file with one text on each line. A tab parts the two of a pair."""
    origin = file_position(path)
    lines = re.split(r"\r\n?|\n", read_text(path, encoding).rstrip("\r\n"))
    numbers = [number for number, line in enumerate(lines, 1) if line.strip()]
    if not numbers:
        raise InputError("there are no rows", origin)
    if skipped := numbers[-1] - len(numbers):
        log.warning("%s", Problem(f"empty lines skipped: {skipped:,}", origin))
    rows: list[Any] = [lines[number - 1] for number in numbers]
    if tokens.form == "input" and len(tokens.columns) == 2:
        rows = [row.split("\t") for row in rows]
        for number, row in zip(numbers, rows, strict=True):
            if len(row) != 2:
                at = Position(origin.file, number, lines[number - 1])
                raise InputError("the model reads pairs, so a line needs one tab in it", at)
    texts = as_texts(rows, tokens)
    assert texts is not None
    return Rows(
        {main: texts},
        origin,
        lambda row, _: (Position(origin.file, numbers[row]), f"row {numbers[row]}"),
    )


def read_running_text(path: Path, tokens: TokenIds, encoding: Encodings | None) -> Rows:
    """Read a text file in windows to evaluate on. If rows may be padded, the last may be short."""
    pieces = Text(path=path, encoding=encoding).pieces()
    if not tokens.padded:
        return pieces
    ids = tokens.tokenizer.encode_pieces(all_rows(pieces.columns["x"]))
    if len(ids) < 2:
        raise InputError("there is no token to predict", pieces.origin)
    (length,) = tokens.shape
    offsets = np.append(np.arange(0, len(ids) - 1, length), len(ids) - 1)
    columns = {"x": Ragged(ids[:-1], offsets, length), "y": Ragged(ids[1:], offsets, length)}
    return replace(pieces, columns=columns)

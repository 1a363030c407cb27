"""Reading JSON Lines files as tables."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import MAX_PROBLEMS_SHOWN, InputError, Problems
from singax.base.position import Position
from singax.base.text_files import Encodings, read_text
from singax.data.readers.formats import refuse_binary_formats
from singax.data.rows import RowPosition, file_position
from singax.data.table import Table

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MAX_KEYS = 10_000
_HINT = 'each line is one object, such as {"text": "a good film", "label": "positive"}'


def read_json_lines(
    path: Path, encoding: Encodings | None = None
) -> tuple[Table, Callable[[int], RowPosition]]:
    """Read a file with a JSON object on each line, whose keys are the columns.

    Numbers and booleans become text, as in a CSV file. Lists and objects are kept, and a key that
    is null or left out is None.

    Returns:
        The table, and a function from a row number to that row's position in the file.
    """
    refuse_binary_formats(path, "JSON Lines")
    origin, problems = file_position(path), Problems()
    records, lines = [], []
    # Not `splitlines`, since a JSON string may hold U+2028 as it is.
    for number, line in enumerate(re.split(r"\r\n?|\n", read_text(path, encoding)), 1):
        if line := line.lstrip("\N{BYTE ORDER MARK}").rstrip():
            with problems.gather(Position(origin.file, number, line[:200])):
                records.append(_record(line))
                lines.append(number)
        if len(problems.found) > (MAX_PROBLEMS_SHOWN if records else 0):
            break
    problems.check()
    names = dict.fromkeys(key for record in records for key in record)
    if not names or len(names) > _MAX_KEYS:
        cause = f"the rows have over {_MAX_KEYS:,} different keys" if names else "there are no rows"
        raise InputError(cause, origin)
    cells = {
        name: np.fromiter((_cell(record.get(name)) for record in records), object, len(records))
        for name in names
    }
    table = Table(cells, len(records))
    return table, lambda row: (Position(origin.file, lines[row]), f"row {lines[row]}")


def _record(line: str) -> dict[str, Any]:
    try:
        record = json.loads(line, object_pairs_hook=_object, strict=False)
    except json.JSONDecodeError as error:
        if line.strip() in ("[", "{") or line.startswith("[{"):
            raise InputError("this is one JSON document, and not JSON Lines", hint=_HINT) from None
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise InputError(f"this line is not JSON: {cause}", hint=_HINT) from None
    except InputError:
        raise
    except (RecursionError, ValueError):
        raise InputError("this line is nested too deeply, or has too long a number") from None
    if not isinstance(record, dict):
        raise InputError("this line is not a JSON object", hint=_HINT)
    return record


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise InputError(f'the key "{key}" is given twice')
        found[key] = value
    return found


def _cell(value: Any) -> Any:
    return json.dumps(value) if isinstance(value, int | float) else value

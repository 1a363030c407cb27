"""What all kinds of column share about cells: which are missing, and how bad ones are refused."""

import re
from collections.abc import Iterable

import numpy as np

from singax.data.columns import refuse_rows
from singax.data.encodings.substitutions import Substitutions
from singax.data.kinds.base import Unreadable

MISSING_WORDS = frozenset(
    {"", "na", "n/a", "#n/a", "#n/a n/a", "#na", "<na>", "nan", "-nan", "nat", "none", "null"}
    | {"1.#ind", "-1.#ind", "1.#qnan", "-1.#qnan"}
)
"""The cells that pandas reads as missing. They are here too, so that a file and its frame agree."""
MISSING_MARKS = MISSING_WORDS | {"?", "-", "--", "\N{EN DASH}", "\N{EM DASH}"}
"""The missing cells of a column that cannot hold such marks as values, as one of numbers."""


def is_missing(values: Iterable[str], *, marks: bool = False) -> np.ndarray:
    """A mask of the missing cells. With ``marks``, ``?`` and ``-`` are missing too."""
    words = MISSING_MARKS if marks else MISSING_WORDS
    return np.array([value.lower() in words for value in values], bool)


def class_name(cell: str) -> str:
    """A label's cell as the name of its class. A CSV file's ``1.0`` is ``1``, as a typed float is."""
    return cell.removesuffix(".0") if re.fullmatch(r"-?[0-9]+\.0", cell) else cell


def refuse_values(
    values: np.ndarray, codes: np.ndarray, bad: np.ndarray, message: str, hint: str | None = None
) -> None:
    """Raise `InvalidRows` for the rows of those distinct ``values`` where ``bad`` is true."""
    if bad.any():
        refuse_rows(values[codes], bad[codes], message, hint)


def stray_words(
    name: str,
    cells: np.ndarray,
    codes: np.ndarray,
    wrong: np.ndarray,
    replaced: Substitutions,
    unreadable: Unreadable,
    *,
    expected: str,
    hint: str,
) -> None:
    """Refuse or count the rows whose distinct cell is ``wrong``, as ``unreadable`` says."""
    if unreadable == "error":
        message = f'"{{}}" is not {expected}, in column "{name}"'
        hint += "; `unreadable: missing` on the column reads such cells as gaps"
        refuse_values(cells, codes, wrong, message, hint)
    elif wrong.any():
        replaced.add("unreadable", name, wrong[codes], cells[codes])

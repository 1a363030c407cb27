"""A dataset: rows behind their encodings, to be taken in any order."""

import hashlib
import math
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property

import numpy as np

from singax.base.errors import MAX_PROBLEMS_SHOWN, InputError, Problems
from singax.data.columns import digest, refuse, spans
from singax.data.encodings.base import Encoding
from singax.data.rows import Place, Rows

_CHUNK_BYTES = 2 << 20


class Dataset:
    """Random access to encoded rows. A row that cannot be encoded is an error that names it."""

    def __init__(self, rows: Rows, encodings: Mapping[str, Encoding]) -> None:
        self.rows = rows
        self.encodings = encodings
        self._readers = {}
        problems = Problems()
        for name, encoding in encodings.items():
            with problems.gather(), rows.blaming(name):
                if name not in rows.columns:
                    detail = f"its fields are {', '.join(rows.columns)}"
                    raise InputError(f'there is no field "{name}"', detail=detail)
                self._readers[name] = encoding.bind(name, rows.columns[name])
        problems.check()

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: np.ndarray, names: Collection[str] | None = None) -> dict[str, np.ndarray]:
        """The fields ``names``, or all, of the rows with these numbers."""
        rows = np.asarray(rows)
        return {name: self._take(rows, name) for name in self.encodings if _wanted(name, names)}

    def _take(self, rows: np.ndarray, name: str) -> np.ndarray:
        with self.rows.blaming(name, rows):
            return self._readers[name](rows)

    def position(self, row: int) -> Place:
        return self.rows.place(row, next(iter(self.encodings)))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the content, which does not depend on where it lies."""
        hashed = hashlib.sha256()
        for name in sorted(self.encodings):
            hashed.update(name.encode() + digest(self.rows.columns[name]))
        return hashed.hexdigest()[:32]

    def chunk_rows(self, names: Collection[str] | None = None) -> int:
        """How many rows to take at once: enough to hide the cost of a call, yet within a cache."""
        size = sum(math.prod(e.shape) for n, e in self.encodings.items() if _wanted(n, names))
        return min(max(_CHUNK_BYTES // max(4 * size, 1), 16), 16384)

    def chunks(self, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """One pass over a field, as row numbers and their values."""
        for rows in spans(len(self), self.chunk_rows([name])):
            yield rows, self._take(rows, name)

    def verify(self) -> None:
        """Read every row once, and refuse the flawed ones together."""
        problems = Problems()
        for name in self.encodings:
            for rows in spans(len(self), self.chunk_rows([name])):
                with problems.gather():
                    self._take(rows, name)
                if len(problems.found) > MAX_PROBLEMS_SHOWN:
                    break
        problems.check()


def _wanted(name: str, names: Collection[str] | None) -> bool:
    return names is None or name in names


def check_labels(dataset: Dataset, field: str, classes: int, *, ignore: int | None = None) -> None:
    """Refuse any label or token in ``field`` that is not one of ``range(classes)`` or ignored."""
    names = dataset.encodings[field].field.classes
    if names is not None and len(names) > classes:
        raise InputError(
            f"{field} has {len(names)} different values, but the net has {classes} classes",
            dataset.rows.origin,
            detail="they are " + ", ".join(map(repr, names[:12])) + ", ..." * (len(names) > 12),
            hint=f"give the net {len(names)}",
        )
    message = f"{field} is {{}}, but the net has {classes} classes, numbered 0 to {classes - 1}"
    hint = "correct the row, or give the net as many classes as the largest number plus one"
    for rows, labels in dataset.chunks(field):
        bad = (labels < 0) | (labels >= classes) | (labels != np.rint(labels))
        if ignore is not None:
            bad &= labels != ignore
        if bad.any():
            with dataset.rows.blaming(field, rows):
                refuse(np.char.mod("%.9g", labels), bad, message, hint)

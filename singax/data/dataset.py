"""`Dataset`: random access to the encoded rows of one split."""

import hashlib
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property

import numpy as np

from singax.base.errors import InputError, Problems
from singax.data.columns import (
    Column,
    ScaledPixels,
    Subset,
    all_rows,
    are_enough,
    digest,
    in_memory,
    index_chunks,
    refuse_rows,
    whole_column,
)
from singax.data.encodings.base import PADDING, Encoding, TextEncoding
from singax.data.encodings.pixels import Pixels
from singax.data.encodings.substitutions import Substitutions
from singax.data.kinds.fields import TableField, encode_table, table_fields
from singax.data.kinds.image import with_image_files
from singax.data.rows import RowPosition, Rows
from singax.data.text.sequences import Ragged
from singax.data.text.token_ids import TokenIds, tokenize_rows

_CHUNK_BYTES = 2 << 20


class Dataset:
    """One split of the data, with random access to its rows as NumPy arrays.

    Rows are encoded when they are taken. One that cannot be encoded raises an `InputError` with its
    file and line.

    Args:
        rows: The raw rows, as a source read them.
        encodings: How each field's raw values become numbers.

    Attributes:
        substitutions: The counts of the values that were filled in or unknown. Those of a streamed
            field are added by `verify`.
    """

    def __init__(self, rows: Rows, encodings: Mapping[str, Encoding]) -> None:
        self.substitutions = Substitutions()
        rows = with_image_files(rows, encodings, self.substitutions)
        self.rows = rows = tokenize_rows(rows, encodings)
        self.encodings = encodings
        self._readers: dict[str, Callable[[np.ndarray], np.ndarray]] = {}
        problems = Problems()
        if listed := table_fields(encodings):
            with problems.gather():
                self._bind_table(listed)
        for name, encoding in encodings.items():
            if name in listed:
                continue
            with problems.gather(), rows.locating_errors(name):
                if name not in rows.columns:
                    detail = f"its fields are {', '.join(rows.columns)}"
                    raise InputError(f'there is no field "{name}"', detail=detail)
                self._readers[name] = self._bind(name, encoding, rows.columns[name])
        problems.check()

    def _bind_table(self, fields: Mapping[str, TableField]) -> None:
        """Encode the fields that a table's ``columns`` fill. They share one raw column."""
        columns = self.rows.columns
        name = next((name for name in ("x", *fields) if name in columns), next(iter(columns)))
        self.rows = replace(self.rows, columns={**columns, **dict.fromkeys(fields, columns[name])})
        with self.rows.locating_errors(name):
            self._readers |= encode_table(fields, all_rows(columns[name]), self.substitutions)

    def _bind(
        self, name: str, encoding: Encoding, column: Column
    ) -> Callable[[np.ndarray], np.ndarray]:
        if isinstance(encoding, TextEncoding) and in_memory(column):
            return encoding.encode_all(name, all_rows(column), self._counts_for(name))
        return encoding.bind(name, column)

    def _counts_for(self, name: str) -> Substitutions:
        """Where to count a field's substitutions. A text's y and a pair's x2 repeat those of x."""
        repeats_x = name != "x" and self.encodings[name] == self.encodings.get("x")
        return Substitutions() if repeats_x else self.substitutions

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: np.ndarray, names: Collection[str] | None = None) -> dict[str, np.ndarray]:
        """Read and encode the rows with these numbers: the fields ``names``, or by default all."""
        rows = np.asarray(rows)
        return {name: self._take(rows, name) for name in self.encodings if _wanted(name, names)}

    def _take(self, rows: np.ndarray, name: str) -> np.ndarray:
        with self.rows.locating_errors(name, rows):
            return self._readers[name](rows)

    @cached_property
    def padded(self) -> tuple[str, ...]:
        """The names of the padded fields."""
        return tuple(name for name, encoding in self.encodings.items() if encoding.field.padded)

    @cached_property
    def lengths(self) -> np.ndarray:
        """Each row's length, past which all its padded fields hold only padding."""
        lengths = np.zeros(len(self), np.int32)
        for name in self.padded:
            lengths = np.maximum(lengths, _lengths(self.rows.columns[name], self.chunks(name)))
        return lengths

    @property
    def width(self) -> int:
        """The length of the padded fields: as an array gave them, or that of the longest text."""
        column = self.rows.columns[self.padded[0]]
        return column.shape[1] if isinstance(column, np.ndarray) else int(self.lengths.max())

    def position(self, row: int) -> RowPosition:
        """The file and line that a row came from, and a description such as ``"row 12"``."""
        return self.rows.position(row, next(iter(self.encodings)))

    @cached_property
    def fingerprint(self) -> str:
        """A hash of the dataset's content, which stays the same if its files are moved."""
        hashed = hashlib.sha256()
        repeats = list(table_fields(self.encodings))[1:]  # They have one raw column.
        for name in sorted(self.encodings.keys() - repeats):
            hashed.update(name.encode() + digest(self.rows.columns[name]))
        return hashed.hexdigest()[:32]

    def chunk_rows(self, names: Collection[str] | None = None) -> int:
        """The number of rows to read at a time: about 2 MiB of the fields ``names``.

        That is enough to hide the cost of a call, and still fits in a CPU cache.
        """
        size = sum(math.prod(e.shape) for n, e in self.encodings.items() if _wanted(n, names))
        return min(max(_CHUNK_BYTES // max(4 * size, 1), 16), 16384)

    def chunks(self, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Iterate once over a field, yielding chunks of row numbers with their values.

        Tokenized text is padded only to the longest row of each chunk.
        """
        text, places = _tokenized(self.rows.columns[name]) or (None, np.empty(0))
        for rows in index_chunks(len(self), self.chunk_rows([name])):
            if text:
                yield rows, text.cut_to(places[rows])[places[rows]]
            else:
                yield rows, self._take(rows, name)

    def verify(self) -> None:
        """Check that every row can be encoded, and report the invalid ones in one `InputError`."""
        problems = Problems()
        for name, encoding in self.encodings.items():
            column = self.rows.columns[name]
            if _tokenized(column) or (isinstance(encoding, TextEncoding) and in_memory(column)):
                continue  # It was encoded when the dataset was made.
            # Such pixels all lie in [0, 1]. Only their shape can be wrong, and one row shows that.
            safe = isinstance(encoding, Pixels) and _is_loaded_pixels(column)
            for rows in index_chunks(1 if safe else len(self), self.chunk_rows([name])):
                with problems.gather(), self.rows.locating_errors(name, rows):
                    if isinstance(encoding, TextEncoding):
                        encoding.encode_all(name, column[rows], self._counts_for(name))
                    else:
                        self._readers[name](rows)
                if are_enough(len(problems.found)):
                    break
        problems.check()


class SlidingWindows(Dataset):
    """Every window of a dataset of running text: row ``i`` starts at token ``i``."""

    def __init__(self, text: Dataset) -> None:
        self.rows, self.encodings, self._text = text.rows, text.encodings, text
        (self.length,) = next(iter(text.encodings.values())).shape

    def __len__(self) -> int:
        return (len(self._text) - 1) * self.length + 1

    def _take(self, rows: np.ndarray, name: str) -> np.ndarray:
        first, offsets = np.divmod(rows, self.length)
        pairs = np.stack([first, np.minimum(first + 1, len(self._text) - 1)], 1)
        tokens = self._text._take(pairs.ravel(), name).reshape(len(rows), 2 * self.length)
        return np.take_along_axis(tokens, offsets[:, None] + np.arange(self.length), 1)

    def position(self, row: int) -> RowPosition:
        return self._text.position(row // self.length)


def _tokenized(column: Column) -> tuple[Ragged, np.ndarray] | None:
    """If a column is tokenized text or some of its rows: that text, and the rows' numbers in it."""
    if isinstance(column, Subset) and (found := _tokenized(column.column)):
        return found[0], found[1][column.rows]
    return (column, np.arange(len(column))) if isinstance(column, Ragged) else None


def _lengths(column: Column, chunks: Iterable[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Each row's length without the padding at its end. Text knows it without being read."""
    if found := _tokenized(column):
        return np.diff(found[0].offsets)[found[1]]
    reals = (values != PADDING for _, values in chunks)
    return np.concatenate([(real * np.arange(1, real.shape[1] + 1)).max(1) for real in reals])


def _is_loaded_pixels(column: Column) -> bool:
    """Whether a column is integer pixels in memory, scaled to [0, 1], or some rows of those."""
    column = whole_column(column)
    return isinstance(column, ScaledPixels) and isinstance(column.column, np.ndarray)


def _wanted(name: str, names: Collection[str] | None) -> bool:
    return names is None or name in names


def check_labels(dataset: Dataset, field: str, classes: int, *, ignore: int | None = None) -> None:
    """Raise `InputError` if a label or token in ``field`` is not in ``range(classes)``.

    The value ``ignore`` is allowed too.
    """
    if isinstance(table := dataset.encodings[field], TableField) and table.size:
        return _check_embedding(table, classes, ignore)
    names = dataset.encodings[field].field.classes
    if names is not None and len(names) > classes:
        shown = ", ".join(map(repr, names[:12]))
        if len(names) > 12:
            shown += ", ..."
        raise InputError(
            f"{field} has {len(names)} different values, but the net has {classes} classes",
            dataset.rows.origin,
            detail=f"they are {shown}",
            hint=f"give the net {len(names)}",
        )
    message = f"{field} is {{}}, but the net has {classes} classes, numbered 0 to {classes - 1}"
    hint = "correct the row, or give the net as many classes as the largest number plus one"
    if getattr(dataset.encodings[field], "part", None) in ("ids", "types"):
        message = f"{field} holds {{}}, but the net reads only 0 to {classes - 1}"
        hint = "use the tokenizer that the net was made for"
    for rows, labels in dataset.chunks(field):
        bad = (labels < 0) | (labels >= classes) | (labels != np.rint(labels))
        if ignore is not None:
            bad &= labels != ignore
        if bad.any():
            _check_vocabulary(dataset, field, classes)
            with dataset.rows.locating_errors(field, rows):
                refuse_rows(np.char.mod("%.9g", labels), bad, message, hint)


def _check_embedding(field: TableField, classes: int, ignore: int | None) -> None:
    """Check the layer that reads a table's indices. New rows may have any that are in range."""
    if classes < field.size:
        message = f"{field.part} has {field.size:,} indices, but its layer takes {classes:,}"
        raise InputError(message, hint=f"give the layer $data.{field.part}")
    if field.part == "words" and ignore != PADDING:
        message = f"words is padded with {PADDING}, which its layer does not skip"
        raise InputError(message, hint=f"read it with an embed layer that has `padding: {PADDING}`")


def _check_vocabulary(dataset: Dataset, field: str, classes: int) -> None:
    """Blame the net, and not the rows, if it has fewer tokens than the tokenizer."""
    tokens = dataset.encodings[field]
    if isinstance(tokens, TokenIds) and tokens.part in ("ids", "next") and classes < tokens.size:
        message = (
            f"the tokenizer of {field} has {tokens.size:,} tokens, but the net has {classes:,}"
        )
        raise InputError(message, dataset.rows.origin, hint="give the net $data.vocab")

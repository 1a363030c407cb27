"""The storage of a table's columns, which keeps what was parsed for all the views of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import numpy as np

from singax.data.columns import digest
from singax.data.table.spelling import MISSING_TEXT, Decimal, trim_cell

Arrays = TypeVar("Arrays", bound=tuple[np.ndarray, ...])
OnStrings = Callable[[np.ndarray], tuple[np.ndarray, ...]]
"""A function of some strings, whose arrays have an entry for each that depends on it alone."""

_SAMPLED_CELLS = 4096
_SMALL_SHARE = 0.05
"""Less than this share of a column's rows is looked at apart from the rest."""


def is_text(values: np.ndarray) -> bool:
    """Whether an array holds strings, bytes or Python objects, and not numbers."""
    return values.dtype.kind in "OSUT"


def as_text(values: np.ndarray) -> np.ndarray:
    """Convert to an object array of strings. Both 3 and 3.0 become "3", and None becomes ""."""
    if values.dtype.kind == "f":
        cells = [str(value).removesuffix(".0") for value in values.flat]
    elif values.dtype.kind == "S":
        cells = [value.decode(errors="replace") for value in values.flat]
    elif values.dtype.kind == "O" and set(map(type, values.flat)) == {str}:
        return values
    else:
        cells = ["" if value is None else str(value) for value in values.flat]
    return np.array(cells, object).reshape(values.shape)


class Coded(NamedTuple):
    """Strings, as the different ones and an int32 index into them for each row."""

    values: np.ndarray
    codes: np.ndarray

    @classmethod
    def of(cls, texts: list[str]) -> "Coded":
        index = {text: code for code, text in enumerate(dict.fromkeys(texts))}
        codes = np.fromiter(map(index.__getitem__, texts), np.int32, len(texts))
        return cls(np.array(list(index), object), codes)

    def respelled(self, values: list[str]) -> "Coded":
        """The same rows with other ``values``, of which those that are equal merge."""
        merged = Coded.of(values)
        return Coded(merged.values, merged.codes[self.codes])

    def take(self, rows: np.ndarray) -> "Coded":
        """Some of the rows, without the values that only the others have."""
        codes, used = self.codes.take(rows), np.zeros(len(self.values), bool)
        used[codes] = True
        if used.all():
            return Coded(self.values, codes)
        return Coded(self.values[used], (np.cumsum(used, dtype=np.int32) - 1)[codes])


class StoredColumn(ABC):
    """All the cells of one column. Results are computed once, and are read-only."""

    def __init__(self, cells: Any) -> None:
        self.cells = cells
        self._numbers: dict[Decimal, tuple[np.ndarray, np.ndarray]] = {}
        self._distinct: dict[bool, Coded] = {}
        self._results: dict[OnStrings, tuple[np.ndarray, ...]] = {}
        self._digest: bytes | None = None

    def numbers(self, decimal: Decimal) -> tuple[np.ndarray, np.ndarray]:
        """See `Table.parse`."""
        if decimal not in self._numbers:
            self._numbers[decimal] = _read_only(self._parse(decimal))
        return self._numbers[decimal]

    def distinct(self, rows: np.ndarray | None = None, trim: bool = True) -> Coded:
        """See `Table.distinct`."""
        if trim not in self._distinct:
            if rows is not None and len(rows) < _SMALL_SHARE * len(self.cells):
                return self.take(rows).distinct(trim=trim)
            self._distinct |= self._find_distinct(trim)
        return self._distinct[trim] if rows is None else self._distinct[trim].take(rows)

    def map_distinct(
        self, function: OnStrings, rows: np.ndarray | None
    ) -> tuple[Coded, tuple[np.ndarray, ...]]:
        """See `Table.map_distinct`."""
        if rows is not None and len(rows) < _SMALL_SHARE * len(self.cells):
            few = self.take(rows).distinct()
            return few, function(few.values)
        values, codes = self.distinct()
        if function not in self._results:
            self._results[function] = _read_only(function(values))
        used = Coded(np.arange(len(values)), codes)
        used = used if rows is None else used.take(rows)
        results = tuple(array[used.values] for array in self._results[function])
        return Coded(values[used.values], used.codes), results

    def digest(self) -> bytes:
        """The hash of the cells, in the form of stored runs' fingerprints."""
        self._digest = self._digest or self._hash()
        return self._digest

    def iso_times(self) -> tuple[np.ndarray, np.ndarray] | None:
        """See `Table.iso_times`."""
        return None

    def _find_distinct(self, trim: bool) -> dict[bool, Coded]:
        """The results of `distinct` for this value of ``trim``, and for the other if it is free."""
        return {trim: _with_gaps(self.written(), trim)}

    @property
    @abstractmethod
    def is_text(self) -> bool:
        """Whether the cells are strings or other objects, and not numbers."""

    @abstractmethod
    def take(self, rows: np.ndarray) -> "StoredColumn":
        """A column of some of the rows."""

    @abstractmethod
    def trimmed(self) -> "StoredColumn":
        """A column with `trim_cell` applied to the strings."""

    @abstractmethod
    def array(self) -> np.ndarray:
        """The cells in NumPy, with strings as objects."""

    @abstractmethod
    def written(self) -> Coded:
        """The cells as `as_text` writes them."""

    @abstractmethod
    def _parse(self, decimal: Decimal) -> tuple[np.ndarray, np.ndarray]: ...

    @abstractmethod
    def _hash(self) -> bytes: ...


def _with_gaps(written: Coded, trim: bool) -> Coded:
    cells = map(trim_cell, written.values) if trim else written.values
    found = written.respelled(["" if cell.lower() in MISSING_TEXT else cell for cell in cells])
    return _read_only(found)


def _read_only(arrays: Arrays) -> Arrays:
    for array in arrays:
        array.flags.writeable = False
    return arrays


class NumpyColumn(StoredColumn):
    """A NumPy array of numbers, strings or other objects."""

    cells: np.ndarray

    @property
    def is_text(self) -> bool:
        return is_text(self.cells)

    def take(self, rows: np.ndarray) -> StoredColumn:
        return NumpyColumn(self.cells[rows])

    def trimmed(self) -> StoredColumn:
        if not self.is_text:
            return self
        found = (trim_cell(cell) if isinstance(cell, str) else cell for cell in self.cells)
        return NumpyColumn(np.fromiter(found, object, len(self.cells)))

    def array(self) -> np.ndarray:
        return self.cells

    def written(self) -> Coded:
        if self.is_text or self.cells.itemsize > 8:
            return Coded.of(as_text(self.cells).tolist())
        # As bits, 0 and -0 stay apart, as their spellings do.
        bits, codes = np.unique(self.cells.view(f"u{self.cells.itemsize}"), return_inverse=True)
        return Coded(as_text(bits.view(self.cells.dtype)), codes.astype(np.int32))

    def _parse(self, decimal: Decimal) -> tuple[np.ndarray, np.ndarray]:
        if not self.is_text:
            return self.cells.astype(np.float64, copy=False).view(), np.zeros(len(self.cells), bool)
        import pyarrow as pa

        # Arrow refuses the lone surrogates that a Python string may have.
        cells = [cell.encode(errors="backslashreplace") for cell in as_text(self.cells)]
        return ArrowColumn(pa.array(cells, pa.string())).numbers(decimal)

    def _hash(self) -> bytes:
        cells = self.cells
        integers = cells.dtype == object and all(isinstance(cell, int | None) for cell in cells)
        return digest(cells.astype(np.float64) if integers else cells)


class ArrowColumn(StoredColumn):
    """An Arrow array of strings. Cells become Python objects only when they are asked for."""

    def __init__(self, cells: Any) -> None:
        from singax.data.table import strings

        super().__init__(strings.as_strings(cells))
        self._times: tuple[np.ndarray, np.ndarray] | None = None
        self._encoded: tuple[Any, np.ndarray] | None = None

    def iso_times(self) -> tuple[np.ndarray, np.ndarray] | None:
        from singax.data.table import strings

        if self._times is None:
            found = []
            for cells in strings.pieces(self.cells):
                if (times := strings.iso_times(cells)) is None:
                    return None
                found.append(times)
            if found:
                seconds, zones = map(np.concatenate, zip(*found, strict=True))
                self._times = _read_only((seconds, zones))
        return self._times

    def _dictionary(self) -> tuple[Any, np.ndarray]:
        from singax.data.table import strings

        self._encoded = self._encoded or strings.dictionary(self.cells)
        return self._encoded

    @property
    def is_text(self) -> bool:
        return True

    def take(self, rows: np.ndarray) -> StoredColumn:
        # Arrow's `take` copies the whole column first.
        if not len(rows) or (rows[0] >= 0 and (np.diff(rows) == 1).all()):
            return ArrowColumn(self.cells.slice(rows[0] if len(rows) else 0, len(rows)))
        return ArrowColumn(self.cells.take(rows))

    def trimmed(self) -> StoredColumn:
        import pyarrow as pa

        from singax.data.table import strings

        trimmed = list(map(strings.trim, strings.pieces(self.cells)))
        return ArrowColumn(pa.chunked_array(trimmed, self.cells.type))

    def array(self) -> np.ndarray:
        return np.asarray(self.cells.to_numpy())

    def written(self) -> Coded:
        from singax.data.table import strings

        values, codes = self._dictionary()
        return Coded(strings.to_numpy(values), codes)

    def _find_distinct(self, trim: bool) -> dict[bool, Coded]:
        from singax.data.table import strings

        values, codes = self._dictionary()
        written = Coded(strings.to_numpy(values), codes)
        if strings.are_clean(values):
            return dict.fromkeys((False, True), _read_only(written))
        return {trim: _with_gaps(written, trim)}

    def _parse(self, decimal: Decimal) -> tuple[np.ndarray, np.ndarray]:
        from singax.data.table import strings

        sample = self.cells[:_SAMPLED_CELLS]
        if len(sample) == _SAMPLED_CELLS and 2 * len(sample.unique()) < len(sample):
            distinct, codes = self._dictionary()
            values, wrong = strings.parse(distinct, decimal)
            return values[codes], wrong[codes]
        values, wrong, first = np.empty(len(self.cells)), np.empty(len(self.cells), bool), 0
        for cells in strings.pieces(self.cells):
            rows = slice(first, first := first + len(cells))
            values[rows], wrong[rows] = strings.parse(cells, decimal)
        return values, wrong

    def _hash(self) -> bytes:
        from singax.data.table import strings

        return strings.digest(self.cells)


@dataclass(frozen=True, eq=False)
class Cells(Mapping[str, np.ndarray]):
    """Some rows of stored columns. Looking a column up makes a NumPy array of its cells."""

    columns: Mapping[str, StoredColumn]
    rows: np.ndarray | None = None
    """The numbers of the rows, or None for all."""

    def __getitem__(self, name: str) -> np.ndarray:
        return self.taken(name).array()

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def __iter__(self) -> Iterator[str]:
        return iter(self.columns)

    def __len__(self) -> int:
        return len(self.columns)

    def taken(self, name: str) -> StoredColumn:
        """A column of only these rows."""
        return self.columns[name] if self.rows is None else self.columns[name].take(self.rows)

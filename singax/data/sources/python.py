"""Sources of data that a Python program passes in: `Arrays` and `Batches`.

A saved job file keeps only the name of their type, and not the data.
"""

import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import pydantic
from pydantic.json_schema import SkipJsonSchema

from singax.base.errors import InputError
from singax.base.position import Position
from singax.data.columns import Column, FileArray, LazyColumn, digest
from singax.data.sources.base import Source, as_rows, register_source
from singax.data.table import is_text

Unsaved = Annotated[SkipJsonSchema[Any], pydantic.Field(exclude=True, repr=False)]
"""The type of a key that holds a Python object, and is left out of job files and JSON Schema."""


def _not_in_a_file(what: str) -> InputError:
    return InputError(
        f"this data was {what} in a Python program, and a job file does not hold it",
        hint="give the data again from Python, or save it with numpy.savez and use `type: npz`",
    )


@register_source("arrays")
class Arrays(Source):
    """A source of arrays in memory, from Python only: ``Arrays(fields={"x": x, "y": y})``."""

    fields: Unsaved = None

    def read(self) -> Mapping[str, Column]:
        if not isinstance(self.fields, Mapping):
            raise _not_in_a_file("arrays")
        return self.fields


@register_source("iterator")
class Batches(Source):
    """A source that reads a finite iterable, from Python only: ``Batches(batches=loader)``.

    Each batch is a mapping of arrays, with any number of rows. The batches are drawn once and kept
    in a temporary file, so they need not fit in memory, and are shuffled and resumed like any other
    rows.
    """

    batches: Unsaved = None

    def read(self) -> Mapping[str, Column]:
        if not isinstance(self.batches, Iterable) or isinstance(self.batches, str | Mapping):
            raise _not_in_a_file("an iterator")
        return self._spooled

    @cached_property
    def _spooled(self) -> dict[str, Column]:
        folder = tempfile.TemporaryDirectory(prefix="singax-")
        spools: dict[str, _Spool] = {}
        for number, batch in enumerate(self.batches):
            origin = Position(f"<iterator, batch {number}>")
            if not isinstance(batch, Mapping) or (spools and batch.keys() != spools.keys()):
                raise InputError("every batch should be a mapping with the same fields", origin)
            for name, values in as_rows(batch, origin).columns.items():
                if name not in spools:
                    spools[name] = _Spool(folder, len(spools), np.asarray(values))
                spools[name].append(name, np.asarray(values), origin)
        return dict(spools)


class _Spool(LazyColumn):
    """A column that batches are appended to, in a temporary file. Text stays in memory."""

    def __init__(self, folder: "tempfile.TemporaryDirectory[str]", number: int, like: np.ndarray):
        self.folder = folder  # It is removed when the last of its columns goes.
        self.text: list[np.ndarray] = []
        self.array = FileArray(Path(folder.name, str(number)), like.dtype, (0, *like.shape[1:]))

    def append(self, name: str, values: np.ndarray, origin: Position) -> None:
        dtype, (count, *shape) = self.array.dtype, self.array.shape
        alike = is_text(values) if dtype.kind in "OSUT" else np.can_cast(values.dtype, dtype)
        if list(values.shape[1:]) != shape or not alike:
            raise InputError(
                f"a row of {name} is {values.dtype} {list(values.shape[1:])}, "
                f"but {dtype} {shape} in the first batch",
                origin,
            )
        if is_text(values):
            self.text.extend(values)
        else:
            with self.array.path.open("ab") as file:
                values.astype(dtype).tofile(file)
        self.array = replace(self.array, shape=(count + len(values), *shape))

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, rows: np.ndarray, /) -> np.ndarray:
        return np.array([self.text[row] for row in rows]) if self.text else self.array[rows]

    def digest(self) -> bytes:
        return digest(np.array(self.text) if self.text else self.array)

"""Normalising by the mean and deviation images that SINGA's tools write."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Self

import jax
import numpy as np
import pydantic

from singax.base.errors import InputError
from singax.base.files import reading
from singax.base.options import Location
from singax.data.readers import wire
from singax.data.readers.kvfile import first_record, number_lines
from singax.data.rows import file_position
from singax.data.transforms.base import Transform, TransformContext, register_transform


@register_transform("singa_normalise")
class SingaNormalise(Transform):
    """``(x - mean) / std``, from files of SINGA that have a number for each value of a row."""

    mean: Location | None = None
    """A key-value file, a single record, a Caffe blob or a line of numbers; channels first."""
    std: Location | None = None
    """Likewise."""
    separator: Annotated[str, pydantic.Field(min_length=1)] = ","
    """What parts the numbers of a line."""

    @pydantic.model_validator(mode="after")
    def _does_something(self) -> Self:
        if not (self.mean or self.std):
            raise ValueError('give "mean", "std" or both')
        return self

    def fit(self, batches: Iterable[np.ndarray]) -> Mapping[str, np.ndarray]:
        row, found = next(iter(batches)).shape[1:], {}
        for name, path in (("mean", self.mean), ("std", self.std)):
            if path is None:
                continue
            values, at = _stored(path, self.separator), file_position(path)
            if len(values) != math.prod(row):
                cause = f"the file has {len(values)} numbers, and a row has {math.prod(row)}"
                raise InputError(cause, at, hint="is it cut off, or made from other images?")
            if not np.isfinite(values).all() or (name == "std" and not values.all()):
                raise InputError(
                    f"the {name} should be finite" + " and not 0" * (name == "std"), at
                )
            found[name] = values.reshape(row[2], -1).T if len(row) == 3 else values
        return found

    def apply(self, x: jax.Array, context: TransformContext) -> jax.Array:
        stored = {name: np.reshape(v, x.shape[1:]) for name, v in context.statistics.items()}
        return (x - stored.get("mean", 0)) / stored.get("std", 1)


def _stored(path: Path, separator: str) -> np.ndarray:
    record = first_record(path)
    with reading(path):
        raw = path.read_bytes()
    try:
        if record:
            return record.values().astype(np.float32)
        if (
            raw.lstrip(b"\xef\xbb\xbf")[:64]
            .translate(None, b"\t\r\n")
            .decode("latin1")
            .isprintable()
        ):
            return next((numbers for _, numbers in number_lines(path, separator)), np.zeros(0))
        # A bare message. Its floats are in field 4 of a record, and in 2 or 5 of the kinds of blob.
        floats = (
            v for number, v in wire.fields(raw) if number in (2, 4, 5) and isinstance(v, bytes)
        )
        return np.frombuffer(b"".join(floats), "<f4")
    except InputError:
        raise
    except ValueError:
        raise InputError("the file is cut off, or not SINGA's", file_position(path)) from None

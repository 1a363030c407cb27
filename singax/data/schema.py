"""`Schema`: everything that is fitted on the training rows, in the form that a run stores."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pydantic

from singax.base.errors import InputError, suggest
from singax.base.options import Options
from singax.base.stored import check_format
from singax.data.encodings.base import Classes, Field, Numbers, Pixels, Shape
from singax.data.encodings.channels_first import ChannelsFirst
from singax.data.encodings.features import Features
from singax.data.encodings.vocabulary import Vocabulary

FORMAT = 1

AnyEncoding = Annotated[
    Numbers | Pixels | ChannelsFirst | Classes | Features | Vocabulary,
    pydantic.Field(discriminator="kind"),
]


class Summary(Options):
    """Statistics of an encoded target field over the training rows, for baselines and mixup."""

    mean: tuple[float, ...]
    majority: int | None = None
    """The most frequent value, if all values could be class numbers."""
    largest: int | None = None
    """The largest value, if all values could be class numbers."""


class Schema(Options):
    """The preprocessing that was fitted on the training rows, and the fields that result.

    A run stores it, so that new data is prepared as the training data was. It holds no file path.
    """

    encodings: Mapping[str, AnyEncoding]
    """How each field's raw values become numbers."""
    id_column: str | None = None
    """The heading of the column that identifies rows, if there is one."""
    summaries: Mapping[str, Summary] = {}
    """The mean and the majority class of each field that could be a target."""
    statistics: tuple[Mapping[str, tuple[float, ...]], ...] = ()
    """For each transform, the arrays that its ``fit`` returned, flattened."""
    transformed: Mapping[str, Shape] = {}
    """The row shape, after the transforms, of each field that they act on."""
    class_names: tuple[str, ...] = ()
    """The names of classes 0, 1, 2, ..., for data whose labels are only numbers."""

    @cached_property
    def raw(self) -> Mapping[str, Field]:
        """The shape and type of each field before the transforms, as `Dataset.take` gives it."""
        return {name: encoding.field for name, encoding in self.encodings.items()}

    @cached_property
    def fields(self) -> Mapping[str, Field]:
        """The shape and type of each field after the transforms, as the net receives it."""
        return {
            name: replace(field, shape=self.transformed[name], dtype=np.dtype(np.float32))
            if name in self.transformed
            else field
            for name, field in self.raw.items()
        }

    @property
    def input_name(self) -> str:
        """The name of the main input field: x if there is one, else the first field."""
        return "x" if "x" in self.encodings else next(iter(self.encodings))

    @property
    def vocabulary(self) -> Vocabulary | None:
        """The vocabulary that turns text into tokens and back, or None for other data."""
        return next((e for e in self.encodings.values() if isinstance(e, Vocabulary)), None)

    def encoding(self, field: str) -> AnyEncoding:
        """The encoding of a field. Raises `InputError` if there is no such field."""
        if field not in self.encodings:
            message = f'the training data has no field "{field}"'
            raise InputError(message, hint=suggest(field, self.encodings))
        return self.encodings[field]

    def restore(self, field: str, values: np.ndarray) -> np.ndarray:
        """Decode values of ``field``: numbers to their original units, classes to their names."""
        return self.encoding(field).restore(np.asarray(values))

    def to_json(self) -> dict[str, Any]:
        """The schema as plain data for a JSON file, with the version of its format."""
        return {"format": FORMAT, **self.model_dump(mode="json")}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Schema":
        """Rebuild a schema from the result of `to_json`, of this or any earlier format.

        Raises:
            InputError: It is damaged, or a newer singax wrote it.
        """
        version = stored.get("format")
        if not isinstance(version, int) or version < 1:
            raise InputError("the data schema is damaged", detail="it has no format version")
        check_format(version, FORMAT, "the data schema")
        try:
            return cls.model_validate({k: v for k, v in stored.items() if k != "format"})
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            detail = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            raise InputError("the data schema is damaged", detail=detail) from None

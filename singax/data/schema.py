"""The schema: all that was fitted on the training rows, in the form that a run stores."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
import pydantic

from singax.base.errors import InputError, suggest
from singax.base.options import Options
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
    """What the training rows of a possible target looked like, once encoded."""

    mean: tuple[float, ...]
    majority: int | None = None
    """The commonest value, if all could be class numbers."""
    largest: int | None = None


class Schema(Options):
    """What the net receives, and how users' data becomes that. It holds no path."""

    encodings: Mapping[str, AnyEncoding]
    id_column: str | None = None
    summaries: Mapping[str, Summary] = {}
    statistics: tuple[Mapping[str, tuple[float, ...]], ...] = ()
    """What each transform fitted, flattened."""
    transformed: Mapping[str, Shape] = {}
    """The shapes of the fields that the transforms act on, after them."""
    class_names: tuple[str, ...] = ()
    """What class numbers stand for, where the data itself has only the numbers."""

    @cached_property
    def raw(self) -> Mapping[str, Field]:
        """The fields as `Dataset.take` gives them, before the transforms."""
        return {name: encoding.field for name, encoding in self.encodings.items()}

    @cached_property
    def fields(self) -> Mapping[str, Field]:
        """The fields as the net receives them."""
        return {
            name: replace(field, shape=self.transformed[name], dtype=np.dtype(np.float32))
            if name in self.transformed
            else field
            for name, field in self.raw.items()
        }

    @property
    def input_name(self) -> str:
        """The main input: x, or the first field of a net that has its own names."""
        return "x" if "x" in self.encodings else next(iter(self.encodings))

    @property
    def vocabulary(self) -> Vocabulary | None:
        """For data that is text, what turns it into tokens and back."""
        return next((e for e in self.encodings.values() if isinstance(e, Vocabulary)), None)

    def encoding(self, field: str) -> AnyEncoding:
        if field not in self.encodings:
            message = f'the training data has no field "{field}"'
            raise InputError(message, hint=suggest(field, self.encodings))
        return self.encodings[field]

    def restore(self, field: str, values: np.ndarray) -> np.ndarray:
        """Values of ``field`` in the original units, or integer class numbers as their text."""
        return self.encoding(field).restore(np.asarray(values))

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, **self.model_dump(mode="json")}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Schema":
        if stored.get("format") != FORMAT:
            raise InputError(
                f"the data schema has format {stored.get('format')}; this singax reads {FORMAT}",
                hint="if a newer singax wrote the run, upgrade",
            )
        try:
            return cls.model_validate({k: v for k, v in stored.items() if k != "format"})
        except pydantic.ValidationError as error:
            first = error.errors()[0]
            detail = f"{'.'.join(map(str, first['loc']))}: {first['msg']}"
            raise InputError("the data schema is damaged", detail=detail) from None

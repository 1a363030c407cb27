"""`Schema`: everything that is fitted on the training rows, in the form that a run stores."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Any, Literal

import numpy as np
import pydantic

from singax.base.errors import InputError, suggest
from singax.base.options import Options
from singax.base.stored import check_format
from singax.data.encodings.base import Classes, Field, Numbers, Shape
from singax.data.encodings.channels_first import ChannelsFirst
from singax.data.encodings.features import Features
from singax.data.encodings.ids import PaddedIds
from singax.data.encodings.labels import Labels
from singax.data.encodings.masks import Masks
from singax.data.encodings.pixels import Pixels
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.kinds.boolean import BooleanClasses, BooleanLabels
from singax.data.kinds.category import CategoryClasses
from singax.data.kinds.fields import TableField
from singax.data.kinds.image import TableImage
from singax.data.kinds.label_sets import LabelSets
from singax.data.kinds.number import NumberLabels
from singax.data.text.token_ids import TokenIds
from singax.data.text.tokenizer import Tokenizer
from singax.layers.layer import Spec
from singax.layers.piecewise import Quantiles

FORMAT = 4

AnyEncoding = Annotated[
    Numbers
    | Pixels
    | Masks
    | ChannelsFirst
    | Classes
    | Features
    | Labels
    | Vocabulary
    | TokenIds
    | PaddedIds
    | TableField
    | NumberLabels
    | CategoryClasses
    | BooleanClasses
    | LabelSets
    | TableImage
    | BooleanLabels,
    pydantic.Field(discriminator="kind"),
]


class Summary(Options):
    """Statistics of an encoded target field over the training rows, for baselines and mixup."""

    mean: tuple[float, ...]
    majority: int | None = None
    """The most frequent value, if all values could be class numbers."""
    largest: int | None = None
    """The largest value, if all values could be class numbers."""
    one_hot: bool | None = None
    """For vectors of zeros and ones, whether each has a single 1."""
    positives: tuple[float, ...] | None = None
    """For such vectors, each column's share of ones, among its values that are not negative."""

    @property
    def is_one_hot(self) -> bool:
        """Whether the rows are one-hot. If that is not stored, they are if they average one 1."""
        if self.one_hot is None:
            return self.largest == 1 and len(self.mean) > 1 and math.isclose(sum(self.mean), 1)
        return self.one_hot


class PerPixel(Options):
    """A field with a value for each pixel of the image, which transforms move along with it."""

    role: Literal["mask", "image"]
    """A mask is resampled by nearest neighbour, and an image is interpolated."""
    dtype: Literal["float32", "int32"]
    """Its type after the transforms."""
    ignore: int | None = None
    """The label that the net's losses and metrics leave out, if they have one."""
    classes: int | None = None
    """The number of classes, if it holds class numbers, which mixup must make one-hot."""

    @property
    def fill(self) -> int:
        """The value for pixels that lie outside the original image."""
        return self.ignore or 0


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
    quantiles: Mapping[str, Quantiles] = {}
    """How the quantities of a table with ``columns`` are distributed, for ``piecewise_embed``."""
    statistics: tuple[Mapping[str, tuple[float, ...]], ...] = ()
    """For each transform, the arrays that its ``fit`` returned, flattened."""
    transformed: Mapping[str, Shape] = {}
    """The row shape, after the transforms, of each field that they act on."""
    per_pixel: Mapping[str, PerPixel] | None = None
    """The fields that move with the image. None if they have not been looked for."""
    class_names: tuple[str, ...] = ()
    """The names of classes 0, 1, 2, ..., for data whose labels are only numbers."""
    every_suffix: bool = False
    """Whether images of every suffix were read. If not, folders and tar files must again give only
    those with the common ones, for the rows to stay the same.
    """
    exact_keys: bool = False
    """Whether held-out rows were chosen by a table's exact groups, times and labels. If not, they
    were compared as float64, and must be so again for the same rows to be found.
    """

    @cached_property
    def raw(self) -> Mapping[str, Field]:
        """The shape and type of each field before the transforms, as `Dataset.take` gives it."""
        fields = {name: encoding.field for name, encoding in self.encodings.items()}
        for name, summary in self.summaries.items():
            if _holds_labels(fields[name], summary):
                fields[name] = replace(fields[name], role="labels")
        for name, found in (self.per_pixel or {}).items():
            fields[name] = replace(fields[name], role=found.role)
            fields[self.input_name] = replace(fields[self.input_name], role="image")
        return fields

    @cached_property
    def fields(self) -> Mapping[str, Field]:
        """The shape and type of each field after the transforms, as the net receives it."""
        fields, per_pixel = dict(self.raw), self.per_pixel or {}
        for name, shape in self.transformed.items():
            dtype = np.dtype(per_pixel[name].dtype if name in per_pixel else "float32")
            fields[name] = replace(fields[name], shape=shape, dtype=dtype)
        return fields

    @property
    def input_name(self) -> str:
        """The name of the main input field: a table's image, or else x, or else the first field."""
        if isinstance(self.encodings.get("image"), TableImage):
            return "image"
        return "x" if "x" in self.encodings else next(iter(self.encodings))

    @property
    def vocabulary(self) -> Vocabulary | TokenIds | None:
        """The encoding that turns text into tokens and back, or None for other data."""
        texts = (e for e in self.encodings.values() if isinstance(e, Vocabulary | TokenIds))
        return next((e for e in texts if isinstance(e, Vocabulary) or e.part == "ids"), None)

    @pydantic.field_serializer("encodings", mode="wrap")
    def _store_tokenizers_once(self, encodings: Any, dump: Callable[[Any], Any]) -> Any:
        """A field whose tokenizer is that of an earlier field stores that field's name."""
        stored = dump(encodings)
        owners: dict[str, str] = {}
        for name, encoding in encodings.items():
            if isinstance(encoding, TokenIds):
                owner = owners.setdefault(encoding.tokenizer.packed, name)
                stored[name]["tokenizer"] = stored[name]["tokenizer"] if owner == name else owner
        return stored

    @pydantic.field_validator("encodings", mode="before")
    @classmethod
    def _share_tokenizers(cls, stored: Any) -> Any:
        if not isinstance(stored, dict):
            return stored
        encodings, tokenizers = dict(stored), dict[str, Tokenizer]()
        for name, encoding in stored.items():
            if isinstance(encoding, dict) and (own := encoding.get("tokenizer")):
                shared = tokenizers.get(own) if isinstance(own, str) else None
                tokenizers[name] = shared or Tokenizer.model_validate(own)
                encodings[name] = encoding | {"tokenizer": tokenizers[name]}
        return encodings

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


def batch_specs(fields: Mapping[str, Field], rows: int) -> dict[str, Spec]:
    """The shape and type of each field in a batch of ``rows`` rows."""
    return {name: Spec((rows, *field.shape), field.dtype) for name, field in fields.items()}


def _holds_labels(field: Field, summary: Summary) -> bool:
    """Whether a vector of numbers is several yes-or-no labels. Negative ones may be ignored."""
    vector = len(field.shape) == 1 and field.shape[0] > 1 and not field.classes
    return vector and bool(summary.mean) and summary.largest == 1 and not summary.is_one_hot


def is_channels_first(schema: Schema, name: str) -> bool:
    """Whether a field is an imported net's image or mask, ``[channels, height, width]``."""
    if len(schema.encodings[name].shape) != 3:
        return False
    names = (name, schema.input_name) if name in (schema.per_pixel or ()) else (name,)
    return any(isinstance(schema.encodings[each], ChannelsFirst) for each in names)

"""The ``data:`` section of a job, and `augment`, which applies its transforms."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import pydantic

from singax.base.options import Location, Name, Natural, Options
from singax.base.text_files import Encodings
from singax.data.holdout import Holdout
from singax.data.readers.tables.frames import is_frame, is_records
from singax.data.schema import Schema
from singax.data.sources.base import SOURCES, Source
from singax.data.sources.tables import Frame
from singax.data.transforms import Transform, apply_transforms
from singax.data.transforms.category_dropout import drop_categories
from singax.data.transforms.per_pixel import StatedRole


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (
        isinstance(value, str) and value[:1] in tuple("0123456789.-+")
    )


def _parse_split(value: Any) -> Source | Holdout | None:
    """Parse a validation or test split: a fraction, the keys of a `Holdout`, a source or a frame."""
    if value is None or isinstance(value, Holdout):
        return value
    if is_frame(value) or is_records(value):
        return Frame(rows=value)
    if _is_number(value):
        return Holdout.model_validate({"fraction": value})
    keys = value if isinstance(value, Mapping) and "type" not in value else ()
    if any(difflib.get_close_matches(str(key)[:100], Holdout.model_fields) for key in keys):
        return Holdout.model_validate(value)
    return SOURCES.parse(value)


def _parse_tests(value: Any) -> Source | Holdout | dict[str, Source] | None:
    """Parse the ``test`` key: one split, or a mapping of sources by name."""
    named = (
        isinstance(value, Mapping)
        and "type" not in value
        and any(isinstance(v, Mapping | Source) or str(v) in SOURCES for v in value.values())
    )
    if not named:
        return _parse_split(value)
    if taken := sorted(value.keys() & {"train", "validation"}):
        raise ValueError(f'a test set cannot be called "{taken[0]}"')
    return pydantic.TypeAdapter(dict[Name, Source]).validate_python(value)


def _with_test_split(source: Any) -> Any:
    """Set ``split: test`` on a source, such as ``mnist``, whose ``split`` was left out.

    Its default is the training split, and results on those rows must not pass for held-out ones.
    """
    inner = getattr(source, "source", None)
    if isinstance(inner, Source) and _with_test_split(inner) is not inner:
        return source.model_copy(update={"source": _with_test_split(inner)})
    defaulted = getattr(source, "split", None) == "train" and "split" not in source.model_fields_set
    return source.model_copy(update={"split": "test"}) if defaulted else source


def _dump(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: source.to_dict() for name, source in value.items()}
    if isinstance(value, Source):
        return value.to_dict()
    return value and value.model_dump(mode="json")


class DataSection(Options):
    """The ``data:`` section of a job: the source of each split, and the transforms."""

    train: Source
    """The source of the training rows. All preprocessing is fitted on these alone."""
    validation: Annotated[
        Source | Holdout | None,
        pydantic.PlainValidator(
            _parse_split, json_schema_input_type=Source | Holdout | float | None
        ),
        pydantic.PlainSerializer(_dump),
    ] = None
    """The validation data: a source, or a fraction of the training data to hold out."""
    test: Annotated[
        Source | Holdout | Mapping[str, Source] | None,
        pydantic.PlainValidator(
            _parse_tests,
            json_schema_input_type=Source | Holdout | float | dict[str, Source] | None,
        ),
        pydantic.PlainSerializer(_dump),
    ] = None
    """The test data: a source, a fraction to hold out, or several sources by name."""
    seed: Natural | None = None
    """The random seed of the held-out rows, and of pairs. By default ``train.seed``."""
    transforms: tuple[Transform, ...] = ()
    """Preprocessing and augmentation, applied in order to every batch. Random transforms act only
    in training.
    """
    roles: Mapping[Name, StatedRole] = {}
    """What the fields beside an image are: a ``mask`` or an ``image``, which crops and flips move
    along with it, or other ``values``. By default it is guessed from their shapes.
    """
    class_names: Location | None = None
    """A text file with the names of classes 0, 1, 2, ..., one on each line, for predictions."""
    class_names_encoding: Encodings | None = None
    """That file's encoding. By default Unicode, or else the training data's, or Windows-1252."""

    @pydantic.field_validator("validation")
    @classmethod
    def _refuse_default_split(cls, value: Any) -> Any:
        if _with_test_split(value) is not value:
            raise ValueError("it has no validation split; hold rows out, as in validation: 0.1")
        return value

    @pydantic.field_validator("test")
    @classmethod
    def _default_to_test_split(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: _with_test_split(source) for name, source in value.items()}
        return _with_test_split(value)

    @pydantic.field_validator("class_names_encoding")
    @classmethod
    def _needs_class_names(cls, value: Any, info: pydantic.ValidationInfo) -> Any:
        if value and info.data.get("class_names", "invalid") is None:
            raise ValueError('it is for the file of "class_names", which is not given')
        return value

    def seed_or(self, default: int) -> int:
        """The seed that the rows are drawn with, where ``default`` is the seed of training."""
        return default if self.seed is None else self.seed

    @property
    def splits(self) -> dict[str, Source | Holdout]:
        """Every split by name: "train", "validation", and "test" or the test sets' own names."""
        tests = self.test if isinstance(self.test, Mapping) else {"test": self.test}
        named = {"train": self.train, "validation": self.validation, **tests}
        return {name: split for name, split in named.items() if split is not None}


def augment(
    section: DataSection,
    schema: Schema,
    batch: Mapping[str, Any],
    *,
    key: jax.Array | None = None,
    rows: jax.Array | None = None,
    training: bool,
) -> dict[str, jax.Array]:
    """Apply a data section's transforms to a batch. It is pure, and can be called under ``jit``.

    Args:
        key: The random key of this step. It is required in training, and unused otherwise.
        rows: Each row's index in the global batch, if ``batch`` is only a shard of it. A row's
            random draws depend on this index, and not on how the batch is sharded.
        training: Whether the random transforms act.
    """
    if training and key is None:
        raise ValueError("augmenting in training needs a key")
    transforms = section.transforms
    if key is not None and training:
        batch = drop_categories(schema, batch, key, rows)
    return apply_transforms(transforms, schema, batch, key=key, rows=rows, training=training)

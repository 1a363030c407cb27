"""The ``data:`` section of a job."""

import difflib
from collections.abc import Mapping
from typing import Annotated, Any

import jax
import pydantic

from singax.base.options import Location, Name, Options
from singax.data.holdout import Holdout
from singax.data.schema import Schema
from singax.data.sources.base import SOURCES, Source
from singax.data.transforms import Transform, apply_transforms


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (
        isinstance(value, str) and value[:1] in tuple("0123456789.-+")
    )


def _parse_set(value: Any) -> Source | Holdout | None:
    if value is None or isinstance(value, Holdout):
        return value
    if _is_number(value):
        return Holdout.model_validate({"fraction": value})
    keys = value if isinstance(value, Mapping) and "type" not in value else ()
    if any(difflib.get_close_matches(str(key)[:100], Holdout.model_fields) for key in keys):
        return Holdout.model_validate(value)
    return SOURCES.parse(value)


def _parse_tests(value: Any) -> Source | Holdout | dict[str, Source] | None:
    named = (
        isinstance(value, Mapping)
        and "type" not in value
        and any(isinstance(v, Mapping | Source) or str(v) in SOURCES for v in value.values())
    )
    if not named:
        return _parse_set(value)
    if taken := sorted(value.keys() & {"train", "validation"}):
        raise ValueError(f'a test set cannot be called "{taken[0]}"')
    return pydantic.TypeAdapter(dict[Name, Source]).validate_python(value)


def _as_test(source: Any) -> Any:
    """``split`` defaults to train, and results on those rows must not pass for held-out ones."""
    inner = getattr(source, "source", None)
    if isinstance(inner, Source) and _as_test(inner) is not inner:
        return source.model_copy(update={"source": _as_test(inner)})
    unsaid = getattr(source, "split", None) == "train" and "split" not in source.model_fields_set
    return source.model_copy(update={"split": "test"}) if unsaid else source


def _dump(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: source.to_dict() for name, source in value.items()}
    if isinstance(value, Source):
        return value.to_dict()
    return value and value.model_dump(mode="json")


class DataSection(Options):
    """Where the rows come from, and what is done to them on the way to the net."""

    train: Source
    """The rows to learn from. Whatever is fitted is fitted on these alone."""
    validation: Annotated[
        Source | Holdout | None,
        pydantic.PlainValidator(_parse_set, json_schema_input_type=Source | Holdout | float | None),
        pydantic.PlainSerializer(_dump),
    ] = None
    """A source, or the fraction of the training data to hold out."""
    test: Annotated[
        Source | Holdout | Mapping[str, Source] | None,
        pydantic.PlainValidator(
            _parse_tests,
            json_schema_input_type=Source | Holdout | float | dict[str, Source] | None,
        ),
        pydantic.PlainSerializer(_dump),
    ] = None
    """A source, a fraction to hold out, or several sources by name."""
    transforms: tuple[Transform, ...] = ()
    """Applied in order to every batch. The random ones act in training only."""
    class_names: Location | None = None
    """A text file that names the classes 0, 1, 2, ..., one on each line, for predictions."""

    @pydantic.field_validator("validation")
    @classmethod
    def _names_its_split(cls, value: Any) -> Any:
        if _as_test(value) is not value:
            raise ValueError("it has no validation split; hold rows out, as in validation: 0.1")
        return value

    @pydantic.field_validator("test")
    @classmethod
    def _takes_the_test_split(cls, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {name: _as_test(source) for name, source in value.items()}
        return _as_test(value)

    @property
    def splits(self) -> dict[str, Source | Holdout]:
        """Every set by name: "train", "validation", and "test" or the names of the test sets."""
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
    """Apply the section's transforms to a batch: a pure function, to be called under ``jit``.

    Randomness comes from ``key``, which holds the seed and the step, and from ``rows``, each row's
    place in the global batch. Outside training neither is needed.
    """
    if training and key is None:
        raise ValueError("augmenting in training needs a key")
    transforms = section.transforms
    return apply_transforms(transforms, schema, batch, key=key, rows=rows, training=training)

"""Typed, frozen option classes, from which validation, the JSON Schema and the docs derive.

A job file's scalars arrive as text, and the field's type decides what they mean. That is why
``lr: 1e-3`` is a float, ``steps: 10_000`` an integer and ``name: no`` a string.
"""

import ast
import inspect
import itertools
import os
import re
import textwrap
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import pydantic
from pydantic import AfterValidator, BeforeValidator, Field

from singax.base.position import Position


def key_descriptions(model: type) -> dict[str, str]:
    """The docstring under each field of an options class and its bases, by field name.

    Pydantic can read these as it builds a class, but that would add half a second to start-up.
    """
    found = {}
    for base in reversed(model.__mro__[: model.__mro__.index(pydantic.BaseModel)]):
        try:
            (definition,) = ast.parse(textwrap.dedent(inspect.getsource(base))).body
        except (OSError, TypeError, SyntaxError):  # a class from a notebook has no source file
            continue
        for pair in itertools.pairwise(getattr(definition, "body", ())):
            match pair:
                case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(
                    value=ast.Constant(value=str(text))
                ):
                    found[name] = inspect.cleandoc(text)
    return found


def _add_descriptions(schema: dict[str, Any], model: type[Any]) -> None:
    for name, text in key_descriptions(model).items():
        if name in model.model_fields:
            key = model.model_fields[name].alias or name
            schema["properties"].get(key, {})["description"] = text


class Options(pydantic.BaseModel):
    """Base class for immutable, validated settings, such as a layer or a section of a job file.

    It is a pydantic model that refuses unknown keys. The docstring under a field documents that
    key.
    """

    model_config = pydantic.ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        validate_by_name=True,
        serialize_by_alias=True,
        json_schema_extra=_add_descriptions,
        protected_namespaces=(),
        defer_build=True,
    )

    @pydantic.model_validator(mode="before")
    @classmethod
    def _mark_unknown_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        keys = tuple(field.alias or name for name, field in cls.model_fields.items())
        known = {*keys, *cls.model_fields}
        return {key: value if key in known else UnknownKey(keys) for key, value in given.items()}


class UnknownKey(NamedTuple):
    """Replaces an unknown key's value with the valid keys, so that the error can suggest one."""

    choices: tuple[str, ...]


class Scalar(str):
    """The text of a scalar in a job file, with its line, its folder and whether it was quoted."""

    position: Position | None = None
    folder: Path | None = None
    quoted: bool = False


def _whole_number(value: Any) -> Any:
    """Refuse a boolean where an integer is expected, and accept the notation ``1e4``."""
    if isinstance(value, bool):
        raise ValueError("it should be a whole number")
    if isinstance(value, str) and re.fullmatch(r"[+-]?\d+(\.\d*)?[eE]\+?\d{1,2}", value):
        return float(value)  # `steps: 1e4`; pydantic then refuses a fraction
    return value


def _absolute_path(value: Any) -> Any:
    """Make a path absolute, relative to the job file it came from or to the working folder."""
    if not isinstance(value, str | os.PathLike):
        return value
    if not str(value) or "\0" in str(value):
        raise ValueError("it should be the path of a file or folder")
    folder = getattr(value, "folder", None) or Path.cwd()
    return Path(os.path.normpath(folder / os.path.expanduser(value)))  # noqa: PTH111


_BYTE_UNITS = {"k": 1, "m": 2, "g": 3, "t": 4}


def _byte_count(value: Any) -> Any:
    """Parse a size such as ``64MiB`` or ``2GB`` into bytes."""
    if not isinstance(value, str):
        return value
    if match := re.fullmatch(r"([\d_]+\.?\d*) ?(?:([kmgt])(i?))?b?", value.lower()):
        number, unit, binary = match.groups()
        return int(float(number) * ((1024 if binary else 1000) ** _BYTE_UNITS[unit] if unit else 1))
    raise ValueError("it should be a size such as 64MiB or 2GB")


def guess_type(value: Any) -> Any:
    """Convert the scalars of a value without a schema to booleans and numbers, as YAML 1.2 does."""
    if isinstance(value, dict):
        return {str(key): guess_type(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [guess_type(item) for item in value]
    if not isinstance(value, Scalar):
        return value
    if not value.quoted:
        if value.lower() in ("true", "false"):
            return value.lower() == "true"
        if re.fullmatch(r"[+-]?\d{1,18}(_\d+){0,6}", value):
            return int(value)
        if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", value):
            return float(value)
    return str(value)


def _not_empty(value: str) -> str:
    if not value.strip():
        raise ValueError("it should not be empty")
    return value


MAX_INT = 2**31 - 1

ONE_OR_LIST = BeforeValidator(
    lambda value: [value] if isinstance(value, str) else value,
    json_schema_input_type=str | list[str],
)
"""Lets an option that is a list of strings be written as one string."""

Integer = Annotated[int, Field(ge=-MAX_INT, le=MAX_INT), BeforeValidator(_whole_number)]
Count = Annotated[int, Field(ge=1, le=MAX_INT), BeforeValidator(_whole_number)]
"""A positive integer that fits in 32 bits."""
Natural = Annotated[int, Field(ge=0, le=MAX_INT), BeforeValidator(_whole_number)]
"""A non-negative integer that fits in 32 bits."""
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
"""A number that is at least 0 and less than 1."""
Name = Annotated[str, AfterValidator(_not_empty)]
Bytes = Annotated[int, Field(ge=0), BeforeValidator(_byte_count, json_schema_input_type=int | str)]
"""A size in bytes, which may be written with a unit, as in ``64MiB``."""
Location = Annotated[Path, BeforeValidator(_absolute_path)]
"""A path option, made absolute against its job file's folder or else the working folder.

A resumed run may change a location, as long as the same data is found there.
"""
Untyped = Annotated[Any, BeforeValidator(guess_type)]
"""An option without a schema, such as one that is passed on to another library."""

"""Validating part of a job file, and rewording pydantic's errors with file positions and hints."""

import re
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import ErrorDetails

from singax.base.errors import Problem, Problems, suggest
from singax.base.options import Scalar
from singax.base.position import Position
from singax.job.document import Table
from singax.job.variables.scope import Number

_ARITHMETIC = re.compile(r"\$|\w ?[*/+] ?[\w(]")

T = TypeVar("T")
Path = tuple[str | int, ...]

_PLAIN_WORDS = {
    "int_parsing": "a whole number",
    "int_parsing_size": "a smaller number",
    "int_type": "a whole number",
    "int_from_float": "a whole number",
    "float_parsing": "a number",
    "float_type": "a number",
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "string_type": "text",
    "tuple_type": "a list",
    "list_type": "a list",
    "model_type": "a mapping of keys",
    "dict_type": "a mapping of keys",
    "too_short": "a longer list",
    "too_long": "a shorter list",
}


def parser(annotation: type[T]) -> Callable[[Any], T]:
    """A function that validates a value as the type ``annotation``."""
    return TypeAdapter(annotation).validate_python


def validate(
    parse: Callable[[Any], T],
    value: Any,
    subject: str,
    position: Position | None,
    problems: Problems,
    *,
    other_keys: Iterable[str] = (),
) -> T | None:
    """Return ``parse(value)``, or add its validation errors to ``problems`` and return None.

    ``subject`` names the value in messages. ``other_keys`` are keys that the caller has taken out
    of ``value``, and that are offered too as corrections of an unknown key.
    """
    with problems.gather(position, subject):
        try:
            return parse(value)
        except ValidationError as error:
            found = [_LocatedError(details, value, position) for details in error.errors()]
            problems.found.extend(_problems(found, subject, tuple(other_keys)))
    return None


class _LocatedError:
    """One pydantic error, with the key path, value and source position that it refers to."""

    def __init__(self, details: ErrorDetails, value: Any, position: Position | None) -> None:
        self.details, self.kind = details, details["type"]
        self.path: Path = ()
        for step in details["loc"]:  # beside keys, this holds the names of a union's members
            if isinstance(value, dict) and step in value:
                position = value.at(str(step)) if isinstance(value, Table) else position
            elif not (isinstance(value, list) and isinstance(step, int) and step < len(value)):
                continue
            value, self.path = value[step], (*self.path, step)
            if isinstance(step, int) and isinstance(value, Table | Scalar):
                position = value.position or position
        if self.kind == "component_type" and isinstance(value, Table):
            position = value.at("type") or position
        self.value, self.position = value, position

    @property
    def wrong_form(self) -> bool:
        """Whether the error only says that the value is not this member of a union type."""
        return self.kind.endswith(("_type", "_parsing")) or self.kind == "literal_error"

    @property
    def expected(self) -> str | None:
        """What the value should have been, in plain words, if the error says so."""
        match = re.match(r"(?:Input|Value error, it) should be (.*)", self.details["msg"])
        return _PLAIN_WORDS.get(self.kind) or (match[1] if match else None)


def _problems(
    found: list[_LocatedError], subject: str, other_keys: tuple[str, ...]
) -> list[Problem]:
    """Turn pydantic's errors into one problem for each unknown key, missing key or wrong value."""
    by_place: dict[Path, list[_LocatedError]] = {}
    problems, meant = [], set()
    for error in found:
        if error.kind == "extra_forbidden":
            key, within = str(error.path[-1]), error.path[:-1]
            choices = getattr(error.details["input"], "choices", ())
            hint = suggest(key, [*choices, *(() if within else other_keys)])
            meant.add((within, hint))
            message = f'{_named(subject, within)}: unknown key "{key}"'
            problems.append(Problem(message, error.position, hint=hint))
        else:
            by_place.setdefault(error.path, []).append(error)
    enclosing = {error.path[:end] for error in found for end in range(len(error.path))}
    for path, here in by_place.items():
        missing = [error for error in here if error.kind == "missing"]
        for error in missing:
            key = str(error.details["loc"][-1])
            if (path, f'did you mean "{key}"?') not in meant:
                what = "a value" if key.isdecimal() else f'the key "{key}"'
                problems.append(
                    Problem(f"{_named(subject, path)}: {what} is missing", error.position)
                )
        if not missing and path not in enclosing:
            problems.append(_wrong_value(here, subject, path))
    return problems


def _wrong_value(here: list[_LocatedError], subject: str, path: Path) -> Problem:
    """Combine the errors about one value, one for each member of a union, into one problem."""
    here = [error for error in here if not error.wrong_form] or here
    first, where = here[0], _named(subject, path)
    context = first.details.get("ctx", {})
    expected = list(dict.fromkeys(filter(None, (error.expected for error in here))))
    if not expected or first.kind == "component_type":
        cause = first.details["msg"].removeprefix("Value error, ")
        return Problem(
            f"{where}: {cause}", first.position, context.get("detail"), context.get("hint")
        )
    hint = None
    if isinstance(first.value, str) and re.fullmatch(r"\d+,\d+", first.value):
        hint = "write a decimal point, or [a, b] for a list"
    elif isinstance(first.value, str) and re.fullmatch(r"\$\w+|\$\{[^{}]*\}", first.value):
        hint = "to use a variable, declare it, as in vars: {width: 128}"
    elif first.kind in ("int_parsing", "float_parsing") and _ARITHMETIC.search(str(first.value)):
        hint = 'arithmetic goes inside one pair of braces, as in "${4 * width}"'
    elif isinstance(first.value, Number) and first.kind.startswith("int_"):
        hint = "to get a whole number, divide with // or use round()"
    message = f"{where} should be {' or '.join(expected)}, not {_shown(first.value)}"
    return Problem(message, first.position, hint=hint)


def _named(subject: str, path: Path) -> str:
    keys = ".".join(map(str, path))
    if not keys:
        return subject
    return f"{subject}: {keys}" if " " in subject else f"{subject}.{keys}"


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else f"a list of {len(value)}"
    return "empty" if value is None else f'"{str(value)[:60]}"'

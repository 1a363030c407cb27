"""`Scope`: replacing ``$name`` and ``${...}`` by a job's vars, a block's arguments or data sizes."""

import numbers
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from singax.base.errors import InputError, Problems, suggest
from singax.base.options import Scalar, guess_type
from singax.base.position import Position
from singax.job.document import MAX_VALUES, Table
from singax.job.variables.arithmetic import MAX_VALUE, exact, parse

MAX_NESTING = 100
"""How deep values and the variables that they refer to may lie within one another."""
MAX_TEXT = 4096

_NAME = re.compile(r"\$(data\.\w+|\w+)")
_BRACES = re.compile(r"\$\{([^{}]*)\}")
_ESCAPED = re.compile(r"\$\$+(data\.\w+|\w+)")
_IN_TEXT = re.compile(r"\$\$\{|\$\{([^{}]*)\}")
_UNBRACED = re.compile(r"(?<!\$)\$(?:vars\.)?(\w+)")
_TEXT_KEYS = {"name", "from", "share", "alias", "remat", "monitor", "init_from", "match", "path"}
"""Keys under which a job without ``vars`` has no arithmetic and no sizes, only text."""
_LITERAL_HINT = "declare it under vars, or write $$ for a plain $"


class DataNeeded(Exception):
    """Raised for a ``$data.<size>`` that is read before the job's data is known."""


class UnreadableData(InputError):
    """The mistakes of a job's data, which are not those of the value that asked for its size."""


class Number(Scalar):
    """The result of arithmetic, as text like any scalar, which keeps its exact ``value``."""

    value: Fraction


@dataclass
class _Shared:
    """What the scopes of one job have in common."""

    has_vars: bool
    size: Callable[[str], int] | None = None
    inserted: int = 0


class Scope:
    """The names that ``$`` can refer to: a job's ``vars``, or a block's arguments over those.

    A job without ``vars`` has only arguments, sizes and arithmetic on them. Any other ``$`` in it
    is text, so that a stored job, whose values are all filled in, needs no escapes.
    """

    def __init__(self, variables: Table | None) -> None:
        self._definitions = Table() if variables is None else variables
        self._shared = _Shared(has_vars=variables is not None)
        self._outer: Scope | None = None
        self._values: dict[str, Any] = {}
        self._errors: dict[str, InputError] = {}
        self._given = Table()
        self._resolving: list[str] = []

    def within_block(self, defaults: Table, given: Table) -> "Scope":
        """The scope of one use of a block. The ``given`` arguments are filled in already."""
        scope = Scope(defaults)
        scope._shared, scope._outer = self._shared, self
        scope._values, scope._given = dict(given), given
        return scope

    def read_sizes_from(self, size: Callable[[str], int]) -> None:
        """From now on, take ``$data.<name>`` from ``size(name)``."""
        self._shared.size = size

    @property
    def names(self) -> Collection[str]:
        return [*self._definitions, *(self._outer.names if self._outer else ())]

    def declares(self, name: str) -> bool:
        return name in self._definitions or bool(self._outer and self._outer.declares(name))

    def fill(self, value: Any, at: Position | None, textual: bool = False, depth: int = 0) -> Any:
        """A copy of ``value`` with its references replaced, keeping line numbers."""
        if depth > MAX_NESTING:
            raise InputError(f"variables refer to one another over {MAX_NESTING} deep", at)
        if isinstance(value, str) and "$" in value:
            with _blaming(value, at):
                return self._filled_text(value, textual, depth)
        if isinstance(value, list):
            return [self.fill(item, at, textual, depth + 1) for item in value]
        if not isinstance(value, Table):
            return value
        table = Table(value.position)
        for key, item in value.items():
            filled = self.fill(item, value.at(key), textual or is_text_key(key), depth + 1)
            # A wrong argument is reported where it was written, which is where the block is used.
            name = self._whole_name(item, textual)
            table.put(key, filled, self._given.at(name) if name in self._given else value.at(key))
        return table

    def mentions(self, value: Any, at: Position | None, textual: bool = False) -> set[str]:
        """The names that ``value`` refers to, declared or not."""
        if isinstance(value, list):
            return set().union(*(self.mentions(item, at, textual) for item in value))
        if isinstance(value, Table):
            inner = ((item, value.at(k), textual or is_text_key(k)) for k, item in value.items())
            return set().union(*(self.mentions(*each) for each in inner))
        if not isinstance(value, str) or "$" not in value:
            return set()
        if name := self._whole_name(value, textual):
            return {name}
        if match := re.fullmatch(r"\$(\w+)", value):
            return {match[1]}
        with _blaming(value, at):
            sources = [found[1] for found in self._arithmetic_in(value, textual)]
            return {name for source in sources for name in parse(source).names}

    def look_up(self, name: str, depth: int = 0) -> Any:
        """The value of an argument, a variable or a size of the data."""
        if name.startswith("data."):
            if self._shared.size is None:
                raise DataNeeded
            return _number(Fraction(self._shared.size(name.removeprefix("data."))))
        if name in self._values:
            return self._values[name]
        # In `args: {width: $width}`, the default is the variable.
        hidden = self._resolving[-1:] == [name]
        if self._outer and self._outer.declares(name) and (hidden or name not in self._definitions):
            return self._outer.look_up(name, depth)
        if name not in self._definitions:
            near = suggest(name, self.names) or ""
            hint = near if near.startswith("did you") else _LITERAL_HINT
            raise InputError(f'there is no variable "{name}"', hint=hint)
        return self._resolve(name, depth)

    def _resolve(self, name: str, depth: int) -> Any:
        at = self._definitions.at(name)
        if name in self._errors:  # so that each mistake is reported once
            raise self._errors[name]
        if name in self._resolving:
            circle = " -> ".join([*self._resolving[self._resolving.index(name) :], name])
            raise InputError(f'"{name}" depends on itself: {circle}', at)
        self._resolving.append(name)
        try:
            self._values[name] = self.fill(self._definitions[name], at, depth=depth + 1)
        except InputError as error:
            self._errors[name] = error
            raise
        finally:
            self._resolving.pop()
        return self._values[name]

    def _whole_name(self, value: Any, textual: bool) -> str:
        """The name in a value that is one reference, ``$name``, or else ""."""
        if not (isinstance(value, str) and (match := _NAME.fullmatch(value))):
            return ""
        if match[1].startswith("data."):
            return match[1] if self._shared.has_vars or not textual else ""
        expected = self._shared.has_vars and match[1].isidentifier()
        return match[1] if expected or self.declares(match[1]) else ""

    def _arithmetic_in(self, text: str, textual: bool) -> list[re.Match[str]]:
        """Each ``${...}`` of a text that is to be computed. Others may be meant for a shell."""
        if self._shared.has_vars:
            if whole := _BRACES.fullmatch(text):
                return [whole]
            return [m for m in _IN_TEXT.finditer(text) if m[1] and self._reads_a_name(m[1])]
        if textual or not (whole := _BRACES.fullmatch(text)):
            return []
        with suppress(InputError):
            if not parse(whole[1]).names:
                return [whole]
        return [whole] if self._reads_a_name(whole[1]) else []

    def _reads_a_name(self, source: str) -> bool:
        names = re.findall(r"data\.\w+|\w+", source)
        return any(name.startswith("data.") or self.declares(name) for name in names)

    def _filled_text(self, text: str, textual: bool, depth: int) -> Any:
        if name := self._whole_name(text, textual):
            is_default = name in self._definitions and name not in self._given
            if is_default and textual and not self._shared.has_vars:
                return self._counted(self._definitions[name])  # any $ in it is text
            return self._counted(self.look_up(name, depth))
        results = {m.span(): self._result(m[1], depth) for m in self._arithmetic_in(text, textual)}
        if (0, len(text)) in results:
            return self._counted(results[0, len(text)])
        if not self._shared.has_vars:
            return text
        if _ESCAPED.fullmatch(text):
            return _like(text, text[1:])
        for name in filter(self.declares, _UNBRACED.findall(_BRACES.sub(" ", text))):
            raise InputError(
                "a variable needs braces, unless it is the whole value",
                hint=f'write "a-${{{name}}}" for a text, or "${{4 * {name}}}" for arithmetic; '
                f"a shell's variable is $${{{name}}}",
            )
        return _joined(text, results)

    def _result(self, source: str, depth: int) -> Any:
        """The value of ``${source}``. A lone name may stand for anything, and not only a number."""
        expression = parse(source)
        values = {name: self.look_up(name, depth) for name in expression.names}
        if (name := source.strip()) in values:
            return values[name]
        return _number(expression.value({k: _as_number(k, value) for k, value in values.items()}))

    def _counted(self, value: Any) -> Any:
        """Refuse lists and mappings that multiply the job's size, as YAML aliases can."""
        level, depth = [value], 0
        while level := [item for each in level for item in _items(each)]:
            self._shared.inserted += len(level)
            if self._shared.inserted > MAX_VALUES or (depth := depth + 1) > MAX_NESTING:
                limits = f"{MAX_VALUES:,} values or {MAX_NESTING} levels"
                raise InputError(f"with its variables filled in, the job has over {limits}")
        return value


def is_text_key(key: Any) -> bool:
    return key in _TEXT_KEYS


@contextmanager
def _blaming(text: str, at: Position | None) -> Iterator[None]:
    """Give an error without a position that of ``text``, and ``text`` as its subject."""
    try:
        yield
    except UnreadableData:
        raise
    except InputError:
        problems = Problems()
        at = getattr(text, "position", None) or at or Position("the job")
        with problems.gather(at, text[:80]):
            raise
        raise InputError.of(problems.found) from None


def _items(value: Any) -> Collection[Any]:
    return value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()


def _number(value: Fraction) -> Number:
    number = Number(value.numerator if value.denominator == 1 else float(value))
    number.value = value
    return number


def _as_number(name: str, value: Any) -> Fraction:
    if isinstance(value, Number):
        return value.value
    number = guess_type(Scalar(value) if isinstance(value, str) else value)
    if isinstance(number, bool) or not isinstance(number, numbers.Real):
        raise InputError(f"{name} is {_shown(value)}, and arithmetic needs a number")
    try:
        return exact(int(number) if isinstance(number, numbers.Integral) else float(number))
    except OverflowError:
        raise InputError(f"{name} is past the limit of {MAX_VALUE:.0e}") from None


def _shown(value: Any) -> str:
    if isinstance(value, dict | list):
        return "a mapping" if isinstance(value, dict) else "a list"
    return "empty" if value is None else f'"{str(value)[:60]}"'


def _joined(text: str, results: Mapping[tuple[int, int], Any]) -> str:
    """A text with the ``results`` in the place of their ``${...}``, and with ``$${`` unescaped."""
    for value in results.values():
        if value is None or isinstance(value, dict | list):
            raise InputError(f"a value that is {_shown(value)} cannot be part of a text")
    if results and sum(len(str(value)) for value in results.values()) > MAX_TEXT:
        raise InputError(f"variables may add at most {MAX_TEXT:,} characters to a text")

    def replacement(match: re.Match[str]) -> str:
        return "${" if match[1] is None else str(results.get(match.span(), match[0]))

    joined = _like(text, _IN_TEXT.sub(replacement, text))
    first = next((value for span, value in results.items() if span[0] == 0), None)
    if first is not None and not isinstance(first, Number):  # ${root}/a.csv lies where root does
        joined.folder = getattr(first, "folder", None)
    return joined


def _like(original: str, text: str) -> Scalar:
    """``text`` as a scalar from the same line and folder as ``original``."""
    scalar = Scalar(text)
    scalar.__dict__.update(getattr(original, "__dict__", {"quoted": True}))
    return scalar

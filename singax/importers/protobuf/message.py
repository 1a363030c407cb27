"""`Message`: a protobuf message parsed from text, which knows its lines and which fields were read."""

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from google.protobuf import text_format
from google.protobuf.descriptor import FieldDescriptor as Field

from singax.base.errors import Problems, suggest
from singax.base.position import Position
from singax.importers.protobuf.text_format import Entry, Quoted

_RANGES = {
    Field.TYPE_INT32: range(-(2**31), 2**31),
    Field.TYPE_INT64: range(-(2**63), 2**63),
    Field.TYPE_UINT32: range(2**32),
    Field.TYPE_UINT64: range(2**64),
}
_FLOAT32_MAX = 3.4028236e38


class Message:
    """A parsed protobuf message whose fields are attributes, and which tracks those that are read.

    An unset field is its default, an empty tuple or an empty message, and an enum is its name.
    `report_unread` reports each field that was set but never read, so that an importer cannot drop a
    setting by forgetting it.
    """

    def __init__(self, descriptor: Any, position: Position, word_fields: frozenset[str]) -> None:
        self.position = position
        self.unknown: list[Entry] = []
        """The fields that the schema lacks, as they were written."""
        self._descriptor, self._word_fields = descriptor, word_fields
        self._values: dict[str, list[tuple[Any, Position]]] = {}
        self._read: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._descriptor.fields_by_name:
            raise AttributeError(name)
        return self[name]

    def __getitem__(self, name: str) -> Any:
        field = self._descriptor.fields_by_name[name]
        self._read.add(name)
        values = [value for value, _ in self._values.get(name, ())]
        if _is_repeated(field):
            return tuple(values)
        if values:
            return values[0]
        if field.message_type:
            return Message(field.message_type, self.position, self._word_fields)
        if field.enum_type:
            return field.enum_type.values_by_number[field.default_value].name
        default = field.default_value
        return float(f"{default:.7g}") if field.type == Field.TYPE_FLOAT else default

    def has(self, name: str) -> bool:
        """Whether the file sets a field. Asking does not mark the field as read."""
        return name in self._values

    def given(self) -> tuple[str, ...]:
        """The names of the known fields that the file sets."""
        return tuple(self._values)

    def unread(self) -> tuple[str, ...]:
        """The known fields that the file sets and nothing has read."""
        return tuple(name for name in self._values if name not in self._read)

    def content(self) -> object:
        """The message's values without their lines, for comparing two messages."""
        known = {
            name: [v.content() if isinstance(v, Message) else v for v, _ in values]
            for name, values in self._values.items()
        }
        return known, list(map(_entry_content, self.unknown))

    def at(self, name: str, index: int = 0) -> Position:
        """The position of a field's value, or of the message if the field is not set."""
        found = self._values.get(name, ())
        return found[index][1] if index < len(found) else self.position

    def put(self, name: str, value: Any, position: Position) -> None:
        """Set a field, or append to a repeated one. Importers use it to upgrade old syntax."""
        repeated = _is_repeated(self._descriptor.fields_by_name[name])
        kept = self._values.get(name, []) if repeated else []
        self._values[name] = [*kept, (value, position)]
        self._read.discard(name)

    def pop(self, name: str) -> list[tuple[Any, Position]]:
        """Remove a field, and return each of its values with its position."""
        return self._values.pop(name, [])

    def child(self, name: str) -> "Message":
        """The submessage in a field, created if it is unset. A repeated field gets a new one."""
        field = self._descriptor.fields_by_name[name]
        if _is_repeated(field) or not self.has(name):
            self.put(
                name, Message(field.message_type, self.position, self._word_fields), self.position
            )
        found: Message = self._values[name][-1][0]
        return found

    def skip(self, *names: str) -> None:
        """Mark the named fields, or else all, as read, together with their submessages."""
        if not names:
            self.unknown = []
        for name in names or self.given():
            self._read.add(name)
            for inner in self._submessages(name):
                inner.skip()

    def report_unread(self, problems: Problems, subject: str = "") -> None:
        """Add a problem for each unknown field, and for each that is set but was never read."""
        prefix = f"{subject}: " if subject else ""
        for entry in self.unknown:
            hint = suggest(entry.name, self._descriptor.fields_by_name)
            near = hint if hint and hint.startswith("did you mean") else None
            problems.add(f'{prefix}unknown field "{entry.name}"', entry.position, hint=near)
        for name in self._values:
            if name not in self._read:
                problems.add(f'{prefix}"{name}" is not supported here', self.at(name))
                continue
            for inner in self._submessages(name):
                label = inner._values.get("name")
                named = f'{name.removesuffix("s")} "{label[0][0]}"' if label else name
                inner.report_unread(problems, f"{prefix}{named}")

    def fill(self, entries: Iterable[Entry], problems: Problems) -> "Message":
        """Set the fields from parsed entries. A wrong value goes to ``problems``, and stays unset."""
        for entry in entries:
            name, at = entry.name, entry.position
            if (field := self._descriptor.fields_by_name.get(name)) is None:
                self.unknown.append(entry)
            elif self.has(name) and not _is_repeated(field):
                detail = f"it is first given at {self.at(name)}"
                problems.add(f'"{name}" is given twice', at, detail=detail, hint="keep one")
            elif (value := self._parse_value(field, entry, problems)) is not None:
                self._values.setdefault(name, []).append((value, at))
        return self

    def _parse_value(self, field: Any, entry: Entry, problems: Problems) -> Any:
        value, hint = entry.value, None
        if field.message_type and isinstance(value, tuple):
            return Message(field.message_type, entry.position, self._word_fields).fill(
                value, problems
            )
        if isinstance(value, str) and not field.message_type:
            try:
                return (
                    str(value)
                    if field.full_name in self._word_fields
                    else _parse_scalar(field, value)
                )
            except (ValueError, KeyError, OverflowError):
                hint = suggest(value, field.enum_type.values_by_name) if field.enum_type else None
        shown = "a block" if isinstance(value, tuple) else value[:60]
        if isinstance(value, Quoted):
            shown, hint = f'"{shown}"', "write it without quotes"
        message = f'"{entry.name}" should be {_expected(field)}, not {shown}'
        problems.add(message, entry.position, hint=hint)
        return None

    def _submessages(self, name: str) -> Iterator["Message"]:
        return (value for value, _ in self._values.get(name, ()) if isinstance(value, Message))


def _entry_content(entry: Entry) -> object:
    value = entry.value
    return entry.name, value if isinstance(value, str) else list(map(_entry_content, value))


def _is_repeated(field: Any) -> bool:
    if hasattr(field, "is_repeated"):  # protobuf 7 dropped `label`, and 5 has nothing else
        return bool(field.is_repeated)
    return bool(field.label == Field.LABEL_REPEATED)


def _parse_scalar(field: Any, text: str) -> Any:
    """Convert the text of a scalar or enum field to its value. Wrong text raises."""
    if isinstance(text, Quoted) != (field.type in (Field.TYPE_STRING, Field.TYPE_BYTES)):
        raise ValueError(text)
    if isinstance(text, Quoted):
        return str(text) if field.type == Field.TYPE_STRING else text.encode()
    if len(text) > 400 or not text.isascii():
        raise ValueError(text)
    if field.enum_type:
        by_number = re.fullmatch(r"-?\d+", text)
        values = field.enum_type.values_by_number if by_number else field.enum_type.values_by_name
        return values[int(text) if by_number else text].name
    if field.type == Field.TYPE_BOOL:
        return text_format.ParseBool(text)
    if field.type in _RANGES:
        if (whole := text_format.ParseInteger(text, True, True)) not in _RANGES[field.type]:
            raise ValueError(text)
        return whole
    number = text_format.ParseFloat(text)
    if math.isnan(number) or (field.type == Field.TYPE_FLOAT and abs(number) > _FLOAT32_MAX):
        raise ValueError(text)
    return number


def _expected(field: Any) -> str:
    """How an error message describes the values that a field takes."""
    if field.type in _RANGES:
        span = _RANGES[field.type]
        return f"a whole number from {span.start:,} to {span.stop - 1:,}"
    return {
        Field.TYPE_MESSAGE: "a block in braces",
        Field.TYPE_ENUM: "one of its named values",
        Field.TYPE_BOOL: "true or false",
        Field.TYPE_STRING: "text in quotes",
        Field.TYPE_BYTES: "text in quotes",
    }.get(field.type, "a finite number")

"""Protobuf schemas declared in Python, so that no protoc is needed, and reading files with them."""

import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from singax.base.downloads import check_not_placeholder
from singax.base.errors import InputError, Problems
from singax.base.files import display_path, reading
from singax.base.position import Position
from singax.importers.protobuf.message import Message
from singax.importers.protobuf.text_format import parse_entries, read_entries

MAX_BINARY_BYTES = 2**31 - 1
"""The largest message that protobuf's binary format can hold."""

_Field = descriptor_pb2.FieldDescriptorProto
_SCALARS = ("int32", "int64", "uint32", "uint64", "float", "double", "bool", "string", "bytes")
_DECLARATION = re.compile(r"(\d+) (\w+) (\w+)(\[\]|\[packed\])?(?: = (.*))?")


class Schema:
    """A protobuf schema, whose messages and enums are each declared in a short text.

    A field is ``NUMBER NAME TYPE``, then ``[]`` or ``[packed]`` if it repeats, or ``= DEFAULT``.
    Semicolons or line breaks separate the fields. The type ``word`` is a string that may be written
    with or without quotes. An enum's values count up from 0, or from the last number given.

    >>> schema = Schema(
    ...     {"Pool": "1 method Method = AVE; 2 kernel uint32[]; 3 eps float = 1e-5"},
    ...     enums={"Method": "MAX AVE STOCHASTIC=5"},
    ... )
    >>> pool = schema.parse_text("kernel: [3, 2]", "Pool", Problems())
    >>> pool.method, pool.kernel, pool.eps, pool.has("eps")
    ('AVE', (3, 2), 1e-05, False)
    """

    def __init__(self, messages: Mapping[str, str], enums: Mapping[str, str] | None = None) -> None:
        self._messages, self._enums = dict(messages), dict(enums or {})

    def read_text(self, path: Path, name: str, problems: Problems) -> Message:
        """Read a protobuf text file as a message of the type ``name``.

        Wrong values go to ``problems``, and a syntax error raises. Unknown fields wait for
        `Message.report_unread`, since they are no mistake in a layer that is left out.
        """
        return self.new(name, Position(display_path(path))).fill(read_entries(path), problems)

    def parse_text(self, text: str, name: str, problems: Problems) -> Message:
        return self.new(name, Position("<text>")).fill(parse_entries(text, "<text>"), problems)

    def new(self, name: str, position: Position) -> Message:
        """An empty message of the type ``name``."""
        return Message(self._descriptor(name), position, self._word_fields)

    def message_class(self, name: str) -> Any:
        """The protobuf runtime's class for a message type, for the binary format."""
        return message_factory.GetMessageClass(self._descriptor(name))

    def read_binary(self, path: Path, name: str, what: str) -> Any:
        """Read a binary protobuf file as an instance of `message_class`.

        Args:
            what: How errors describe what the file should be, such as "a Caffe model".
        """
        at = Position(display_path(path))
        with reading(path):
            if path.stat().st_size > MAX_BINARY_BYTES:
                raise InputError(f"{what} can hold at most 2 GiB, and this file is larger", at)
            raw = path.read_bytes()
        check_not_placeholder(raw, path)
        if not raw:
            raise InputError(f"the file is empty; it should be {what}", at)
        try:
            return self.message_class(name).FromString(raw)
        except (DecodeError, UnicodeDecodeError, RecursionError):
            hint = "compare its size with the original's, and download or copy it again"
            raise InputError(f"the file is cut off, damaged or not {what}", at, hint=hint) from None

    def _descriptor(self, name: str) -> Any:
        return self._pool.FindMessageTypeByName(name)

    @cached_property
    def _fields(self) -> list[tuple[str, re.Match[str]]]:
        found = []
        for message, text in self._messages.items():
            for line in filter(str.strip, re.split(r"[;\n]", text)):
                if not (match := _DECLARATION.fullmatch(" ".join(line.split()))):
                    raise ValueError(f"{message}: cannot read the declaration {line!r}")
                found.append((message, match))
        return found

    @cached_property
    def _word_fields(self) -> frozenset[str]:
        return frozenset(
            f"{owner}.{field[2]}" for owner, field in self._fields if field[3] == "word"
        )

    @cached_property
    def _pool(self) -> Any:
        file = descriptor_pb2.FileDescriptorProto(name="schema.proto", syntax="proto2")
        for name, values in self._enums.items():
            # Within a message of its own, since enums that share a scope may not share a value.
            enum, number = file.message_type.add(name=name).enum_type.add(name="Value"), 0
            for value in values.split():
                label, _, given = value.partition("=")
                number = int(given or number)
                enum.value.add(name=label, number=number)
                number += 1
        messages = {name: file.message_type.add(name=name) for name in self._messages}
        for owner, declaration in self._fields:
            self._declare(messages[owner].field.add(), *declaration.groups())
        pool = descriptor_pool.DescriptorPool()
        pool.AddSerializedFile(file.SerializeToString())
        return pool

    def _declare(
        self,
        field: Any,
        number: str,
        name: str,
        kind: str,
        repeats: str | None,
        default: str | None,
    ) -> None:
        field.name, field.number = name, int(number)
        field.label = _Field.LABEL_REPEATED if repeats else _Field.LABEL_OPTIONAL
        if kind in self._enums:
            field.type, field.type_name = _Field.TYPE_ENUM, f".{kind}.Value"
        elif kind in _SCALARS or kind == "word":
            field.type = getattr(_Field, "TYPE_" + kind.replace("word", "string").upper())
        else:
            field.type, field.type_name = _Field.TYPE_MESSAGE, f".{kind}"
        if repeats == "[packed]":
            field.options.packed = True
        if default is not None:
            field.default_value = default.strip('"')

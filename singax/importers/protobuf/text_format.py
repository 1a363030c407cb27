"""A parser of protobuf's text format that needs no schema and keeps the line of each field.

The protobuf runtime's own parser stops at the first unknown field and keeps no lines.
"""

import re
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_encoding

from singax.base.downloads import check_not_placeholder
from singax.base.errors import InputError
from singax.base.files import display_path, reading
from singax.base.position import Position
from singax.base.text_files import decode_text

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_FIELDS = 200_000

_TOKEN = re.compile(
    r"""(?P<blank>(?:\s|\#[^\n]*)+)
      | (?P<string>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')
      | (?P<word>-?[ \t]*[\w.][\w.+-]*)
      | (?P<mark>.)""",
    re.VERBOSE,
)
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_ESCAPES = frozenset("abfnrtvxuU01234567\\'\"")
_CLOSERS = {"{": "}", "<": ">"}


class Quoted(str):
    """A field's value that was written in quotes, as opposed to a number or an enum's name."""


@dataclass(frozen=True)
class Entry:
    """One field of a protobuf text file. Its value is a bare word, `Quoted` text or nested entries."""

    name: str
    value: "str | tuple[Entry, ...]"
    position: Position


def read_entries(path: Path) -> tuple[Entry, ...]:
    """Parse a protobuf text file. A syntax error, or a file over the size limits, raises."""
    name = display_path(path)
    with reading(path), path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    check_not_placeholder(raw, path)
    if len(raw) > MAX_BYTES:
        message = f"a text definition may hold at most {MAX_BYTES >> 20} MiB"
        raise InputError(message, Position(name))
    return parse_entries(decode_text(raw, path, key=None), name)


def parse_entries(text: str, name: str) -> tuple[Entry, ...]:
    """Parse protobuf text, whose errors name the file ``name``."""
    return _Parser(text, name).fields(None, 0)


class _Parser:
    """A recursive-descent parser of protobuf text, with one token of lookahead."""

    def __init__(self, text: str, name: str) -> None:
        text = re.sub(r"\r\n?", "\n", text).rstrip("\x1a")
        self._name, self._lines = name, text.split("\n")
        self._matches = _TOKEN.finditer(text)
        self._line = self._count = 0
        self._kind = self._text = ""
        self._advance()

    def _advance(self) -> str:
        """Move to the next token, and return the one before it. At the end the token is empty."""
        passed, self._kind, self._text, line = self._text, "", "", self._line
        for match in self._matches:
            if match.lastgroup != "blank":
                self._kind, self._text, self._line = str(match.lastgroup), match[0], line
                break
            line += match[0].count("\n")
        return passed

    def _take(self, *marks: str) -> bool:
        """Consume the current token if it is one of these punctuation marks, and say if it was."""
        if self._kind != "mark" or self._text not in marks:
            return False
        self._advance()
        return True

    @property
    def _position(self) -> Position:
        return Position(self._name, self._line + 1, self._lines[self._line])

    def fields(self, opened: Entry | None, depth: int) -> tuple[Entry, ...]:
        """Parse fields up to the closing brace ``opened.value``, or to the end of the text."""
        if depth > MAX_DEPTH:
            raise InputError(f"fields are nested more than {MAX_DEPTH} deep", self._position)
        entries: list[Entry] = []
        while self._kind or opened:
            if opened and self._take(str(opened.value)):
                break
            if opened and not self._kind:
                message = f'the file ends inside "{opened.name}": it is cut off, or lacks a brace'
                raise InputError(message, opened.position)
            at, name = self._position, self._field_name()
            entries += self._values(name, at, depth)
            self._take(",", ";")
        return tuple(entries)

    def _field_name(self) -> str:
        """Parse the name of a field, or of an extension in square brackets."""
        extension = self._take("[")
        if not all(map(_NAME.fullmatch, self._text.split(".") if extension else [self._text])):
            raise self._expected("the name of a field")
        name = self._advance()
        if extension and not self._take("]"):
            raise self._expected('"]"')
        return f"[{name}]" if extension else name

    def _values(self, name: str, at: Position, depth: int) -> list[Entry]:
        if not self._take(":") and self._text not in (*_CLOSERS, "["):
            raise self._expected(f'":" or "{{" after "{name[:60]}"')
        if not self._take("["):
            return [self._value(name, at, depth)]
        entries: list[Entry] = []
        while not self._take("]"):
            if entries and not self._take(","):
                raise self._expected('"," or "]"')
            entries.append(self._value(name, self._position, depth))
        return entries

    def _value(self, name: str, at: Position, depth: int) -> Entry:
        self._count += 1
        if self._count > MAX_FIELDS:
            raise InputError(f"the file holds over {MAX_FIELDS:,} fields", at)
        if self._text in _CLOSERS:
            opened = Entry(name, _CLOSERS[self._advance()], at)
            return Entry(name, self.fields(opened, depth + 1), at)
        if self._kind == "word":
            return Entry(name, "".join(self._advance().split()), at)
        if self._kind != "string":
            raise self._expected(f'a value for "{name[:60]}"')
        pieces = []
        while self._kind == "string":
            pieces.append(self._advance()[1:-1])
        try:
            if not _ESCAPES.issuperset(re.findall(r"\\(.)", "".join(pieces))):
                raise ValueError
            return Entry(name, Quoted(b"".join(map(text_encoding.CUnescape, pieces)).decode()), at)
        except ValueError:
            hint = "a backslash starts an escape: write paths with /"
            raise InputError(f'the text of "{name}" has a wrong escape', at, hint=hint) from None

    def _expected(self, what: str) -> InputError:
        if not self._kind:
            return InputError(
                f"the file ends where {what} should be: it is cut off", self._position
            )
        hints = {
            **dict.fromkeys("\"'", "close the quote on the same line"),
            **dict.fromkeys("\u201c\u201d\u2018\u2019", 'use plain quotes: "'),
            "`": "remove the Markdown fences",
            "<": "if a merge left its markers here, resolve the conflict",
            "/": "a comment starts with #",
            "}": "there may be one closing brace too many",
        }
        message = f"expected {what}, not {self._text[:60]!r}"
        return InputError(message, self._position, hint=hints.get(self._text))

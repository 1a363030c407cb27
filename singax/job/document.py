"""Parsing a YAML or JSON job file into a document: dictionaries and lists with line numbers.

Scalars stay text until validation (see `singax.base.options`), and nothing in a file can construct
a Python object.
"""

import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from singax.base.errors import InputError, Problems
from singax.base.files import display_path, reading
from singax.base.options import Scalar
from singax.base.position import Position
from singax.base.text_files import decode_text
from singax.data.sources.tables.frame import as_table

MAX_BYTES = 4 * 2**20
MAX_DEPTH = 32
MAX_VALUES = 500_000
"""The most values that a job file may hold, with its YAML aliases expanded."""

_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_PLAIN_TAG = re.compile(r"!|tag:yaml.org,2002:(str|int|float|bool|map|seq)")
_SURROGATES = re.compile(r"(?<!\\)\\ud[89ab][\da-f]{2}\\ud[c-f][\da-f]{2}", re.IGNORECASE)
_NULLS = ("", "~", "null", "Null", "NULL")


class Table(dict[str, Any]):
    """A dictionary from a job file that records its own source position and each key's.

    Attributes:
        optional: Of a table of variables, those that need not be used, until they are set again.
    """

    def __init__(self, position: Position | None = None) -> None:
        self.position = position
        self.positions: dict[str, Position | None] = {}
        self.optional: frozenset[str] = frozenset()

    def put(self, key: str, value: Any, position: Position | None) -> None:
        """Set a key's value and source position."""
        self[key], self.positions[key] = value, position
        if key in self.optional:
            self.optional -= {key}

    def at(self, key: str) -> Position | None:
        """The source position of ``key``, or of the table itself if the key has none recorded."""
        return self.positions.get(key, self.position)

    def pick(self, keys: Any) -> "Table":
        """A shallow copy of the table with only the given keys. Absent ones are skipped."""
        table = Table(self.position)
        for key in keys:
            if key in self:
                table.put(key, self[key], self.at(key))
        table.optional = self.optional
        return table


def from_python(value: Any) -> Any:
    """Convert plain dictionaries and lists to a document, without source positions."""
    if isinstance(value, list | tuple):
        return [from_python(item) for item in value]
    if not isinstance(value, Mapping):
        return value
    if isinstance(kind := value.get("type"), str) and kind == "frame":
        value = {**value, "rows": as_table(value.get("rows"))}  # Its cells are no part of the job.
    table = Table()
    table.update((key, from_python(item)) for key, item in value.items())
    return table


def read_document(path: Path, problems: Problems) -> Table:
    """Parse a YAML or JSON job file into a `Table`.

    A repeated key is added to ``problems``. A file that cannot be parsed raises an `InputError`.
    """
    name = display_path(path)
    with reading(path), path.open("rb") as file:
        raw = file.read(MAX_BYTES + 1)
    if len(raw) > MAX_BYTES:
        raise InputError(f"a job file may hold at most {MAX_BYTES >> 20} MiB", Position(name))
    text = decode_text(raw, path, key=None)
    if text.lstrip().startswith("{"):
        # What JSON has and YAML lacks: tabs as indentation, and escapes in surrogate pairs.
        text = _SURROGATES.sub(lambda pair: json.loads(f'"{pair[0]}"'), text.replace("\t", " "))
    # Pasting from a web page turns the spaces that structure a file into no-break ones.
    text = re.sub(r"(?m)(^[ \xa0-]*|:)\xa0", lambda match: match[0].replace("\xa0", " "), text)
    document = _Parser(text, name, path.absolute().parent, problems).parse()
    if not isinstance(document, Table):
        raise InputError(
            "the file is empty" if document is None else "a job is a mapping of sections",
            Position(name, 1),
            hint="it needs data:, net: and train:; `singax init DIR` writes an example",
        )
    return document


def parse_value(text: str, origin: str, problems: Problems) -> Any:
    """Parse a YAML value from the command line. Paths in it are relative to the working folder."""
    return _Parser(text, origin, Path.cwd(), problems, numbered=False).parse()


class _Parser:
    """Builds a document from PyYAML's event stream, keeping line numbers and limiting its size."""

    def __init__(
        self, text: str, name: str, folder: Path, problems: Problems, *, numbered: bool = True
    ) -> None:
        self._text, self._name, self._folder, self._problems = text, name, folder, problems
        self._lines = re.split(r"\r\n|[\r\n\x85\u2028\u2029]", text) if numbered else None
        self._anchors: dict[str, tuple[Any, int]] = {}
        self._values = 0

    def parse(self) -> Any:
        try:
            # libyaml refuses the escapes that stand for a path's bytes if it is not UTF-8.
            events = yaml.parse(self._text, yaml.SafeLoader if "\\uDC" in self._text else _Loader)
            documents = [
                (self._value(next(events), events, 0), event)
                for event in events
                if isinstance(event, yaml.DocumentStartEvent)
            ]
        except yaml.MarkedYAMLError as error:
            raise self._syntax_error(error) from None
        except yaml.reader.ReaderError as error:
            line = self._text.encode()[: error.position].count(b"\n")
            raise InputError("there is a control character here", self._line(line)) from None
        filled = [(value, event) for value, event in documents if value is not None]
        if len(filled) > 1:
            raise InputError("a second YAML document starts here", self._position(filled[1][1]))
        return filled[0][0] if filled else None

    def _syntax_error(self, error: yaml.MarkedYAMLError) -> InputError:
        at = self._line(error.problem_mark.line if error.problem_mark else 0)
        opened = error.context_mark
        detail = f"{error.context} that starts on line {opened.line + 1}" if opened else None
        hint = "check the indentation, and that each bracket and quote is closed"
        if "\t" in (at.text or ""):
            hint = "indent with spaces, not tabs"
        elif re.search(r"[\s\[,]\$\{", at.text or ""):
            hint = 'inside {} or [], arithmetic needs quotes, as in "${4 * width}"'
        elif error.context == "while scanning an alias":
            hint = 'a value that starts with * needs quotes, as in "*.bias"'
        elif (at.text or "").startswith("```"):
            hint = "remove the Markdown fences around the job"
        return InputError(f"invalid YAML: {error.problem}", at, detail=detail, hint=hint)

    def _line(self, index: int) -> Position:
        if self._lines is None:
            return Position(self._name)
        index = min(index, len(self._lines) - 1)
        return Position(self._name, index + 1, self._lines[index])

    def _position(self, event: Any) -> Position:
        return self._line(event.start_mark.line)

    def _value(self, event: Any, events: Iterator[Any], depth: int) -> Any:
        before = self._values
        if isinstance(event, yaml.AliasEvent):
            return self._alias(event, depth)
        self._count(1, depth, event)
        if event.tag and not _PLAIN_TAG.fullmatch(event.tag):
            raise InputError(f"the tag {event.tag} is not supported", self._position(event))
        if isinstance(event, yaml.ScalarEvent):
            value: Any = self._scalar(event)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, events, depth + 1) for item in _members(events)]
        else:
            value = self._table(event, events, depth)
        if event.anchor:
            self._anchors[event.anchor] = value, self._values - before
        return value

    def _count(self, values: int, depth: int, event: Any) -> None:
        self._values += values
        if depth > MAX_DEPTH:
            raise InputError(f"values are nested more than {MAX_DEPTH} deep", self._position(event))
        if self._values > MAX_VALUES:
            message = f"with its aliases expanded, the file holds over {MAX_VALUES:,} values"
            raise InputError(message, self._position(event))

    def _alias(self, event: Any, depth: int) -> Any:
        if event.anchor not in self._anchors:
            raise InputError(
                f"*{event.anchor} refers to no finished anchor",
                self._position(event),
                hint="put text that starts with * in quotes",
            )
        value, size = self._anchors[event.anchor]
        self._count(size, depth, event)
        self._count(0, depth + _depth(value), event)
        return value

    def _scalar(self, event: Any) -> Scalar | None:
        if not event.style and event.value in _NULLS:
            return None
        scalar = Scalar(event.value)
        scalar.folder, scalar.quoted = self._folder, bool(event.style)
        scalar.position = self._position(event)
        return scalar

    def _table(self, start: Any, events: Iterator[Any], depth: int) -> Table:
        table = Table(self._position(start))
        for event in _members(events):
            at = self._position(event)
            if not isinstance(event, yaml.ScalarEvent):
                raise InputError("a key should be a plain name", at)
            key, value = event.value, self._value(next(events), events, depth + 1)
            if key in table:
                first = table.positions[key] or at
                detail = f"it is first given at {first}" if first.line else None
                self._problems.add(
                    f'the key "{key}" is given twice', at, detail=detail, hint="keep one"
                )
            else:
                table.put(key, value, at)
        return _merged(table)


def _members(events: Iterator[Any]) -> Iterator[Any]:
    """Yield the first event of each item, up to the end of the current YAML list or mapping."""
    while not isinstance(event := next(events), yaml.CollectionEndEvent):
        yield event


def _depth(value: Any) -> int:
    if not isinstance(value, dict | list):
        return 0
    return 1 + max(map(_depth, value.values() if isinstance(value, dict) else value), default=0)


def _merged(table: Table) -> Table:
    """Apply YAML's merge key ``<<``, whose mappings supply the keys that the table lacks."""
    bases = table.pop("<<", [])
    for base in bases if isinstance(bases, list) else [bases]:
        if not isinstance(base, Table):
            raise InputError("<< takes a mapping, or a list of them", table.at("<<"))
        for key in base:
            if key not in table:
                table.put(key, base[key], base.at(key))
    return table

"""Decoding text files, and the type of the ``encoding`` keys."""

import codecs
import gzip
import io
import itertools
import logging
import math
import os
import re
import shutil
import tempfile
import weakref
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Annotated, Any, TextIO, cast

import pydantic

from singax.base.errors import InputError
from singax.base.files import display_path, reading
from singax.base.position import Position

log = logging.getLogger("singax")

_UNICODE = ("utf_8", "utf_16")
_USUAL = (*_UNICODE, "cp1252")
_KEY = "`encoding` (or --encoding)"
_EXAMPLES = "such as utf-8, cp1252, cp1251, shift_jis or gbk"
_BLOCK = 1 << 18


def codec_name(name: str) -> str:
    """charset-normalizer's spelling of an encoding's name. Raises `InputError` if it has none."""
    from charset_normalizer.constant import IANA_SUPPORTED
    from charset_normalizer.utils import iana_name

    try:
        found = iana_name(codecs.lookup(name).name.removesuffix("-sig"))
    except (LookupError, ValueError):
        found = ""
    if found not in IANA_SUPPORTED:
        raise InputError(f'there is no encoding "{name}"; give one {_EXAMPLES}')
    return found


def _parse_encodings(value: Any) -> str | tuple[str, ...]:
    names = value if isinstance(value, list | tuple) else [value]
    if not names or not all(isinstance(name, str) for name in names):
        raise ValueError(f"it should name an encoding, {_EXAMPLES}")
    if len({codec_name(name) for name in names} - {*_UNICODE}) > 1:
        raise ValueError("beside utf-8 and utf-16 it can name only one, as others look alike")
    return str(value) if isinstance(value, str) else tuple(map(str, names))


Encodings = Annotated[str | tuple[str, ...], pydantic.BeforeValidator(_parse_encodings)]
"""A text file's encoding, or a list of UTF-8, UTF-16 and one other that it may have."""


def or_unicode(encoding: Encodings | None) -> tuple[str, ...] | None:
    """The encodings that a file may have, given the ``encoding`` of another from the same user."""
    others = [name for name in _codec_names(encoding or ()) if name not in _UNICODE]
    return (*_UNICODE, *others) if others else None


def _codec_names(encoding: Encodings) -> list[str]:
    return [codec_name(name) for name in ([encoding] if isinstance(encoding, str) else encoding)]


def read_text(path: Path, encoding: Encodings | None = None, key: str | None = _KEY) -> str:
    """Read a text file. The other arguments are those of `decode_text`."""
    with reading(path):
        raw = path.read_bytes()
    return decode_text(raw, path, encoding, key)


def decode_text(
    raw: bytes, path: Path, encoding: Encodings | None = None, key: str | None = _KEY
) -> str:
    """Decode a file's bytes, with a warning if they are not Unicode and no encoding is stated.

    Args:
        encoding: By default UTF-8, UTF-16 with a byte order mark, or Windows-1252.
        key: The setting that states the encoding, for messages. None if there is no such setting.
    """
    if (found := _decoded(raw, encoding)) is None:
        raise _undecodable(raw, path, encoding, _advice(key))
    text, codec = found
    if not encoding and codec not in _UNICODE:
        _warn_of_windows_1252(path, text, 1, _advice(key))
    return text.removeprefix("\N{BYTE ORDER MARK}")


def _decoded(raw: bytes, encoding: Encodings | None) -> tuple[str, str] | None:
    """The text and the name of its encoding, or None if the bytes are no text in any allowed one."""
    from charset_normalizer import from_bytes

    # Scoring one byte turns off the library's test for prose, which tables of symbols fail.
    best = from_bytes(
        raw,
        cp_isolation=_codec_names(encoding or _USUAL),
        cp_exclusion=["utf_8"] if b"\0" in raw else [],  # UTF-16 of ASCII is valid UTF-8 too.
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    return None if best is None or "\0" in (text := str(best)) else (text, best.encoding)


@contextmanager
def unzipped(path: Path, copy: Path | None = None) -> Iterator[IO[bytes]]:
    """Open a file, or its ``copy``, and decompress it if it starts as gzip does."""
    with reading(path), ExitStack() as stack:
        file = stack.enter_context((copy or path).open("rb"))
        try:
            zipped = file.peek(2).startswith(b"\x1f\x8b")
            yield cast(IO[bytes], stack.enter_context(gzip.open(file))) if zipped else file
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            cause = "cut off" if isinstance(error, EOFError) else "damaged"
            at, hint = Position(display_path(path)), "download or copy it again"
            raise InputError(f"this gzip archive is {cause}", at, hint=hint) from None


class TextFile:
    """A text file, gzipped or not, that can be read many times without being held in memory.

    It has the encoding that `decode_text` gives its first block of lines that is not UTF-8.
    """

    def __init__(self, path: Path, encoding: Encodings | None = None) -> None:
        self.path, self.name = path, display_path(path)
        self._copy = None if path.is_file() else self._copy_of_pipe()
        self._codec = self._checked_codec(encoding)
        if not encoding and self._codec not in _UNICODE:
            with self.open() as text:
                line, first = next((n, one) for n, one in enumerate(text, 1) if not one.isascii())
            _warn_of_windows_1252(path, first, line, _advice(_KEY))

    @contextmanager
    def open(self, newline: str | None = "") -> Iterator[TextIO]:
        """Read from the start, past any byte order mark. ``newline`` is as for the built-in."""
        with (
            unzipped(self.path, self._copy) as file,
            io.TextIOWrapper(file, self._codec, newline=newline) as text,
        ):
            try:
                marks = len(start := text.read(2)) - len(start.lstrip("\N{BYTE ORDER MARK}"))
                text.seek(0)
                text.read(marks)
                yield text
            except UnicodeDecodeError:
                raise InputError(
                    "the file changed while it was read", Position(self.name)
                ) from None

    def position(self, line: int) -> Position:
        """The position of a line with its text, for which the file is read up to there."""
        with self.open() as text:
            found = next(itertools.islice(text, line - 1, None), "")
        return Position(self.name, line, found.rstrip("\r\n"))

    def _copy_of_pipe(self) -> Path:
        with reading(self.path), self.path.open("rb") as pipe:
            descriptor, name = tempfile.mkstemp(prefix="singax-")
            weakref.finalize(self, Path(name).unlink, missing_ok=True)
            with os.fdopen(descriptor, "wb") as copy:
                shutil.copyfileobj(pipe, copy)
        return Path(name)

    def _checked_codec(self, encoding: Encodings | None) -> str:
        """The file's encoding. Raises `InputError` unless all of it is text in that one."""
        with unzipped(self.path, self._copy) as file:
            for block in _blocks(file):
                if not encoding and block.isascii() and b"\0" not in block:
                    continue
                if (found := _decoded(block, encoding)) is None or found[1] != "utf_8":
                    break
            else:
                return "utf_8"
            seen = file.tell()
            if found and _is_text(file, found[1]):
                return found[1]
            seen = max(seen, file.tell())
            file.seek(0)
            start = file.read(seen) + file.readline(_BLOCK)
        raise _undecodable(start, self.path, encoding, _advice(_KEY))


def _blocks(file: IO[bytes]) -> Iterator[bytes]:
    """Cut a file before line ends, so that no character is split."""
    rest = b""
    while more := file.read(_BLOCK):
        block = rest + more
        cut = max(block.rfind(b"\n"), block.rfind(b"\r"), 0)
        if (
            cut and b"\0" in block
        ):  # Finish the character, of four bytes in UTF-32 or two in UTF-16.
            width = 4 if b"\0\0\0" in block else 2
            cut += width - cut % width
        yield block[:cut]
        rest = block[cut:]
    yield rest


def _is_text(file: IO[bytes], codec: str) -> bool:
    """Whether a whole file decodes, with no zeros. Reading stops where it does not."""
    file.seek(0)
    try:
        texts = codecs.iterdecode(iter(partial(file.read, _BLOCK), b""), codec)
        return not any("\0" in text for text in texts)
    except UnicodeError:
        return False


def _advice(key: str | None) -> str:
    return f"state its encoding with {key}, {_EXAMPLES}" if key else "save it as UTF-8"


def _warn_of_windows_1252(path: Path, text: str, first_line: int, advice: str) -> None:
    """Warn of the guess, with the line and the word of the first character that is not ASCII."""
    at = next(re.finditer(r"[^\0-\x7f]", text)).start()
    words = re.findall(r'[^ \t\r\n,;|"]+', text[max(at - 20, 0) : at + 20])
    word = next(word for word in words if not word.isascii())
    line = first_line - 1 + len(text[: at + 1].splitlines())
    message = '%s is not Unicode, so it is read as Windows-1252, with "%s" in line %d; %s'
    log.warning(message, display_path(path), repr(word)[1:-1], line, advice)


def _undecodable(raw: bytes, path: Path, encoding: Encodings | None, advice: str) -> InputError:
    """The error for a file that is refused, at the line of its first invalid byte."""
    name = codecs.lookup(_codec_names(encoding or "utf_8")[-1]).name
    at, cause = raw.find(b"\0"), "this is not a text file: it has a zero byte, or is cut off"
    try:
        raw.decode(name)
    except UnicodeDecodeError as error:
        if encoding or at < 0:
            at, cause = error.start, f"the byte {raw[error.start]:#04x} is not valid in {name}"
    line = len((raw[:at].decode(name, "replace") + ".").splitlines())
    return InputError(cause, Position(display_path(path), line), hint=advice)

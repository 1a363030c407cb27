"""Decoding text files, and the type of the ``encoding`` keys."""

import codecs
import logging
import math
import re
from pathlib import Path
from typing import Annotated, Any

import pydantic

from singax.base.errors import InputError
from singax.base.files import display_path, reading
from singax.base.position import Position

log = logging.getLogger("singax")

_UNICODE = ("utf_8", "utf_16")
_USUAL = (*_UNICODE, "cp1252")
_KEY = "`encoding` (or --encoding)"
_EXAMPLES = "such as utf-8, cp1252, cp1251, shift_jis or gbk"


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
    from charset_normalizer import from_bytes

    # Scoring one byte turns off the library's test for prose, which tables of symbols fail.
    best = from_bytes(
        raw,
        cp_isolation=_codec_names(encoding or _USUAL),
        steps=1,
        chunk_size=1,
        threshold=math.inf,
        preemptive_behaviour=False,
    ).best()
    advice = f"state its encoding with {key}, {_EXAMPLES}" if key else "save it as UTF-8"
    if best is None or "\0" in (text := str(best)):
        raise _undecodable(raw, path, encoding, advice)
    if not encoding and best.encoding not in _UNICODE:
        line, word = _first_word_beyond_ascii(text)
        message = '%s is not Unicode, so it is read as Windows-1252, with "%s" in line %d; %s'
        log.warning(message, display_path(path), word, line, advice)
    return text.removeprefix("\N{BYTE ORDER MARK}")


def _first_word_beyond_ascii(text: str) -> tuple[int, str]:
    """The line number and the word of a text's first character that is not ASCII."""
    at = next(re.finditer(r"[^\0-\x7f]", text)).start()
    words = re.findall(r'[^ \t\r\n,;|"]+', text[max(at - 20, 0) : at + 20])
    word = next(word for word in words if not word.isascii())
    return len(text[: at + 1].splitlines()), repr(word)[1:-1]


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

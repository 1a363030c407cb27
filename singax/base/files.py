"""File helpers: readable errors for failed reads and writes, atomic writes and text decoding."""

import codecs
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import platformdirs

from singax.base.errors import InputError, suggest
from singax.base.position import Position


def display_path(path: os.PathLike[str] | str) -> str:
    """Format a path for a message: relative if it lies under the working folder, else absolute."""
    absolute = Path(path).absolute()
    inside = absolute.is_relative_to(Path.cwd())
    return str(absolute.relative_to(Path.cwd()) if inside else absolute)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn an `OSError` from reading ``path`` into an `InputError` that names the file."""
    try:
        yield
    except FileNotFoundError:
        names = [other.name for other in path.parent.glob("*")] if path.parent.is_dir() else []
        hint = suggest(path.name, names)
        near = hint if hint and hint.startswith("did you mean") else None
        raise InputError(f"{display_path(path)} does not exist", hint=near) from None
    except OSError as error:
        raise InputError(f"cannot read {display_path(path)}: {error.strerror or error}") from None


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` from writing ``path`` into an `InputError` that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {display_path(path)}: {error.strerror or error}") from None


def decode_text(raw: bytes, path: Path) -> str:
    """Decode a text file's bytes as UTF-8, as UTF-16 with a byte order mark, or as Windows-1252."""
    wide = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for encoding in ["utf-16"] if wide else ["utf-8-sig", "cp1252"]:
        try:
            text = raw.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise InputError(
        "this is not a text file, or it is cut off",
        Position(display_path(path)),
        hint="save it as UTF-8",
    )


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically: yield a temporary path, which replaces ``path`` on success."""
    scratch = path.with_name(f".{os.getpid()}.partial.{path.name}")
    try:
        yield scratch
        with scratch.open("rb") as written:
            os.fsync(written.fileno())
        scratch.replace(path)
    finally:
        scratch.unlink(missing_ok=True)


def cache_folder() -> Path:
    """The folder for downloads, compiled programs and kernel timings; ``$SINGAX_CACHE`` sets it."""
    return Path(os.environ.get("SINGAX_CACHE") or platformdirs.user_cache_dir("singax"))

"""Reading and writing files: readable errors, atomic writes, and outputs that spare the inputs."""

import logging
import os
import shlex
import shutil
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TypeAlias

import platformdirs

from singax.base.errors import InputError, suggest

log = logging.getLogger("singax")

InputFile: TypeAlias = tuple[Path, str]
"""A file that is read, and what it is in a message, such as "the training data"."""

_read_files: ContextVar[dict[Path, str] | None] = ContextVar("read_files", default=None)


def display_path(path: os.PathLike[str] | str) -> str:
    """Format a path for a message: relative if it lies under the working folder, else absolute."""
    absolute = Path(path).absolute()
    inside = absolute.is_relative_to(Path.cwd())
    return str(absolute.relative_to(Path.cwd()) if inside else absolute)


def shell_word(path: object) -> str:
    """Format a path for a command that the user may paste into a shell.

    >>> print(shell_word("runs/001"), shell_word("my runs/[a]"), shell_word("-run"))
    runs/001 'my runs/[a]' ./-run
    """
    text = str(path)
    return shlex.quote(f"./{text}" if text.startswith("-") else text)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn an `OSError` from reading ``path`` into an `InputError` that names the file."""
    record_read(path)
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
def recording_reads() -> Iterator[dict[Path, str]]:
    """Yield a dictionary that collects the file of each `reading` in the block, with its role."""
    files: dict[Path, str] = {}
    token = _read_files.set(files)
    try:
        yield files
    finally:
        _read_files.reset(token)


def record_read(path: Path, role: str = "a file that the job reads") -> None:
    """Add a file to those of `recording_reads`, if they are being collected."""
    if (files := _read_files.get()) is not None:
        files.setdefault(path.absolute(), role)


def files_under(folder: Path) -> Iterator[Path]:
    """Every file under a folder, following links. What cannot be listed is passed over."""
    seen = set()
    for parent, folders, names in os.walk(folder, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
        else:
            seen.add(real)
            yield from (Path(parent, name) for name in names)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` from writing ``path`` into an `InputError` that names the file."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot write {display_path(path)}: {error.strerror or error}") from None


def check_output(path: Path, inputs: Iterable[InputFile]) -> None:
    """Refuse an output that is one of the ``inputs`` under any name, or that cannot be written.

    The inputs are only gone through if the output exists.
    """
    # A folder that is yet to be made must not hide the file, as in new/../train.csv.
    target, cannot = Path(os.path.realpath(path)), f"cannot write {display_path(path)}"
    with writing(path):
        old = _status(path) or _status(target)
        if old and stat.S_ISDIR(old.st_mode):
            raise InputError(f"{cannot}: Is a directory", hint="give a file's name")
        if old is None and path.is_symlink() and not target.parent.is_dir():
            raise InputError(f"{cannot}: it links to {target}, whose folder does not exist")
    if old is None or not stat.S_ISREG(old.st_mode):
        return
    for file, role in inputs:
        if _is_same(file, old):
            shown = display_path(file)
            other_name = "" if shown == display_path(path) else f" ({shown})"
            raise InputError(f"{cannot}: it is {role}{other_name}", hint="give another output")
    if not (old.st_mode & 0o222 and os.access(target, os.W_OK)):
        raise InputError(f"{cannot}: it is read-only", hint="give another output, or remove it")
    if old.st_nlink > 1:
        log.warning("other hard links to %s will keep its old content", display_path(path))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Write a file atomically: yield a temporary path, whose content goes to ``path`` on success.

    A symbolic link is written through, and an existing file keeps its mode and owner. A pipe or a
    device gets the content once it is whole.
    """
    old = _status(path)
    if old and _is_stream(old):
        with tempfile.TemporaryDirectory() as folder:
            yield (scratch := Path(folder, path.name))
            # Opened anew, standard output would not move past the content, and print over it.
            sink = os.dup(1) if _is_same(1, old) else path
            with open(sink, "wb") as stream, scratch.open("rb") as written:  # noqa: PTH123
                shutil.copyfileobj(written, stream)
        return
    target = Path(os.path.realpath(path))
    scratch = target.with_name(f".{os.getpid()}.partial.{path.name[-50:]}")
    scratch.unlink(missing_ok=True)  # a killed process may have had this process's ID
    try:
        scratch.touch(0o600 if old else 0o666, exist_ok=False)
        yield scratch
        with scratch.open("rb") as written:
            if old:
                _copy_permissions(old, written.fileno())
            os.fsync(written.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def create_parent(path: Path) -> None:
    """Create the folder that a file will be written in."""
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)


def write_file(path: Path, content: str | bytes) -> None:
    """Write bytes or UTF-8 text as `replacing` does, with the errors of `writing`."""
    with writing(path), replacing(path) as scratch:
        scratch.write_bytes(content.encode() if isinstance(content, str) else content)


def _status(path: Path) -> os.stat_result | None:
    try:
        return path.stat()
    except FileNotFoundError:
        return None


def _is_same(file: Path | int, status: os.stat_result) -> bool:
    try:
        return os.path.samestat(os.stat(file), status)  # noqa: PTH116 (it may be a descriptor)
    except (OSError, ValueError):
        return False


def _is_stream(status: os.stat_result) -> bool:
    """Whether a file is a pipe or a device, or takes this process's standard output."""
    return not (stat.S_ISREG(status.st_mode) or stat.S_ISDIR(status.st_mode)) or _is_same(1, status)


def _copy_permissions(old: os.stat_result, descriptor: int) -> None:
    # Only root may give a file away, and some file systems have neither owners nor modes.
    for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
        with suppress(OSError):
            os.fchown(descriptor, owner, group)
    with suppress(OSError):
        os.fchmod(descriptor, old.st_mode & 0o777)


def cache_folder() -> Path:
    """The folder for downloads, compiled programs and kernel timings; ``$SINGAX_CACHE`` sets it."""
    return Path(os.environ.get("SINGAX_CACHE") or platformdirs.user_cache_dir("singax"))

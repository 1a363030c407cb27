"""An on-disk cache of what is slow to derive from data files: indexes, hashes and unzipped bytes."""

import hashlib
import os
import zipfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.errors import InputError
from singax.base.files import cache_folder, replacing

_FORMAT = 3

Index = dict[str, Any]
File = Path | str


def cached_index(file: Path, build: Callable[[Path], Index]) -> Index:
    """Build a file's index with ``build(file)``, or load it if the file has not changed since."""
    return cached("index", [file], lambda: build(file))


def files_digest(files: Callable[[], Iterable[File]], start: int = 0, size: int = -1) -> bytes:
    """Hash the content of some files, or ``size`` bytes of each from byte ``start`` on.

    The hash is cached, so the files are read again only when one has been modified or moved.

    Args:
        files: Returns the paths. It may be called twice, so that they need not be kept in a list.
    """

    def build() -> Index:
        hashed = hashlib.sha256()
        for name in files():
            with open(name, "rb") as file:  # noqa: PTH123 (a million Path objects would be slow)
                end = file.seek(0, os.SEEK_END) if size < 0 else start + size
                hashed.update(b"%d:" % (end - file.seek(start)))
                while block := file.read(min(end - file.tell(), 1 << 20)):
                    hashed.update(block)
        return {"digest": np.frombuffer(hashed.digest(), np.uint8)}

    try:
        return cached(f"digest {start} {size}", files(), build)["digest"].tobytes()
    except OSError as error:
        raise InputError(f"cannot read {error.filename}: {error.strerror}") from None


def cached(purpose: str, files: Iterable[File], build: Callable[[], Index]) -> Index:
    """Return the arrays of ``build()``, cached until one of ``files`` is modified or moved."""
    identity = hashlib.sha256(f"{_FORMAT} {purpose}".encode())
    for file in files:
        stat = os.stat(file)  # noqa: PTH116
        identity.update(
            repr((str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)).encode()
        )
    path = cache_folder() / "indexes" / f"{identity.hexdigest()}.npz"
    unreadable = suppress(OSError, ValueError, EOFError, zipfile.BadZipFile)
    with unreadable, path.open("rb") as stored, np.load(stored) as arrays:
        return dict(arrays)
    index = build()
    with suppress(OSError):  # A cache that cannot be written only costs time.
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            np.savez(scratch, **index)
    return index

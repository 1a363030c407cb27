"""Indexes of large files, kept so that a resume need not read the files through again."""

import hashlib
import zipfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.files import cache_folder, replacing

_FORMAT = 1

Index = dict[str, Any]


def cached_index(file: Path, build: Callable[[Path], Index]) -> Index:
    """The arrays of ``build(file)``. They are built again if the file or the cache has changed."""
    stat = file.stat()
    identity = repr((_FORMAT, str(file), stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns))
    path = cache_folder() / "indexes" / f"{hashlib.sha256(identity.encode()).hexdigest()}.npz"
    unreadable = suppress(OSError, ValueError, EOFError, zipfile.BadZipFile)
    with unreadable, path.open("rb") as stored, np.load(stored) as arrays:
        return dict(arrays)
    index = build(file)
    with suppress(OSError):  # A cache that cannot be written only costs time.
        path.parent.mkdir(parents=True, exist_ok=True)
        with replacing(path) as scratch:
            np.savez(scratch, **index)
    return index

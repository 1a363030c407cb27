"""The lock that gives a run or sweep folder one writer at a time."""

import fcntl
from contextlib import AbstractContextManager
from pathlib import Path

import filelock

from singax.base.errors import InputError

LOCK_FILE = ".lock"

# `is_locked` holds the lock for an instant, which must not turn a writer away.
_WAIT_SECONDS = 0.5


def lock_folder(folder: Path, busy: InputError) -> AbstractContextManager[object]:
    """Create a folder if need be and lock it now. Leaving the returned context unlocks it.

    The operating system drops the lock when its process ends, even by ``kill -9``.

    Args:
        busy: The error to raise if another process holds the lock.

    Raises:
        OSError: The folder or its lock file cannot be created.
    """
    folder.mkdir(parents=True, exist_ok=True)
    try:
        return filelock.FileLock(folder / LOCK_FILE).acquire(timeout=_WAIT_SECONDS)
    except filelock.Timeout:
        raise busy from None


def is_locked(folder: Path) -> bool:
    """Whether a live process holds a folder's lock. Unlike `lock_folder`, this writes nothing."""
    try:
        with (folder / LOCK_FILE).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)
    return False

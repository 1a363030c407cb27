"""What checkpoints and frozen weights share: flushing, and the errors of a bad write or read."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from singax.base.errors import InputError, RunError, SingaxError

_MISSING_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)


class DamagedCheckpoint(InputError):
    """A checkpoint is incomplete or fails its checksum, so an earlier one may be used instead."""


def failed_verification(cause: str) -> RunError:
    """The error for a checkpoint that was written without complaint, and is not whole."""
    return RunError(
        f"a save failed verification: {cause}\n"
        "  hint: the earlier checkpoints are intact; check the storage, then resume the run"
    )


@contextmanager
def reporting_failed_write(shown: str) -> Iterator[None]:
    """Turn an error from writing what is called ``shown`` into `RunError`."""
    try:
        yield
    except SingaxError:
        raise
    except Exception as error:
        raise RunError(
            f"cannot write {shown}: {_first_line(error, 300)}\n"
            "  hint: the earlier checkpoints are intact; make room, then resume the run"
        ) from error


@contextmanager
def verifying(shown: str) -> Iterator[None]:
    """Turn an error from reading back what is called ``shown`` into `failed_verification`."""
    try:
        with finding_damage(shown):
            yield
    except DamagedCheckpoint as error:
        raise failed_verification(str(error)) from None


@contextmanager
def finding_damage(shown: str) -> Iterator[None]:
    """Turn an error from reading what is called ``shown`` into `DamagedCheckpoint`."""
    try:
        yield
    except (SingaxError, MemoryError):
        raise
    except Exception as error:  # Orbax and TensorStore raise many kinds, Exception itself too
        if isinstance(error, OSError) and error.errno not in (None, *_MISSING_ERRNOS):
            raise  # no permission, or a failing file system: the checkpoint may be whole
        message = f"{shown} is damaged ({_first_line(error, 120)})"
        raise DamagedCheckpoint(message) from None


def flush(path: Path) -> None:
    """Write a file, or a folder's list of names, through to the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP):  # not every file system can
            raise
    finally:
        os.close(descriptor)


def _first_line(error: Exception, length: int) -> str:
    return str(error).partition("\n")[0][:length] or type(error).__name__

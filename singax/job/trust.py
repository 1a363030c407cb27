"""The guard on the few keys through which a job file could make its reader run someone's code.

A file may set them only under ``singax --trust``. What is given in Python or as an override is the
user's own.
"""

from typing import Any

from singax.base.errors import InputError
from singax.base.position import Position
from singax.base.trust import is_trusted
from singax.job.document import Table
from singax.job.job import Job, locate

_GUARDED_KEYS = (
    ("cluster", "scheduler"),
    ("cluster", "slurm", "setup"),
    ("cluster", "slurm", "options"),
)


def check_trusted(job: Job, *keys: str, danger: str) -> None:
    """Refuse a guarded key whose value comes from a file, unless the user gave ``--trust``.

    Args:
        danger: What the key can do, to follow its name in the message.
    """
    assert keys in _GUARDED_KEYS
    if not is_trusted() and (position := _file_position(job, keys)):
        name = ".".join(keys)
        raise InputError(
            f"{name} {danger}, so a file alone cannot set it",
            position,
            hint=f"if the file is yours, add --trust, or give {name} as an override",
        )


def check_slurm_trusted(job: Job) -> None:
    """Refuse Slurm set-up lines and ``sbatch`` options that come from a file, without ``--trust``."""
    for key in ("setup", "options"):
        check_trusted(job, "cluster", "slurm", key, danger="can run any command")


def set_by_file(job: Job, document: Table) -> dict[tuple[str, ...], tuple[Any, Position]]:
    """The value and the line of each guarded key that a file has set in a newly read job."""
    found: dict[tuple[str, ...], tuple[Any, Position]] = {}
    for keys in _GUARDED_KEYS:
        value, position = _value(job, keys), locate(document, *keys)
        if value and position and position.line is not None:
            found[keys] = value, position
    return found


def restore_positions(job: Job, document: Table) -> None:
    """In a ``document`` that was made from ``job``, give the guarded keys their file's lines again."""
    for keys in _GUARDED_KEYS:
        if position := _file_position(job, keys):
            section = document
            for key in keys[:-1]:
                section = section[key]
            section.positions[keys[-1]] = position


def _file_position(job: Job, keys: tuple[str, ...]) -> Position | None:
    value, position = job._set_by_file.get(keys, (None, None))
    return position if value == _value(job, keys) else None


def _value(job: Job, keys: tuple[str, ...]) -> Any:
    value: Any = job
    for key in keys:
        value = getattr(value, key, None)
    return value

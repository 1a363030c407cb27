"""The few keys through which a job file could make its reader run someone else's code."""

from singax.base.errors import InputError
from singax.base.trust import is_trusted
from singax.job.job import Job


def check_trusted(job: Job, *keys: str, danger: str) -> None:
    """Refuse a key that a file has set. What the user gives in Python or as an override is their own."""
    position = job.at(*keys)
    if not is_trusted() and position and position.line is not None:
        name = ".".join(keys)
        raise InputError(
            f"{name} {danger}, so a file alone cannot set it",
            position,
            hint=f"if the file is yours, put --trust before the command, or give {name} as an override",
        )


def check_slurm_trusted(job: Job) -> None:
    for key in ("setup", "options"):
        if getattr(job.cluster.slurm, key, None):
            check_trusted(job, "cluster", "slurm", key, danger="can run any command")

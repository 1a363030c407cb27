"""`singax init`: a first job, the offline example or one that fits the user's data."""

import os
from importlib import resources
from pathlib import Path

from singax.base.errors import InputError
from singax.base.files import writing


def write_starter(
    folder: Path, data: Path | None = None, label: str | None = None
) -> tuple[Path, list[str]]:
    """Write ``folder/job.yaml``, which must not exist yet. Return it, and what was guessed."""
    path = folder / "job.yaml"
    if os.path.lexists(path):
        raise InputError(f"{path} already exists", hint="give another folder, or remove it")
    if data is not None:
        from singax.starter.fitted import fitted_job

        text, guesses = fitted_job(data, label, folder)
    elif label is not None:
        raise InputError("--label names a column of --data, which is not given")
    else:
        text, guesses = resources.files(__name__).joinpath("digits.yaml").read_text("utf-8"), []
    with writing(path):
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    return path, guesses

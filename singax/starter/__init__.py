"""`singax init`: write a first job file, either the offline example or one for the user's data."""

import os
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import TYPE_CHECKING

from singax.base.errors import InputError
from singax.base.files import writing

if TYPE_CHECKING:
    from singax.starter.config import Task


def write_starter(
    folder: Path,
    data: Path | None = None,
    labels: Sequence[str] = (),
    encoding: str | None = None,
    model: str | None = None,
    task: "Task | None" = None,
) -> tuple[Path, list[str]]:
    """Write ``folder/job.yaml``, which must not exist yet.

    Args:
        data: A file or folder to infer the job from. Without it, the digits example is written.
        labels: The columns, or the one array, of ``data`` to predict.
        encoding: The encoding of ``data``, if that is a text file.
        model: A pretrained model to fine-tune on ``data``: its name or its folder.
        task: What to predict from ``data``, instead of a guess.

    Returns:
        The job file's path, and a sentence for each guess that the user should check.
    """
    path = folder / "job.yaml"
    if os.path.lexists(path):
        raise InputError(f"{path} already exists", hint="give another folder, or remove it")
    if data is not None and model is not None:
        from singax.starter.fine_tuning import fine_tuning_text

        text, guesses = fine_tuning_text(data, labels, folder, encoding, model, task)
    elif model is not None:
        raise InputError("--model is fine-tuned on --data, which is not given")
    elif data is not None:
        from singax.starter.job_file import job_text

        text, guesses = job_text(data, labels, folder, encoding, task)
    elif labels:
        raise InputError("--label names a column of --data, which is not given")
    elif task is not None:
        raise InputError("--task is that of --data, which is not given")
    elif encoding is not None:
        raise InputError("--encoding is that of --data, which is not given")
    else:
        text, guesses = resources.files(__name__).joinpath("digits.yaml").read_text("utf-8"), []
    with writing(path):
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    return path, guesses

"""`singax init`: write a first job file, either the offline example or one for the user's data."""

import os
from importlib import resources
from pathlib import Path

from singax.base.errors import InputError
from singax.base.files import writing
from singax.starter.config import Choices, InferredConfig


def write_starter(
    folder: Path,
    data: Path | None = None,
    choices: Choices | None = None,
    model: str | None = None,
) -> tuple[Path, InferredConfig | None]:
    """Write ``folder/job.yaml``, which must not exist yet.

    Args:
        data: A file or folder to infer the job from. Without it, the digits example is written.
        choices: What the user has settled about ``data``.
        model: A pretrained model to fine-tune on ``data``: its name or its folder.

    Returns:
        The job file's path, and what was guessed about ``data``.
    """
    choices, config = choices or Choices(), None
    path = folder / "job.yaml"
    if os.path.lexists(path):
        raise InputError(f"{path} already exists", hint="give another folder, or remove it")
    if data is not None and model is not None:
        from singax.starter.fine_tuning import fine_tuning_text

        text, config = fine_tuning_text(data, choices, folder, model)
    elif model is not None:
        raise InputError("--model is fine-tuned on --data, which is not given")
    elif data is not None:
        from singax.starter.job_file import job_text

        text, config = job_text(data, choices, folder)
    elif choices.flags:
        raise InputError(f"{choices.flags[0]} is about --data, which is not given")
    else:
        text = resources.files(__name__).joinpath("digits.yaml").read_text("utf-8")
    with writing(path):
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(text, "utf-8")
    return path, config

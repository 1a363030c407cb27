"""The check that every command makes before it does the work for an output file."""

import os
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType

from singax.base.files import InputFile, check_output, display_path, files_under
from singax.job import Job
from singax.job.job import job_files
from singax.runs.frozen import FROZEN_FILE
from singax.runs.weights import MODEL_WEIGHTS

_OWN_FILES = {
    "run.json": (
        *("job.yaml", "job.[0-9]*.yaml", "status.json"),
        *("metrics.jsonl", "checkpoints", FROZEN_FILE, "tensorboard"),
    ),
    "model.json": ("job.yaml", MODEL_WEIGHTS),
    "sweep.json": ("jobs", "logs", "results.json"),
}
"""For a run, a converted model and a sweep: its manifest, and the other entries of its folder."""


def check_safe_output(
    path: Path,
    jobs: Iterable[Job] = (),
    *,
    folders: Iterable[str | Path] = (),
    others: Iterable[InputFile] = (),
) -> None:
    """Refuse an output that would overwrite an input, a run or a plug-in.

    Args:
        jobs: The jobs whose files are inputs.
        folders: The runs that are read. A run that ``path`` lies in is protected in any case.
        others: Any other inputs.
    """
    check_output(path, _inputs(path, jobs, folders, others))


def _inputs(
    path: Path, jobs: Iterable[Job], folders: Iterable[str | Path], others: Iterable[InputFile]
) -> Iterator[InputFile]:
    yield from others
    runs = [*map(Path, folders), *Path(os.path.realpath(path)).parents]
    for job in jobs:
        yield from job_files(job, path)
        if job.train.init_from:
            runs += job.train.init_from.paths
    for folder in runs:
        yield from ((file, f"a part of {display_path(folder)}") for file in _own_files(folder))
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and (file := vars(module).get("__file__")):
            yield Path(file), "a plug-in, or other Python code in use"


def _own_files(folder: Path) -> Iterator[Path]:
    """The files of a run, a converted model or a sweep, without those that the user has put there."""
    for manifest, patterns in _OWN_FILES.items():
        if os.path.isfile(folder / manifest):  # noqa: PTH113 (Path.is_file can raise)
            for entry in (entry for name in (manifest, *patterns) for entry in folder.glob(name)):
                yield from files_under(entry) if entry.is_dir() else [entry]

"""A sweep's folder: ``sweep.json``, and a job file, a log and a run folder for each trial."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from singax.base.errors import InputError
from singax.base.files import display_path, shell_word, writing
from singax.base.locks import lock_folder
from singax.base.stored import read_stored, write_stored
from singax.job import Job, read_job
from singax.job.sections.origin import ModelOrigin
from singax.runs.changes import describe_differences, flat_settings
from singax.runs.folder import RunFolder
from singax.runs.remote import as_url
from singax.runs.status import Status, read_status
from singax.sweep.repeats import Repeat
from singax.sweep.space import Values
from singax.sweep.trials import Trial

FORMAT = 2
JOBS = "jobs"

FINAL_STATES = ("finished", "diverged")
"""The states of a run in which training its trial again would change nothing."""


@dataclass(frozen=True)
class _Manifest:
    """The content of ``sweep.json``: each trial's values and digest, and the last Slurm job's ID.

    Format 1 has no ``repeats``: each of its trials is the only one of its setting.
    """

    values: list[Values]
    digests: list[str]
    slurm_job: int | None = None
    repeats: list[Repeat] = field(default_factory=list)

    @property
    def trials(self) -> list[tuple[Values, Repeat]]:
        return list(zip(self.values, self.repeats or itertools.repeat(Repeat()), strict=False))


class Sweep:
    """A hyperparameter sweep: its trials, and the folder that stores them.

    Raises:
        InputError: The folder holds something else, or a sweep that these trials cannot resume.
    """

    def __init__(self, path: str | Path, trials: Sequence[Trial]) -> None:
        if as_url(path):
            raise InputError(f"{as_url(path)}: the folder of a sweep should be a local path")
        self.path, self.trials = Path(path).absolute(), trials
        self._file = self.path / "sweep.json"
        self._manifest = self._checked_manifest()

    def __str__(self) -> str:
        return display_path(self.path)

    @property
    def slurm_job(self) -> int | None:
        """The ID of the Slurm job array that was submitted last, if any was."""
        return self._manifest.slurm_job

    def run_folder(self, trial: Trial) -> Path:
        return self.path / trial.name

    def job_file(self, trial: Trial) -> Path:
        return self.path / JOBS / f"{trial.name}.yaml"

    def log_file(self, trial: Trial) -> Path:
        return self.path / "logs" / f"{trial.name}.log"

    def statuses(self) -> Mapping[str, Status | None]:
        """The status of each trial's run by the trial's name; None if it has not begun."""
        return {trial.name: read_status(self.run_folder(trial)) for trial in self.trials}

    def pending(self) -> list[Trial]:
        """The trials that have neither finished nor diverged."""
        states = {name: status.state for name, status in self.statuses().items() if status}
        return [trial for trial in self.trials if states.get(trial.name) not in FINAL_STATES]

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Hold the folder's lock, so that no other process starts the same trials."""
        message = f"another process is running the sweep in {self}"
        busy = InputError(message, hint=f"singax runs {shell_word(self)} shows how far it is")
        with writing(self.path):
            lock = lock_folder(self.path, busy=busy)
        with lock:
            self._manifest = self._checked_manifest()  # the last holder may have changed it
            yield

    def write(self, trials: Sequence[Trial]) -> None:
        """Write ``sweep.json``, and a job file for each trial that later edits cannot affect."""
        self._write_manifest()
        with writing(self.path):
            (self.path / JOBS).mkdir(exist_ok=True)
        for trial in trials:
            trial.job.save(self.job_file(trial))

    def record_submission(self, job_id: int) -> None:
        self._manifest = replace(self._manifest, slurm_job=job_id)
        self._write_manifest()

    def _write_manifest(self) -> None:
        with writing(self._file):
            write_stored(self._file, asdict(self._manifest), FORMAT)

    def _checked_manifest(self) -> _Manifest:
        """The manifest of the present trials, checked against the sweep stored in the folder."""
        values, digests = [t.values for t in self.trials], [t.digest for t in self.trials]
        now = _Manifest(values, digests, repeats=[trial.repeat for trial in self.trials])
        with writing(self.path):
            names = [entry.name for entry in self.path.iterdir()] if self.path.exists() else []
        if self._file.name not in names:
            if any(not name.startswith(".") for name in names):
                message = f"{self} is not empty, and it is not a sweep (it has no sweep.json)"
                raise InputError(message, hint="give a new or empty folder")
            return now
        stored = read_stored(self._file, _Manifest, FORMAT)
        if (
            change := _changed_trials(stored, now)
            or self._changed_jobs()
            or _changed_data(stored, now)
        ):
            raise InputError(
                f"cannot resume {self}: the sweep differs from the one it was started with",
                detail=change,
                hint="give another --out folder; only the cluster may change, and --trials or "
                "--seeds may grow",
            )
        for trial in self.trials:
            RunFolder(self.run_folder(trial)).check_usable()
        return replace(now, slurm_job=stored.slurm_job)

    def _changed_jobs(self) -> str | None:
        """The first difference between a trial's stored job and its present one, or None."""
        # The files are loaded and not compared as text, so keys of later releases do not count.
        begun = [trial for trial in self.trials if self.job_file(trial).exists()]
        changes = (
            describe_differences(
                _training_settings(read_job(self.job_file(t))), _training_settings(t.job)
            )
            for t in begun
        )
        return next(filter(None, changes), None)


def stored_models(path: Path) -> Iterator[ModelOrigin]:
    """The pretrained models that the trials of the sweep in ``path`` start from, if it has any."""
    for file in sorted(path.glob(f"{JOBS}/*.yaml")) if (path / "sweep.json").is_file() else ():
        if origin := read_job(file).origin:
            yield from origin.models.values()


def in_stored_order(
    planned: Sequence[tuple[Values, Repeat]], path: Path
) -> list[tuple[Values, Repeat]]:
    """Put first the trials that the sweep in ``path`` has, so that they keep their numbers."""
    if not os.path.isfile(path / "sweep.json"):  # noqa: PTH113 (Path.is_file can raise)
        return list(planned)
    stored = read_stored(path / "sweep.json", _Manifest, FORMAT).trials
    return sorted(planned, key=lambda one: stored.index(one) if one in stored else len(stored))


def _training_settings(job: Job) -> dict[str, str]:
    return {key: text for key, text in flat_settings(job).items() if not key.startswith("cluster.")}


def _changed_trials(stored: _Manifest, now: _Manifest) -> str | None:
    """How the trials' values differ from the stored ones, or None. Adding trials is no change."""
    if any(
        before != after for (_, before), (_, after) in zip(stored.trials, now.trials, strict=False)
    ):
        return "it had other --seeds or --folds, or other values to repeat"
    for number, (before, after) in enumerate(zip(stored.values, now.values, strict=False), 1):
        if before != after:
            return f"trial {number:03} has other values:\n{describe_differences(before, after)}"
    if len(now.values) < len(stored.values):
        return f"it had {len(stored.values)} trials, and now has {len(now.values)}"
    return None


def _changed_data(stored: _Manifest, now: _Manifest) -> str | None:
    same = now.digests[: len(stored.digests)] == stored.digests
    return None if same else "the data or the weights to start from have changed"

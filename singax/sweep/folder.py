"""A sweep's folder: what it was started with, and a run folder for each trial."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import filelock

from singax.base.errors import InputError
from singax.base.files import display_path, writing
from singax.base.stored import read_stored, write_stored
from singax.job import Job, read_job
from singax.runs.changes import differences, summarised
from singax.runs.folder import RunFolder
from singax.runs.remote import url
from singax.runs.status import Status, read_status
from singax.sweep.space import Values
from singax.sweep.trials import Trial

FORMAT = 1
JOBS = "jobs"

_SETTLED = ("finished", "diverged")
"""Training such a trial again would give the same ending."""


@dataclass(frozen=True)
class _Stored:
    """``sweep.json``."""

    values: list[Values]
    digests: list[str]
    slurm_job: int | None = None


class Sweep:
    """The trials in their folder. It refuses a folder that holds anything else."""

    def __init__(self, path: str | Path, trials: Sequence[Trial]) -> None:
        if url(path):
            raise InputError(f"{url(path)}: the folder of a sweep should be a local path")
        self.path, self.trials = Path(path).absolute(), trials
        self._file = self.path / "sweep.json"
        self._stored = self._checked()

    def __str__(self) -> str:
        return display_path(self.path)

    @property
    def slurm_job(self) -> int | None:
        """The array that was submitted last."""
        return self._stored.slurm_job

    def run_folder(self, trial: Trial) -> Path:
        return self.path / trial.name

    def job_file(self, trial: Trial) -> Path:
        return self.path / JOBS / f"{trial.name}.yaml"

    def log_file(self, trial: Trial) -> Path:
        return self.path / "logs" / f"{trial.name}.log"

    def statuses(self) -> Mapping[str, Status | None]:
        """By the trial's name; None for one that has not begun."""
        return {trial.name: read_status(self.run_folder(trial)) for trial in self.trials}

    def unsettled(self) -> list[Trial]:
        found = self.statuses()
        return [t for t in self.trials if not ((s := found[t.name]) and s.state in _SETTLED)]

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Be the only process that starts these trials."""
        lock = filelock.FileLock(self.path / ".lock", timeout=0)
        with writing(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                lock.acquire()
            except filelock.Timeout:
                message = f"another process is running the sweep in {self}"
                raise InputError(message, hint=f"singax runs {self} shows how far it is") from None
        try:
            self._stored = self._checked()
            yield
        finally:
            lock.release()

    def write(self, trials: Sequence[Trial]) -> None:
        """Store the sweep, and these trials' jobs: later edits of the job file cannot reach them."""
        self._write_stored()
        with writing(self.path):
            (self.path / JOBS).mkdir(exist_ok=True)
        for trial in trials:
            trial.job.save(self.job_file(trial))

    def note_submission(self, job_id: int) -> None:
        self._stored = replace(self._stored, slurm_job=job_id)
        self._write_stored()

    def _write_stored(self) -> None:
        with writing(self._file):
            write_stored(self._file, asdict(self._stored), FORMAT)

    def _checked(self) -> _Stored:
        values, digests = [t.values for t in self.trials], [t.digest for t in self.trials]
        now = _Stored(values, digests)
        with writing(self.path):
            names = [entry.name for entry in self.path.iterdir()] if self.path.exists() else []
        if self._file.name not in names:
            if any(not name.startswith(".") for name in names):
                message = f"{self} is not empty, and it is not a sweep (it has no sweep.json)"
                raise InputError(message, hint="give a new or empty folder")
            return now
        stored = read_stored(self._file, _Stored, FORMAT)
        if change := _other_trials(stored, now) or self._other_jobs() or _other_data(stored, now):
            raise InputError(
                f"cannot resume {self}: the sweep differs from the one it was started with",
                detail=change,
                hint="give another --out folder; only a larger --trials and the cluster may change",
            )
        for trial in self.trials:
            RunFolder(self.run_folder(trial)).check_usable()
        return replace(now, slurm_job=stored.slurm_job)

    def _other_jobs(self) -> str | None:
        """The stored jobs are read anew, so that keys which later releases add make no difference."""
        begun = [trial for trial in self.trials if self.job_file(trial).exists()]
        changes = (
            differences(_settings(read_job(self.job_file(t))), _settings(t.job)) for t in begun
        )
        return next(filter(None, changes), None)


def _settings(job: Job) -> dict[str, str]:
    return {key: text for key, text in summarised(job).items() if not key.startswith("cluster.")}


def _other_trials(stored: _Stored, now: _Stored) -> str | None:
    """What a resume may not differ in. It may add trials at the end."""
    for number, (before, after) in enumerate(zip(stored.values, now.values, strict=False), 1):
        if before != after:
            return f"trial {number:03} has other values:\n{differences(before, after)}"
    if len(now.values) < len(stored.values):
        return f"it had {len(stored.values)} trials, and now has {len(now.values)}"
    return None


def _other_data(stored: _Stored, now: _Stored) -> str | None:
    same = now.digests[: len(stored.digests)] == stored.digests
    return None if same else "the data or the weights to start from have changed"

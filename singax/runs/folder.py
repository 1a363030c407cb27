"""The run folder: its manifest, job file and lock. docs/runs.md describes the format."""

import functools
import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import jax
import optax

from singax.base.errors import InputError, Problems
from singax.base.files import display_path, replacing
from singax.base.locks import lock_folder
from singax.base.position import Position
from singax.base.stored import read_stored
from singax.base.version import __version__
from singax.data import Schema
from singax.job import Job, read_job
from singax.job.opened_data import sharing_data
from singax.job.sections.origin import ModelOrigin
from singax.job.sections.pretrained import pinning_models
from singax.runs.checkpoints import Checkpoints
from singax.runs.remote import ObjectStore, RemoteCheckpoints, as_url

FORMAT = 4

Source = TypeVar("Source")

START_AFRESH_HINT = (
    "to start afresh, give another --out folder; train.init_from can carry the weights over"
)


def versions() -> dict[str, str]:
    """The versions of singax, JAX and optax, on which bit-for-bit reproducibility depends."""
    return {"singax": __version__, "jax": jax.__version__, "optax": optax.__version__}


@dataclass(frozen=True)
class Manifest:
    """The content of ``run.json``: all that a run needs besides its checkpoints.

    Attributes:
        job: The job as it was trained. ``job.yaml`` is a copy, which users may edit.
        schema: What was fitted on the training data, as `Schema.to_json` gives it.
        fingerprints: A digest of each data set's content.
        initial_weights: A checksum of the weights that ``train.init_from`` gave.
        kernels: The kernel chosen for each operation.
        versions: The versions of singax, JAX and optax that trained it.
    """

    job: dict[str, Any]
    schema: dict[str, Any]
    fingerprints: dict[str, str]
    initial_weights: int
    kernels: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=versions)


class RunFolder:
    """The folder of one training run, on disk or at a ``gs://`` or ``s3://`` URL.

    Creating this object writes nothing to the folder, which need not exist yet.

    Attributes:
        location: The folder's absolute path, or its URL.
        checkpoints: Its saved checkpoints.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._store = store = ObjectStore(address) if (address := as_url(path)) else None
        self._local = store.local if store else Path(path).absolute()
        self.location = address or str(self._local)
        self.checkpoints = (
            RemoteCheckpoints(store) if store else Checkpoints(self._local / "checkpoints")
        )

    @functools.cached_property
    def path(self) -> Path:
        """The folder on the local disk: for a URL, a temporary copy without the checkpoints."""
        if self._store:  # on first use, since only the primary process of a run needs the files
            self._store.download_small_files()
        return self._local

    @property
    def job_file(self) -> Path:
        return self.path / "job.yaml"

    @property
    def _manifest_file(self) -> Path:
        return self.path / "run.json"

    def __str__(self) -> str:
        return self.location if self._store else display_path(self.path)

    @classmethod
    def numbered(cls, name: str, *, create: bool = True) -> "RunFolder":
        """A new folder such as ``runs/003-name``, numbered after those that are already there."""
        parent = Path("runs")
        label = "".join(c if c.isalnum() or c in "-_" else "_" for c in name)[:60]
        with _folder_errors(parent):
            used = (entry.name.partition("-")[0] for entry in parent.glob("*"))
            number = 1 + max((int(text) for text in used if text.isdecimal()), default=0)
            if not create:
                return cls(parent / f"{number:03}-{label}")
            parent.mkdir(parents=True, exist_ok=True)
            while True:
                try:
                    (path := parent / f"{number:03}-{label}").mkdir()
                except FileExistsError:  # another process was quicker
                    number += 1
                else:
                    return cls(path)

    @property
    def exists(self) -> bool:
        """Whether the folder holds a run, that is, a ``run.json``."""
        return os.path.isfile(self._manifest_file)  # noqa: PTH113 (Path.is_file can raise)

    @property
    def started(self) -> bool:
        """Whether the run has a checkpoint or a log line. Until then any job may take its folder."""
        log = self.path / "metrics.jsonl"
        return self.exists and bool(
            self.checkpoints.steps() or (log.exists() and log.stat().st_size)
        )

    def check_usable(self) -> None:
        """Refuse a folder that holds anything but a run, so that nothing is overwritten."""
        with _folder_errors(self.path):
            if self._manifest_file.exists():
                self.manifest()
            elif any(not name.startswith(".") and name != "slurm" for name in self._names()):
                raise InputError(
                    f"{self} is not empty, and it is not a run folder (it has no run.json)",
                    hint="give a new or empty folder",
                )

    def _names(self) -> list[str]:
        if self._store:
            return self._store.listdir()
        return [entry.name for entry in self.path.iterdir()] if self.path.exists() else []

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder if need be and hold its lock, so that no other process trains there."""
        busy = InputError(
            f"another process is training in {self}: the folder is locked",
            hint="wait for it, stop it, or give another --out folder",
        )
        with _folder_errors(self.path):
            lock = lock_folder(self.path, busy)
        with lock:
            self._steps_when_locked = self.checkpoints.steps()
            yield

    def take_over(self) -> bool:
        """Become the writer of a run in an object store, which has no locks.

        This stops any earlier writer, so call it within `locked`, after every other check.

        Returns:
            Whether another process has saved a checkpoint since the folder was locked.
        """
        if self._store:
            self._store.take_over()
        return self.checkpoints.steps() != self._steps_when_locked

    def publish(self, *, urgent: bool = True) -> None:
        """Upload the changed logs and small files, if the folder is in an object store.

        Args:
            urgent: If false, upload at most once a minute.
        """
        if self._store:
            self._store.publish(urgent=urgent)

    def manifest(self) -> Manifest:
        """Read ``run.json``, or raise an `InputError` that says why this is no run folder."""
        if not self.exists:
            cause = "it has no run.json" if os.path.isdir(self.path) else "there is no such folder"  # noqa: PTH112
            raise InputError(
                f"{self} is not a run folder: {cause}", hint="`singax train` makes one"
            )
        return read_stored(self._manifest_file, Manifest, FORMAT, shown=f"{self}/run.json")

    def trained_job(self, manifest: Manifest | None = None) -> Job:
        """The job as it was trained, from ``run.json`` and not from the editable ``job.yaml``."""
        problems = Problems()
        with problems.gather(Position(f"{self}/run.json")):
            job = read_job((manifest or self.manifest()).job)
        problems.check()
        return job

    def stored_schema(self) -> Schema | None:
        """The schema that the run fitted on its data, or None if it has not started."""
        return Schema.from_json(self.manifest().schema) if self.started else None

    def stored_models(self) -> list[ModelOrigin]:
        """The pretrained models that the run started from, or none if it has not started."""
        origin = self.trained_job().origin if self.started else None
        return list(origin.models.values()) if origin else []

    def write_manifest(self, manifest: Manifest) -> None:
        _write_text(
            self._manifest_file, json.dumps({"format": FORMAT} | asdict(manifest), indent=1)
        )

    def write_job(self, job: Job) -> None:
        """Write ``job.yaml``, keeping a different earlier one as ``job.1.yaml``, and so on."""
        text = job.to_yaml()
        if self.job_file.exists() and (earlier := self.job_file.read_bytes()) != text.encode():
            names = (self.path / f"job.{number}.yaml" for number in itertools.count(1))
            next(path for path in names if not path.exists()).write_bytes(earlier)
        _write_text(self.job_file, text)


def job_and_folder(
    job: Source, out: str | os.PathLike[str] | None
) -> tuple[Source | Path, RunFolder | None]:
    """Resolve the arguments of ``train`` to the job's source and the folder to train in.

    A run folder that is given as the job resumes in place. A folder of None means a new one.
    """
    folder = None if out is None else RunFolder(out)
    if isinstance(job, str | os.PathLike) and ((named := RunFolder(job)).exists or as_url(job)):
        named.manifest()
        return named.path, folder or named
    return job, folder


@contextmanager
def loading_for(folder: RunFolder | None, *, inspecting: bool = False) -> Iterator[None]:
    """Load jobs with what the run in ``folder`` has recorded: its schema and its pretrained models.

    A job that resumes the run thus fits nothing on its data, and needs no hub.

    Args:
        inspecting: Have the jobs keep the schema, since no resume will hand it to them.
    """
    schema, models = (folder.stored_schema, folder.stored_models) if folder else (None, None)
    section = folder.trained_job().data if folder and inspecting else None
    with sharing_data(schema, section), pinning_models(models):
        yield


def _write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_text(text, "utf-8")


@contextmanager
def _folder_errors(path: Path) -> Iterator[None]:
    """Turn an `OSError` into an `InputError` that says the path cannot be a run folder."""
    try:
        yield
    except OSError as error:
        cause = error.strerror or error
        raise InputError(f"cannot use {display_path(path)} as a run folder: {cause}") from None

"""Where training starts: at step 0 of a new run, or at the newest checkpoint of an earlier one.

The primary process reads the run folder and broadcasts what the others need.
"""

import logging
import zlib
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace

import numpy as np

from singax.base.errors import InputError
from singax.data import Schema
from singax.job import Job
from singax.prepare import PreparedJob, prepare
from singax.prepare.warm_start import initial_weights
from singax.processes.group import ProcessGroup
from singax.runs.changes import check_same_data, check_same_job
from singax.runs.checkpoints import Checkpoint, Progress
from singax.runs.folder import START_AFRESH_HINT, Manifest, RunFolder, versions
from singax.training.early_stopping import stopped_early

log = logging.getLogger("singax")


@dataclass(frozen=True)
class ResumePoint:
    """Where a run goes on from: a checkpoint, or else step 0.

    Attributes:
        manifest: What the folder's ``run.json`` is to hold from now on.
        weights: The arrays of ``train.init_from``. They matter only without a checkpoint.
    """

    folder: RunFolder
    manifest: Manifest
    checkpoint: Checkpoint | None
    weights: dict[str, np.ndarray]

    @property
    def step(self) -> int | None:
        """The checkpoint's step, or None for a run that has none."""
        return self.checkpoint.progress.step if self.checkpoint else None

    @property
    def progress(self) -> Progress:
        return self.checkpoint.progress if self.checkpoint else Progress()

    def split(self) -> tuple["ResumePoint", dict[str, np.ndarray]]:
        """What the loop needs of this, and apart from that the arrays that go to the devices."""
        if self.checkpoint is None:
            return replace(self, weights={}), dict(self.weights)
        arrays = dict(self.checkpoint.arrays)
        averaged = {name: array for name, array in arrays.items() if name.startswith("average")}
        return replace(
            self, checkpoint=replace(self.checkpoint, arrays=averaged), weights={}
        ), arrays


class FolderLock(ExitStack):
    """Holds a run folder's lock from the first `acquire` to the end of the ``with`` block.

    A new folder is created only then, so a job that is refused before leaves nothing behind.

    Args:
        folder: The run folder, or None for a new numbered one under ``runs/``.
        label: The name of that new folder, after its number.
    """

    def __init__(self, folder: RunFolder | None, label: str) -> None:
        super().__init__()
        self.folder, self._label, self.held = folder, label, False

    def acquire(self) -> RunFolder:
        self.folder = self.folder or RunFolder.numbered(self._label)
        if not self.held:
            self.enter_context(self.folder.locked())
            self.held = True
        return self.folder


def prepare_run(job: Job, lock: FolderLock, group: ProcessGroup) -> PreparedJob:
    """`prepare` a job in every process, with the schema and kernels of the run that it resumes.

    Only the primary process fits a schema on the data; the others get it from there.
    """
    prepared, shared = None, None
    with group.propagate_errors():
        if group.is_primary:
            prepared, kernels = _prepare_primary(job, lock, group.size)
            if group.size == 1:
                return prepared
            data = prepared.data
            shared = data.schema.to_json(), kernels, data.fingerprints, str(prepared.placement)
    fitted, kernels, fingerprints, placement = group.broadcast(shared)
    with group.propagate_errors():
        if prepared is None:
            schema = Schema.from_json(fitted)
            prepared = prepare(job, schema=schema, pinned=kernels, processes=group.size)
            _check_like_primary(prepared, fingerprints, placement)
    return prepared


def find_resume_point(prepared: PreparedJob, lock: FolderLock, group: ProcessGroup) -> ResumePoint:
    """Lock the run folder, creating it if need be, and find where training starts.

    Raises:
        InputError: The folder holds a run of another job, other data or other initial weights.
    """
    start = None
    with group.propagate_errors():
        if group.is_primary:
            start = _claim_folder(prepared, lock)
    return start if start and group.size == 1 else _broadcast(start, lock.folder, group)


def _prepare_primary(
    job: Job, lock: FolderLock, processes: int
) -> tuple[PreparedJob, dict[str, str]]:
    """The prepared job and the kernels that it must repeat. A run that resumes is locked first."""
    folder = lock.folder
    if folder:
        folder.check_usable()
    if not (folder and folder.started):
        prepared = prepare(job, processes=processes)
        # Opening the data can take long enough for another process to train in the folder.
        if not (folder and folder.started):
            return prepared, {}
    manifest, _ = _read_run(job, lock.acquire())
    schema, kernels = Schema.from_json(manifest.schema), manifest.kernels
    return prepare(job, schema=schema, pinned=kernels, processes=processes), kernels


def _read_run(job: Job, folder: RunFolder) -> tuple[Manifest, Job]:
    """A run's manifest and the job that it trained, after checking that ``job`` may resume it."""
    manifest = folder.manifest()
    stored = folder.trained_job(manifest)
    check_same_job(stored, job, folder)
    if job.cluster.mesh != stored.cluster.mesh:  # each device's share has another shape
        manifest = replace(manifest, kernels={})
    return manifest, stored


def _check_like_primary(
    prepared: PreparedJob, fingerprints: dict[str, str], placement: str
) -> None:
    for name, found in prepared.data.fingerprints.items():
        if fingerprints.get(name) != found:
            at = prepared.job.at("data", name)
            raise InputError(f"the {name} data is not that of process 0", at)
    if placement != str(prepared.placement):
        hint = "its memory differs; set cluster.memory, or paste what singax plan prints"
        raise InputError("the planner chose another plan than in process 0", hint=hint)


def _claim_folder(prepared: PreparedJob, lock: FolderLock) -> ResumePoint:
    job, data, resumes = prepared.job, prepared.data, lock.held
    # A new run reads its weights first, so that a mistake in them leaves no folder behind.
    weights = {} if resumes else initial_weights(job, prepared.net)
    folder = lock.acquire()
    if resumes or folder.started:  # asked again, since another process may have come and gone
        start = _resume(prepared, folder)
    else:
        schema = data.schema.to_json()
        manifest = Manifest(job.to_dict(), schema, data.fingerprints, _checksum(weights))
        start = ResumePoint(folder, manifest, None, weights)
    # An object store has no locks, so its last writer may have saved once more.
    return _resume(prepared, folder) if folder.take_over() else start


def _resume(prepared: PreparedJob, folder: RunFolder) -> ResumePoint:
    job = prepared.job
    manifest, stored = _read_run(job, folder)
    check_same_data(manifest.fingerprints, prepared.data.fingerprints, job, folder)
    checkpoint, weights = folder.checkpoints.newest(), {}
    if checkpoint is None or job.train.init_from != stored.train.init_from:
        weights = initial_weights(job, prepared.net)
        if _checksum(weights) != manifest.initial_weights:
            message = f"cannot resume {folder}: it was started from other weights"
            raise InputError(message, job.at("train", "init_from"), hint=START_AFRESH_HINT)
    if checkpoint is None:
        log.info("%s has no checkpoint yet, so training starts at step 0", folder)
    else:
        _check_length(checkpoint, prepared, stored, folder)
    if changed := [f"{k} {v}" for k, v in manifest.versions.items() if versions().get(k) != v]:
        log.warning("the run was trained with %s, so the rounding may differ", ", ".join(changed))
    manifest = replace(manifest, job=job.to_dict(), versions=versions())
    return ResumePoint(folder, manifest, checkpoint, weights)


def _broadcast(
    start: ResumePoint | None, folder: RunFolder | None, group: ProcessGroup
) -> ResumePoint:
    """Send the primary process's resume point to the others, which pass None."""
    header, arrays = None, {}
    if start:
        progress = asdict(start.progress) if start.checkpoint else None
        frozen = start.checkpoint and start.checkpoint.frozen
        header = start.folder.location, asdict(start.manifest), progress, frozen
        arrays = dict(start.checkpoint.arrays) if start.checkpoint else start.weights
    location, manifest, progress, frozen = group.broadcast(header)
    folder, arrays = folder or RunFolder(location), group.broadcast_arrays(arrays)
    if progress is None:
        return ResumePoint(folder, Manifest(**manifest), None, arrays)
    checkpoint = Checkpoint(Progress(**progress), arrays, frozen)
    return ResumePoint(folder, Manifest(**manifest), checkpoint, {})


def _check_length(
    checkpoint: Checkpoint, prepared: PreparedJob, stored: Job, folder: RunFolder
) -> None:
    """Refuse a job that ends before the checkpoint; say what a new length does to the schedule."""
    job, step, total = prepared.job, checkpoint.progress.step, prepared.total_steps
    if step > total:
        raise InputError(
            f"cannot resume {folder}: it is at step {step}, past the job's {total} steps",
            job.at("train", "steps" if job.train.steps else "epochs"),
            hint=f"make the job longer; or, {START_AFRESH_HINT}",
        )
    log.info("resuming %s from step %d", folder, step)
    before = stored.train.total_steps(prepared.steps_per_epoch)
    if stopped_early(checkpoint.progress, prepared):
        log.info("early stopping has ended this run, whatever its length")
    elif before != total:
        schedule, effect = job.updater.schedule, "does not depend on that"
        if getattr(schedule, "steps", 0) is None or isinstance(schedule.warmup, str):
            old, new = (float(schedule(job.updater.lr, step, length)) for length in (before, total))
            effect = f"now spans the new length, so the next rate is {new:.4g} instead of {old:.4g}"
        change = f"the length changes from {before} to {total} steps"
        log.warning("%s; the %s schedule %s", change, schedule.type_name, effect)


def _checksum(weights: dict[str, np.ndarray]) -> int:
    return zlib.crc32(
        b"".join(b"%d " % zlib.crc32(weights[k].ravel().data) for k in sorted(weights))
    )

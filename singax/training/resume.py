"""Where training starts from: a fresh job, or a run folder that it may resume."""

import logging
import zlib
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
from singax.runs.folder import AFRESH, Manifest, RunFolder, versions
from singax.training.early_stopping import stopped_early

log = logging.getLogger("singax")


@dataclass(frozen=True)
class Start:
    """``weights`` are those of ``init_from``, and matter only where there is no checkpoint."""

    prepared: PreparedJob
    manifest: Manifest
    checkpoint: Checkpoint | None
    weights: dict[str, np.ndarray]


def fresh(job: Job, group: ProcessGroup) -> Start:
    prepared = prepare(job, processes=group.size)
    weights, data = initial_weights(job, prepared.net), prepared.data
    manifest = Manifest(job.to_dict(), data.schema.to_json(), data.fingerprints, _crc(weights))
    return Start(prepared, manifest, None, weights)


def resumed(job: Job, folder: RunFolder, group: ProcessGroup) -> Start:
    stored = folder.trained_job(manifest := folder.manifest())
    check_same_job(stored, job, folder)
    if job.cluster.mesh != stored.cluster.mesh:  # each device's share has another shape
        manifest = replace(manifest, kernels={})
    prepared = _as_stored(job, manifest, group)
    check_same_data(manifest.fingerprints, prepared.data.fingerprints, job, folder)
    checkpoint, weights = folder.checkpoints.newest(), {}
    if checkpoint is None or job.train.init_from != stored.train.init_from:
        weights = initial_weights(job, prepared.net)
        if _crc(weights) != manifest.initial_weights:
            message = f"cannot resume {folder}: it was started from other weights"
            raise InputError(message, job.at("train", "init_from"), hint=AFRESH)
    if checkpoint is None:
        log.info("%s has no checkpoint yet, so training starts at step 0", folder)
    else:
        _go_on_from(checkpoint, prepared, stored, folder)
    if changed := [f"{k} {v}" for k, v in manifest.versions.items() if versions().get(k) != v]:
        log.warning("the run was trained with %s, so the rounding may differ", ", ".join(changed))
    manifest = replace(manifest, job=job.to_dict(), versions=versions())
    return Start(prepared, manifest, checkpoint, weights)


def shared(job: Job, led: Start | None, group: ProcessGroup) -> Start:
    """The leader's start in every process. The others fit nothing, and read no weights."""
    if led and group.size == 1:
        return led
    checkpoint = led and led.checkpoint
    told = group.broadcast(
        led and [asdict(led.manifest), checkpoint and asdict(checkpoint.progress)]
    )
    manifest = Manifest(**told[0])
    with group.propagate_errors():
        prepared = led.prepared if led else _as_stored(job, manifest, group)
        for name, found in prepared.data.fingerprints.items():
            if manifest.fingerprints.get(name) != found:
                raise InputError(f"the {name} data is not that of process 0", job.at("data", name))
    layout = group.broadcast(str(prepared.placement))
    with group.propagate_errors():
        if layout != str(prepared.placement):
            hint = "its memory differs; set cluster.memory, or paste what singax plan prints"
            raise InputError("the planner chose another plan than in process 0", hint=hint)
    arrays = group.broadcast_arrays(checkpoint.arrays if checkpoint else led.weights if led else {})
    if told[1] is None:
        return Start(prepared, manifest, None, arrays)
    return Start(prepared, manifest, Checkpoint(Progress(**told[1]), arrays), {})


def _as_stored(job: Job, manifest: Manifest, group: ProcessGroup) -> PreparedJob:
    schema = Schema.from_json(manifest.schema)
    return prepare(job, schema=schema, pinned=manifest.kernels, processes=group.size)


def _go_on_from(
    checkpoint: Checkpoint, prepared: PreparedJob, stored: Job, folder: RunFolder
) -> None:
    job, step, total = prepared.job, checkpoint.progress.step, prepared.total_steps
    if step > total:
        raise InputError(
            f"cannot resume {folder}: it is at step {step}, past the job's {total} steps",
            job.at("train", "steps" if job.train.steps else "epochs"),
            hint=f"make the job longer; or, {AFRESH}",
        )
    log.info("resuming %s from step %d", folder, step)
    before = stored.train.total_steps(prepared.steps_per_epoch)
    if stopped_early(checkpoint.progress, prepared):
        log.info("early stopping has ended this run, whatever its length")
    elif before != total:
        schedule, effect = job.updater.schedule, "does not depend on that"
        if getattr(schedule, "steps", 0) is None:
            old, new = (float(schedule(job.updater.lr, step, length)) for length in (before, total))
            effect = f"now spans the new length, so the next rate is {new:.4g} instead of {old:.4g}"
        change = f"the length changes from {before} to {total} steps"
        log.warning("%s; the %s schedule %s", change, schedule.type_name, effect)


def _crc(weights: dict[str, np.ndarray]) -> int:
    return zlib.crc32(b"".join(b"%d " % zlib.crc32(weights[k].tobytes()) for k in sorted(weights)))

"""The one way to start training, for `singax.train` and ``singax train``."""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Unpack

import jax

from singax.compiler.runtime import managed_runtime
from singax.job import Job
from singax.job.load import JobLike, Overrides
from singax.loading import JobOptions, load_for_training
from singax.prepare.checks import check_groups_can_start
from singax.processes.group import ProcessGroup
from singax.processes.peers import Peers
from singax.processes.signals import StopSignals
from singax.profiling.memory import estimate_memory
from singax.runs.folder import RunFolder, job_and_folder, loading_for
from singax.training.callbacks import Callback
from singax.training.compiled_step import CompiledStep, synchronous
from singax.training.loop import Loop, StepRunner
from singax.training.resume import FolderLock, find_resume_point, prepare_run
from singax.training.state import TrainState
from singax.training.summary import Summary


@dataclass(frozen=True)
class TrainResult:
    """What `train_job` returns. In a run of several processes, just one ``is_primary``."""

    job: Job
    folder: RunFolder
    summary: Summary
    is_primary: bool


def train_job(
    source: JobLike,
    out: str | os.PathLike[str] | None,
    overrides: Overrides = (),
    *,
    peers: Peers | None,
    callbacks: Sequence[Callback] = (),
    display: Callback | None = None,
    **options: Unpack[JobOptions],
) -> TrainResult:
    """Load a job, prepare it, resume or initialize its state, and run the training loop.

    Args:
        source: A job as `singax.load_job` takes it, or a run folder to resume in place.
        out: The run folder; None for a new numbered one.
        peers: How to reach the run's other processes; None if there are none.
        display: Shows progress, in the primary process only. The ``callbacks`` run in all.
    """
    source, folder = job_and_folder(source, out)
    with loading_for(folder):
        job = load_for_training(source, overrides, **options)
    with (
        StopSignals() as signals,
        _process_group(job, peers, signals) as group,
        managed_runtime(),
        FolderLock(folder, job.label) as lock,
    ):
        prepared = prepare_run(job, lock, group)
        start = find_resume_point(prepared, lock, group)
        step = CompiledStep(prepared)
        estimate_memory(prepared, step.abstract_state)
        start, arrays = start.split()
        state = step.restore(arrays) if start.checkpoint else step.initialize(arrays)
        listeners = [display, *callbacks] if display and group.is_primary else callbacks
        with _step_runner(step, state) as runner:
            summary = Loop(step, runner, start, group, listeners).run(signals)
    return TrainResult(job, start.folder, summary, group.is_primary)


def _step_runner(step: CompiledStep, state: TrainState) -> AbstractContextManager[StepRunner]:
    if not step.prepared.job.cluster.asynchronous:
        return synchronous(step, state)
    from singax.distributed.parameter_server import asynchronous

    return asynchronous(step, state)


def _process_group(
    job: Job, peers: Peers | None, signals: StopSignals
) -> AbstractContextManager[ProcessGroup]:
    if peers is None and not jax.distributed.is_initialized():
        check_groups_can_start(job, 1)
        return nullcontext(ProcessGroup())
    from singax.distributed.startup import open_process_group

    return open_process_group(job, peers, signals)

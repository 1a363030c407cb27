"""The one way to start training, for `singax.train` and ``singax train``."""

import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import Unpack

import jax
from jax._src.xla_bridge import backends_are_initialized

from singax.base.errors import InputError, Problems
from singax.compiler.runtime import managed_runtime
from singax.job import Job
from singax.job.load import JobLike, Overrides
from singax.loading import JobOptions, load_for_training
from singax.prepare.checks import check_groups_can_start
from singax.prepare.devices import make_mesh
from singax.processes.group import ProcessGroup
from singax.processes.peers import Peers
from singax.processes.signals import StopSignals
from singax.profiling.memory import estimate_memory
from singax.runs.changes import differences, summarised
from singax.runs.folder import RunFolder, job_and_folder
from singax.training.callbacks import Callback
from singax.training.compiled_step import CompiledStep, synchronous
from singax.training.loop import Loop, StepRunner
from singax.training.resume import FolderLock, find_resume_point, prepare_run
from singax.training.state import TrainState
from singax.training.summary import Summary

log = logging.getLogger("singax")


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
        if start.checkpoint:
            state = step.restore(start.checkpoint.arrays)
        else:
            state = step.initialize(start.weights)
        listeners = [display, *callbacks] if display and group.is_primary else callbacks
        with _step_runner(step, state) as runner:
            summary = Loop(step, runner, start, group, listeners).run(signals)
    return TrainResult(job, start.folder, summary, group.is_primary)


def _step_runner(step: CompiledStep, state: TrainState) -> AbstractContextManager[StepRunner]:
    if not step.prepared.job.cluster.asynchronous:
        return synchronous(step, state)
    from singax.distributed.parameter_server import asynchronous

    return asynchronous(step, state)


@contextmanager
def _process_group(job: Job, peers: Peers | None, signals: StopSignals) -> Iterator[ProcessGroup]:
    joined = jax.distributed.is_initialized()
    # A TPU host may be on its own, which only JAX can tell once it has started.
    if peers == Peers() and not joined and (job.cluster.asynchronous or backends_are_initialized()):
        peers = None if jax.process_count() == 1 else peers
    if peers is None and not joined:
        check_groups_can_start(job, 1)
        yield ProcessGroup()
        return
    from singax.distributed.process_group import JaxProcessGroup, join

    check_groups_can_start(job, peers.processes if peers else None)
    if peers and not joined:
        join(peers, job.cluster, signals)
    group = JaxProcessGroup()
    # Only process 0 writes the cache. If it then loads a program that the others compile, they
    # deadlock: in Gloo's collectives under JAX 0.12, and in the autotuning that GPUs share.
    if group.size > 1:
        jax.config.update("jax_enable_compilation_cache", False)
    with group.working(), _quiet(not group.is_primary):
        own = summarised(job)
        first = group.broadcast(own)
        with group.propagate_errors():
            if detail := differences(first, own):
                hint = "give every process the same job file and the same --set flags"
                raise InputError("its job differs from that of process 0", detail=detail, hint=hint)
        # The processes tell each other of their devices, so all must look for them at once.
        with group.propagate_errors():
            problems = Problems()
            with problems.gather(job.at("cluster"), "cluster"):
                make_mesh(job.cluster, deterministic=job.train.deterministic, processes=group.size)
            problems.check()
        yield group


@contextmanager
def _quiet(quiet: bool) -> Iterator[None]:
    """The others' notices would only repeat the leader's."""
    before, log.disabled = log.disabled, log.disabled or quiet
    try:
        yield
    finally:
        log.disabled = before

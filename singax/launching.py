"""Training a job in the way that its cluster and its environment ask for."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import jax
from jax._src.xla_bridge import backends_are_initialized

from singax.base.errors import InputError, Problems
from singax.compiler.runtime import managed_runtime
from singax.job import Job
from singax.job.trust import check_trusted
from singax.prepare.devices import make_mesh
from singax.processes.group import ProcessGroup
from singax.processes.peers import Peers
from singax.processes.signals import StopSignals
from singax.runs.changes import differences, summarised
from singax.runs.folder import RunFolder
from singax.training import trainer
from singax.training.callbacks import Callback
from singax.training.runner import OpenRunner, synchronous

log = logging.getLogger("singax")


@dataclass(frozen=True)
class Outcome:
    """``is_primary`` is false in all but one of the processes of a run."""

    folder: RunFolder
    summary: trainer.Summary
    is_primary: bool


def train(
    job: Job,
    folder: RunFolder | None,
    peers: Peers | None,
    callbacks: Sequence[Callback] = (),
    display: Callback | None = None,
) -> Outcome:
    """Every process runs the ``callbacks``, and only the leader the ``display``."""
    with StopSignals() as signals, _group(job, peers, signals) as group, managed_runtime():
        listeners = [display, *callbacks] if display and group.is_primary else callbacks
        found = trainer.train(job, folder, listeners, signals, engine=_engine(job), group=group)
    return Outcome(*found, group.is_primary)


def check_groups_can_start(job: Job, processes: int | None) -> None:
    """``processes`` is how many run the job; None is several."""
    if job.cluster.asynchronous and processes != 1:
        raise InputError(
            f"{job.cluster.worker_groups} worker groups run on Dask, which has its own processes, "
            f"and this run was given {processes or 'several'}",
            job.at("cluster", "worker_groups"),
            hint="start it once, with singax train; cluster.scheduler joins other machines",
        )
    if job.cluster.scheduler:
        check_trusted(
            job, "cluster", "scheduler", danger="runs the code that its cluster sends back"
        )


def _engine(job: Job) -> OpenRunner:
    if not job.cluster.asynchronous:
        return synchronous
    from singax.distributed.parameter_server import asynchronous

    return asynchronous


@contextmanager
def _group(job: Job, peers: Peers | None, signals: StopSignals) -> Iterator[ProcessGroup]:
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

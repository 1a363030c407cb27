"""Training a job in the way that its cluster and its environment ask for."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import jax
from jax._src.xla_bridge import backends_are_initialized

from singax.base.errors import InputError, Problems
from singax.cluster.peers import Peers
from singax.job import Job
from singax.job.trust import check_trusted
from singax.partition import make_mesh
from singax.runs.changes import differences, summarised
from singax.runs.folder import RunFolder
from singax.training import trainer
from singax.training.callbacks import Callback
from singax.training.computing import computing
from singax.training.engine import OpenEngine, synchronous
from singax.training.signals import StopSignals
from singax.training.team import Team

log = logging.getLogger("singax")


@dataclass(frozen=True)
class Outcome:
    """``leads`` is false in all but one of the processes of a run."""

    folder: RunFolder
    summary: trainer.Summary
    leads: bool


def train(
    job: Job,
    folder: RunFolder | None,
    peers: Peers | None,
    callbacks: Sequence[Callback] = (),
    display: Callback | None = None,
) -> Outcome:
    """Every process runs the ``callbacks``, and only the leader the ``display``."""
    with StopSignals() as signals, _team(job, peers, signals) as team, computing():
        listeners = [display, *callbacks] if display and team.leads else callbacks
        found = trainer.train(job, folder, listeners, signals, engine=_engine(job), team=team)
    return Outcome(*found, team.leads)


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


def _engine(job: Job) -> OpenEngine:
    if not job.cluster.asynchronous:
        return synchronous
    from singax.cluster.asynchronous import asynchronous

    return asynchronous


@contextmanager
def _team(job: Job, peers: Peers | None, signals: StopSignals) -> Iterator[Team]:
    joined = jax.distributed.is_initialized()
    # A TPU host may be on its own, which only JAX can tell once it has started.
    if peers == Peers() and not joined and (job.cluster.asynchronous or backends_are_initialized()):
        peers = None if jax.process_count() == 1 else peers
    if peers is None and not joined:
        check_groups_can_start(job, 1)
        yield Team()
        return
    from singax.cluster.processes import Processes, join

    check_groups_can_start(job, peers.processes if peers else None)
    if peers and not joined:
        join(peers, job.cluster, signals)
    team = Processes()
    # Only process 0 writes the cache. If it then loads a program that the others compile, they
    # deadlock: in Gloo's collectives under JAX 0.12, and in the autotuning that GPUs share.
    if team.size > 1:
        jax.config.update("jax_enable_compilation_cache", False)
    with team.working(), _quiet(not team.leads):
        own = summarised(job)
        first = team.share(own)
        with team.together():
            if detail := differences(first, own):
                hint = "give every process the same job file and the same --set flags"
                raise InputError("its job differs from that of process 0", detail=detail, hint=hint)
        # The processes tell each other of their devices, so all must look for them at once.
        with team.together():
            problems = Problems()
            with problems.gather(job.at("cluster"), "cluster"):
                make_mesh(job.cluster, deterministic=job.train.deterministic, processes=team.size)
            problems.check()
        yield team


@contextmanager
def _quiet(quiet: bool) -> Iterator[None]:
    """The others' notices would only repeat the leader's."""
    before, log.disabled = log.disabled, log.disabled or quiet
    try:
        yield
    finally:
        log.disabled = before

"""Starting synchronous multi-process training: joining ``jax.distributed``, and checking the ranks."""

import logging
import os
import socket
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress

import jax

from singax.base.errors import InputError, Interrupted, Problems, RunError
from singax.distributed import jax_internals
from singax.distributed.process_group import JaxProcessGroup, skip_shutdown_barrier
from singax.job import Job
from singax.job.sections.cluster import ClusterSection
from singax.prepare.checks import check_groups_can_start
from singax.prepare.devices import make_mesh
from singax.processes.group import ProcessGroup
from singax.processes.peers import LOOPBACK, Peers
from singax.processes.resources import visible_gpus
from singax.processes.signals import StopSignals
from singax.runs.changes import describe_differences, flat_settings

log = logging.getLogger("singax")


@contextmanager
def open_process_group(
    job: Job, peers: Peers | None, signals: StopSignals
) -> Iterator[ProcessGroup]:
    """Join the other processes of a run, check that all can train the job, and yield their group.

    Args:
        peers: How to reach the others. It is unused if ``jax.distributed`` is initialized already.
    """
    joined = jax.distributed.is_initialized()
    if not joined and _is_lone_tpu_host(job, peers):
        check_groups_can_start(job, 1)
        yield ProcessGroup()
        return
    check_groups_can_start(job, peers.processes if peers else None)
    if peers and not joined:
        _join(peers, job.cluster, signals)
    group = JaxProcessGroup()
    # Only rank 0 writes the cache. If it then loads a program that the others compile, they
    # deadlock: in Gloo's collectives under JAX 0.12, and in the autotuning that GPUs share.
    if group.size > 1:
        jax.config.update("jax_enable_compilation_cache", False)
    with group.handling_failures(), _logging_only_on_primary(group):
        _check_same_job(job, group)
        # The processes tell each other of their devices, so all must look for them at once.
        with group.propagate_errors():
            problems = Problems()
            with problems.gather(job.at("cluster"), "cluster"):
                make_mesh(job.cluster, deterministic=job.train.deterministic, processes=group.size)
            problems.check()
        yield group


def _is_lone_tpu_host(job: Job, peers: Peers | None) -> bool:
    """Whether this is a TPU host that is known not to be part of a pod.

    Only JAX can tell, and asking starts its backends, after which no process can join. So it is
    asked only if they have started anyway, or if the job could not use other processes.
    """
    can_ask = job.cluster.asynchronous or jax_internals.backends_are_initialized()
    return peers == Peers() and can_ask and jax.process_count() == 1


def _check_same_job(job: Job, group: ProcessGroup) -> None:
    own = flat_settings(job)
    primary = group.broadcast(own)
    with group.propagate_errors():
        if detail := describe_differences(primary, own):
            hint = "give every process the same job file and the same --set flags"
            raise InputError("its job differs from that of process 0", detail=detail, hint=hint)


@contextmanager
def _logging_only_on_primary(group: ProcessGroup) -> Iterator[None]:
    """Disable singax's log in every rank but 0, whose messages the others would only repeat."""
    was_disabled = log.disabled
    log.disabled = was_disabled or not group.is_primary
    try:
        yield
    finally:
        log.disabled = was_disabled


def _join(peers: Peers, cluster: ClusterSection, signals: StopSignals) -> None:
    """Initialize ``jax.distributed``, waiting at most ``cluster.join_timeout`` for the other ranks.

    Raises:
        InputError: JAX has already started its backends, or the GPUs do not divide equally.
        RunError: The coordinator's port is taken, or not every process came.
        Interrupted: A stop signal arrived during the wait.
    """
    if jax_internals.backends_are_initialized():
        raise InputError(
            "JAX has computed before this process joined the others",
            hint="call singax.train, or jax.distributed.initialize, before anything else of JAX",
        )
    gpus = _local_gpus(peers, cluster)
    _configure_backends(peers, cluster)
    bind = str(peers.coordinator).replace("localhost", LOOPBACK) if peers.on_loopback else None
    if peers.rank == 0 and peers.coordinator:
        _check_port(bind or peers.coordinator, all_interfaces=bind is None)
    joined: Future[None] = Future()

    def connect() -> None:
        try:
            jax.distributed.initialize(
                bind or peers.coordinator,
                peers.processes,
                peers.rank,
                gpus,
                peers.method,
                # At its own limit JAX aborts the process, so ours comes first.
                initialization_timeout=cluster.join_timeout + 60,
                heartbeat_timeout_seconds=cluster.heartbeat_timeout,
                coordinator_bind_address=bind,
            )
            joined.set_result(None)
        except Exception as error:
            joined.set_exception(error)

    threading.Thread(target=connect, name="singax-join", daemon=True).start()
    try:
        _wait_for_peers(joined, peers, cluster.join_timeout, signals)
    except BaseException as error:
        skip_shutdown_barrier(error)
        raise


def _local_gpus(peers: Peers, cluster: ClusterSection) -> list[int] | None:
    """The ``local_device_ids`` of this process, or None for every device that it sees."""
    visible = len(visible_gpus())
    gpus = None if cluster.device in ("cpu", "tpu") else peers.gpus(visible)
    if gpus is None and peers.method in ("ompi", "mpi4py"):  # JAX would take one GPU of several
        return list(range(visible))
    return gpus


def _configure_backends(peers: Peers, cluster: ClusterSection) -> None:
    jax.config.update("jax_enable_preemption_service", False)  # it would swallow SIGTERM
    if cluster.device == "cpu":  # the processes talk through JAX's default devices
        jax.config.update("jax_platforms", "cpu")
    if peers.on_loopback:
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if jax.config.values["jax_cpu_collectives_implementation"] == "gloo":
        # Gloo's own choice is the host name's address, which Debian sets to a loopback one.
        jax_internals.set_gloo_address(
            lambda coordinator: LOOPBACK if peers.on_loopback else _address_towards(coordinator)
        )


def _wait_for_peers(joined: Future[None], peers: Peers, seconds: int, signals: StopSignals) -> None:
    deadline = time.monotonic() + seconds
    who = f"process {peers.rank} of {peers.processes}" if peers.processes else "this process"
    while not wait([joined], 0.1).done:
        if signals.received:
            raise Interrupted(f"stopped by {signals.received.name} before training began")
        if time.monotonic() > deadline:
            raise RunError(
                f"{who} waited {seconds} s at {peers.coordinator or 'the coordinator'}, and not "
                "all processes came\n  hint: start every rank with the same coordinator and "
                "count, look at the others' logs, or raise cluster.join_timeout"
            )
    if error := joined.exception():
        raise RunError(f"{who} cannot join the others: {str(error).strip()[:500]}") from error


def _check_port(address: str, *, all_interfaces: bool) -> None:
    """Raise `RunError` if the coordinator's port is not free.

    JAX itself would crash, or silently share the port with another run.
    """
    host, _, port = address.rpartition(":")
    family = socket.AF_INET6 if host.startswith("[") else socket.AF_INET
    try:
        socket.create_server(
            ("" if all_interfaces else host.strip("[]"), int(port)), family=family
        ).close()
    except OSError as error:
        raise RunError(
            f"process 0 cannot listen on {address}: {os.strerror(error.errno or 0)}\n"
            "  hint: give another port with --coordinator"
        ) from None


def _address_towards(coordinator: str | None) -> str | None:
    """This machine's address on the coordinator's network. Asking for the route sends nothing."""
    host, _, port = (coordinator or "").rpartition(":")
    with suppress(OSError):
        family, kind, _, _, target = socket.getaddrinfo(
            host.strip("[]"), port, type=socket.SOCK_DGRAM
        )[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    return None

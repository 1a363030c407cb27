"""The Dask cluster of parameter-server training: started on loopback, or joined by its address."""

import logging
import os
import sys
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import dask
import jax
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

from singax.base.errors import InputError, RunError
from singax.job import Job
from singax.prepare import PreparedJob
from singax.processes.children import Child, Supervisor
from singax.processes.resources import gpu_share, visible_gpus
from singax.sharding import MeshAxes

_POLL_SECONDS = 0.05
_LOCAL_SETTINGS: dict[str, Any] = {
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.scheduler.worker-ttl": None,  # cluster.group_timeout takes its place
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "1s",
    "logging.distributed": "critical",
}


@contextmanager
def open_dask_cluster(prepared: PreparedJob) -> Iterator[tuple[Client, list[str]]]:
    """Join the Dask cluster at ``cluster.scheduler``, or else start one on this machine.

    Yields:
        A client, and the address of a Dask worker for each server group and then each worker group.
    """
    with ExitStack() as stack:
        # Dask would log a lost worker at length, besides the driver's one-line warning.
        logger = logging.getLogger("distributed")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        if prepared.job.cluster.scheduler:
            yield _join(prepared.job, stack)
        else:
            yield _start_local(prepared, stack)


def _join(job: Job, stack: ExitStack) -> tuple[Client, list[str]]:
    cluster, at = job.cluster, job.at("cluster", "scheduler")
    needed = cluster.server_groups + cluster.worker_groups
    try:
        client = Client(
            cluster.scheduler, timeout=cluster.group_timeout_seconds, direct_to_workers=True
        )
    except (OSError, RuntimeError, TypeError) as error:  # the last two: TLS is not set up for it
        raise InputError(
            f"cannot join a Dask scheduler at {cluster.scheduler}",
            at,
            detail=str(error).partition("\n")[0],
            hint="start one with `dask scheduler`, or leave cluster.scheduler out to train here",
        ) from None
    stack.callback(client.close, timeout=cluster.group_timeout_seconds)
    if len(found := _await_workers(client, needed, cluster.group_timeout_seconds)) < needed:
        raise InputError(
            f"{cluster.worker_groups} worker groups and {cluster.server_groups} server group(s) need "
            f"{needed} Dask workers, and after {cluster.group_timeout_seconds:g} s "
            f"there are {len(found)}",
            at,
            hint=f"start more with `dask worker {cluster.scheduler}`, or raise cluster.group_timeout",
        )
    return client, [found[name] for name in sorted(found)[:needed]]


def _start_local(prepared: PreparedJob, stack: ExitStack) -> tuple[Client, list[str]]:
    timeout, environments = prepared.job.cluster.group_timeout_seconds, _environments(prepared)
    scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="singax-"))
    stack.enter_context(dask.config.set(_LOCAL_SETTINGS | {"temporary-directory": scratch}))
    local = LocalCluster(
        n_workers=0,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
        silence_logs=False,
    )
    address = stack.enter_context(local).scheduler_address
    client = stack.enter_context(Client(local, direct_to_workers=True))
    supervisor = Supervisor()
    stack.callback(supervisor.kill)
    processes = {
        name: _start_worker(supervisor, address, name, environment)
        for name, environment in environments.items()
    }
    found = _await_workers(client, len(processes), timeout, processes.values())
    for name, process in processes.items():
        if process.returncode is not None:
            raise RunError(
                f"the process of {name} ended as it started, with status {process.returncode}"
            )
    if len(found) < len(processes):
        raise RunError(
            f"{len(found)} of the {len(processes)} groups' processes started within {timeout:g} s\n"
            "  hint: use fewer groups, or raise cluster.group_timeout"
        )
    return client, [found[name] for name in processes]


def _start_worker(
    supervisor: Supervisor, scheduler: str, name: str, environment: Mapping[str, str]
) -> Child:
    inherited = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(dask.config.config),
    }
    argv = [sys.executable, "-P", "-m", f"{__package__}.dask_worker", scheduler, name]
    # Its output goes to standard error, since standard output is kept for --json.
    return supervisor.start(argv, stdout=2, environment={**inherited, **environment})


def _environments(prepared: PreparedJob) -> dict[str, dict[str, str]]:
    """The environment variables that give each local process its cores and GPUs, by its name."""
    cluster, platform = prepared.job.cluster, prepared.placement.mesh.devices.flat[0].platform
    if platform == "tpu":
        raise InputError(
            "worker groups cannot share the TPUs of one host",
            prepared.job.at("cluster", "worker_groups"),
            hint="start a Dask worker on each host, and give cluster.scheduler",
        )
    cpu = {"JAX_PLATFORMS": "cpu", "PJRT_NPROC": str(max(CPU_COUNT // cluster.worker_groups, 1))}
    servers = {f"server-{number}": cpu for number in range(cluster.server_groups)}
    if platform == "cpu":
        return servers | {f"worker-{number}": cpu for number in range(cluster.worker_groups)}
    gpus = [str(index) for index in range(jax.local_device_count())]
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        gpus = visible_gpus() or gpus
    mesh, groups = cluster.mesh, cluster.worker_groups
    mesh_size = abs(mesh.data * mesh.model) if isinstance(mesh, MeshAxes) else 1
    return servers | {
        f"worker-{n}": {"CUDA_VISIBLE_DEVICES": ",".join(gpu_share(gpus, n, groups, mesh_size))}
        for n in range(groups)
    }


def _await_workers(
    client: Client, count: int, seconds: float, processes: Collection[Child] = ()
) -> dict[str, str]:
    """Wait for ``count`` Dask workers, and return the addresses of those that came, by name.

    The wait ends early after ``seconds``, or when one of the local ``processes`` has exited.
    """
    deadline = time.monotonic() + seconds
    while len(found := worker_addresses(client, seconds)) < count:
        if time.monotonic() >= deadline or any(p.returncode is not None for p in processes):
            break
        time.sleep(_POLL_SECONDS)
    return found


def worker_addresses(client: Client, seconds: float) -> dict[str, str]:
    """The addresses of the Dask workers that are connected now, by name."""
    try:
        if client.scheduler is None or client.status != "running":
            raise ConnectionError("the connection is closed")
        found = client.sync(client.scheduler.identity, callback_timeout=seconds)["workers"]
    except OSError as error:
        raise lost_error(
            "the Dask scheduler", str(error) or f"no answer in {seconds:g} s"
        ) from None
    return {str(worker["name"]): address for address, worker in found.items()}


def lost_error(what: str, cause: str) -> RunError:
    """The error that ends a run when a process that it cannot do without is lost."""
    return RunError(
        f"{what} is lost: {cause}\n"
        "  hint: saved checkpoints are intact; run the same command to go on from the last one"
    )

"""The Dask workers that the groups run on: started here on loopback, or those of a scheduler."""

import logging
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import dask
import jax
from dask.system import CPU_COUNT
from distributed import Client, LocalCluster

from singax.base.errors import InputError, RunError
from singax.job import Job
from singax.prepare import PreparedJob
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
def hosts(prepared: PreparedJob) -> Iterator[tuple[Client, list[str]]]:
    """A client, and the address of a Dask worker for each server group and then each worker group."""
    with ExitStack() as stack:
        # Dask would log a loss at length, beside the line that the driver gives it.
        logger = logging.getLogger("distributed")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        yield (
            _join(prepared.job, stack)
            if prepared.job.cluster.scheduler
            else _start(prepared, stack)
        )


def _join(job: Job, stack: ExitStack) -> tuple[Client, list[str]]:
    cluster, at = job.cluster, job.at("cluster", "scheduler")
    needed = cluster.server_groups + cluster.worker_groups
    try:
        client = Client(cluster.scheduler, timeout=cluster.group_patience, direct_to_workers=True)
    except (OSError, RuntimeError, TypeError) as error:  # the last two: TLS is not set up for it
        raise InputError(
            f"cannot join a Dask scheduler at {cluster.scheduler}",
            at,
            detail=str(error).partition("\n")[0],
            hint="start one with `dask scheduler`, or leave cluster.scheduler out to train here",
        ) from None
    stack.callback(client.close, timeout=cluster.group_patience)
    if len(found := _await_workers(client, needed, cluster.group_patience)) < needed:
        raise InputError(
            f"{cluster.worker_groups} worker groups and {cluster.server_groups} server group(s) need "
            f"{needed} Dask workers, and after {cluster.group_patience:g} s there are {len(found)}",
            at,
            hint=f"start more with `dask worker {cluster.scheduler}`, or raise cluster.group_timeout",
        )
    return client, [found[name] for name in sorted(found)[:needed]]


def _start(prepared: PreparedJob, stack: ExitStack) -> tuple[Client, list[str]]:
    patience, environments = prepared.job.cluster.group_patience, _environments(prepared)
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
    processes = {
        name: stack.enter_context(_process(address, name, environment))
        for name, environment in environments.items()
    }

    def all_alive() -> bool:
        return all(process.poll() is None for process in processes.values())

    found = _await_workers(client, len(processes), patience, all_alive)
    for name, process in processes.items():
        if process.returncode is not None:
            raise RunError(
                f"the process of {name} ended as it started, with status {process.returncode}"
            )
    if len(found) < len(processes):
        raise RunError(
            f"{len(found)} of the {len(processes)} groups' processes started within {patience:g} s\n"
            "  hint: use fewer groups, or raise cluster.group_timeout"
        )
    return client, [found[name] for name in processes]


@contextmanager
def _process(
    scheduler: str, name: str, settings: Mapping[str, str]
) -> Iterator[subprocess.Popen[bytes]]:
    inherited = {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "DASK_INTERNAL_INHERIT_CONFIG": dask.config.serialize(dask.config.config),
    }
    with subprocess.Popen(
        [sys.executable, "-P", "-m", "singax.distributed.parameter_server.host", scheduler, name],
        stdin=subprocess.PIPE,
        stdout=2,  # standard output is kept for --json
        env={**os.environ, **inherited, **settings},
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def _environments(prepared: PreparedJob) -> dict[str, dict[str, str]]:
    """By the name of each local process, what gives it its share of the cores and GPUs."""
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
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
    gpus = list(filter(None, visible)) or list(map(str, range(jax.local_device_count())))
    least = abs(cluster.mesh.data * cluster.mesh.model) if isinstance(cluster.mesh, MeshAxes) else 1
    shares = enumerate(deal(gpus, cluster.worker_groups, least))
    return servers | {f"worker-{n}": {"CUDA_VISIBLE_DEVICES": ",".join(own)} for n, own in shares}


def deal(devices: list[str], groups: int, least: int) -> list[list[str]]:
    """Equal shares, each a multiple of ``least``. Where there are too few, groups share devices."""
    size = max(len(devices) // groups // least, 1) * least
    return [[devices[(g * size + i) % len(devices)] for i in range(size)] for g in range(groups)]


def _await_workers(
    client: Client, count: int, seconds: float, hopeful: Callable[[], bool] = lambda: True
) -> dict[str, str]:
    """The addresses of the Dask workers by name, once there are enough or no more will come."""
    deadline = time.monotonic() + seconds
    while (
        len(found := workers(client, seconds)) < count and time.monotonic() < deadline and hopeful()
    ):
        time.sleep(_POLL_SECONDS)
    return found


def workers(client: Client, seconds: float) -> dict[str, str]:
    """The addresses of the Dask workers that are there now, by name."""
    try:
        if client.scheduler is None or client.status != "running":
            raise ConnectionError("the connection is closed")
        found = client.sync(client.scheduler.identity, callback_timeout=seconds)["workers"]
    except OSError as error:
        raise lost("the Dask scheduler", str(error) or f"no answer in {seconds:g} s") from None
    return {str(worker["name"]): address for address, worker in found.items()}


def lost(what: str, cause: str) -> RunError:
    return RunError(
        f"{what} is lost: {cause}\n"
        "  hint: saved checkpoints are intact; run the same command to go on from the last one"
    )

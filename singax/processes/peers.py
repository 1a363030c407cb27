"""Finding the other processes of a run, from flags or from what started this one.

Only the environment is read: nothing is probed unless it says that this is a pod.
"""

import importlib.util
import os
import re
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeAlias

from singax.base.errors import InputError, import_extra

Environment: TypeAlias = Mapping[str, str]

LOOPBACK = "127.0.0.1"
_PORTS = range(61440, 65536)
"""Above those that Linux hands out by itself."""


@dataclass(frozen=True)
class Peers:
    """A process's place in a run. JAX finds what is None, by ``method`` if one is named.

    Attributes:
        coordinator: Where process 0 listens, as ``host:port``.
        local: This process's number among those on its machine, and their count. It is None if
            the process is to use every GPU that it can see.
    """

    coordinator: str | None = None
    processes: int | None = None
    rank: int | None = None
    local: tuple[int, int] | None = None
    method: str | None = None

    @property
    def on_loopback(self) -> bool:
        host = (self.coordinator or "").rpartition(":")[0]
        return host in ("localhost", "[::1]") or bool(re.fullmatch(r"127(\.\d+){3}", host))

    def gpus(self, visible: int) -> list[int] | None:
        """This process's share of its machine's GPUs, or None for all that it sees."""
        if self.local is None or self.local[1] == 1 or visible <= 1:
            return None
        place, count = self.local
        if visible % count:
            raise InputError(
                f"{count} processes on this machine cannot share its {visible} GPUs equally",
                hint="start one for the machine or one for each GPU, or set CUDA_VISIBLE_DEVICES",
            )
        return list(range(place * visible // count, (place + 1) * visible // count))


def find_peers(
    coordinator: str | None = None,
    processes: int | None = None,
    rank: int | None = None,
    environment: Environment = os.environ,
) -> Peers | None:
    """None for a process on its own. What is given by hand beats what is found."""
    coordinator = coordinator or environment.get("SINGAX_COORDINATOR") or None
    processes = _number(environment, "SINGAX_PROCESSES") if processes is None else processes
    rank = _number(environment, "SINGAX_RANK") if rank is None else rank
    given = {"coordinator": coordinator, "processes": processes, "rank": rank}
    given = {key: value for key, value in given.items() if value is not None}
    if processes == 1 and not rank:
        return None
    found = None
    if len(given) < 3:  # MPI comes first, since mpirun often runs inside a Slurm job
        finders = (_mpi, _slurm, _kubernetes, _tpu_pod)
        found = next(filter(None, (find(environment) for find in finders)), None)
    if found is None and not given:
        return None
    peers = replace(found or Peers(method="deactivate"), **given)  # type: ignore[arg-type]
    _check(peers)
    if peers.local is None and found is None and peers.on_loopback:
        peers = replace(peers, local=(rank or 0, processes or 1))
    if peers.method is None and "KUBERNETES_SERVICE_HOST" in environment and not _is_tpu_host():
        if None in (peers.coordinator, peers.processes):
            import_extra("kubernetes", "k8s", "finding the other pods of a Kubernetes job")
        else:
            peers = replace(peers, method="deactivate")
    return peers


def visible_gpus(environment: Environment = os.environ) -> int:
    """How many GPUs this process can see, found without starting CUDA."""
    if (listed := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        return len([name for name in listed.split(",") if name.strip() not in ("", "-1")])
    return len(list(Path("/dev").glob("nvidia[0-9]*")))


def _check(peers: Peers) -> None:
    missing = [
        f"--{key}" for key in ("coordinator", "processes", "rank") if getattr(peers, key) is None
    ]
    if missing and peers.method == "deactivate":
        raise InputError(
            f"this is one of several processes, and it needs {' and '.join(missing)} too",
            hint="give each the same --coordinator HOST:PORT and --processes N, and its own --rank",
        )
    address = re.fullmatch(r"(\[[\da-fA-F:]+\]|[\w.-]+):(\d{1,5})", peers.coordinator or "any:1")
    if not address or not 0 < int(address[2]) < 65536:
        raise InputError(f'the coordinator "{peers.coordinator}" should be written HOST:PORT')
    if peers.rank is not None and peers.processes is not None and peers.rank >= peers.processes:
        raise InputError(
            f"rank {peers.rank} is not among {peers.processes} processes, counted from 0"
        )


def _slurm(environment: Environment) -> Peers | None:
    """Only srun starts tasks: a batch script's own process has no step."""
    tasks = _number(environment, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1
    nodes = environment.get("SLURM_STEP_NODELIST")
    if tasks == 1 or not nodes:
        return None
    per_node = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get(
        "SLURM_TASKS_PER_NODE"
    )
    counts = [
        int(count)
        for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", per_node or "")
        for _ in range(int(times or 1))
    ]
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes)  # node[07-09,12],other is node07,other
    one_node = "," not in nodes and not re.search(r"\[[^\]]*-", nodes)
    node = _number(environment, "SLURM_NODEID") or 0
    here = counts[node] if node < len(counts) else tasks if one_node else 1
    bound = "SLURM_GPUS_PER_TASK" in environment or "gpu" in environment.get(
        "SLURM_TRES_PER_TASK", ""
    )
    step = (environment.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return Peers(
        f"{LOOPBACK if one_node else first.partition(',')[0]}:{_port(*step)}",
        tasks,
        _number(environment, "SLURM_PROCID"),
        None if bound else (_number(environment, "SLURM_LOCALID") or 0, here),
        "deactivate",
    )


def _mpi(environment: Environment) -> Peers | None:
    """Open MPI's mpirun, or the Hydra of MPICH and Intel MPI."""
    size = _number(environment, "OMPI_COMM_WORLD_SIZE", "PMI_SIZE") or 1
    here = _number(environment, "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    if size == 1 or here is None:
        return None
    rank = _number(environment, "OMPI_COMM_WORLD_RANK", "PMI_RANK")
    local = _number(environment, "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID") or 0, here
    if here == size:
        job = environment.get("PMIX_NAMESPACE") or str(os.getppid())
        return Peers(f"{LOOPBACK}:{_port(job)}", size, rank, local, "deactivate")
    method = "ompi" if "OMPI_MCA_orte_hnp_uri" in environment else "deactivate"
    if method == "deactivate" and importlib.util.find_spec("mpi4py"):
        method = "mpi4py"
    return Peers(None, size, rank, local, method)


def _kubernetes(environment: Environment) -> Peers | None:
    """An indexed Job or a JobSet. Any other pod is a machine like any other."""
    index = _number(environment, "JOB_COMPLETION_INDEX")
    if "KUBERNETES_SERVICE_HOST" not in environment or index is None:
        return None
    return Peers() if _is_tpu_host() else Peers(rank=index)


def _tpu_pod(environment: Environment) -> Peers | None:
    hosts = environment.get("TPU_WORKER_HOSTNAMES")
    sliced = "MEGASCALE_COORDINATOR_ADDRESS" in environment
    return Peers() if _is_tpu_host() and (hosts is None or "," in hosts or sliced) else None


def _is_tpu_host() -> bool:
    chips = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev/vfio").glob("[0-9]*")]
    return bool(chips and importlib.util.find_spec("libtpu"))


def _port(*job: str) -> int:
    return _PORTS[zlib.crc32("/".join(job).encode()) % len(_PORTS)]


def _number(environment: Environment, *names: str) -> int | None:
    """The first of these variables that is set."""
    for name in names:
        if text := environment.get(name, "").strip():
            if not (text.isascii() and text.isdecimal() and len(text) < 10):
                raise InputError(f'{name} is "{text}", and it should be a whole number')
            return int(text)
    return None

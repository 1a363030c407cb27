"""Finding a process's rank and coordinator, from flags or from Slurm, MPI, Kubernetes or a TPU pod.

Only the environment and the device files are read; nothing here uses the network.
"""

import importlib.util
import os
import re
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

from singax.base.errors import InputError, import_extra
from singax.processes.resources import Environment, gpu_share

LOOPBACK = "127.0.0.1"
_PORTS = range(61440, 65536)
"""The coordinator ports to choose from, which lie above Linux's ephemeral range."""


@dataclass(frozen=True)
class Peers:
    """The arguments of ``jax.distributed.initialize`` for one process. JAX detects those left None.

    Attributes:
        coordinator: Where rank 0 listens, as ``host:port``.
        processes: The number of processes in the run.
        rank: This process's index among them, from 0.
        local: This process's local rank, and the number of processes on its machine. None if
            the process is to use every GPU that it can see.
        method: JAX's ``cluster_detection_method``; ``"deactivate"`` turns detection off.
    """

    coordinator: str | None = None
    processes: int | None = None
    rank: int | None = None
    local: tuple[int, int] | None = None
    method: str | None = None

    @property
    def on_loopback(self) -> bool:
        """Whether the coordinator has a loopback address, so that all processes are on this machine."""
        host = (self.coordinator or "").rpartition(":")[0]
        return host in ("localhost", "[::1]") or bool(re.fullmatch(r"127(\.\d+){3}", host))

    def gpus(self, visible: int) -> list[int] | None:
        """The indices of this process's share of the ``visible`` GPUs, or None to use them all.

        Raises:
            InputError: The GPUs do not divide equally, which a device mesh needs.
        """
        if self.local is None or self.local[1] == 1 or visible <= 1:
            return None
        local_rank, count = self.local
        if visible % count:
            raise InputError(
                f"{count} processes on this machine cannot share its {visible} GPUs equally",
                hint="start one for the machine or one for each GPU, or set CUDA_VISIBLE_DEVICES",
            )
        return gpu_share(range(visible), local_rank, count)


def find_peers(
    coordinator: str | None = None,
    processes: int | None = None,
    rank: int | None = None,
    environment: Environment = os.environ,
) -> Peers | None:
    """This process's place in a multi-process run, or None if it runs alone.

    The arguments take precedence over ``SINGAX_COORDINATOR``, ``SINGAX_PROCESSES`` and
    ``SINGAX_RANK``, and those over what MPI, Slurm, Kubernetes or a TPU pod provides.
    """
    coordinator = coordinator or environment.get("SINGAX_COORDINATOR") or None
    processes = _number(environment, "SINGAX_PROCESSES") if processes is None else processes
    rank = _number(environment, "SINGAX_RANK") if rank is None else rank
    given = {"coordinator": coordinator, "processes": processes, "rank": rank}
    given = {key: value for key, value in given.items() if value is not None}
    if processes == 1 and not rank:
        return None
    found = _detect(environment) if len(given) < 3 else None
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


def _detect(environment: Environment) -> Peers | None:
    # MPI comes first, since mpirun often runs inside a Slurm job.
    return (
        _mpi(environment)
        or _slurm(environment)
        or _kubernetes(environment)
        or _tpu_pod(environment)
    )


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
    """The peers of a task that srun started. A batch script's own process has none."""
    tasks = _number(environment, "SLURM_STEP_NUM_TASKS", "SLURM_NTASKS") or 1
    nodes = environment.get("SLURM_STEP_NODELIST")
    if tasks == 1 or not nodes:
        return None
    counts = _slurm_tasks_per_node(environment)
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes)  # node[07-09,12],other is node07,other
    one_node = "," not in nodes and not re.search(r"\[[^\]]*-", nodes)
    node = _number(environment, "SLURM_NODEID") or 0
    local_tasks = tasks if one_node else 1
    if node < len(counts):
        local_tasks = counts[node]
    per_task = environment.get("SLURM_TRES_PER_TASK", "")
    gpus_bound = "SLURM_GPUS_PER_TASK" in environment or "gpu" in per_task
    step = (environment.get(name, "") for name in ("SLURM_JOB_ID", "SLURM_STEP_ID"))
    return Peers(
        f"{LOOPBACK if one_node else first.partition(',')[0]}:{_port(*step)}",
        tasks,
        _number(environment, "SLURM_PROCID"),
        None if gpus_bound else (_number(environment, "SLURM_LOCALID") or 0, local_tasks),
        "deactivate",
    )


def _slurm_tasks_per_node(environment: Environment) -> list[int]:
    """The number of tasks on each node; Slurm writes ``[4, 4, 2]`` as ``4(x2),2``."""
    text = environment.get("SLURM_STEP_TASKS_PER_NODE") or environment.get("SLURM_TASKS_PER_NODE")
    return [
        int(count)
        for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", text or "")
        for _ in range(int(times or 1))
    ]


def _mpi(environment: Environment) -> Peers | None:
    """The peers of a process that the mpirun of Open MPI, MPICH or Intel MPI started."""
    size = _number(environment, "OMPI_COMM_WORLD_SIZE", "PMI_SIZE") or 1
    local_size = _number(environment, "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")
    if size == 1 or local_size is None:
        return None
    rank = _number(environment, "OMPI_COMM_WORLD_RANK", "PMI_RANK")
    local = _number(environment, "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID") or 0, local_size
    if local_size == size:
        job = environment.get("PMIX_NAMESPACE") or str(os.getppid())
        return Peers(f"{LOOPBACK}:{_port(job)}", size, rank, local, "deactivate")
    method = "ompi" if "OMPI_MCA_orte_hnp_uri" in environment else "deactivate"
    if method == "deactivate" and importlib.util.find_spec("mpi4py"):
        method = "mpi4py"
    return Peers(None, size, rank, local, method)


def _kubernetes(environment: Environment) -> Peers | None:
    """The peers of a pod in an indexed Kubernetes Job or a JobSet. Other pods run alone."""
    index = _number(environment, "JOB_COMPLETION_INDEX")
    if "KUBERNETES_SERVICE_HOST" not in environment or index is None:
        return None
    return Peers() if _is_tpu_host() else Peers(rank=index)


def _tpu_pod(environment: Environment) -> Peers | None:
    """Empty peers, for JAX to fill in, on a TPU host that may be one of several."""
    hosts = environment.get("TPU_WORKER_HOSTNAMES")
    sliced = "MEGASCALE_COORDINATOR_ADDRESS" in environment
    return Peers() if _is_tpu_host() and (hosts is None or "," in hosts or sliced) else None


def _is_tpu_host() -> bool:
    chips = [*Path("/dev").glob("accel[0-9]*"), *Path("/dev/vfio").glob("[0-9]*")]
    return bool(chips and importlib.util.find_spec("libtpu"))


def _port(*job: str) -> int:
    """A coordinator port that every process derives alike from the identifiers of its job."""
    return _PORTS[zlib.crc32("/".join(job).encode()) % len(_PORTS)]


def _number(environment: Environment, *names: str) -> int | None:
    """The integer in the first of the named environment variables that is set, or None."""
    for name in names:
        if text := environment.get(name, "").strip():
            if not (text.isascii() and text.isdecimal() and len(text) < 10):
                raise InputError(f'{name} is "{text}", and it should be a whole number')
            return int(text)
    return None

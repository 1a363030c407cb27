"""Dividing one machine's GPUs and CPU cores among several processes, without starting CUDA."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias, TypeVar

Environment: TypeAlias = Mapping[str, str]
Gpu = TypeVar("Gpu")


def visible_gpus(environment: Environment = os.environ) -> list[str]:
    """The IDs of the GPUs that this process can see, as ``CUDA_VISIBLE_DEVICES`` spells them."""
    if (listed := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in listed.split(",") if name.strip() not in ("", "-1")]
    device_files = list(Path("/dev").glob("nvidia[0-9]*"))
    return [str(index) for index in range(len(device_files))]


def gpu_share(gpus: Sequence[Gpu], index: int, processes: int, multiple_of: int = 1) -> list[Gpu]:
    """The GPUs that process ``index`` gets when ``processes`` divide ``gpus`` among them.

    Every process gets the same number of consecutive GPUs, a multiple of ``multiple_of``, and the
    remainder is unused. With too few GPUs the shares wrap around, so that processes share GPUs.

    >>> [gpu_share([0, 1, 2, 3, 4], index, 2) for index in range(2)]
    [[0, 1], [2, 3]]
    >>> [gpu_share([0, 1], index, 3) for index in range(3)]
    [[0], [1], [0]]
    """
    size = max(len(gpus) // processes // multiple_of, 1) * multiple_of
    return [gpus[(index * size + offset) % len(gpus)] for offset in range(size)]


def gpu_environment(
    index: int, processes: int, environment: Environment = os.environ
) -> dict[str, str]:
    """The environment variables that restrict a child process to its `gpu_share`."""
    gpus = visible_gpus(environment)
    if processes == 1 or not gpus:
        return {}
    variables = {"CUDA_VISIBLE_DEVICES": ",".join(gpu_share(gpus, index, processes))}
    if len(gpus) < processes:  # or the first process on a GPU would take most of its memory
        variables["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    return variables


def pin_to_cores(pid: int, index: int, processes: int) -> None:
    """Restrict a child process to an equal share of the CPU cores, where the system allows it.

    Without this, XLA starts a busy thread for every core in every process.
    """
    if hasattr(os, "sched_setaffinity"):
        cores = sorted(os.sched_getaffinity(0))
        share = len(cores) // processes
        own = cores[index * share : (index + 1) * share] or [cores[index % len(cores)]]
        with suppress(OSError):
            os.sched_setaffinity(pid, own)

"""The devices that a ``cluster`` section stands for."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from singax.base.errors import InputError
from singax.partition.section import ClusterSection, Device, MeshAxes

MAX_VIRTUAL_DEVICES = 256
AXES = ("stage", "data", "model")


def make_mesh(cluster: ClusterSection, *, deterministic: bool = False, processes: int = 1) -> Mesh:
    """The mesh, with the axes ``stage``, ``data`` and ``model``.

    It spans all ``processes``, or if that is 1, keeps to the devices of this one. Call it before
    anything else computes: JAX fixes its devices and flags when it starts.
    """
    axes = cluster.mesh if isinstance(cluster.mesh, MeshAxes) else None
    wanted = abs(axes.stage * axes.data * axes.model) if axes else 1
    if cluster.asynchronous:  # the groups share the GPUs with this process
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    _configure_backend(wanted // math.gcd(wanted, processes), deterministic)
    devices = _devices(cluster.device, everywhere=processes > 1)
    if axes is None:  # virtual devices are of no use unless they were asked for
        plain = devices[0].platform == "cpu" and cluster.mesh is None
        axes = MeshAxes(data=processes if plain else -1)
    return arrange(devices, axes, processes)


def arrange(devices: Sequence[Any], axes: MeshAxes, processes: int = 1) -> Mesh:
    """A mesh to which each process gives its first devices, and all give equally many."""
    sizes, platform = [getattr(axes, name) for name in AXES], devices[0].platform
    fixed = abs(math.prod(sizes))
    if len(devices) < fixed or (-1 in sizes and len(devices) % fixed):
        needs = f"a multiple of {fixed}" if -1 in sizes else fixed
        raise InputError(
            f"the mesh {{{axes}}} needs {needs} devices, and there are {len(devices)} ({platform})",
            hint=f"a CPU gives up to {MAX_VIRTUAL_DEVICES}, fixed when JAX first computes: in Python, "
            f'call jax.config.update("jax_num_cpu_devices", {fixed}) before that'
            if platform == "cpu"
            else "change cluster.mesh",
        )
    shape = [len(devices) // fixed if size == -1 else size for size in sizes]
    if (total := math.prod(shape)) % processes:
        raise InputError(
            f"the mesh {{{axes}}} has {total} device(s), which {processes} processes cannot share",
            hint="give the mesh an axis of -1, or start another number of processes",
        )
    if shape[0] > 1 and processes > 1:
        raise InputError(
            f"the {shape[0]} stages of a pipeline run within one process, and there are {processes}",
            hint="use the data and model axes over many processes",
        )
    by_process: dict[int, list[Any]] = {}
    for device in devices:
        by_process.setdefault(device.process_index, []).append(device)
    chosen = [device for own in by_process.values() for device in own[: total // processes]]
    if len(chosen) < total:
        counts = ", ".join(str(len(own)) for own in by_process.values())
        raise InputError(f"the processes need equally many devices, and they have {counts}")
    return Mesh(np.array(chosen).reshape(shape), AXES)


def stage_meshes(mesh: Mesh) -> list[Mesh]:
    """Each stage's devices, with the axes ``data`` and ``model``."""
    return [Mesh(devices, AXES[1:]) for devices in mesh.devices]


def memory_bytes(mesh: Mesh) -> int:
    """The memory of the mesh's accelerators together, or of this machine."""
    limit = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", 0)
    return limit * mesh.size or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _configure_backend(cpu_devices: int, deterministic: bool) -> None:
    flags = os.environ.get("XLA_FLAGS", "")
    if deterministic and "--xla_gpu_deterministic_ops" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true".strip()
    if 1 < cpu_devices <= MAX_VIRTUAL_DEVICES and jax.config.values["jax_num_cpu_devices"] < 0:
        with suppress(RuntimeError):  # JAX has started; the count is checked next
            jax.config.update("jax_num_cpu_devices", cpu_devices)


def _devices(kind: Device, *, everywhere: bool) -> list[Any]:
    backend = None if kind == "auto" else kind
    try:
        return jax.devices(backend) if everywhere else jax.local_devices(backend=backend)
    except RuntimeError as error:
        extra = "tpu" if kind == "tpu" else "cuda"
        raise InputError(
            f"JAX finds no {'device' if kind == 'auto' else kind.upper()}",
            detail=str(error).partition("\n")[0],
            hint=f'on a machine that has one, run pip install ".[{extra}]" in the singax checkout; '
            "or set cluster.device to cpu",
        ) from None

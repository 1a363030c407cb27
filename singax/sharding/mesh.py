"""The device mesh, with axes for pipeline, data and tensor parallelism."""

import math
import os
from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from jax.sharding import Mesh
from pydantic import Field, model_validator

from singax.base.errors import InputError
from singax.base.options import Integer, Options

MAX_VIRTUAL_DEVICES = 256
AXES = ("stage", "data", "model")


class MeshAxes(Options):
    """The number of devices along each axis of the mesh. One axis may be -1: all that remain."""

    data: Annotated[Integer, Field(ge=-1)] = 1
    """Data parallelism: devices that each take a part of the batch."""
    model: Annotated[Integer, Field(ge=-1)] = 1
    """Tensor parallelism: devices that each take a part of the features of the layers with
    ``partition: model``, and a part of the batch in the other layers."""
    stage: Annotated[Integer, Field(ge=-1)] = 1
    """Pipeline parallelism: devices, or sets of them, that each take the layers of a ``stage``."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if 0 in (sizes := [self.data, self.model, self.stage]) or sizes.count(-1) > 1:
            raise ValueError("an axis needs 1 or more devices, and only one axis can be -1")
        return self

    def __str__(self) -> str:
        return ", ".join(f"{name}: {size}" for name, size in self if size != 1) or "data: 1"


def build_mesh(devices: Sequence[Any], axes: MeshAxes, processes: int = 1) -> Mesh:
    """Arrange devices as a ``(stage, data, model)`` mesh, taking equally many from each process.

    Raises:
        InputError: The devices are too few for ``axes``, or do not divide among the processes.
    """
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
    """Split a mesh into one ``(data, model)`` mesh for each pipeline stage."""
    return [Mesh(devices, AXES[1:]) for devices in mesh.devices]


def memory_bytes(mesh: Mesh) -> int:
    """The total memory of a mesh's accelerators in bytes; on CPUs, this machine's memory."""
    limit = (mesh.local_devices[0].memory_stats() or {}).get("bytes_limit", 0)
    return limit * mesh.size or os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")

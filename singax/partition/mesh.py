"""The job's ``cluster`` section, and the devices that it stands for."""

import math
import os
from contextlib import suppress
from typing import Annotated, Any, Literal, Self, TypeAlias

import jax
import numpy as np
from jax.sharding import Mesh
from pydantic import Field, model_validator

from singax.base.errors import InputError
from singax.base.options import Integer, Options

Device: TypeAlias = Literal["auto", "cpu", "gpu", "tpu"]

MAX_VIRTUAL_DEVICES = 256


class MeshAxes(Options):
    """How many devices share the work in each way. One axis may be -1: all that remain."""

    data: Annotated[Integer, Field(ge=-1)] = 1
    """Devices that each take a part of the batch."""
    model: Annotated[Integer, Field(ge=-1)] = 1
    """Devices that each take a part of the features of the layers with ``partition: model``."""

    @model_validator(mode="after")
    def _sizes(self) -> Self:
        if 0 in (self.data, self.model) or self.data == self.model == -1:
            raise ValueError("an axis needs 1 or more devices, and only one axis can be -1")
        return self


class ClusterSection(Options):
    """Where the job runs. A resume may change all of it."""

    device: Device = "auto"
    """The kind of device; ``auto`` is the best one present. One that is absent is an error."""
    mesh: MeshAxes | None = None
    """By default the batch is split over all accelerators. A CPU is divided into virtual devices."""


def make_mesh(cluster: ClusterSection, *, deterministic: bool = False) -> Mesh:
    """The mesh, with the axes ``data`` and ``model``.

    Call this before anything else computes: JAX fixes its devices and flags when it starts.
    """
    axes = cluster.mesh
    wanted = math.prod(abs(size) for size in (axes.data, axes.model)) if axes else 1
    _configure_backend(wanted, deterministic)
    devices = _devices(cluster.device)
    if axes is None:
        axes = MeshAxes(data=1 if devices[0].platform == "cpu" else -1)
    if len(devices) < wanted:
        raise InputError(
            f"the mesh needs {wanted} devices, and there are {len(devices)} ({devices[0].platform})",
            hint=f"a CPU gives up to {MAX_VIRTUAL_DEVICES}, fixed when JAX first computes: in Python, "
            f'call jax.config.update("jax_num_cpu_devices", {wanted}) before that'
            if devices[0].platform == "cpu"
            else "lower cluster.mesh",
        )
    shape = [len(devices) // wanted if size == -1 else size for size in (axes.data, axes.model)]
    return Mesh(np.array(devices[: math.prod(shape)]).reshape(shape), ("data", "model"))


def _configure_backend(cpu_devices: int, deterministic: bool) -> None:
    flags = os.environ.get("XLA_FLAGS", "")
    if deterministic and "--xla_gpu_deterministic_ops" not in flags:
        os.environ["XLA_FLAGS"] = f"{flags} --xla_gpu_deterministic_ops=true".strip()
    if 1 < cpu_devices <= MAX_VIRTUAL_DEVICES and jax.config.values["jax_num_cpu_devices"] < 0:
        with suppress(RuntimeError):  # JAX has started; the count is checked next
            jax.config.update("jax_num_cpu_devices", cpu_devices)


def _devices(kind: Device) -> list[Any]:
    try:
        return jax.devices(None if kind == "auto" else kind)
    except RuntimeError as error:
        extra = "tpu" if kind == "tpu" else "cuda"
        raise InputError(
            f"JAX finds no {'device' if kind == 'auto' else kind.upper()}",
            detail=str(error).partition("\n")[0],
            hint=f'on a machine that has one, run pip install ".[{extra}]" in the singax checkout; '
            "or set cluster.device to cpu",
        ) from None

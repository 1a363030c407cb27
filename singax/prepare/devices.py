"""Finding a job's devices, and checking that its net and batches fit them."""

import logging
import math
import os
from contextlib import suppress
from typing import Any

import jax
from jax.sharding import Mesh

from singax.base.errors import InputError, Problems
from singax.compiler import Net
from singax.job.job import Job
from singax.job.sections.cluster import ClusterSection, Device
from singax.prepare.pipeline import check_stages
from singax.sharding import MeshAxes, Placement
from singax.sharding.mesh import MAX_VIRTUAL_DEVICES, build_mesh, memory_bytes
from singax.sharding.stages import named_stages, parameter_stages

log = logging.getLogger("singax")


def make_mesh(cluster: ClusterSection, *, deterministic: bool = False, processes: int = 1) -> Mesh:
    """Build the device mesh that a ``cluster`` section asks for: axes ``stage``, ``data``, ``model``.

    Call it before anything else computes, because JAX fixes its devices and flags when it starts.

    Args:
        deterministic: Ask XLA for reproducible GPU kernels.
        processes: How many processes the mesh spans. With 1, it has only this process's devices.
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
    return build_mesh(devices, axes, processes)


def _configure_backend(cpu_devices: int, deterministic: bool) -> None:
    """Set XLA's flags and the number of virtual CPU devices, unless the user has set them."""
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


def place(job: Job, net: Net, mesh: Mesh) -> Placement:
    """Decide which devices of the mesh hold each of the net's parameters."""
    stages, named = mesh.shape["stage"], len(named_stages(job.net))
    if stages > named:
        raise InputError(
            f"the mesh has {stages} stages, and the layers name {named}",
            job.at("cluster", "mesh", "stage"),
            hint="write stage: 1 on the first layer of the second stage, and so on",
        )
    shard_state = job.cluster.shard_state
    return Placement(
        mesh, net.parameters, shard_state=shard_state, stage_of=parameter_stages(net, stages)
    )


def check_devices(job: Job, net: Net, mesh: Mesh, problems: Problems) -> None:
    """Check that the batch divides among the mesh's devices and the parameters fit their memory."""
    devices, rows = mesh.shape["data"], job.train.rows_per_part
    if rows % devices:
        accumulate = job.train.accumulate
        parts = f" ({accumulate} accumulated parts of {rows})" if accumulate > 1 else ""
        problems.add(
            f"a batch of {job.train.batch_size} rows{parts} does not divide among {devices} devices",
            job.at("train", "batch_size"),
            hint="change it, or cluster.mesh.data",
        )
    first = mesh.devices.flat[0]
    if first.platform != "cpu" and job.cluster.mesh and not job.cluster.asynchronous:
        present = len(jax.devices(first.platform))
        if mesh.size < present:
            log.warning(
                "the mesh uses %d of %d devices; data: -1 takes the rest", mesh.size, present
            )
    if job.train.kernels == "timed" and jax.process_count() > 1:
        log.warning("processes could time the kernels differently, so they choose by the cost rule")
    if mesh.shape["stage"] > 1:
        check_stages(job, problems)
    sizes = {name: 4 * math.prod(p.shape) for name, p in net.parameters.items()}
    if sum(sizes.values()) > (limit := memory_bytes(mesh)):
        owner = net.parameters[max(sizes, key=sizes.__getitem__)].owner
        problems.add(
            f"the parameters take {sum(sizes.values()) / 2**30:,.1f} GiB, "
            f"and the memory holds {limit / 2**30:,.1f}",
            owner.position if owner else None,
            hint="this layer has the largest",
        )

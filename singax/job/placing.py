"""Fitting a job's net and batches to its devices, or saying why they do not fit."""

import functools
import logging
import math
from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array
from jax.sharding import Mesh

from singax.algorithms import BackPropagation
from singax.algorithms.backprop import TruncatedBptt
from singax.base.errors import InputError, Problems
from singax.compiler import Net
from singax.graph.variables import Parameter
from singax.job.job import Job
from singax.job.planned import plan_job, planned
from singax.kernels import Kernels
from singax.layers.initializers import Constant
from singax.layers.layer import Spec
from singax.partition import ClusterSection, MeshAxes, Placement, make_mesh
from singax.partition.mesh import arrange, memory_bytes, stage_meshes
from singax.partition.stages import homes, named_stages
from singax.updaters import Updater

log = logging.getLogger("singax")

_MICRO_BATCHES_PER_STAGE = 4
"""With that many, a stage idles for less than a fifth of the time."""


def job_kernels(job: Job, mesh: Mesh, pinned: Mapping[str, str] | None = None) -> Kernels:
    first = stage_meshes(mesh)[0]
    return Kernels(
        job.train.kernels,
        workspace=job.train.workspace,
        pinned=pinned,
        mesh=first if first.size > 1 else None,
        platform=mesh.devices.flat[0].platform,
    )


def with_plan(
    job: Job, net: Net, everything: Mesh, pinned: Mapping[str, str] | None
) -> tuple[Job, Net, Mesh]:
    """The job, its net and its mesh as the planner would have them on these devices."""
    devices = list(everything.devices.flat)
    shared = 1 if devices[0].platform == "cpu" else len(devices)
    memory = job.cluster.memory or memory_bytes(everything) // shared
    job = planned(job, plan := plan_job(job, net, len(devices), memory))
    axes = MeshAxes(data=plan.data, model=plan.model, stage=plan.stage)
    mesh = arrange(devices, axes, len({device.process_index for device in devices}))
    log.info("the planner chose the mesh {%s}; singax plan says why", axes)
    return job, Net(job.net, net.fields, job_kernels(job, mesh, pinned), net.precision), mesh


def place(job: Job, net: Net, mesh: Mesh) -> Placement:
    """Where the net's arrays lie on the mesh."""
    stages, named = mesh.shape["stage"], len(named_stages(job.net))
    if stages > named:
        raise InputError(
            f"the mesh has {stages} stages, and the layers name {named}",
            job.at("cluster", "mesh", "stage"),
            hint="write stage: 1 on the first layer of the second stage, and so on",
        )
    shard_state = job.cluster.shard_state
    return Placement(mesh, net.parameters, shard_state=shard_state, homes=homes(net, stages))


def check_devices(job: Job, net: Net, mesh: Mesh, problems: Problems) -> None:
    devices, rows = mesh.shape["data"], job.train.rows_per_part
    if rows % devices:
        parts = f" ({job.train.accumulate} accumulated parts of {rows})" * (
            job.train.accumulate > 1
        )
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
        _check_stages(job, problems)
    sizes = {name: 4 * math.prod(p.shape) for name, p in net.parameters.items()}
    if sum(sizes.values()) > (limit := memory_bytes(mesh)):
        owner = net.parameters[max(sizes, key=sizes.__getitem__)].owner
        problems.add(
            f"the parameters take {sum(sizes.values()) / 2**30:,.1f} GiB, "
            f"and the memory holds {limit / 2**30:,.1f}",
            owner.position if owner else None,
            hint="this layer has the largest",
        )


def _check_stages(job: Job, problems: Problems) -> None:
    at, algorithm = job.at("cluster", "mesh", "stage"), job.train.algorithm
    if type(algorithm) not in (BackPropagation, TruncatedBptt):
        problems.add(f"stages run back-propagation, and the algorithm is {algorithm.type_name}", at)
    if job.train.steps_per_dispatch not in ("auto", 1):
        message = "steps_per_dispatch cannot be used with stages"
        problems.add(message, job.at("train", "steps_per_dispatch"))
    if _couples_parameters(job.updater):
        message = "each stage updates its own parameters, and this updater needs them all at once"
        problems.add(message, job.at("updater"), hint="choose another, or use no stages")


def _couples_parameters(updater: Updater) -> bool:
    """Whether one parameter's updates depend on another, as an adaptive step size makes them."""
    rule = updater.model_copy(update={"clip_norm": None})  # the stages share that norm

    @functools.partial(jax.jit, static_argnums=0)
    def trained(names: tuple[str, ...]) -> Array:
        chain = rule.chain(1.0, dict.fromkeys(names, Parameter((2, 2), Constant())))
        values = {"sound": jnp.arange(1.0, 5).reshape(2, 2), "spoilt": jnp.full((2, 2), jnp.nan)}
        params = {name: values[name] for name in names}
        state = chain.init(params)
        for _ in range(2):
            updates, state = chain.update(params, state, params)
            params = optax.apply_updates(params, updates)
        return params["sound"]

    return not np.allclose(trained(("sound",)), trained(("sound", "spoilt")), equal_nan=True)


def micro_batches(job: Job, net: Net, mesh: Mesh) -> int:
    """The pieces into which each accumulated part is cut for the stages."""
    stages, devices, rows = mesh.shape["stage"], mesh.shape["data"], job.train.rows_per_part
    given, at = job.cluster.micro_batches, job.at("cluster", "micro_batches")
    if stages == 1:
        return 1
    whole = "bptt carries state from batch to batch" * job.train.algorithm.carries
    whole = whole or "the net has layers that mix its rows" * net.graph.mixes_rows
    if given is not None:
        if given > 1 and whole:
            raise InputError(f"the batch cannot be cut into micro-batches: {whole}", at)
        if rows % (given * devices):
            each = f" for each of {devices} devices" * (devices > 1)
            raise InputError(
                f"a batch of {rows} rows does not divide into {given} micro-batches{each}", at
            )
        return given
    coupled = [
        node
        for node in net.phases["train"]
        if not node.frozen
        and any(not s.carry for s in net.signatures["train"][node.name].state.values())
    ]
    if coupled:
        log.warning(
            "%s uses the statistics of the whole batch, so the stages take turns; set "
            "cluster.micro_batches to keep them busy, and it will see one micro-batch at a time",
            coupled[0].subject,
        )
    if coupled or whole:
        return 1
    counts = range(1, _MICRO_BATCHES_PER_STAGE * stages + 1)
    return max((count for count in counts if rows % (count * devices) == 0), default=1)


def for_inference(
    job: Job, fields: Mapping[str, Spec], cluster: ClusterSection
) -> tuple[Net, Placement]:
    """A trained job's net on this process's devices: one, unless ``cluster`` names a mesh."""
    if cluster.mesh == "auto":
        raise InputError("the planner plans training; to use a run, spell out cluster.mesh")
    mesh = make_mesh(cluster.model_copy(update={"mesh": cluster.mesh or MeshAxes()}))
    net = Net(job.net, fields, job_kernels(job, mesh), job.train.precision)
    return net, place(replace(job, cluster=cluster), net, mesh)

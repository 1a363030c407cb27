"""Choosing a job's parallelism with the planner, as ``mesh: auto`` and ``singax plan`` do."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from singax.compiler import Net
from singax.graph.tasks import FieldSpecs
from singax.job import build_net
from singax.job.job import Job, updaters_of
from singax.layers.layer import Spec
from singax.sharding import MeshAxes
from singax.sharding.mesh import build_mesh, memory_bytes
from singax.sharding.planner import Plan, Planner

log = logging.getLogger("singax")


def with_plan(
    job: Job, net: Net, available: Mesh, pinned: Mapping[str, str] | None
) -> tuple[Job, Net, Mesh]:
    """Resolve ``mesh: auto``: the job, net and mesh of the best plan for the available devices."""
    devices = list(available.devices.flat)
    shared = 1 if devices[0].platform == "cpu" else len(devices)
    memory = job.cluster.memory or memory_bytes(available) // shared
    job = planned(job, plan := plan_job(job, net, len(devices), memory))
    axes = MeshAxes(data=plan.data, model=plan.model, stage=plan.stage)
    mesh = build_mesh(devices, axes, len({device.process_index for device in devices}))
    log.info("the planner chose the mesh {%s}; singax plan says why", axes)
    return job, rebuild_net(job, net, mesh, pinned), mesh


def rebuild_net(job: Job, net: Net, mesh: Mesh, pinned: Mapping[str, str] | None = None) -> Net:
    """The net of a planned job on its mesh, for the same batches as ``net``."""
    fields = FieldSpecs(net.lengths.fields, net.targets)
    return build_net(job, fields, mesh, pinned=pinned).at_length(net.length)


def job_planner(job: Job, net: Net, devices: int) -> Planner:
    """A planner for a job on a number of devices. ``net`` is the one that `build_net` gives."""
    return Planner(net, devices, _copies_per_parameter(job, net))


def plan_job(job: Job, net: Net, devices: int, memory: int | None = None) -> Plan:
    """Find the fastest plan for a number of devices that needs at most ``memory`` bytes on each."""
    return job_planner(job, net, devices).best(memory, shard_state=job.cluster.shard_state)


def planned(job: Job, plan: Plan) -> Job:
    """A copy of the job with a plan's mesh and partitions. Errors still point at its file's lines."""
    mesh = MeshAxes(data=plan.data, model=plan.model, stage=plan.stage)
    settings = {"mesh": mesh, "shard_state": plan.shard_state, "memory": None}
    cluster = job.cluster.model_copy(update=settings)
    changed = replace(job, net=plan.applied(job.net), cluster=cluster)
    object.__setattr__(changed, "document", job.document)
    return changed


def _copies_per_parameter(job: Job, net: Net) -> float:
    """The size of a parameter's optimizer state, EMA and accumulated gradient, relative to its own.

    It is measured on the largest parameter.
    """
    if not net.parameters:
        return 0
    name, parameter = max(net.parameters.items(), key=lambda item: math.prod(item[1].shape))
    chain = updaters_of(job)[parameter.updater].chain(1.0, {name: parameter})
    spec = Spec(parameter.shape, jnp.float32)
    state = jax.tree.leaves(jax.eval_shape(chain.init, {name: spec}))
    kept = sum(leaf.size * leaf.dtype.itemsize for leaf in state if leaf.ndim) / (4 * spec.size)
    return kept + (job.updater.average is not None) + (job.train.accumulate > 1)

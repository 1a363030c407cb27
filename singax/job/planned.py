"""The planner, for a job."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp

from singax.compiler import Net
from singax.job.job import Job
from singax.layers.layer import Spec
from singax.partition.planner import Plan, Planner
from singax.partition.section import MeshAxes


def job_planner(job: Job, net: Net, devices: int) -> Planner:
    """``net`` is the job's, built for the rows of one accumulated part."""
    return Planner(net, devices, _slots(job, net))


def plan_job(job: Job, net: Net, devices: int, memory: int | None = None) -> Plan:
    """The fastest plan for ``devices`` that needs at most ``memory`` bytes of each."""
    return job_planner(job, net, devices).best(memory, shard_state=job.cluster.shard_state)


def planned(job: Job, plan: Plan) -> Job:
    """The job with the plan written into it. Errors still point at the lines of its file."""
    mesh = MeshAxes(data=plan.data, model=plan.model, stage=plan.stage)
    settings = {"mesh": mesh, "shard_state": plan.shard_state, "memory": None}
    cluster = job.cluster.model_copy(update=settings)
    changed = replace(job, net=plan.applied(job.net), cluster=cluster)
    object.__setattr__(changed, "document", job.document)
    return changed


def _slots(job: Job, net: Net) -> float:
    """What training keeps beside a parameter, in copies of it, as found for the largest."""
    if not net.parameters:
        return 0
    name, parameter = max(net.parameters.items(), key=lambda item: math.prod(item[1].shape))
    chain, spec = job.updater.chain(1.0, {name: parameter}), Spec(parameter.shape, jnp.float32)
    state = jax.tree.leaves(jax.eval_shape(chain.init, {name: spec}))
    kept = sum(leaf.size * leaf.dtype.itemsize for leaf in state if leaf.ndim) / (4 * spec.size)
    return kept + (job.updater.average is not None) + (job.train.accumulate > 1)

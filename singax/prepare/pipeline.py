"""Checking a job for pipeline parallelism, and choosing its number of micro-batches."""

import functools
import logging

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
from singax.layers.initializers import Constant
from singax.updaters import Updater

log = logging.getLogger("singax")

_MICRO_BATCHES_PER_STAGE = 4
"""The most micro-batches by default; with these, a stage idles less than a fifth of the time."""


def check_stages(job: Job, problems: Problems) -> None:
    """Refuse the algorithms, updaters and settings that a pipeline cannot run."""
    at, algorithm = job.at("cluster", "mesh", "stage"), job.train.algorithm
    if type(algorithm) not in (BackPropagation, TruncatedBptt):
        problems.add(f"stages run back-propagation, and the algorithm is {algorithm.type_name}", at)
    if job.train.steps_per_dispatch not in ("auto", 1):
        message = "steps_per_dispatch cannot be used with stages"
        problems.add(message, job.at("train", "steps_per_dispatch"))
    ruled = [(rule.options.updater, rule.position) for rule in job.params]
    for updater, position in [(job.updater, job.at("updater")), *ruled]:
        if updater and _couples_parameters(updater):
            cause = "each stage updates its own parameters, and this updater needs them all at once"
            problems.add(cause, position, hint="choose another, or use no stages")


def _couples_parameters(updater: Updater) -> bool:
    """Whether an updater's update of one parameter depends on another's gradient.

    It is tried on a healthy parameter, alone and beside one that is all NaN.
    """
    rule = updater.model_copy(update={"clip_norm": None})  # the stages share that norm

    @functools.partial(jax.jit, static_argnums=0)
    def trained(names: tuple[str, ...]) -> Array:
        chain = rule.chain(1.0, dict.fromkeys(names, Parameter((2, 2), Constant())))
        values = {"healthy": jnp.arange(1.0, 5).reshape(2, 2), "nan": jnp.full((2, 2), jnp.nan)}
        params = {name: values[name] for name in names}
        state = chain.init(params)
        for _ in range(2):
            updates, state = chain.update(params, state, params)
            params = optax.apply_updates(params, updates)
        return params["healthy"]

    return not np.allclose(trained(("healthy",)), trained(("healthy", "nan")), equal_nan=True)


def micro_batches(job: Job, net: Net, mesh: Mesh) -> int:
    """Choose how many micro-batches a batch, or each accumulated part, is cut into for a pipeline."""
    stages, devices, rows = mesh.shape["stage"], mesh.shape["data"], job.train.rows_per_part
    given, at = job.cluster.micro_batches, job.at("cluster", "micro_batches")
    if stages == 1:
        return 1
    whole = _why_batch_stays_whole(job, net)
    if given is not None:
        if given > 1 and whole:
            raise InputError(f"the batch cannot be cut into micro-batches: {whole}", at)
        if rows % (given * devices):
            each = f" for each of {devices} devices" if devices > 1 else ""
            raise InputError(
                f"a batch of {rows} rows does not divide into {given} micro-batches{each}", at
            )
        return given
    batch_norms = [
        node
        for node in net.phases["train"]
        if not node.frozen
        and any(not s.carry for s in net.signatures["train"][node.name].state.values())
    ]
    if batch_norms:
        log.warning(
            "%s uses the statistics of the whole batch, so the stages take turns; set "
            "cluster.micro_batches to keep them busy, and it will see one micro-batch at a time",
            batch_norms[0].subject,
        )
    if batch_norms or whole:
        return 1
    counts = range(1, _MICRO_BATCHES_PER_STAGE * stages + 1)
    return max((count for count in counts if rows % (count * devices) == 0), default=1)


def _why_batch_stays_whole(job: Job, net: Net) -> str | None:
    if job.train.algorithm.carries:
        return "bptt carries state from batch to batch"
    return "the net has layers that mix its rows" if net.graph.mixes_rows else None

"""An estimate of a training step's memory, from the shapes."""

import logging
import math
from typing import Any

import jax

from singax.base.errors import Problem
from singax.base.units import show_bytes
from singax.compiler import Net
from singax.compiler.activations import output_size, saved_outputs, value_count, with_gradient
from singax.graph.node import producer
from singax.prepare import PreparedJob
from singax.sharding.mesh import memory_bytes
from singax.training.state import TrainState, trainable

log = logging.getLogger("singax")


def estimate_memory(prepared: PreparedJob, state: TrainState) -> dict[str, int]:
    """Estimate a training step's bytes on the fullest device, and warn if they will not fit.

    Args:
        state: The training state, of which only the shapes are needed.

    Returns:
        The bytes of ``parameters``, ``gradients``, ``updater``, ``activations``, and their ``total``.
    """
    net, placement = prepared.net, prepared.placement

    def on_fullest(tree: Any) -> int:
        held = dict.fromkeys(placement.stages, 0)
        for leaf, to in zip(*map(jax.tree.leaves, (tree, placement.shardings(tree))), strict=True):
            held[to.mesh] += 4 * math.prod(to.shard_shape(leaf.shape))
        return max(held.values())

    outputs = _activations(net)
    values = (4 if net.precision == "f32" else 2) * outputs + 4 * value_count(net.fields)
    memory = {
        "parameters": on_fullest((state.params, state.state)),
        "gradients": on_fullest(trainable(net, state.params)),
        "updater": on_fullest((state.updater, state.average)),
        "activations": values // placement.mesh.size // prepared.micro_batches,
    }
    memory["total"] = sum(memory.values())
    _warn_if_too_much(prepared, memory)
    return memory


def _activations(net: Net) -> int:
    """The most values that the layers' outputs hold at once. A frozen backbone keeps none."""
    saved = saved_outputs(net)
    if not any(parameter.frozen for parameter in net.parameters.values()):
        return output_size(net, saved)
    visited, nodes = with_gradient(net), net.phases["train"].by_name
    kept = visited | {producer(edge) for name in visited for edge in nodes[name].inputs}
    passing = sorted(output_size(net, {name}) for name in saved - kept)
    return output_size(net, saved & kept) + sum(passing[-2:])


def _warn_if_too_much(prepared: PreparedJob, memory: dict[str, int]) -> None:
    mesh = prepared.placement.mesh
    on_cpu = mesh.devices.flat[0].platform == "cpu"
    limit = memory_bytes(mesh) // (len(mesh.local_devices) if on_cpu else mesh.size)
    if memory["total"] > limit:
        cause = f"a step needs about {show_bytes(memory['total'])}, and a device has {show_bytes(limit)}"
        if memory["activations"] > memory["total"] / 2:
            hint = "lower train.batch_size, raise train.accumulate, or mark blocks with remat: true"
        else:
            hint = "spread the model over more devices; singax plan finds a way"
        log.warning("%s", Problem(cause, prepared.job.at("train", "batch_size"), hint=hint))

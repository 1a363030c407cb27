"""Backpropagation, and truncated backpropagation through time."""

import logging
from dataclasses import replace
from typing import Any, ClassVar

from jax import Array

from singax.algorithms.algorithm import Algorithm, GradientResult, Step, register_algorithm
from singax.base.errors import InputError, Problem
from singax.compiler import Net
from singax.compiler.passes import remove_dead_layers
from singax.layers import Loss
from singax.layers.layer import Arrays

log = logging.getLogger("singax")


@register_algorithm("bp")
class BackPropagation(Algorithm):
    """Backpropagation of the weighted sum of the losses, the default training algorithm.

    Recurrent layers start each batch from a zero state.
    """

    def check(self, net: Net) -> None:
        """Warn about trainable layers that no training loss depends on."""
        losses = [k for k, m in net.metrics("train").items() if isinstance(m, Loss) and m.weight]
        reached = remove_dead_layers(replace(net.phases["train"], outputs=tuple(losses)))
        signatures = net.signatures["train"]
        used = {n.stored_name(name) for n in reached for name in signatures[n.name].parameters}
        unused = [p.owner for k, p in net.parameters.items() if k not in used and not p.frozen]
        for node in {node.name: node for node in unused if node}.values():
            cause = f"{node.subject}: no training loss depends on it, so it learns nothing"
            log.warning("%s", Problem(cause, node.position, hint="check its phases and readers"))

    def gradients(
        self, net: Net, params: Arrays, state: Arrays, batch: Arrays, step: Step
    ) -> GradientResult:
        def objective(params: Arrays) -> tuple[Array, Any]:
            value, (new_state, sums) = net.loss(params, state, batch, step.key, rows=step.rows)
            if step.counts is not None:
                value = net.objective({k: {**sums[k], "count": n} for k, n in step.counts.items()})
            return value, (new_state, sums)

        return step.grad(objective, params)


@register_algorithm("bptt")
class TruncatedBptt(BackPropagation):
    """Truncated backpropagation through time (BPTT), for recurrent nets on long sequences.

    Recurrent layers start each batch from their state after the previous one, and gradients stop at
    that boundary. The state is reset to zero at the start of each epoch.
    """

    continuous: ClassVar = True

    carry: bool = True
    """Whether the hidden state carries over between batches. If false, the data is still read in
    order but every batch starts from zero, as in SINGA.
    """

    def check(self, net: Net) -> None:
        if not any(state.carry for state in net.state.values()):
            raise InputError(
                "bptt carries the state of recurrent layers, and the net has none",
                hint="leave algorithm out",
            )
        super().check(net)

    @property
    def carries(self) -> bool:
        return self.carry

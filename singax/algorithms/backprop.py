"""Back-propagation, plain and through time."""

from typing import Any, ClassVar

from jax import Array

from singax.algorithms.algorithm import Algorithm, Outcome, Step, register_algorithm
from singax.base.errors import InputError
from singax.compiler import Net
from singax.layers.layer import Arrays


@register_algorithm("bp")
class BackPropagation(Algorithm):
    """The gradient of the weighted sum of the losses. Recurrent layers start each batch at zero."""

    def gradients(
        self, net: Net, params: Arrays, state: Arrays, batch: Arrays, step: Step
    ) -> Outcome:
        def objective(params: Arrays) -> tuple[Array, Any]:
            value, (new_state, sums) = net.loss(params, state, batch, step.key, rows=step.rows)
            if step.counts is not None:
                value = net.objective({k: {**sums[k], "count": n} for k, n in step.counts.items()})
            return value, (new_state, sums)

        return step.grad(objective, params)


@register_algorithm("bptt")
class TruncatedBptt(BackPropagation):
    """Truncated back-propagation through time: recurrent layers start where the batch before left
    them, and gradients stop there. The state is zero at the start of each epoch.
    """

    continuous: ClassVar = True

    def check(self, net: Net) -> None:
        if not any(state.carry for state in net.state.values()):
            raise InputError(
                "bptt carries the state of recurrent layers, and the net has none",
                hint="leave algorithm out",
            )

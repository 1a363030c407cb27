"""The base class of training algorithms, which compute a batch's gradients and new state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import jax
from jax import Array

from singax.base.registry import Component, Registry
from singax.compiler import Net
from singax.layers.layer import Arrays
from singax.layers.measure import Sums

GradientResult: TypeAlias = tuple[Arrays, tuple[Arrays, Mapping[str, Sums]]]
"""The result of a training algorithm: ``gradients, (state, sums)``, as from
``jax.grad(net.loss, has_aux=True)``.
"""


@dataclass(frozen=True)
class Step:
    """The random key, loss scale and batch position that an algorithm gets for one batch.

    Attributes:
        key: The step's random key.
        rows: Each example's index in the global batch.
        loss_scale: Under float16 mixed precision, the factor that keeps gradients from
            underflowing. `grad` applies and removes it.
        counts: Under gradient accumulation, each loss's mean count of terms over the micro-batches.
            Dividing by it makes their gradients average to the whole batch's.
    """

    key: Array
    rows: Array
    loss_scale: Array | None = None
    counts: Mapping[str, Array] | None = None

    def grad(
        self, objective: Callable[[Arrays], tuple[Array, Any]], params: Arrays
    ) -> GradientResult:
        """Differentiate like ``jax.grad(objective, has_aux=True)(params)``, with loss scaling."""
        value, pull_back, aux = jax.vjp(objective, params, has_aux=True)
        if self.loss_scale is None:
            return pull_back(jax.numpy.ones_like(value))[0], aux
        (scaled,) = pull_back(self.loss_scale.astype(value.dtype))
        return jax.tree.map(lambda gradient: gradient / self.loss_scale, scaled), aux


class Algorithm(Component):
    """Base class for training algorithms, which compute the gradients of one batch.

    The training loop, the optimizer and the checkpoints are the same for every algorithm.
    """

    continuous: ClassVar[bool] = False
    """Whether each row of a batch continues the sequence in that row of the previous batch."""

    @property
    def carries(self) -> bool:
        """Whether the recurrent layers' hidden state (`Net.carry`) passes from batch to batch."""
        return self.continuous

    def check(self, net: Net) -> None:
        """Raise an `InputError` if the algorithm cannot train this net."""

    def fields(self, net: Net) -> list[str]:
        """The data fields that the algorithm needs in a batch: by default, those that the net reads."""
        return list(net.phases["train"].fields)

    def gradients(
        self, net: Net, params: Arrays, state: Arrays, batch: Arrays, step: Step
    ) -> GradientResult:
        """Compute ``gradients, (state, sums)`` for one batch, as a pure function.

        A parameter without a gradient may be left out, or have zeros.
        """
        raise NotImplementedError


ALGORITHMS = Registry("algorithm", Algorithm)
register_algorithm = ALGORITHMS.register

"""The contract of a training algorithm: it supplies gradients and new state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, TypeAlias

import jax
from jax import Array

from singax.base.registry import Component, Registry
from singax.compiler import Net
from singax.layers.layer import Arrays
from singax.layers.measure import Sums

Outcome: TypeAlias = tuple[Arrays, tuple[Arrays, Mapping[str, Sums]]]
"""``gradients, (state, sums)``: what ``jax.grad(net.loss, has_aux=True)`` returns."""


@dataclass(frozen=True)
class Step:
    """What the trainer tells an algorithm about the batch at hand.

    Attributes:
        key: The step's random key.
        rows: Each row's place in the global batch.
        loss_scale: Keeps float16 gradients from vanishing; `grad` applies and removes it.
        counts: When the batch is one of several accumulated parts, the mean count of each loss over
            the parts. Dividing by it makes the parts' gradients average to the whole batch's.
    """

    key: Array
    rows: Array
    loss_scale: Array | None = None
    counts: Mapping[str, Array] | None = None

    def grad(self, objective: Callable[[Arrays], tuple[Array, Any]], params: Arrays) -> Outcome:
        """``jax.grad(objective, has_aux=True)(params)``, under the loss scale."""
        value, pull_back, aux = jax.vjp(objective, params, has_aux=True)
        if self.loss_scale is None:
            return pull_back(jax.numpy.ones_like(value))[0], aux
        (scaled,) = pull_back(self.loss_scale.astype(value.dtype))
        return jax.tree.map(lambda gradient: gradient / self.loss_scale, scaled), aux


class Algorithm(Component):
    """How gradients come about. The loop, the updater and the checkpoints are the same for all."""

    continuous: ClassVar[bool] = False
    """Whether each row of a batch continues that row of the batch before."""

    @property
    def carries(self) -> bool:
        """Whether `Net.carry` is handed from batch to batch."""
        return self.continuous

    def check(self, net: Net) -> None:
        """Raise an `InputError` if the algorithm cannot train this net."""

    def fields(self, net: Net) -> list[str]:
        """The data fields that its batches hold: by default, those that the net reads."""
        return list(net.phases["train"].fields)

    def gradients(
        self, net: Net, params: Arrays, state: Arrays, batch: Arrays, step: Step
    ) -> Outcome:
        """A pure function of one batch. Parameters without a gradient are left out or zero."""
        raise NotImplementedError


ALGORITHMS = Registry("algorithm", Algorithm)
register_algorithm = ALGORITHMS.register

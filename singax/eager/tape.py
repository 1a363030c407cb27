"""The autograd tape: an entry for each recorded operation, and the backward pass over them.

An entry points at the entries of its inputs. Only tensors hold entries, so any that no tensor
depends on any more is freed by reference counting.
"""

import heapq
import itertools
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
from jax import Array

from singax.base.errors import InputError
from singax.eager.devices import Device
from singax.eager.ops.compiled import Pullback
from singax.eager.values import Value

_counter = itertools.count()


class GradientTarget(NamedTuple):
    """Where backpropagation sends the gradient of one operand.

    Attributes:
        leaf: The operand itself, if it stores its gradient, as a parameter does.
        entry: The tape entry that produced the operand, if any.
        output: Which of that entry's outputs the operand is.
        channels_last: The operand's layout, which its gradient has too.
    """

    leaf: Hashable | None
    entry: "TapeEntry | None"
    output: int
    channels_last: bool


@dataclass(eq=False, slots=True)
class TapeEntry:
    """One recorded operation. Its ``pullback`` holds the saved arrays until `backward` runs."""

    pullback: Pullback | None
    targets: Sequence[GradientTarget]
    outputs: int
    device: Device
    number: int = field(default_factory=lambda: next(_counter))


def gradients(seeds: Iterable[tuple[GradientTarget, Array]], *, keep: bool) -> dict[Any, Array]:
    """Backpropagate from the output gradients ``seeds``, and return each leaf's total gradient.

    Args:
        keep: Keep the entries' saved arrays, so that the tape can be walked again.
    """
    state = _BackwardPass()
    for target, gradient in seeds:
        state.add(target, gradient)
    while state.pending:
        # The newest entry comes first, so every consumer of its outputs has been processed.
        _, entry = heapq.heappop(state.pending)
        if entry.pullback is None:
            raise InputError(
                "backward has been through these operations before, and freed what they saved",
                hint="pass keep=True the first time, or detach() a state that outlives its step",
            )
        found = entry.pullback(state.output_gradients.pop(entry))
        for target, gradient in zip(entry.targets, found, strict=True):
            state.add(target, gradient)
        if not keep:
            entry.pullback, entry.targets = None, ()
    return state.leaf_gradients


class _BackwardPass:
    """The gradients accumulated so far, and a heap of the tape entries still to process."""

    def __init__(self) -> None:
        self.leaf_gradients: dict[Any, Array] = {}
        self.output_gradients: dict[TapeEntry, list[Array | None]] = {}
        self.pending: list[tuple[int, TapeEntry]] = []

    def add(self, target: GradientTarget, gradient: Array) -> None:
        leaf, entry, output, channels_last = target
        if leaf is not None:
            channels_first = Value(gradient, None, channels_last).in_layout()
            self.leaf_gradients[leaf] = _sum(self.leaf_gradients.get(leaf), channels_first)
        if entry is not None:
            if entry not in self.output_gradients:
                self.output_gradients[entry] = [None] * entry.outputs
                heapq.heappush(self.pending, (-entry.number, entry))
            totals = self.output_gradients[entry]
            totals[output] = _sum(totals[output], on_device(gradient, entry.device._hardware))


def on_device(array: Array, hardware: Any) -> Array:
    """Commit an array to a JAX device, copying it only if it is not there already."""
    if array.committed and array.device == hardware:
        return array
    return jax.device_put(array, hardware)


def _sum(total: Array | None, part: Array) -> Array:
    return part if total is None else total + on_device(part, total.device)

"""The tape: records that point at those of their inputs, and the walk back through them.

Only tensors hold records, so whatever no tensor depends on any more is freed by itself.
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
from singax.eager.programs import Pullback
from singax.eager.values import Value

_clock = itertools.count()


class Source(NamedTuple):
    """Where the gradient of an operand goes: to a tensor that stores it, to an output, or both.

    ``last`` is the operand's layout, which its gradient has too.
    """

    keeper: Hashable | None
    record: "Record | None"
    output: int
    last: bool


@dataclass(eq=False, slots=True)
class Record:
    """One operation that was run. ``pullback`` holds its saved arrays, until they are released."""

    pullback: Pullback | None
    sources: Sequence[Source]
    outputs: int
    device: Device
    time: int = field(default_factory=lambda: next(_clock))


def gradients(ends: Iterable[tuple[Source, Array]], *, keep: bool) -> dict[Any, Array]:
    """The whole gradient of each keeper, channel-first, given those of the ``ends``."""
    walk = _Walk()
    for source, gradient in ends:
        walk.add(source, gradient)
    while walk.waiting:
        # The newest record comes first, so all that read its outputs have been through.
        _, record = heapq.heappop(walk.waiting)
        if record.pullback is None:
            raise InputError(
                "backward has been through these operations before, and freed what they saved",
                hint="pass keep=True the first time, or detach() a state that outlives its step",
            )
        found = record.pullback(walk.arrived.pop(record))
        for source, gradient in zip(record.sources, found, strict=True):
            walk.add(source, gradient)
        if not keep:
            record.pullback, record.sources = None, ()
    return walk.kept


class _Walk:
    def __init__(self) -> None:
        self.kept: dict[Any, Array] = {}
        self.arrived: dict[Record, list[Array | None]] = {}
        self.waiting: list[tuple[int, Record]] = []

    def add(self, source: Source, gradient: Array) -> None:
        keeper, record, output, last = source
        if keeper is not None:
            self.kept[keeper] = _sum(self.kept.get(keeper), Value(gradient, None, last).laid())
        if record is not None:
            if record not in self.arrived:
                self.arrived[record] = [None] * record.outputs
                heapq.heappush(self.waiting, (-record.time, record))
            arrived = self.arrived[record]
            arrived[output] = _sum(arrived[output], moved(gradient, record.device._hardware))


def moved(array: Array, hardware: Any) -> Array:
    return (
        array if array.committed and array.device == hardware else jax.device_put(array, hardware)
    )


def _sum(total: Array | None, part: Array) -> Array:
    return part if total is None else total + moved(part, total.device)

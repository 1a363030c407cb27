"""The cheapest partitions on one mesh, by dynamic programming along the layers.

What a layer costs depends only on its own partition and on those of its inputs. So of all the
choices for the layers so far, only the cheapest is kept for each way in which they can leave the
values that are still to be read. A chain has two such ways, and a residual net four.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from singax.graph.node import Partition
from singax.sharding.costs import Cost, Devices, Work

MAX_OPEN_CHOICES = 32
"""The search is exact up to this many ways at one place, and beyond it keeps the cheapest."""

Options: TypeAlias = tuple[Partition, ...]
"""What a layer may be given. With none, it follows its input."""
_Open: TypeAlias = tuple[Partition, ...]


class Choice(NamedTuple):
    work: Work
    partition: Partition
    cost: Cost


class _Step(NamedTuple):
    """Where in the tuple of open values a layer finds its inputs and its tie, and what stays."""

    work: Work
    inputs: list[int | None]
    tie: int | None
    staying: list[int]
    added: int


class Search:
    """``ties`` gives one key to the layers that must be split alike."""

    def __init__(self, works: Sequence[Work], ties: Mapping[str, str]) -> None:
        self._steps = list(_steps(works, ties))
        self._devices: Devices | None = None
        self._known: dict[tuple[Any, ...], Choice] = {}

    def cheapest(
        self, devices: Devices, options: Mapping[str, Options], memory_price: float = 0
    ) -> list[Choice]:
        """A choice for each layer. ``memory_price`` is the seconds that a byte of memory is worth."""
        if devices != self._devices:
            self._devices, self._known = devices, {}
        best: dict[_Open, tuple[float, Any]] = {(): (0.0, None)}
        for step in self._steps:
            found: dict[_Open, tuple[float, Any]] = {}
            for state, (price, trail) in best.items():
                staying = tuple(map(state.__getitem__, step.staying))
                for choice in self._choices(devices, step, state, options[step.work.node.name]):
                    after = staying + (choice.partition,) * step.added
                    paid = price + choice.cost.seconds + memory_price * choice.cost.memory
                    if after not in found or paid < found[after][0]:
                        found[after] = paid, (choice, trail)
            best = dict(heapq.nsmallest(MAX_OPEN_CHOICES, found.items(), lambda item: item[1][0]))
        choices, trail = [], best[()][1]
        while trail:
            choice, trail = trail
            choices.append(choice)
        return choices[::-1]

    def _choices(
        self, devices: Devices, step: _Step, state: _Open, options: Options
    ) -> Iterator[Choice]:
        inputs: _Open = tuple("data" if at is None else state[at] for at in step.inputs)
        if not options:
            options = tuple(state[at] for at in step.inputs if at is not None)[:1] or ("data",)
        elif len(options) > 1 and step.tie is not None:
            options = (state[step.tie],)
        for partition in options:
            if (key := (step.work.node.name, partition, inputs)) not in self._known:
                cost = devices.cost(step.work, partition, inputs)
                self._known[key] = Choice(step.work, partition, cost)
            yield self._known[key]


def _steps(works: Sequence[Work], ties: Mapping[str, str]) -> Iterator[_Step]:
    def tie(work: Work) -> tuple[str, str]:
        return "tie", ties.get(work.node.name, work.node.name)

    def read(work: Work) -> list[tuple[str, str]]:
        return [("edge", flow.edge) for flow in work.inputs]

    last_use = {key: index for index, work in enumerate(works) for key in [*read(work), tie(work)]}
    places: dict[tuple[str, str], int] = {}
    for index, work in enumerate(works):
        made = [*(("edge", name) for name in work.outputs), tie(work)]
        added = [key for key in made if key not in places and last_use.get(key, 0) > index]
        staying = {key: place for key, place in places.items() if last_use[key] > index}
        inputs = list(map(places.get, read(work)))
        yield _Step(work, inputs, places.get(tie(work)), list(staying.values()), len(added))
        places = {key: place for place, key in enumerate([*staying, *added])}

"""Choosing each layer's partition on a given mesh, by dynamic programming along the layers.

A layer's cost depends only on its own partition and on those of its inputs. The search state after a
layer is therefore the partition of every live value: the outputs that are still to be read, and the
tied parameters that are still to be used. Only the cheapest way to reach each state is kept. A chain
of layers has two states at any point, and a residual net four.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from singax.graph.node import Partition
from singax.sharding.costs import Cost, CostModel, LayerWorkload

BEAM_WIDTH = 32
"""The search is exact up to this many states after a layer; beyond that it keeps the cheapest."""

Candidates: TypeAlias = tuple[Partition, ...]
"""The partitions that a layer may take. With none, it takes the partition of its input."""
_State: TypeAlias = tuple[Partition, ...]


class LayerPlan(NamedTuple):
    """The partition chosen for one layer, and what the layer then costs each device."""

    layer: LayerWorkload
    partition: Partition
    cost: Cost


class _Transition(NamedTuple):
    """How one layer reads the search state and changes it.

    Attributes:
        inputs: The index of each input in the state; None for a data field.
        tie: The index of the partition that its tied parameters already have, if they have one.
        kept: The indices of the values that stay live after the layer.
        added: The number of live values that it appends, all with its own partition.
    """

    layer: LayerWorkload
    inputs: list[int | None]
    tie: int | None
    kept: list[int]
    added: int


class PartitionSearch:
    """Finds the cheapest partition for every layer of a net, on one mesh at a time.

    Args:
        ties: For each layer with parameters, a key that is equal for layers that share any.
            Those must take the same partition.
    """

    def __init__(self, layers: Sequence[LayerWorkload], ties: Mapping[str, str]) -> None:
        self._transitions = list(_transitions(layers, ties))
        self._mesh: CostModel | None = None
        self._cache: dict[tuple[Any, ...], LayerPlan] = {}

    def cheapest(
        self, mesh: CostModel, candidates: Mapping[str, Candidates], memory_price: float = 0
    ) -> list[LayerPlan]:
        """The partition of each layer that minimizes ``seconds + memory_price * bytes of memory``."""
        if mesh != self._mesh:
            self._mesh, self._cache = mesh, {}
        # For each state: its price, and the choices that led to it as a linked list, last first.
        best: dict[_State, tuple[float, Any]] = {(): (0.0, None)}
        for step in self._transitions:
            reached: dict[_State, tuple[float, Any]] = {}
            for state, (price, path) in best.items():
                kept = tuple(state[index] for index in step.kept)
                for choice in self._choices(mesh, step, state, candidates[step.layer.node.name]):
                    after = kept + (choice.partition,) * step.added
                    paid = price + choice.cost.seconds + memory_price * choice.cost.memory
                    if after not in reached or paid < reached[after][0]:
                        reached[after] = paid, (choice, path)
            best = dict(heapq.nsmallest(BEAM_WIDTH, reached.items(), lambda item: item[1][0]))
        choices, path = [], best[()][1]
        while path:
            choice, path = path
            choices.append(choice)
        return choices[::-1]

    def _choices(
        self, mesh: CostModel, step: _Transition, state: _State, candidates: Candidates
    ) -> Iterator[LayerPlan]:
        """Each partition that a layer can take from ``state``, with its cost."""
        inputs: _State = tuple("data" if at is None else state[at] for at in step.inputs)
        if not candidates:
            candidates = tuple(state[at] for at in step.inputs if at is not None)[:1] or ("data",)
        elif len(candidates) > 1 and step.tie is not None:
            candidates = (state[step.tie],)
        for partition in candidates:
            if (key := (step.layer.node.name, partition, inputs)) not in self._cache:
                cost = mesh.cost(step.layer, partition, inputs)
                self._cache[key] = LayerPlan(step.layer, partition, cost)
            yield self._cache[key]


def _transitions(layers: Sequence[LayerWorkload], ties: Mapping[str, str]) -> Iterator[_Transition]:
    """Work out which values are live at each layer, and where they stand in the search state."""

    def tie(layer: LayerWorkload) -> tuple[str, str]:
        return "tie", ties.get(layer.node.name, layer.node.name)

    def reads(layer: LayerWorkload) -> list[tuple[str, str]]:
        return [("edge", x.edge) for x in layer.inputs]

    last_use = {key: i for i, layer in enumerate(layers) for key in [*reads(layer), tie(layer)]}
    live: dict[tuple[str, str], int] = {}
    for i, layer in enumerate(layers):
        made = [*(("edge", name) for name in layer.outputs), tie(layer)]
        added = [key for key in made if key not in live and last_use.get(key, 0) > i]
        kept = {key: index for key, index in live.items() if last_use[key] > i}
        inputs = [live.get(key) for key in reads(layer)]
        yield _Transition(layer, inputs, live.get(tie(layer)), list(kept.values()), len(added))
        live = {key: index for index, key in enumerate([*kept, *added])}

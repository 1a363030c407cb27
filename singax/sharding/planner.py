"""Choosing a mesh and each layer's partition from shapes alone. docs/planner.md has the method."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from singax.base.errors import InputError
from singax.base.units import show_bytes
from singax.compiler import Net
from singax.graph import Graph
from singax.graph.node import Partition
from singax.sharding.costs import Cost, Devices, describe, feature_width, total
from singax.sharding.search import Choice, Options, Search
from singax.sharding.stages import named_stages

# In seconds for a byte. At the first, memory decides nothing; at the second, only memory does.
_MEMORY_PRICES = (1e-15, 1.0)
_BISECTIONS = 12
_COMFORTABLE = 0.7
"""The share of the memory that a plan should keep to: XLA also needs scratch space."""


@dataclass(frozen=True)
class Plan:
    """A mesh and its use.

    Attributes:
        partitions: By name, those of the layers with parameters.
        layers: What each layer of the training phase does, and what that costs a device.
    """

    data: int
    model: int
    stage: int
    shard_state: bool
    partitions: Mapping[str, Partition]
    layers: Sequence[Choice]

    @property
    def mesh(self) -> str:
        """As a job file writes it."""
        stage = f", stage: {self.stage}" * (self.stage > 1)
        return f"{{data: {self.data}, model: {self.model}{stage}}}"

    @cached_property
    def cost(self) -> Cost:
        """Of one device; in a pipeline, the most of each kind on any stage."""
        stages = {choice.work.stage for choice in self.layers}
        sums = [total(c.cost for c in self.layers if c.work.stage == stage) for stage in stages]
        return Cost(*map(max, zip(*sums, strict=True)))

    def applied(self, graph: Graph) -> Graph:
        """The declared graph, with a partition on each layer where the default would not do."""
        nodes = (
            replace(node, partition=chosen)
            if (chosen := self.partitions.get(node.name, "data")) != "data" and not node.partition
            else node
            for node in graph
        )
        return replace(graph, nodes=tuple(nodes))


class Planner:
    """Plans for a net that was built for the rows of one accumulated part.

    Each keeps the partitions and the stages that layers name.

    Args:
        devices: All of them, over all stages.
        slots: How many arrays training keeps for each parameter, beside it and its gradient.
    """

    def __init__(self, net: Net, devices: int, slots: float = 1) -> None:
        self._slots, self._rows = slots, next(iter(net.fields.values())).shape[0]
        self._stages = max(n for n in _divisors(devices) if n <= len(named_stages(net.graph)))
        self._devices = devices // self._stages
        self._works, self._ties = describe(net, self._stages), _ties(net)
        self._search = Search(self._works, self._ties)
        self._widths: dict[str, int] = {}
        self._given: dict[str, Partition] = {}
        for phase, wired in net.phases.items():
            for node in wired:
                if tie := self._ties.get(node.name):
                    width = feature_width(node, net.signatures[phase][node.name])
                    self._widths[tie] = math.gcd(width, self._widths.get(tie, 0))
                    if node.partition:
                        self._given.setdefault(tie, node.partition)
        split = (tie for tie, partition in self._given.items() if partition == "model")
        self._given_width = math.gcd(*map(self._widths.__getitem__, split))

    def best(self, memory: int | None = None, *, shard_state: bool = False) -> Plan:
        """The fastest plan that fits comfortably in ``memory`` bytes, or else the smallest.

        ``shard_state`` rules out the plans without that.
        """
        limit, best = math.inf if memory is None else _COMFORTABLE * memory, None
        for devices in self._meshes(shard_state):
            for plan in self._plans(devices, limit, best.cost.seconds if best else math.inf):
                if plan.cost.memory <= limit and (not best or _faster(plan, best)):
                    best = plan
        best = best or self.smallest(shard_state=shard_state)
        if memory is not None and best.cost.memory > memory:
            raise too_large(best, best.cost.memory, memory)
        return best

    def smallest(self, *, shard_state: bool = False) -> Plan:
        """The plan that needs the least memory."""
        meshes, price = self._meshes(shard_state), _MEMORY_PRICES[1]
        plans = (self._plan(devices, self._options(devices.model), price) for devices in meshes)
        return min(plans, key=lambda plan: plan.cost.memory)

    def pure(self, partition: Partition, *, shard_state: bool = False) -> Plan | None:
        """All devices on one axis, and every layer that may be split that way; None if they can't."""
        model = self._devices if partition == "model" else 1
        devices = Devices(self._devices // model, model, self._rows, self._slots, shard_state)
        if not self._divides(devices):
            return None
        return self._plan(devices, {k: found[-1:] for k, found in self._options(model).items()})

    def _meshes(self, shard_state: bool) -> list[Devices]:
        """The simplest come first."""
        meshes = [
            Devices(self._devices // model, model, self._rows, self._slots, shards)
            for shards in ([True] if shard_state else [False, True])
            for model in _divisors(self._devices)
        ]
        if possible := list(filter(self._divides, meshes)):
            return possible
        raise InputError(
            f"no mesh of {self._devices} devices suits both the batch of {self._rows} rows and "
            f"the layers with partition: model, which at most {self._given_width} can share",
            hint=f"make the batch a multiple of {self._devices}",
        )

    def _divides(self, devices: Devices) -> bool:
        return self._rows % devices.data == 0 and self._given_width % devices.model == 0

    def _plans(self, devices: Devices, limit: float, to_beat: float) -> Iterator[Plan]:
        """The fastest on this mesh and, if that is too large, those that pay for memory."""
        options = self._options(devices.model)
        yield (fastest := self._plan(devices, options))
        # Where many choices are open at once, the search may have dropped the plain one.
        yield self._plan(devices, {name: found[:1] for name, found in options.items()})
        if fastest.cost.memory <= limit or fastest.cost.seconds >= to_beat or devices.model == 1:
            return
        low, high = _MEMORY_PRICES
        yield (smallest := self._plan(devices, options, high))
        for _ in range(_BISECTIONS if smallest.cost.memory <= limit else 0):
            price = math.sqrt(low * high)
            yield (plan := self._plan(devices, options, price))
            low, high = (low, price) if plan.cost.memory <= limit else (price, high)

    def _options(self, model: int) -> dict[str, Options]:
        options: dict[str, Options] = dict.fromkeys((w.node.name for w in self._works), ())
        for name, tie in self._ties.items():
            splits = model > 1 and self._widths[tie] % model == 0
            free: Options = ("data", "model") if splits else ("data",)
            options[name] = (self._given[tie],) if tie in self._given else free
        given = (work.node for work in self._works)
        return options | {node.name: (node.partition,) for node in given if node.partition}

    def _plan(self, devices: Devices, options: Mapping[str, Options], price: float = 0) -> Plan:
        layers = self._search.cheapest(devices, options, price)
        trained = {choice.work.node.name: choice.partition for choice in layers}
        by_tie = {tie: trained[name] for name, tie in self._ties.items() if name in trained}
        partitions = {
            name: trained.get(name) or by_tie.get(tie) or options[name][0]
            for name, tie in self._ties.items()
        }
        mesh = devices.data, devices.model, self._stages
        return Plan(*mesh, devices.shard_state, partitions, layers)


def too_large(plan: Plan, needed: float, limit: float, *, compiled: bool = False) -> InputError:
    """The error for when not even ``plan``, the smallest, fits."""
    largest = max(plan.layers, key=lambda choice: choice.cost.memory)
    devices = plan.data * plan.model * plan.stage
    return InputError(
        f"no plan fits: {'once compiled, ' * compiled}the smallest needs {show_bytes(needed)} "
        f"on each of {devices} devices, and the limit is {show_bytes(limit)}",
        largest.work.node.position,
        detail=f"it has the mesh {plan.mesh}{' and shard_state' * plan.shard_state}; "
        f"{largest.work.node.subject} takes most, {show_bytes(largest.cost.memory)}",
        hint="use more devices, or save memory with train.accumulate, remat or train.precision",
    )


def _faster(plan: Plan, other: Plan) -> bool:
    """By more than rounding, so that of equal plans the first and simplest stays."""
    return plan.cost.seconds < other.cost.seconds * (1 - 1e-9)


def _ties(net: Net) -> dict[str, str]:
    """For each layer with parameters, one name for all the layers that it shares any with."""
    leaders: dict[str, str] = {}

    def leader(name: str) -> str:
        while (above := leaders.setdefault(name, name)) != name:
            leaders[name], name = leaders[above], above
        return name

    for phase, wired in net.phases.items():
        for node in wired:
            for short_name in net.signatures[phase][node.name].parameters:
                owner = net.parameters[node.stored_name(short_name)].owner or node
                leaders[leader(node.name)] = leader(owner.name)
    return {name: leader(name) for name in leaders}


def _divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})

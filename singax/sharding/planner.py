"""Automatic parallelism: choosing the mesh, FSDP and each layer's partition from shapes alone.

docs/planner.md describes the method.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from singax.base.errors import InputError
from singax.base.units import show_bytes
from singax.compiler import Net
from singax.graph import Graph
from singax.graph.node import Partition
from singax.sharding.costs import Cost, CostModel, feature_width, profile_layers, total
from singax.sharding.search import Candidates, LayerPlan, PartitionSearch
from singax.sharding.stages import named_stages

# In seconds per byte. At the first price only speed matters, and at the second only memory.
_MEMORY_PRICES = (1e-15, 1.0)
_BISECTIONS = 12
_MEMORY_FRACTION = 0.7
"""The fraction of a device's memory that a plan should use, since XLA also needs scratch space."""


@dataclass(frozen=True)
class Plan:
    """A parallelism plan: the sizes of the mesh's axes, and how each layer is partitioned.

    Attributes:
        shard_state: Whether parameters and optimizer state are sharded (FSDP).
        partitions: The partition of each layer that has parameters, by the layer's name.
        layers: The partition and estimated cost of each layer that a training step runs.
    """

    data: int
    model: int
    stage: int
    shard_state: bool
    partitions: Mapping[str, Partition]
    layers: Sequence[LayerPlan]

    @property
    def mesh(self) -> str:
        """The mesh as a job file writes it, such as ``{data: 4, model: 2}``."""
        stage = f", stage: {self.stage}" if self.stage > 1 else ""
        return f"{{data: {self.data}, model: {self.model}{stage}}}"

    @cached_property
    def cost(self) -> Cost:
        """The plan's estimated cost on one device; in a pipeline, each field's maximum over stages."""
        stages = {choice.layer.stage for choice in self.layers}
        sums = [total(c.cost for c in self.layers if c.layer.stage == stage) for stage in stages]
        return Cost(*map(max, zip(*sums, strict=True)))

    def applied(self, graph: Graph) -> Graph:
        """A copy of a job's graph with ``partition`` set wherever the plan departs from the default."""
        nodes = (
            replace(node, partition=chosen)
            if (chosen := self.partitions.get(node.name, "data")) != "data" and not node.partition
            else node
            for node in graph
        )
        return replace(graph, nodes=tuple(nodes))


class Planner:
    """Searches for the best mix of data parallelism, tensor parallelism and FSDP for a net.

    Every plan keeps the ``partition`` and ``stage`` that the net's layers already name.

    Args:
        net: Built for the batch size of one gradient accumulation step.
        devices: The number of devices, over all pipeline stages.
        slots: The arrays that training keeps for each parameter besides its value and gradient.
    """

    def __init__(self, net: Net, devices: int, slots: float = 1) -> None:
        self._slots, self._rows = slots, next(iter(net.fields.values())).shape[0]
        self._stages = max(n for n in _divisors(devices) if n <= len(named_stages(net.graph)))
        self._devices = devices // self._stages
        self._layers, self._ties = profile_layers(net, self._stages), _ties(net)
        self._search = PartitionSearch(self._layers, self._ties)
        self._widths: dict[str, int] = {}
        self._given: dict[str, Partition] = {}
        for phase, wired in net.phases.items():
            for node in wired:
                if tie := self._ties.get(node.name):
                    width = feature_width(node, net.signatures[phase][node.name])
                    self._widths[tie] = math.gcd(width, self._widths.get(tie, 0))
                    if node.partition:
                        self._given.setdefault(tie, node.partition)
        split = [tie for tie, partition in self._given.items() if partition == "model"]
        self._given_width = math.gcd(*(self._widths[tie] for tie in split))

    def best(self, memory: int | None = None, *, shard_state: bool = False) -> Plan:
        """The fastest plan that fits in 70% of ``memory`` bytes per device, or else the smallest.

        Args:
            shard_state: Consider only plans with FSDP. Otherwise it is used where it is needed.

        Raises:
            InputError: Even the smallest plan needs more than ``memory``.
        """
        limit, best = math.inf if memory is None else _MEMORY_FRACTION * memory, None
        for mesh in self._meshes(shard_state):
            for plan in self._plans(mesh, limit, best.cost.seconds if best else math.inf):
                if plan.cost.memory <= limit and (not best or _faster(plan, best)):
                    best = plan
        best = best or self.smallest(shard_state=shard_state)
        if memory is not None and best.cost.memory > memory:
            raise too_large(best, best.cost.memory, memory)
        return best

    def smallest(self, *, shard_state: bool = False) -> Plan:
        """The parallelism plan that needs the least memory per device."""
        meshes, price = self._meshes(shard_state), _MEMORY_PRICES[1]
        plans = (self._plan(mesh, self._candidates(mesh.model), price) for mesh in meshes)
        return min(plans, key=lambda plan: plan.cost.memory)

    def pure(self, partition: Partition, *, shard_state: bool = False) -> Plan | None:
        """The plan of pure data or pure tensor parallelism, or None if the sizes do not divide."""
        model = self._devices if partition == "model" else 1
        mesh = CostModel(self._devices // model, model, self._rows, self._slots, shard_state)
        if not self._divides(mesh):
            return None
        return self._plan(mesh, {k: found[-1:] for k, found in self._candidates(model).items()})

    def _meshes(self, shard_state: bool) -> list[CostModel]:
        """Every possible split into data and model axes, without and with FSDP, simplest first."""
        meshes = [
            CostModel(self._devices // model, model, self._rows, self._slots, fsdp)
            for fsdp in ([True] if shard_state else [False, True])
            for model in _divisors(self._devices)
        ]
        if possible := list(filter(self._divides, meshes)):
            return possible
        raise InputError(
            f"no mesh of {self._devices} devices suits both the batch of {self._rows} rows and "
            f"the layers with partition: model, which at most {self._given_width} can share",
            hint=f"make the batch a multiple of {self._devices}",
        )

    def _divides(self, mesh: CostModel) -> bool:
        return self._rows % mesh.data == 0 and self._given_width % mesh.model == 0

    def _plans(self, mesh: CostModel, limit: float, to_beat: float) -> Iterator[Plan]:
        """The fastest plan on a mesh and, if it exceeds ``limit`` bytes, slower and smaller ones.

        The smaller plans come from a bisection on the price of memory.
        """
        candidates = self._candidates(mesh.model)
        yield (fastest := self._plan(mesh, candidates))
        # In a net with many branches, the beam search may have dropped plain data parallelism.
        yield self._plan(mesh, {name: found[:1] for name, found in candidates.items()})
        if fastest.cost.memory <= limit or fastest.cost.seconds >= to_beat or mesh.model == 1:
            return
        low, high = _MEMORY_PRICES
        yield (smallest := self._plan(mesh, candidates, high))
        if smallest.cost.memory > limit:
            return
        for _ in range(_BISECTIONS):
            price = math.sqrt(low * high)
            yield (plan := self._plan(mesh, candidates, price))
            low, high = (low, price) if plan.cost.memory <= limit else (price, high)

    def _candidates(self, model: int) -> dict[str, Candidates]:
        """The partitions that each layer may take when the model axis has ``model`` devices."""
        nodes = [layer.node for layer in self._layers]
        candidates: dict[str, Candidates] = {node.name: () for node in nodes}
        for name, tie in self._ties.items():
            if tie in self._given:
                candidates[name] = (self._given[tie],)
            elif model > 1 and self._widths[tie] % model == 0:
                candidates[name] = ("data", "model")
            else:
                candidates[name] = ("data",)
        return candidates | {node.name: (node.partition,) for node in nodes if node.partition}

    def _plan(
        self, mesh: CostModel, candidates: Mapping[str, Candidates], memory_price: float = 0
    ) -> Plan:
        """The cheapest plan on one mesh. A test-only layer follows those it shares weights with."""
        layers = self._search.cheapest(mesh, candidates, memory_price)
        trained = {choice.layer.node.name: choice.partition for choice in layers}
        by_tie = {tie: trained[name] for name, tie in self._ties.items() if name in trained}
        partitions = {
            name: trained.get(name) or by_tie.get(tie) or candidates[name][0]
            for name, tie in self._ties.items()
        }
        return Plan(mesh.data, mesh.model, self._stages, mesh.shard_state, partitions, layers)


def too_large(plan: Plan, needed: float, limit: float, *, compiled: bool = False) -> InputError:
    """The error to raise when even the smallest ``plan`` needs more than ``limit`` bytes per device."""
    largest = max(plan.layers, key=lambda choice: choice.cost.memory)
    devices = plan.data * plan.model * plan.stage
    when = "once compiled, " if compiled else ""
    fsdp = " and shard_state" if plan.shard_state else ""
    return InputError(
        f"no plan fits: {when}the smallest needs {show_bytes(needed)} "
        f"on each of {devices} devices, and the limit is {show_bytes(limit)}",
        largest.layer.node.position,
        detail=f"it has the mesh {plan.mesh}{fsdp}; "
        f"{largest.layer.node.subject} takes most, {show_bytes(largest.cost.memory)}",
        hint="use more devices, or save memory with train.accumulate, remat or train.precision",
    )


def _faster(plan: Plan, other: Plan) -> bool:
    """Whether ``plan`` beats ``other`` by more than rounding error, so that a tie keeps the simpler."""
    return plan.cost.seconds < other.cost.seconds * (1 - 1e-9)


def _ties(net: Net) -> dict[str, str]:
    """Group the layers that share parameters, by union-find: each maps to its group's root layer."""
    parents: dict[str, str] = {}

    def root(name: str) -> str:
        while (parent := parents.setdefault(name, name)) != name:
            parents[name] = parents[parent]  # keeps the paths short
            name = parent
        return name

    for phase, wired in net.phases.items():
        for node in wired:
            for short_name in net.signatures[phase][node.name].parameters:
                owner = net.parameters[node.stored_name(short_name)].owner or node
                parents[root(node.name)] = root(owner.name)
    return {name: root(name) for name in parents}


def _divisors(number: int) -> list[int]:
    low = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return sorted({*low, *(number // n for n in low)})

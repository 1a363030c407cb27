"""Pipeline parallelism: splitting a graph and its parameters into stages, each on its own devices."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
from jax import Array
from jax.sharding import NamedSharding

from singax.base.errors import InputError
from singax.compiler import Net
from singax.compiler.lower import Value
from singax.compiler.sharding import spell_out_placement
from singax.graph import Graph, Node
from singax.graph.node import producer
from singax.kernels.weak import weak
from singax.layers.layer import Arrays, Context, Phase
from singax.sharding.placement import Placement

Values: TypeAlias = dict[str, Value]


def named_stages(graph: Graph) -> list[int]:
    """The pipeline stage numbers that a graph's layers use, sorted. The first layer defaults to 0."""
    first = [0] if graph.nodes and graph.nodes[0].stage is None else []
    return sorted({*first, *(node.stage for node in graph if node.stage is not None)})


def stage_indices(net: Net, stages: int) -> dict[int | None, int]:
    """Map each ``stage`` number to an index on the mesh; neighbours share one if it has too few."""
    named = named_stages(net.graph)
    return {number: i * stages // len(named) for i, number in enumerate(named)}


def parameter_stages(net: Net, stages: int) -> dict[str, int]:
    """The pipeline stage that stores each parameter and batch statistic: that of its first user.

    Without a pipeline the result is empty.

    Raises:
        InputError: Layers on two stages would update the same batch statistic.
    """
    if stages <= 1:
        return {}
    indices, found = stage_indices(net, stages), dict[str, int]()
    for phase, wired in net.phases.items():
        for node in spell_out_placement(wired, net.signatures[phase]):
            stage = indices.get(node.stage, 0)
            parameters, state = _variable_names(net, phase, [node])
            for name in parameters + state:
                if found.setdefault(name, stage) != stage and name in state and phase == "train":
                    message = f"{node.subject}: it would update {name} from another stage"
                    raise InputError(message, node.position, hint="put both layers on one stage")
    return found


def select_stage(tree: Any, stage_of: Mapping[str, int], stage: int) -> Any:
    """One pipeline stage's part of a pytree of parameters, batch statistics or optimizer state."""
    is_keyed = functools.partial(_is_keyed_by_name, stage_of)

    def own(node: Any) -> Any:
        return {k: v for k, v in node.items() if stage_of[k] == stage} if is_keyed(node) else node

    return jax.tree.map(own, tree, is_leaf=is_keyed)


def merge_stages(like: Any, stage_of: Mapping[str, int], parts: list[Any]) -> Any:
    """Merge the stages' ``parts`` into a pytree shaped as ``like``; shared leaves come from the last."""
    is_keyed = functools.partial(_is_keyed_by_name, stage_of)

    def merge(node: Any, *found: Any) -> Any:
        return {k: v for own in found for k, v in own.items()} if is_keyed(node) else found[-1]

    return jax.tree.map(merge, like, *parts, is_leaf=is_keyed)


def _is_keyed_by_name(stage_of: Mapping[str, int], node: Any) -> bool:
    return isinstance(node, dict) and bool(node) and all(name in stage_of for name in node)


def _variable_names(net: Net, phase: Phase, nodes: Iterable[Node]) -> tuple[list[str], list[str]]:
    """The names of the parameters and of the state that nodes use, including layers fused into them."""
    wired, signatures = net.phases[phase].by_name, net.signatures[phase]
    declared = [(wired[k], signatures[k]) for node in nodes for k in node.covers if k in wired]
    return (
        sorted({node.stored_name(k) for node, found in declared for k in found.parameters}),
        sorted(
            {node.state_name(*item) for node, found in declared for item in found.state.items()}
        ),
    )


@dataclass(frozen=True, eq=False)
class Segment:
    """A subgraph that runs as one XLA program on the devices of one pipeline stage.

    Attributes:
        inputs: The data fields, and the outputs of other segments, that it reads.
        parameters: The names of the parameters that it reads.
        state: The names of the batch statistics and other state that it reads.
    """

    net: Net
    placement: Placement
    phase: Phase
    stage: int
    graph: Graph
    inputs: list[str]
    parameters: list[str]
    state: list[str]

    def run(
        self,
        params: Arrays,
        state: Arrays,
        values: Values,
        key: Array,
        rows: Array | None = None,
        weights: Array | None = None,
    ) -> tuple[Values, dict[str, Array]]:
        """Run the segment's forward pass on ``values``; return its outputs and its new state."""
        mesh = self.placement.stages[self.stage]
        call = self.net.call(Context(self.phase, rows=rows, weights=weights), key)
        made, state = replace(call, mesh=mesh if mesh.size > 1 else None).run_edges(
            self.graph, params, state, values
        )
        return {name: made[name] for name in self.graph.outputs}, state

    @functools.cached_property
    def compiled(self) -> Any:
        return jax.jit(weak(self.run))

    def weights(self, params: Arrays, state: Arrays) -> tuple[Arrays, Arrays]:
        """A segment's parameters and state on its devices; only those tied across stages move."""
        own = (
            {k: params[k] for k in self.parameters},
            {k: state[k] for k in self.state if k in state},
        )
        return self.placement.put(own, self.stage)

    def receive(self, tree: Any) -> Any:
        """Transfer activations or their gradients to the segment's devices, sharded by batch."""

        def sharding(x: Array) -> NamedSharding:
            if x.ndim == 0:
                return self.placement.replicated_on(self.stage)
            return self.placement.batch_sharding(len(x), stage=self.stage)

        return jax.device_put(tree, jax.tree.map(sharding, tree))


def split_into_segments(
    net: Net, placement: Placement, phase: Phase, graph: Graph
) -> list[Segment]:
    """Split a graph at its pipeline stage boundaries into segments, in the order in which they run.

    A stage has one segment, and one more each time that values return to it from a later stage.
    """
    indices, keys = stage_indices(net, len(placement.stages)), dict[str, tuple[int, int]]()
    groups: dict[tuple[int, int], list[Node]] = {}
    for node in graph:
        above = [keys[name] for name in map(producer, node.inputs) if name in keys]
        stage = indices.get(node.stage, max((stage for _, stage in above), default=0))
        # A value that returns from a later stage begins another lap through the stages.
        lap = max((lap + 1 if source > stage else lap for lap, source in above), default=0)
        keys[node.name] = lap, stage
        groups.setdefault((lap, stage), []).append(node)
    read = {
        key: sorted({e for node in nodes for e in node.inputs if keys.get(producer(e)) != key})
        for key, nodes in groups.items()
    }
    wanted = sorted({*graph.outputs, *(edge for edges in read.values() for edge in edges)})
    segments = []
    for key, nodes in sorted(groups.items()):
        subgraph = Graph(tuple(nodes), tuple(e for e in wanted if keys.get(producer(e)) == key))
        stored = _variable_names(net, phase, nodes)
        segments.append(Segment(net, placement, phase, key[1], subgraph, read[key], *stored))
    return segments


def apply_staged(
    segments: Iterable[Segment],
    params: Arrays,
    state: Arrays,
    batch: Arrays,
    rows: Array,
    weights: Array,
) -> Mapping[str, Value]:
    """Run a batch forward through a pipeline without blocking, so that the next batch can overlap it."""
    values = {name: Value(array) for name, array in batch.items()}
    for segment in segments:
        inputs, *by_row = segment.receive(({k: values[k] for k in segment.inputs}, rows, weights))
        own = segment.weights(params, state)
        values |= segment.compiled(*own, inputs, jax.random.key(0), *by_row)[0]
    return values

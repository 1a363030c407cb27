"""A graph cut at the borders of its stages, each piece a program of its own devices."""

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import jax
from jax import Array

from singax.base.errors import InputError
from singax.compiler import Net
from singax.compiler.lower import Value
from singax.compiler.sharding import spell_out_placement
from singax.graph import Graph, Node
from singax.graph.node import producer
from singax.layers.layer import Arrays, Context, Phase
from singax.sharding.placement import Placement

Values: TypeAlias = dict[str, Value]


def named_stages(graph: Graph) -> list[int]:
    """The stage numbers in use. Layers that name none start on stage 0."""
    first = [0] if graph.nodes and graph.nodes[0].stage is None else []
    return sorted({*first, *(node.stage for node in graph if node.stage is not None)})


def stage_places(net: Net, stages: int) -> dict[int | None, int]:
    """Each named stage's place on the mesh. Neighbours share one if the mesh has fewer."""
    named = named_stages(net.graph)
    return {number: place * stages // len(named) for place, number in enumerate(named)}


def homes(net: Net, stages: int) -> dict[str, int]:
    """The mesh stage that keeps each parameter and statistic: that of its first user."""
    places, found = stage_places(net, stages), dict[str, int]()
    for phase, wired in net.phases.items() if stages > 1 else ():
        for node in spell_out_placement(wired, net.signatures[phase]):
            place, (parameters, state) = places.get(node.stage, 0), _stored(net, phase, [node])
            for name in parameters + state:
                if found.setdefault(name, place) != place and name in state and phase == "train":
                    message = f"{node.subject}: it would update {name} from another stage"
                    raise InputError(message, node.position, hint="put both layers on one stage")
    return found


def on_stage(tree: Any, homes: Mapping[str, int], stage: int) -> Any:
    """The tree without the other stages' parameters, statistics and updater state."""
    by_name = functools.partial(_by_name, homes)

    def own(node: Any) -> Any:
        return {k: v for k, v in node.items() if homes[k] == stage} if by_name(node) else node

    return jax.tree.map(own, tree, is_leaf=by_name)


def joined(like: Any, homes: Mapping[str, int], parts: list[Any]) -> Any:
    """The tree that `on_stage` has cut into ``parts``. What all of them have comes from the last."""
    by_name = functools.partial(_by_name, homes)

    def whole(node: Any, *found: Any) -> Any:
        return {k: v for own in found for k, v in own.items()} if by_name(node) else found[-1]

    return jax.tree.map(whole, like, *parts, is_leaf=by_name)


def _by_name(homes: Mapping[str, int], node: Any) -> bool:
    return isinstance(node, dict) and bool(node) and all(name in homes for name in node)


def _stored(net: Net, phase: Phase, nodes: Iterable[Node]) -> tuple[list[str], list[str]]:
    """The names of the parameters and of the state that these nodes, or what they cover, use."""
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
    """Nodes of one stage that run together, with the edges and stored arrays that they read."""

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
        """The edges that leave it, and its new state."""
        mesh = self.placement.stages[self.stage]
        call = self.net.call(Context(self.phase, rows=rows, weights=weights), key)
        made, state = replace(call, mesh=mesh if mesh.size > 1 else None).run_edges(
            self.graph, params, state, values
        )
        return {name: made[name] for name in self.graph.outputs}, state

    @functools.cached_property
    def compiled(self) -> Any:
        return jax.jit(self.run)

    def weights(self, params: Arrays, state: Arrays) -> tuple[Arrays, Arrays]:
        """Its own, on its devices. Only a parameter that is tied to another stage's is copied."""
        own = (
            {k: params[k] for k in self.parameters},
            {k: state[k] for k in self.state if k in state},
        )
        return self.placement.put(own, self.stage)

    def received(self, tree: Any) -> Any:
        """Activations or their gradients, sent to its devices."""
        rows, whole = self.placement.rows, self.placement.whole(self.stage)
        to = jax.tree.map(lambda x: rows(len(x), stage=self.stage) if x.ndim else whole, tree)
        return jax.device_put(tree, to)


def cut(net: Net, placement: Placement, phase: Phase, graph: Graph) -> list[Segment]:
    """The segments of a program, in the order in which they run.

    A stage has one, and one more for each time that values come back to it from a later stage.
    """
    places, keys = stage_places(net, len(placement.stages)), dict[str, tuple[int, int]]()
    groups: dict[tuple[int, int], list[Node]] = {}
    for node in graph:
        above = [keys[name] for name in map(producer, node.inputs) if name in keys]
        stage = places.get(node.stage, max((stage for _, stage in above), default=0))
        turn = max((turn + (before > stage) for turn, before in above), default=0)
        keys[node.name] = turn, stage
        groups.setdefault((turn, stage), []).append(node)
    read = {
        key: sorted({e for node in nodes for e in node.inputs if keys.get(producer(e)) != key})
        for key, nodes in groups.items()
    }
    wanted = sorted({*graph.outputs, *(edge for edges in read.values() for edge in edges)})
    segments = []
    for key, nodes in sorted(groups.items()):
        piece = Graph(tuple(nodes), tuple(e for e in wanted if keys.get(producer(e)) == key))
        stored = _stored(net, phase, nodes)
        segments.append(Segment(net, placement, phase, key[1], piece, read[key], *stored))
    return segments


def apply_staged(
    segments: Iterable[Segment], params: Arrays, state: Arrays, batch: Arrays, weights: Array
) -> Mapping[str, Value]:
    """Evaluate one batch. Nothing waits, so the first stage may begin the next one meanwhile."""
    values = {name: Value(array) for name, array in batch.items()}
    for segment in segments:
        inputs, counted = segment.received(({k: values[k] for k in segment.inputs}, weights))
        own = segment.weights(params, state)
        values |= segment.compiled(*own, inputs, jax.random.key(0), weights=counted)[0]
    return values

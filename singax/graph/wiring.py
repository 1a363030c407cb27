"""Phase selection: turning the declared layers into one phase's directed acyclic graph."""

import heapq
from collections import defaultdict
from dataclasses import replace

from singax.base.errors import Problems
from singax.graph.graph import Graph
from singax.graph.node import Node, Unreadable, blocks_around, producer
from singax.layers.layer import PHASES, Phase


def select_phase(graph: Graph, phase: Phase, problems: Problems | None = None) -> Graph:
    """Build one phase's wired graph, with default inputs filled in and nodes in topological order.

    Its outputs are the layers that nothing reads. Mistakes raise an `InputError`, unless
    ``problems`` is given to collect them. The invalid layers then become `Unreadable`.
    """
    found = problems or Problems()
    present = Graph(_unique([node for node in graph if phase in node.phases], found))
    nodes, above, block_inputs = [], "x", dict[str, str]()
    for node in present:
        for block in blocks_around(node.name):
            if f"{block}/input" not in graph.by_name:
                block_inputs.setdefault(f"{block}/input", above)
        inputs = tuple(block_inputs.get(name) or present.plain(name) for name in node.inputs)
        usual = ((above, "y") if node.measures else (above,))[: node.layer.arity[1]]
        # A renamed copy of a node covers its old name, and once fused would draw that dropout mask.
        wired = replace(node, inputs=inputs or usual, covers=())
        valid = _inputs_are_valid(wired, present, graph, found)
        nodes.append(wired if valid else _placeholder(node))
        above = above if node.measures else node.name
    ordered = Graph(_topological_order(nodes, found))
    if problems is None:
        found.check()
    return replace(ordered, outputs=tuple(n.name for n in ordered if not ordered.uses[n.name]))


def _placeholder(node: Node) -> Node:
    return replace(node, layer=Unreadable(), inputs=())


def _unique(nodes: list[Node], problems: Problems) -> tuple[Node, ...]:
    """One node for each name, reporting the names that are used twice."""
    kept: dict[str, Node] = {}
    for node in nodes:
        if (first := kept.get(node.name)) is None:
            kept[node.name] = node
            continue
        problems.add(
            f'the layer name "{node.name}" is used twice',
            node.position,
            detail=f"it is first used at {first.position}" if first.position else None,
            hint="rename one; layers may share a name only when their phases differ",
        )
        # A layer that reads this name could mean either, so shape errors there would mislead.
        kept[node.name] = _placeholder(first)
    return tuple(kept.values())


def _inputs_are_valid(node: Node, present: Graph, graph: Graph, problems: Problems) -> bool:
    """Whether a node has a valid number of inputs that it can read. Reports it otherwise."""
    before = len(problems.found)
    fewest, most = node.layer.arity
    if not fewest <= len(node.inputs) <= (len(node.inputs) if most is None else most):
        example = "logits, y" if node.measures else ", ".join("abc"[:fewest])
        problems.add(
            f"{node.subject}: it takes {_show_arity(fewest, most)}, not {len(node.inputs)}",
            node.position,
            hint=f"list them, as in from: [{example}]",
        )
    for name in map(producer, node.inputs):
        if name in present.by_name and present.by_name[name].measures:
            cause = f'it reads "{name}", which is a loss or metric and gives no array'
            problems.add(f"{node.subject}: {cause}", node.position)
        elif name not in present.by_name and name in graph.by_name:
            phases = ", ".join(graph.by_name[name].phases)
            problems.add(
                f'{node.subject}: it reads "{name}", which exists only in {phases}',
                node.position,
                hint=f"give it the same phases: [{phases}]",
            )
    return len(problems.found) == before


def _show_arity(fewest: int, most: int | None) -> str:
    if most is None:
        return f"{fewest} or more inputs"
    if most != fewest:
        return f"{fewest} to {most} inputs"
    return "1 input" if fewest == 1 else f"{fewest} inputs"


def _topological_order(nodes: list[Node], problems: Problems) -> tuple[Node, ...]:
    """Sort the nodes topologically, keeping the declared order wherever possible."""
    place = {node.name: index for index, node in enumerate(nodes)}
    waiting = [{place[n] for n in map(producer, node.inputs) if n in place} for node in nodes]
    readers = defaultdict(list)
    for index, sources in enumerate(waiting):
        for source in sources:
            readers[source].append(index)
    ready = [index for index, sources in enumerate(waiting) if not sources]
    order: list[Node] = []
    while len(order) < len(nodes):
        if not ready:
            ready = [_break_cycle(nodes, waiting, problems)]
        index = heapq.heappop(ready)
        order.append(nodes[index])
        for reader in readers[index]:
            if waiting[reader] == {index}:
                heapq.heappush(ready, reader)
            waiting[reader].discard(index)
    return tuple(order)


def _break_cycle(nodes: list[Node], waiting: list[set[int]], problems: Problems) -> int:
    """Report one cycle in the graph, cut it at its first layer and return that layer's index."""
    index = next(index for index, sources in enumerate(waiting) if sources)
    walked: dict[int, int] = {}
    while index not in walked:
        walked[index] = len(walked)
        index = min(waiting[index])
    cycle = list(walked)[walked[index] :][::-1]
    first = min(cycle)
    turn = cycle.index(first)
    names = [nodes[index].name for index in [*cycle[turn:], *cycle[:turn], first]]
    problems.add(
        f"{nodes[first].subject}: it is part of a cycle",
        nodes[first].position,
        detail=" -> ".join(names if len(names) < 20 else [*names[:9], "...", *names[-9:]]),
        hint="a layer cannot depend on its own output; for recurrence use rnn, gru or lstm",
    )
    nodes[first] = _placeholder(nodes[first])
    waiting[first] = set()
    return first


def check_wiring(graph: Graph, problems: Problems) -> None:
    """Collect the graph's mistakes that need no data: repeated names, cycles and input counts."""
    for phase in PHASES:
        select_phase(graph, phase, problems)

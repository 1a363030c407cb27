"""What a layer costs one device in a training step: arithmetic, bytes sent and memory.

It follows what `compiler.sharding` asks of XLA, with collectives counted as rings.
"""

import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import jax

from singax.compiler import Net
from singax.compiler.passes import remove_dead_layers
from singax.compiler.sharding import spell_out_placement
from singax.graph import Node
from singax.graph.node import Partition, edge, producer
from singax.graph.shapes import Signature
from singax.layers import Attention, Conv, ConvTranspose
from singax.sharding.stages import stage_places

# Round figures for accelerators on a fast link. They are the same on every machine, so that a
# laptop and a cluster choose the same plan, and only their ratios matter.
FLOPS_PER_SECOND = 2e13
BYTES_PER_SECOND = 2.5e10
SECONDS_PER_MESSAGE = 1e-5


class Cost(NamedTuple):
    """Of one device. ``messages`` counts the collectives that the computation must wait for."""

    flops: float = 0
    sent: float = 0
    messages: int = 0
    memory: float = 0

    @property
    def seconds(self) -> float:
        waiting = self.sent / BYTES_PER_SECOND + self.messages * SECONDS_PER_MESSAGE
        return self.flops / FLOPS_PER_SECOND + waiting


def total(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))


class Layout(NamedTuple):
    """Into how many parts an array's batch and its features are cut."""

    rows: int
    features: int = 1

    @property
    def parts(self) -> int:
        return self.rows * self.features

    def lacks(self, wanted: "Layout") -> float:
        """The share of the array that a device must receive in order to hold it as ``wanted``."""
        common = max(self.rows, wanted.rows) * max(self.features, wanted.features)
        return 1 / wanted.parts - 1 / common


class Flow(NamedTuple):
    """An input. ``gradient`` says that one flows back, and ``crosses`` that it changes stage."""

    edge: str
    size: int
    gradient: bool
    crosses: bool


@dataclass(frozen=True)
class Work:
    """What one layer does for a whole batch, on any mesh. Sizes are in bytes.

    Attributes:
        flops: Forward and backward.
        weights: Its own parameters; a tied one counts for its first user.
        trained: Those of them that get a gradient.
        kept: Its outputs and data fields, if they stay until the backward pass.
        width: The model axis must divide this; 0 for a layer without parameters.
        inner_steps: How often it multiplies what it has just computed, as attention does once
            and a recurrent layer at each position.
        regroups: It has no parameters, and moves values from one feature to another.
    """

    node: Node
    stage: int
    inputs: tuple[Flow, ...]
    outputs: tuple[str, ...]
    output_size: int
    flops: int
    weights: int
    trained: int
    kept: int
    width: int
    inner_steps: int
    regroups: bool


@dataclass(frozen=True)
class Devices:
    """One stage's devices and how they are used. ``slots`` are further copies of a parameter."""

    data: int
    model: int
    rows: int
    slots: float
    shard_state: bool

    def layout(self, partition: Partition) -> Layout:
        if partition == "model":
            return Layout(self.data, self.model)
        both = self.data * self.model
        return Layout(1 if partition == "none" else self.data if self.rows % both else both)

    def cost(self, work: Work, partition: Partition, inputs: Sequence[Partition]) -> Cost:
        """``inputs`` are the partitions of the layers that it reads."""
        own = self.layout(partition)
        arrivals = zip(work.inputs, map(self.layout, inputs), strict=True)
        computing = Cost(work.flops / own.parts, memory=work.kept / own.parts)
        moves = [self._move(work, flow, held, own) for flow, held in arrivals]
        return total([computing, self._inside(work, own), self._parameters(work, own), *moves])

    def _move(self, work: Work, flow: Flow, held: Layout, own: Layout) -> Cost:
        # A layer that is split by feature reads every feature, and has a term of each gradient.
        gathers = own.features > 1 and work.width > 0
        wanted = Layout(own.rows) if gathers else own
        forward = held.lacks(wanted)
        backward = _ring(own.features) / own.rows if gathers else 0
        if not gathers or held.parts < own.parts:
            backward += own.lacks(held)
        border = flow.crosses / held.parts
        shares = [forward + border, (backward + border) * flow.gradient]
        copy = flow.size / wanted.parts if forward and work.width else 0
        return Cost(0, flow.size * sum(shares), sum(share > 0 for share in shares), copy)

    def _inside(self, work: Work, own: Layout) -> Cost:
        if own.features == 1 or not (work.inner_steps or work.regroups):
            return Cost()
        share = _ring(own.features) / (own.parts if work.regroups else own.rows)
        return Cost(0, 2 * share * work.output_size, 2 * max(work.inner_steps, 1))

    def _parameters(self, work: Work, own: Layout) -> Cost:
        weights, trained = work.weights / own.features, work.trained / own.features
        holders = self.data * self.model // own.features if self.shard_state else 1
        sent = 2 * _ring(own.rows) * trained + _ring(holders) * weights
        stored = (weights + self.slots * trained) / holders
        # Beside the stored share: the whole parameter if it was gathered, or else its gradient.
        return Cost(0, sent, 0, stored + (weights if holders > 1 else trained))


def _ring(devices: int) -> float:
    """The share of an array that each device sends when they gather it, or scatter its sum."""
    return 1 - 1 / devices


def describe(net: Net, stages: int) -> list[Work]:
    """The layers that a training step runs, in order."""
    signatures = net.signatures["train"]
    wired = replace(net.phases["train"], outputs=tuple(net.metrics("train")))
    graph = remove_dead_layers(wired)
    places = stage_places(net, stages)
    placed = spell_out_placement(graph, signatures)
    stage = {node.name: places.get(node.stage or 0, 0) for node in placed}
    kept, learning, counted, works = _kept_outputs(net), set[str](), set[str](), []
    value_bytes = 4 if net.precision == "f32" else 2
    for node in graph:
        signature, here = signatures[node.name], stage[node.name]
        inputs = tuple(
            Flow(
                e,
                value_bytes * x.size,
                (by := producer(e)) in learning,
                stage.get(by, here) != here,
            )
            for e, x in zip(node.inputs, signature.inputs, strict=True)
        )
        used = {name: net.parameters[name] for name in map(node.stored_name, signature.parameters)}
        own = [parameter for name, parameter in used.items() if name not in counted]
        fields = {e for e in node.inputs if e in net.fields} - counted
        counted.update(used, fields)
        passes = [any(not p.frozen for p in used.values()), any(flow.gradient for flow in inputs)]
        if any(passes):
            learning.add(node.name)
        output_size = value_bytes * _size(signature.outputs)
        works.append(
            Work(
                node,
                here,
                inputs,
                outputs=tuple(edge(node.name, i) for i in range(len(signature.outputs))),
                output_size=output_size,
                flops=signature.flops * (1 + sum(passes)),
                weights=4 * _size(own),
                trained=4 * _size([parameter for parameter in own if not parameter.frozen]),
                kept=output_size * (node.name in kept) + 4 * _size([net.fields[e] for e in fields]),
                width=feature_width(node, signature),
                inner_steps=_inner_steps(signature),
                regroups=node.layer.moves_only and not used and _changes_features(signature),
            )
        )
    return works


def feature_width(node: Node, signature: Signature) -> int:
    """The most devices that can share a layer's features evenly; 0 if it has no parameters."""
    sizes = [param.shape[-1] if param.shape else 1 for param in signature.parameters.values()]
    if isinstance(node.layer, Attention):
        sizes.append(node.layer.heads)
    if isinstance(node.layer, Conv | ConvTranspose) and node.layer.groups > 1:
        sizes.append(node.layer.groups)
    return math.gcd(*sizes)


def _kept_outputs(net: Net) -> set[str]:
    """A fused layer has no output of its own, and one inside a ``remat`` is made again."""
    nodes = net.optimized_graph("train").nodes
    pairs = itertools.zip_longest(nodes, nodes[1:])
    return {a.covers[-1] for a, b in pairs if not (a.remat and b and b.remat == a.remat)}


def _inner_steps(signature: Signature) -> int:
    if sum(len(param.shape) > 1 for param in signature.parameters.values()) < 2:
        return 0
    recurrent = any(state.carry for state in signature.state.values())
    return signature.inputs[0].shape[1] if recurrent else 1


def _changes_features(signature: Signature) -> bool:
    return signature.inputs[0].shape[-1:] != signature.outputs[0].shape[-1:]


def _size(tree: Any) -> int:
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))

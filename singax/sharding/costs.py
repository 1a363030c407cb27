"""The planner's cost model: a layer's FLOPs, communication and memory on one device per step.

It mirrors the sharding constraints of `compiler.sharding`, and counts collectives as ring algorithms.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from singax.compiler import Net
from singax.compiler.activations import saved_outputs, value_count
from singax.compiler.passes import remove_dead_layers
from singax.compiler.sharding import spell_out_placement
from singax.graph import Node
from singax.graph.node import Partition, edge, producer
from singax.graph.shapes import Signature
from singax.layers import Attention, Conv, ConvTranspose
from singax.layers.lora import is_adapter
from singax.sharding.stages import stage_indices

# Round figures for accelerators on a fast link. They are the same on every machine, so that a
# laptop and a cluster choose the same plan, and only their ratios matter.
FLOPS_PER_SECOND = 2e13
BYTES_PER_SECOND = 2.5e10
SECONDS_PER_MESSAGE = 1e-5


class Cost(NamedTuple):
    """The estimated cost of one training step on one device.

    Attributes:
        sent: The bytes that the device sends.
        messages: The number of collectives that computation must wait for.
        memory: The bytes that the device holds.
    """

    flops: float = 0
    sent: float = 0
    messages: int = 0
    memory: float = 0

    @property
    def seconds(self) -> float:
        waiting = self.sent / BYTES_PER_SECOND + self.messages * SECONDS_PER_MESSAGE
        return self.flops / FLOPS_PER_SECOND + waiting


def total(costs: Iterable[Cost]) -> Cost:
    """The sum of several costs, field by field."""
    return Cost(*map(sum, zip(*costs, strict=True)))


class Layout(NamedTuple):
    """How an activation is sharded: the number of shards along its batch and its feature axis."""

    rows: int
    features: int = 1

    @property
    def parts(self) -> int:
        return self.rows * self.features

    def missing(self, wanted: "Layout") -> float:
        """The fraction of an array that a device must receive to reshard it as ``wanted``."""
        common = max(self.rows, wanted.rows) * max(self.features, wanted.features)
        return 1 / wanted.parts - 1 / common


class LayerInput(NamedTuple):
    """One input of a layer, as the cost model sees it.

    Attributes:
        size: Its bytes for the whole batch.
        has_gradient: Whether a gradient flows back through it.
        crosses_stages: Whether it comes from another pipeline stage.
    """

    edge: str
    size: int
    has_gradient: bool
    crosses_stages: bool


@dataclass(frozen=True)
class LayerWorkload:
    """A layer's FLOPs and array sizes for a whole batch, which do not depend on the mesh.

    Attributes:
        flops: For the forward and backward passes together.
        weight_bytes: Its parameters; a tied parameter counts for its first user.
        trained_bytes: The part of ``weight_bytes`` that gets a gradient.
        activation_bytes: Its outputs and data fields, if they are kept for the backward pass.
        width: The size of the model axis must divide this; 0 for a layer without parameters.
        inner_steps: How often it multiplies its own intermediate result by a weight: once for
            attention, and at each position for a recurrent layer.
        mixes_features: It has no parameters and moves values between features, as a reshape does.
    """

    node: Node
    stage: int
    inputs: tuple[LayerInput, ...]
    outputs: tuple[str, ...]
    output_bytes: int
    flops: int
    weight_bytes: int
    trained_bytes: int
    activation_bytes: int
    width: int
    inner_steps: int
    mixes_features: bool


@dataclass(frozen=True)
class CostModel:
    """Estimates what layers cost on the ``data`` by ``model`` mesh of one pipeline stage.

    Attributes:
        rows: The batch size.
        slots: The arrays that training keeps for each parameter besides its value and gradient,
            such as Adam's two moments.
        shard_state: Whether parameters and optimizer state are sharded (FSDP).
    """

    data: int
    model: int
    rows: int
    slots: float
    shard_state: bool

    def layout(self, partition: Partition) -> Layout:
        """How the activations of a layer with this ``partition`` are sharded."""
        if partition == "model":
            return Layout(self.data, self.model)
        if partition == "none":
            return Layout(1)
        devices = self.data * self.model
        return Layout(self.data if self.rows % devices else devices)

    def cost(self, layer: LayerWorkload, partition: Partition, inputs: Sequence[Partition]) -> Cost:
        """A layer's cost on one device, given its partition and those of the layers that it reads."""
        own = self.layout(partition)
        compute = Cost(layer.flops / own.parts, memory=layer.activation_bytes / own.parts)
        resharding = [
            self._resharding(layer, x, self.layout(held), own)
            for x, held in zip(layer.inputs, inputs, strict=True)
        ]
        return total([compute, self._internal(layer, own), self._weights(layer, own), *resharding])

    def _resharding(self, layer: LayerWorkload, x: LayerInput, held: Layout, own: Layout) -> Cost:
        """The cost of bringing an input from the layout ``held``, and sending its gradient back."""
        # A tensor-parallel layer reads every feature, and has a partial sum of each gradient.
        gathers = own.features > 1 and layer.width > 0
        wanted = Layout(own.rows) if gathers else own
        forward = held.missing(wanted)
        backward = _ring(own.features) / own.rows if gathers else 0
        if not gathers or held.parts < own.parts:
            backward += own.missing(held)
        between_stages = 1 / held.parts if x.crosses_stages else 0
        shares = [forward + between_stages]
        if x.has_gradient:
            shares.append(backward + between_stages)
        copy = x.size / wanted.parts if forward and layer.width else 0
        return Cost(0, x.size * sum(shares), sum(share > 0 for share in shares), copy)

    def _internal(self, layer: LayerWorkload, own: Layout) -> Cost:
        """The cost of the collectives inside a tensor-parallel layer, forward and backward."""
        if own.features == 1 or not (layer.inner_steps or layer.mixes_features):
            return Cost()
        share = _ring(own.features) / (own.parts if layer.mixes_features else own.rows)
        return Cost(0, 2 * share * layer.output_bytes, 2 * max(layer.inner_steps, 1))

    def _weights(self, layer: LayerWorkload, own: Layout) -> Cost:
        """The cost of storing a layer's parameters, all-reducing their gradients, and FSDP's gather."""
        weights, trained = layer.weight_bytes / own.features, layer.trained_bytes / own.features
        shards = self.data * self.model // own.features if self.shard_state else 1
        sent = 2 * _ring(own.rows) * trained + _ring(shards) * weights
        stored = (weights + self.slots * trained) / shards
        # Besides the stored shard: the whole parameter if it was gathered, or else its gradient.
        return Cost(0, sent, 0, stored + (weights if shards > 1 else trained))


def _ring(devices: int) -> float:
    """The fraction of an array that each device sends in a ring all-gather or reduce-scatter."""
    return 1 - 1 / devices


def profile_layers(net: Net, stages: int) -> list[LayerWorkload]:
    """A `LayerWorkload` for each layer that a training step runs, in order of execution."""
    signatures = net.signatures["train"]
    graph = remove_dead_layers(replace(net.phases["train"], outputs=tuple(net.metrics("train"))))
    indices = stage_indices(net, stages)
    placed = spell_out_placement(graph, signatures)
    stage_of = {node.name: indices.get(node.stage or 0, 0) for node in placed}
    # A plan may split an output layer by class, or part it from its loss, and so undo their fusion.
    heads = {node.covers[0] for node in net.optimized_graph("train") if node.measures}
    kept, value_bytes = saved_outputs(net) | heads, 4 if net.precision == "f32" else 2
    with_gradient, counted, workloads = set[str](), set[str](), []
    for node in graph:
        signature, stage = signatures[node.name], stage_of[node.name]
        inputs = []
        for name, x in zip(node.inputs, signature.inputs, strict=True):
            source = producer(name)
            crosses = stage_of.get(source, stage) != stage
            inputs.append(LayerInput(name, value_bytes * x.size, source in with_gradient, crosses))
        used = {name: net.parameters[name] for name in map(node.stored_name, signature.parameters)}
        own = [parameter for name, parameter in used.items() if name not in counted]
        fields = {name for name in node.inputs if name in net.fields} - counted
        counted.update(used, fields)
        # The weights' gradient and the inputs' gradient each cost about one forward pass.
        backward = [any(not p.frozen for p in used.values()), any(x.has_gradient for x in inputs)]
        if any(backward):
            with_gradient.add(node.name)
        weight_pass = any(not (p.frozen or p.adapter) for p in used.values())  # LoRA's is small
        output_bytes = value_bytes * value_count(signature.outputs)
        field_bytes = 4 * value_count([net.fields[name] for name in fields])
        workload = LayerWorkload(
            node,
            stage,
            tuple(inputs),
            outputs=tuple(edge(node.name, i) for i in range(len(signature.outputs))),
            output_bytes=output_bytes,
            flops=signature.flops * (1 + weight_pass + backward[1]),
            weight_bytes=4 * value_count(own),
            trained_bytes=4 * value_count([parameter for parameter in own if not parameter.frozen]),
            activation_bytes=field_bytes + (output_bytes if node.name in kept else 0),
            width=feature_width(node, signature),
            inner_steps=_inner_steps(signature),
            mixes_features=node.layer.moves_only and not used and _changes_features(signature),
        )
        workloads.append(workload)
    return workloads


def feature_width(node: Node, signature: Signature) -> int:
    """The largest degree of tensor parallelism that divides a layer; 0 if it has no parameters."""
    split = [p for name, p in signature.parameters.items() if not (node.lora and is_adapter(name))]
    sizes = [param.shape[-1] if param.shape else 1 for param in split]
    if isinstance(node.layer, Attention):
        sizes.append(node.layer.kv_heads or node.layer.heads)
    if isinstance(node.layer, Conv | ConvTranspose) and node.layer.groups > 1:
        sizes.append(node.layer.groups)
    return math.gcd(*sizes)


def _inner_steps(signature: Signature) -> int:
    if sum(len(param.shape) > 1 for param in signature.parameters.values()) < 2:
        return 0
    recurrent = any(state.carry for state in signature.state.values())
    return signature.inputs[0].shape[1] if recurrent else 1


def _changes_features(signature: Signature) -> bool:
    return signature.inputs[0].shape[-1:] != signature.outputs[0].shape[-1:]

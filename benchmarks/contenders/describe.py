"""Makes a job's `Description`, and counts the FLOPs of its training step."""

import math
from pathlib import Path
from typing import Any

import jax
import numpy as np

import singax
from benchmarks.description import Component, Description, Layer
from benchmarks.workloads import BATCHES
from singax.compiler.passes import remove_dead_layers
from singax.graph import Graph, Node
from singax.graph.shapes import Signature
from singax.job.build import build_net, job_data
from singax.layers import Attention, Embed, Loss
from singax.profiling.profile import step_flops


def describe(job: singax.Job, folder: Path) -> Description:
    """Describe a job's training graph, and write its initial weights and data into ``folder``."""
    data = job_data(job)
    net = build_net(job, data.schema)
    signatures = net.signatures["train"]
    losses = [name for name, layer in net.metrics("train").items() if isinstance(layer, Loss)]
    graph = remove_dead_layers(Graph(net.phases["train"].nodes, tuple(losses)))

    params, state = net.init(jax.random.key(0))
    np.savez(folder / "weights.npz", **params, **state)
    rows = data.train.take(np.arange(min(BATCHES * job.train.batch_size, len(data.train))))
    for name, values in rows.items():
        np.save(folder / f"{name}.npy", values)

    layers = tuple(_layer(node, signatures[node.name]) for node in graph)
    # The compiler drops work whose result nothing reads, and that must not count as speed.
    flops = min(_declared_flops(graph, signatures, rows), step_flops(net)) / job.train.rows_per_part
    return Description(layers, _component(job.updater), flops, folder)


def _component(part: Any) -> Component:
    fields = type(part).model_fields
    changed = frozenset(k for k, field in fields.items() if getattr(part, k) != field.default)
    options = {name: value for name, value in part.model_dump().items() if name in fields}
    return Component(part.type_name, options, changed)


def _layer(node: Node, signature: Signature) -> Layer:
    component = _component(node.layer)
    # These change the work of a step, and no peer follows them: as options, they are refused.
    settings = {
        "frozen": node.frozen or any(options.frozen for options in node.params.values()),
        "channels": node.channels != "last",
        "whole_batch": node.whole_batch,
    }
    changed = component.changed | {name for name, given in settings.items() if given}
    statistics = [name for name, state in signature.state.items() if not state.carry]
    return Layer(
        name=node.name,
        component=Component(component.type, component.options, changed),
        inputs=node.inputs,
        shapes=tuple(x.shape[1:] for x in signature.inputs),
        weights={name: node.stored_name(name) for name in [*signature.parameters, *statistics]},
        transposed=node.options("weight").transpose,
    )


def _declared_flops(
    graph: Graph, signatures: dict[str, Signature], rows: dict[str, np.ndarray]
) -> float:
    """The FLOPs that the declared layers need in a training step.

    The backward pass makes each product twice more, or once where its input needs no gradient.
    Padding needs none.
    """
    total, filled, learned = 0.0, np.ones(1), set[str]()
    for node in graph:
        signature, layer = signatures[node.name], node.layer
        if isinstance(layer, Embed) and layer.padding is not None and node.inputs[0] in rows:
            filled = np.mean(rows[node.inputs[0]] != layer.padding, axis=-1)
        if isinstance(layer, Attention):
            forward = _attention_flops(layer, signature, filled)
        else:
            forward = signature.flops * float(filled.mean())
        input_gradient = not learned.isdisjoint(node.inputs)
        total += forward * (3 if input_gradient else 2)
        if input_gradient or signature.parameters:
            learned.add(node.name)
    return total


def _attention_flops(layer: Attention, signature: Signature, filled: np.ndarray) -> float:
    """The four projections, and the two products for each query and each key that it may see.

    ``filled`` is the share of each example's positions that is not padding.
    """
    queries, keys = (filled * signature.inputs[index].shape[1] for index in (0, -1))
    positions = {"query": queries, "key": keys, "value": keys, "output": queries}
    shapes = {name: signature.parameters[f"{name}_weight"].shape for name in positions}
    projections = sum(positions[name] * math.prod(shape) for name, shape in shapes.items())
    pairs = queries * ((keys + 1) / 2 if layer.causal else keys)
    multiply_adds = np.mean(projections + 2 * pairs * shapes["query"][1])
    return 2 * signature.inputs[0].shape[0] * float(multiply_adds)

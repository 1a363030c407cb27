"""Which layers a training step runs, and which of their outputs stay in memory."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax

from singax.compiler.fusion.epilogue import activation_of
from singax.compiler.net import Net
from singax.graph import Graph, Node
from singax.graph.node import producer
from singax.kernels.operations.epilogue import needs_input
from singax.layers import BatchNorm, GroupNorm, LayerNorm, Loss, RmsNorm


def training_graph(net: Net) -> Graph:
    """The optimized graph of the train phase. For a net without a loss it ends in the predictions."""
    metrics = net.metrics("train")
    if any(isinstance(layer, Loss) for layer in metrics.values()):
        return net.optimized_graph("train")
    return net.optimized_graph("train", [*metrics, *net.predictions("train")])


def saved_outputs(net: Net) -> set[str]:
    """The layers whose outputs are in memory at the peak of the backward pass, roughly.

    Gradient checkpointing keeps the last output of each group, and recomputes one group at a time.
    """
    saved, recomputed = set[str](), [set[str]()]
    for remat, group in itertools.groupby(training_graph(net), lambda node: node.remat):
        nodes = list(group)
        outputs = {name for node in nodes for name in _outputs_of(net, node)}
        if remat:
            saved.add(nodes[-1].covers[-1])
            recomputed.append(outputs)
        else:
            saved |= outputs
    return saved | max(recomputed, key=lambda names: output_size(net, names))


def with_gradient(net: Net) -> set[str]:
    """The layers that the backward pass visits: those from the first trainable parameters on."""
    found = set[str]()
    for node in net.phases["train"]:
        own = map(node.stored_name, net.signatures["train"][node.name].parameters)
        trains = any(not net.parameters[name].frozen for name in own)
        if trains or not found.isdisjoint(map(producer, node.inputs)):
            found.add(node.name)
    return found


def output_size(net: Net, layers: set[str]) -> int:
    """The number of values that these layers give for a training batch."""
    return value_count([net.signatures["train"][name].outputs for name in layers])


def value_count(tree: Any) -> int:
    """The number of values in a tree of arrays, or of anything else with a shape."""
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(tree))


def _outputs_of(net: Net, node: Node) -> Iterator[str]:
    """The last of a node's fused layers, and those whose outputs its backward pass needs."""
    yield node.covers[-1]
    wired = net.phases["train"].by_name
    for name, reader in itertools.pairwise(node.covers):
        recomputes = isinstance(wired[node.covers[0]].layer, BatchNorm | GroupNorm)
        smooth = needs_input(activation_of(wired[reader].layer)) and not recomputes
        if smooth or isinstance(wired[reader].layer, LayerNorm | RmsNorm):
            yield name

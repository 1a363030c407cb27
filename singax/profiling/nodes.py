"""Each node of the optimized training graph as a function of its own, to time or trace alone."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from singax.compiler import Net
from singax.compiler.activations import training_graph
from singax.compiler.lower import Value
from singax.graph import Node
from singax.graph.node import edge
from singax.graph.shapes import trace_layer
from singax.layers import Context
from singax.layers.layer import Arrays, Spec


@dataclass(frozen=True)
class NodeCall:
    """One node of the training graph as a function.

    Attributes:
        function: ``function(params, state, inputs)`` returns the node's outputs.
        arguments: The shapes and types of those three arguments.
        indices: The positions of the inputs that are integer labels or tokens.
        kind: A key that is equal for nodes which do the same work, so that only one is timed.
    """

    node: Node
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    indices: frozenset[int]
    flops: int
    kind: tuple[Any, ...]


def node_calls(net: Net) -> Iterator[NodeCall]:
    """Yield a `NodeCall` for each node of the net's optimized training graph, in order."""
    specs = dict(net.fields)
    shapes = {name: parameter.shape for name, parameter in net.parameters.items()}
    shapes |= {name: state.shape for name, state in net.state.items() if not state.carry}
    traced = {}
    for node in training_graph(net):
        inputs = tuple(specs[name] for name in node.inputs)
        kind = (repr(node.layer), inputs, node.frozen)
        if kind not in traced:
            traced[kind] = trace_layer(node.layer, inputs, "train", node.frozen)
        signature = traced[kind]
        specs.update((edge(node.name, i), y) for i, y in enumerate(signature.outputs))
        own = [
            {k: Spec(shapes[k], jnp.float32) for k in map(node.stored_name, names) if k in shapes}
            for names in (signature.parameters, signature.state)
        ]
        function = functools.partial(_outputs, net, node)
        yield NodeCall(
            node, function, (*own, inputs), frozenset(signature.indices), signature.flops, kind
        )


def _outputs(net: Net, node: Node, params: Arrays, state: Arrays, inputs: Any) -> list[Any]:
    call = net.call(Context("train"), jax.random.key(0))
    outputs, _ = call.run_node(node, params, state, [Value(x) for x in inputs])
    return [value.array for value in outputs]

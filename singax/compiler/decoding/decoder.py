"""`Decoder`: a language model as pure functions that extend a cache."""

from dataclasses import replace
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array

from singax.base.errors import Problems
from singax.compiler.decoding.cached_layers import COUNTER
from singax.compiler.decoding.rewrite import with_cache
from singax.compiler.lower import Value
from singax.compiler.net import DTYPES, Net, widened
from singax.compiler.passes import optimize, remove_dead_layers
from singax.graph import Graph
from singax.graph.lora import adapters, merged_weights, without_adapters
from singax.graph.shapes import ShapeInference
from singax.layers.layer import Arrays, Context, Spec

Cache: TypeAlias = dict[str, Array]
"""What a net keeps of the tokens so far, by ``<layer>.<name>``."""


def graph_of(net: Net, layer: str) -> Graph:
    """The declared layers that compute ``layer`` in the test phase."""
    wired = net.phases["test"]
    return remove_dead_layers(replace(wired, outputs=(wired.resolve(layer),)))


class Decoder:
    """Computes a layer's output at the end of one sequence, which it is given piece by piece.

    The functions are pure. Under `Hoisted` with the cache donated, they update the cache in place,
    and merge any LoRA adapters only once.

    Args:
        layer: A layer of ``net`` in whose `graph_of` there is no `first_uncacheable`.
        capacity: The most tokens that the cache will be given, if there is a `context_limit`.
    """

    def __init__(self, net: Net, layer: str, capacity: int) -> None:
        declared = graph_of(net, layer)
        (self._field,), self._net, self._adapters = declared.fields, net, adapters(net.graph)
        self._kernels = net.kernels.for_decoding()
        graph = with_cache(without_adapters(declared), net.signatures["test"], capacity)
        infer, problems = ShapeInference({self._field: Spec((1, 1), jnp.int32)}), Problems()
        signatures = infer(graph, "test", problems)
        problems.check()
        self._specs = {
            node.state_name(name, state): Spec(
                state.shape, jnp.int32 if name == COUNTER else DTYPES[net.precision]
            )
            for node in graph
            for name, state in signatures[node.name].state.items()
            if state.carry
        }
        self._graph = graph if net.kernels.mode == "reference" else optimize(graph, "test")

    def empty_cache(self) -> Cache:
        """The cache before the first token."""
        return {name: jnp.zeros(spec.shape, spec.dtype) for name, spec in self._specs.items()}

    def prefill(
        self, params: Arrays, state: Arrays, cache: Cache, tokens: Array, count: Array
    ) -> tuple[Cache, Array]:
        """Add the first ``count`` of ``tokens``; return the cache and the output at the last of them.

        The rest are filler, which the native products skip, so one shape serves for any count.
        """
        real = jnp.arange(len(tokens))[None] < count
        return self._extend(params, state, cache, Value(tokens[None], real))

    def decode(
        self, params: Arrays, state: Arrays, cache: Cache, token: Array
    ) -> tuple[Cache, Array]:
        """Add one token; return the cache and the output at that token."""
        return self._extend(params, state, cache, Value(token.reshape(1, 1)))

    def _extend(
        self, params: Arrays, state: Arrays, cache: Cache, tokens: Value
    ) -> tuple[Cache, Array]:
        context = Context(kernels=self._kernels.skipping(tokens.mask))
        call = replace(self._net.call(context), context=context)
        params, given = merged_weights(params, self._adapters), {self._field: tokens}
        values, state = call.run_edges(self._graph, params, {**state, **cache}, given)
        output = widened(values[self._graph.outputs[0]].array[0, 0])
        return {name: state[name] for name in cache}, output

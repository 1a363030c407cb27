"""Fusing a token embedding into the LSTM or GRU that reads it."""

from dataclasses import replace

import jax.numpy as jnp
from jax import Array
from pydantic import InstanceOf

from singax.compiler.fusion.rewrite import merge, rewrite_pairs, tied_to
from singax.graph import Graph, Node
from singax.layers import Embed, Gru, Lstm
from singax.layers.layer import (
    Arrays,
    Context,
    Indices,
    Inputs,
    Layer,
    Param,
    Result,
    Spec,
    State,
)

_EMBED = "embed_"


class EmbeddedRecurrent(Layer):
    """A recurrent layer on token ids, whose kernel may project the table instead of every token."""

    embed: InstanceOf[Embed]
    recurrent: InstanceOf[Lstm] | InstanceOf[Gru]

    def _vectors(self, tokens: Spec) -> Spec:
        return Spec((*tokens.shape, self.embed.units), jnp.float32)

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        embed = {_EMBED + name: param for name, param in self.embed.parameters(*inputs).items()}
        return embed | self.recurrent.parameters(self._vectors(inputs[0]))

    def state(self, *inputs: Spec) -> dict[str, State]:
        return self.recurrent.state(self._vectors(inputs[0]))

    def indices(self, *inputs: Spec) -> dict[int, Indices]:
        return self.embed.indices(*inputs)

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        table = params[_EMBED + "weight"]
        if self.embed.bias:
            table += params[_EMBED + "bias"]
        context = replace(context, masks=(self.mask(inputs[0], inputs, context),))
        return self.recurrent.run(params, state, (inputs[0].astype(jnp.int32),), context, table)

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return self.embed.mask(output, inputs, context)


def fuse_embedding(graph: Graph) -> Graph:
    """Fuse an embedding into the LSTM or GRU that has it as its only input."""

    def fuse(first: Node, second: Node) -> list[Node] | None:
        embed, recurrent = first.layer, second.layer
        if type(embed) is not Embed or not (type(recurrent) is Lstm or type(recurrent) is Gru):
            return None
        if len(second.inputs) > 1 or first.partition == "model":
            return None
        layer = EmbeddedRecurrent(embed=embed, recurrent=recurrent)
        names = tied_to(second, recurrent.parameters(Spec((1, 1, embed.units), jnp.float32)))
        names |= {_EMBED + k: v for k, v in tied_to(first, ["weight", "bias"]).items()}
        return [merge(first, second, layer, names)]

    return rewrite_pairs(graph, fuse)

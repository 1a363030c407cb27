"""Folding into a layer: a batch norm with fixed statistics, a scale, or its weight's transpose."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jax import Array
from pydantic import InstanceOf

from singax.compiler.fusion.rewrite import STATISTICS, merge, rewrite_pairs, tied_to
from singax.graph import Graph, Node, ParamOptions
from singax.layers import (
    BatchNorm,
    Conv,
    ConvTranspose,
    Dense,
    Scale,
)
from singax.layers.layer import Arrays, Context, Inputs, KernelLayer, Param, Spec, State

NORM = "norm_"


class Folded(KernelLayer):
    """A conv or dense layer with the following batch norm or scale folded into its weights."""

    linear: InstanceOf[Conv] | InstanceOf[ConvTranspose] | InstanceOf[Dense]
    norm: InstanceOf[BatchNorm] | InstanceOf[Scale]

    def _channels(self, x: Spec) -> Spec:
        return Spec((1, self.linear.parameters(x)["weight"].shape[-1]), x.dtype)

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        norm = self.norm.parameters(self._channels(inputs[0]))
        return self.linear.parameters(*inputs) | {NORM + k: v for k, v in norm.items()}

    def state(self, *inputs: Spec) -> dict[str, State]:
        return self.norm.state(self._channels(inputs[0]))

    def bind(
        self, params: Arrays, state: Arrays, x: Array, context: Context
    ) -> Callable[..., Array]:
        """The linear layer's kernel with the folded weight and bias, ready to call."""
        norm = {name: params[NORM + name] for name in ("scale", "bias") if NORM + name in params}
        if isinstance(self.norm, BatchNorm):
            gain, offset = self.norm.affine(norm, state)
        else:
            gain, offset = norm["scale"], norm.get("bias", jnp.zeros_like(norm["scale"]))
        folded = {"weight": params["weight"] * gain, "bias": params.get("bias", 0) * gain + offset}
        folded = {name: array.astype(x.dtype) for name, array in folded.items()}
        return self.linear.bind(folded, {}, x, context)

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return self.linear.mask(output, inputs, context)


class TransposedDense(Dense):
    """A dense layer whose ``weight`` is ``[units, in]``, as a tied embedding's is."""

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        own = super().parameters(*inputs)
        return own | {"weight": replace(own["weight"], shape=own["weight"].shape[::-1])}

    def bind(
        self, params: Arrays, state: Arrays, x: Array, context: Context
    ) -> Callable[..., Array]:
        return partial(super().bind(params, state, x, context), transposed=True)


def fold_transpose(graph: Graph) -> Graph:
    """Let each dense layer with a tied, transposed weight read it as it is stored, with no copy."""

    def fold(node: Node) -> Node:
        # Tensor parallelism splits a parameter's last axis, which must stay the layer's units.
        tied = node.options("weight").transpose and node.partition != "model"
        if type(node.layer) is not Dense or not tied:
            return node
        layer = TransposedDense(units=node.layer.units, bias=node.layer.bias)
        weight = ParamOptions(share=node.stored_name("weight"))
        return replace(node, layer=layer, params={**node.params, "weight": weight})

    return replace(graph, nodes=tuple(map(fold, graph)))


def absorb_scale(graph: Graph) -> Graph:
    """Merge a parameter-free batch norm and the scale layer after it, as Caffe nets have them."""

    def absorb(first: Node, second: Node) -> list[Node] | None:
        norm, scale = first.layer, second.layer
        if type(norm) is not BatchNorm or type(scale) is not Scale or norm.scale or norm.bias:
            return None
        if scale.axis != -1 or len(second.inputs) > 1:
            return None
        whole = norm.model_copy(update={"scale": True, "bias": scale.bias})
        names = tied_to(first, STATISTICS) | tied_to(second, ["scale", "bias"])
        return [merge(first, second, whole, names)]

    return rewrite_pairs(graph, absorb)


def fold_batch_norm(graph: Graph, *, only_frozen: bool = False) -> Graph:
    """Fold each batch norm that has fixed statistics into the conv or dense layer before it."""

    def fold(first: Node, second: Node) -> list[Node] | None:
        norm = second.layer
        if type(norm) is not BatchNorm:
            return None
        if (only_frozen or norm.batch_statistics) and not second.frozen:
            return None
        return _folded(first, second, norm)

    return rewrite_pairs(graph, fold)


def fold_scale(graph: Graph) -> Graph:
    """Fold each learned scale by channel (layer scale) into the conv or dense layer before it."""

    def fold(first: Node, second: Node) -> list[Node] | None:
        scale = second.layer
        if type(scale) is not Scale or scale.axis != -1 or len(second.inputs) > 1:
            return None
        return _folded(first, second, scale)

    return rewrite_pairs(graph, fold)


def _folded(first: Node, second: Node, norm: BatchNorm | Scale) -> list[Node] | None:
    linear = first.layer
    if not (type(linear) is Conv or type(linear) is ConvTranspose or type(linear) is Dense):
        return None
    names = tied_to(first, ["weight", "bias"]) | tied_to(second, STATISTICS)
    names |= {NORM + k: v for k, v in tied_to(second, ["scale", "bias"]).items()}
    return [merge(first, second, Folded(linear=linear, norm=norm), names)]

"""Fusing a residual sum, an activation and a gate into the kernel of the layer before them."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from jax import Array
from pydantic import InstanceOf

from singax.compiler.fusion.attention import JoinedAttention
from singax.compiler.fusion.folding import Folded, TransposedDense
from singax.compiler.fusion.rewrite import merge, rewrite_pairs, tied_to_all
from singax.graph import Graph, Node
from singax.kernels.operations import epilogue
from singax.kernels.operations.epilogue import Activation
from singax.layers import (
    Add,
    BatchNorm,
    Clamp,
    Conv,
    ConvTranspose,
    Dense,
    Eltwise,
    Gelu,
    GroupNorm,
    Relu,
    Sigmoid,
    Silu,
    Tanh,
    masks,
)
from singax.layers.layer import Arrays, Context, Inputs, Layer, Param, Result, Spec, State
from singax.layers.lora import AdaptedAttention, AdaptedDense


class Fused(Layer):
    """A layer fused with a residual sum, an activation or both: ``activation(first(x) + residual)``.

    The residual is an optional second input.
    """

    arity: ClassVar = (1, 2)
    first: InstanceOf[Layer]
    activation: Activation | None = None

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return self.first.parameters(inputs[0])

    def state(self, *inputs: Spec) -> dict[str, State]:
        return self.first.state(inputs[0])

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        residual = inputs[1] if len(inputs) > 1 else None
        form = _FORMS[type(self.first)]
        return form(
            self.first,
            params,
            state,
            inputs[0],
            context,
            residual=residual,
            activation=self.activation,
        )

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return masks.intersection(
            [self.first.mask(output, inputs[:1], context), *context.masks[1:]]
        )


class Gated(Layer):
    """A gated unit, such as SwiGLU: ``activation(dense(x)) * gate``. The gate is the second input."""

    arity: ClassVar = (2, 2)
    dense: InstanceOf[Dense]
    activation: Activation

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return self.dense.parameters(inputs[0])

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        x, gate = inputs
        return _linear(self.dense, params, state, x, context, activation=self.activation, gate=gate)

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return masks.intersection([self.dense.mask(output, inputs[:1], context), context.masks[1]])


def _linear(
    layer: Conv | ConvTranspose | Dense | Folded,
    params: Arrays,
    state: Arrays,
    x: Array,
    context: Context,
    **after: Any,
) -> Result:
    return (layer.bind(params, state, x, context)(**after),), state


def _norm(
    layer: BatchNorm | GroupNorm,
    params: Arrays,
    state: Arrays,
    x: Array,
    context: Context,
    **after: Any,
) -> Result:
    if not layer.has_kernel(x, context):
        (y,), state = layer(params, state, (x,), context)
        return (epilogue.reference(y, None, **after),), state
    if isinstance(layer, GroupNorm):
        return (layer.bind(params, state, x, context)(**after),), state
    y, mean, var = layer.bind(params, state, x, context)(**after)
    return (y,), layer.updated_statistics(state, mean, var, x.size // x.shape[-1])


# How to run each layer whose kernel takes a residual and an activation.
_FORMS: dict[type[Layer], Callable[..., Result]] = {
    Conv: _linear,
    ConvTranspose: _linear,
    Dense: _linear,
    TransposedDense: _linear,
    Folded: _linear,
    JoinedAttention: _linear,
    AdaptedDense: _linear,
    AdaptedAttention: _linear,
    BatchNorm: _norm,
    GroupNorm: _norm,
}


def activation_of(layer: Layer) -> Activation | None:
    """The kernels' name for what this layer computes, if it is an activation that they have."""
    if type(layer) is Gelu:
        return "gelu_tanh" if layer.approximate else "gelu"
    if type(layer) is Clamp:
        return "relu6" if (layer.min, layer.max) == (0, 6) else None
    plain: dict[type[Layer], Activation] = {
        Relu: "relu",
        Silu: "silu",
        Sigmoid: "sigmoid",
        Tanh: "tanh",
    }
    return plain.get(type(layer))


def _takes_epilogue(layer: Layer, first: Node, second: Node) -> bool:
    # The fused node has the second's `remat`, and attention would then keep all its inner arrays.
    if type(layer) in (JoinedAttention, AdaptedAttention) and first.remat != second.remat:
        return False
    if type(first.layer) is AdaptedAttention and len(first.inputs) > 1:
        return False  # its second input would be taken for the residual
    return type(layer) in _FORMS


def fuse_residual(graph: Graph) -> Graph:
    """Fuse a two-input ``add`` into the conv, dense, batch norm or group norm that makes one input."""

    def fuse(first: Node, second: Node) -> list[Node] | None:
        if (
            type(second.layer) is not Add
            or len(second.inputs) != 2
            or not _takes_epilogue(first.layer, first, second)
        ):
            return None
        residual = tuple(name for name in second.inputs if name != first.name)
        fused = merge(first, second, Fused(first=first.layer), tied_to_all(first))
        return [replace(fused, inputs=first.inputs + residual)]

    return rewrite_pairs(graph, fuse)


def fuse_activation(graph: Graph) -> Graph:
    """Fuse an activation into the conv, dense, batch norm or group norm before it."""

    def fuse(first: Node, second: Node) -> list[Node] | None:
        inner, activation = first.layer, activation_of(second.layer)
        if type(inner) is Fused and inner.activation is None:
            inner = inner.first
        if activation is None or not _takes_epilogue(inner, first, second):
            return None
        return [merge(first, second, Fused(first=inner, activation=activation), tied_to_all(first))]

    return rewrite_pairs(graph, fuse)


def fuse_gate(graph: Graph) -> Graph:
    """Fuse an elementwise product into the dense layer and activation that make one of its factors."""

    def fuse(first: Node, second: Node) -> list[Node] | None:
        fused, product = first.layer, second.layer
        if type(product) is not Eltwise or product.operation != "product":
            return None
        if type(fused) is not Fused or fused.activation is None:
            return None
        if not (type(fused.first) is Dense or type(fused.first) is AdaptedDense):
            return None
        if len(first.inputs) != 1 or len(second.inputs) != 2:
            return None
        gate = tuple(name for name in second.inputs if name != first.name)
        gated = Gated(dense=fused.first, activation=fused.activation)
        return [
            replace(merge(first, second, gated, tied_to_all(first)), inputs=first.inputs + gate)
        ]

    return rewrite_pairs(graph, fuse)

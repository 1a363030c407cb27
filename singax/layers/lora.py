"""Low-rank adaptation (LoRA): its settings, and dense and attention layers with adapters.

A job does not name these layers. It gives an entry the key ``lora``, and the compiler puts them in.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array
from pydantic import Field, InstanceOf

from singax.base.errors import InputError
from singax.base.options import ONE_OR_LIST, Count, Fraction, Name, Options, Positive
from singax.layers.attention import Attention
from singax.layers.dense import Dense
from singax.layers.initializers import Constant, Uniform
from singax.layers.layer import Arrays, Context, Inputs, Layer, Param, Result, Spec

PROJECTIONS = "query", "key", "value", "output"


class Lora(Options):
    """Low-rank adaptation: a frozen ``weight`` acts as ``weight + lora_a @ lora_b * alpha / rank``."""

    rank: Count = 8
    """The inner size of each adapter: ``lora_a`` is ``[in, rank]`` and ``lora_b`` ``[rank, out]``."""
    alpha: Positive | None = None
    """The adapters' output is multiplied by ``alpha / rank``. By default it equals ``rank``."""
    dropout: Fraction = 0.0
    """The dropout rate on the adapters' input. The frozen weight gets all of the input."""
    targets: Annotated[tuple[Name, ...], Field(min_length=1), ONE_OR_LIST] | None = None
    """What to adapt: names of layers or inner blocks, which may have ``*``, and attention's
    ``query``, ``key``, ``value`` and ``output``. By default every dense and attention layer, except
    one with a tied weight and a language model's head.
    """

    @property
    def scale(self) -> float:
        return (self.alpha or self.rank) / self.rank

    def prefixes(self, layer: Layer) -> list[str]:
        """For each adapted weight of a layer, what precedes ``weight`` in its name."""
        if type(layer) is Dense:
            return [""]
        return [f"{name}_" for name in PROJECTIONS if name in (self.targets or PROJECTIONS)]


def is_adapter(name: str) -> bool:
    """Whether a parameter's name is that of one of an adapter's two matrices."""
    return name.endswith(("lora_a", "lora_b"))


def parameter_names(layer: Layer) -> list[str]:
    """The names of all parameters that a dense or attention layer with adapters can have."""
    kinds = "weight", "bias", "lora_a", "lora_b"
    return [prefix + kind for prefix in Lora().prefixes(layer) for kind in kinds]


class AdaptedDense(Dense):
    """A dense layer with an adapter, whose output enters the frozen product as its residual."""

    lora: InstanceOf[Lora]

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return _with_adapters(super().parameters(*inputs), [""], self.lora)

    def bind(self, params: Arrays, state: Arrays, x: Array, context: Context) -> Callable[..., Any]:
        x = context.filled(x) if x.ndim == 2 else x
        return _products(self.lora, params, [""], x, context, 0)[0]


class AdaptedAttention(Layer):
    """Attention with adapters on some of its projections. The output's takes an epilogue."""

    arity: ClassVar = (1, 2)
    attention: InstanceOf[Attention]
    lora: InstanceOf[Lora]

    def check(self, *inputs: Spec) -> None:
        self.attention.check(*inputs)

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        own = self.attention.parameters(*inputs)
        return _with_adapters(own, self.lora.prefixes(self.attention), self.lora)

    def bind(
        self, params: Arrays, state: Arrays, x: Array, context: Context, source: Array | None = None
    ) -> Callable[..., Any]:
        """The output projection, ready to call. ``source`` is the second input, if there is one."""
        products = partial(_products, self.lora, params, context=context)
        if source is None:
            before, mask = products(["query_", "key_", "value_"], x, stream=0), context.masks[0]
        else:
            before = products(["query_"], x, stream=0)
            before, mask = before + products(["key_", "value_"], source, stream=0), context.masks[1]
        attended = self.attention.attend(x, tuple(product() for product in before), mask, context)
        return products(["output_"], attended, stream=1)[0]

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return (self.bind(params, state, inputs[0], context, *inputs[1:])(),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return self.attention.mask(output, inputs, context)


def adapted(layer: Layer, lora: Lora) -> Layer:
    """The layer that computes a dense or attention layer with its adapters."""
    if type(layer) is Dense:
        return AdaptedDense(units=layer.units, bias=layer.bias, lora=lora)
    if type(layer) is Attention:
        return AdaptedAttention(attention=layer, lora=lora)
    raise InputError("lora adapts only dense and attention layers")


def _with_adapters(own: dict[str, Param], prefixes: Sequence[str], lora: Lora) -> dict[str, Param]:
    """A layer's parameters and its adapters. They start as in peft, where ``lora_b`` is zero."""
    adapters = {}
    for prefix in prefixes:
        rows, columns = own[f"{prefix}weight"].shape
        limit = 1 / math.sqrt(rows)
        adapters[f"{prefix}lora_a"] = Param((rows, lora.rank), Uniform(low=-limit, high=limit))
        adapters[f"{prefix}lora_b"] = Param((lora.rank, columns), Constant())
    return own | adapters


def _products(
    lora: Lora, params: Arrays, prefixes: Sequence[str], x: Array, context: Context, stream: int
) -> list[Callable[..., Array]]:
    """For each weight that reads ``x``, `Kernels.dense` with its adapter, ready for an epilogue.

    Their ``lora_a`` are joined, so that ``x`` is read once. ``stream`` numbers its dropout mask.
    """
    dense, low = context.kernels.dense, {}
    if with_adapter := [prefix for prefix in prefixes if f"{prefix}lora_a" in params]:
        down = jnp.concatenate([params[f"{prefix}lora_a"] for prefix in with_adapter], -1)
        joined = dense(_dropped(x, lora.dropout, context, stream), down, None) * lora.scale
        low = dict(zip(with_adapter, jnp.split(joined, len(with_adapter), -1), strict=True))

    def product(prefix: str, residual: Array | None = None, **after: Any) -> Array:
        if prefix in low:
            residual = dense(low[prefix], params[f"{prefix}lora_b"], None, residual=residual)
        weight, bias = params[f"{prefix}weight"], params.get(f"{prefix}bias")
        return dense(x, weight, bias, residual=residual, **after)

    return [partial(product, prefix) for prefix in prefixes]


def _dropped(x: Array, rate: float, context: Context, stream: int) -> Array:
    if not (context.training and rate):
        return x
    keys = context.random(lambda key: jax.random.fold_in(key, stream), len(x))
    kept = context.kernels.bernoulli(keys, 1 - rate, x.size // len(x)).reshape(x.shape)
    return jnp.where(kept, x / (1 - rate), 0)

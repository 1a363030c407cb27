"""Multi-head self-attention and cross-attention."""

import functools
import math
from typing import Annotated, Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field, model_validator

from singax.base.errors import InputError
from singax.base.options import Count, Fraction, Options, Positive
from singax.layers.initializers import Constant, Xavier
from singax.layers.layer import Arrays, Context, Inputs, Layer, Param, Result, Spec, register_layer
from singax.layers.shapes import check_sequence


class RotaryScaling(Options):
    """Slows the rotary frequencies, to stretch a model over longer sequences than it first saw."""

    factor: Positive
    """The frequencies are divided by this."""
    original_length: Count | None = None
    """The length that the model first saw. With it only the low frequencies are slowed, as in
    Llama 3. Without it all are, which is linear scaling.
    """
    turns: tuple[Positive, Positive] = (1, 4)
    """A frequency that makes fewer turns in ``original_length`` than the first number is slowed in
    full, and one that makes more than the second not at all. Transformers calls them
    ``low_freq_factor`` and ``high_freq_factor``.
    """

    @model_validator(mode="after")
    def _check_turns(self) -> Self:
        if self.turns[0] >= self.turns[1]:
            raise ValueError("the first number of turns should be less than the second")
        if self.original_length is None and self.turns != (1, 4):
            raise ValueError("turns needs original_length")
        return self

    def apply(self, frequencies: np.ndarray) -> np.ndarray:
        """Scale frequencies that are given in radians per position."""
        if self.original_length is None:
            return frequencies / self.factor
        turns = frequencies * self.original_length / (2 * math.pi)
        return frequencies * np.interp(turns, self.turns, (1 / self.factor, 1))


@register_layer("attention")
class Attention(Layer):
    """Multi-head attention: ``[batch, time, features]`` to ``[batch, time, units]``.

    Each head computes ``softmax(query @ key.T / sqrt(head_units)) @ value``. The heads are
    concatenated and projected to ``units``.

    With one input this is self-attention. With two it is cross-attention: the first input supplies
    the queries, and the second, of any length and width, the keys and values. Masked keys get no
    attention, and a query that sees no key attends to zeros. The four projection weights start
    uniform with variance ``1 / fan_in``, and their biases at 0.
    """

    heads: Count = 1
    """The number of attention heads."""
    causal: bool = False
    """Apply a causal mask, so that a position attends only to itself and to earlier positions."""
    units: Count | None = None
    """The number of output features. By default the same as the first input's."""
    head_units: Count | None = None
    """The size of one head's queries, keys and values. By default ``units / heads``."""
    bias: bool = True
    """Whether the query, key, value and output projections each add a learned bias."""
    output_bias: bool | None = None
    """Whether the output projection adds a bias, if that differs from ``bias``, as in Qwen2."""
    kv_heads: Count | None = None
    """The number of key and value heads, each of which serves a group of adjacent query heads
    (grouped-query attention). By default ``heads``.
    """
    rotary: Annotated[bool | Annotated[float, Field(gt=1)], Field(union_mode="left_to_right")] = (
        False
    )
    """Rotary position embedding (RoPE): the base of its frequencies, or ``true`` for 10000. Features
    ``i`` and ``i + head_units / 2`` of each query and key turn by the angle
    ``position / base ** (2i / head_units)``, as in Transformers' Llama. Masked positions are skipped
    in the numbering.
    """
    rotary_scaling: RotaryScaling | None = None
    """Slows the rotary frequencies. ``{factor: 4}`` divides them all by 4. Llama 3.1 has
    ``{factor: 8, original_length: 8192, turns: [1, 4]}``, which slows those that make less than 1
    turn in 8192 positions, keeps those that make more than 4, and blends the rest.
    """
    dropout: Fraction = 0.0
    """The probability that an attention weight is dropped in training, after the softmax."""

    arity: ClassVar = (1, 2)

    def check(self, *inputs: Spec) -> None:
        for x in inputs:
            check_sequence(x)
        units = self.units or inputs[0].shape[-1]
        if self.head_units is None and units % self.heads:
            raise InputError(
                f"its {self.heads} heads do not divide its {units} units",
                hint="change heads, or set head_units",
            )
        if self.causal and inputs[0].shape[1] != inputs[-1].shape[1]:
            raise InputError(
                "it is causal, and its inputs differ in length",
                hint="attention to another sequence, such as an encoder's, is not causal",
            )
        if self.kv_heads and self.heads % self.kv_heads:
            raise InputError(
                f"its {self.kv_heads} kv_heads do not divide its {self.heads} heads",
                hint="each key and value head serves the same number of query heads",
            )
        if self.rotary:
            self._check_rotary(*inputs)
        elif self.rotary_scaling:
            raise InputError("it has rotary_scaling without rotary", hint="set rotary: true")

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        own, other = inputs[0].shape[-1], inputs[-1].shape[-1]
        size = self._head_size(inputs[0])
        inner, shared = self.heads * size, (self.kv_heads or self.heads) * size
        shapes = {
            "query": (own, inner),
            "key": (other, shared),
            "value": (other, shared),
            "output": (inner, self.units or own),
        }
        weights = {f"{name}_weight": Param(shape, Xavier()) for name, shape in shapes.items()}
        biased = dict.fromkeys(shapes, self.bias)
        if self.output_bias is not None:
            biased["output"] = self.output_bias
        return weights | {
            f"{name}_bias": Param(shape[1:], Constant())
            for name, shape in shapes.items()
            if biased[name]
        }

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        def project(name: str, x: Array) -> Array:
            return context.kernels.dense(x, params[f"{name}_weight"], params.get(f"{name}_bias"))

        x, source = inputs[0], inputs[-1]
        projected = project("query", x), project("key", source), project("value", source)
        return (project("output", self.attend(x, projected, context.masks[-1], context)),), state

    def attend(self, x: Array, projected: Inputs, mask: Array | None, context: Context) -> Array:
        """All heads' outputs for the queries of ``x``, between the projections."""
        batch, length, _ = x.shape
        seeds = None
        if context.training and self.dropout:
            # A flat random array compiles several times as fast as one with more axes.
            draw = functools.partial(jax.random.bits, shape=(length * self.heads,), dtype=np.uint32)
            seeds = context.random(draw, batch).reshape(batch, length, self.heads)
        return context.kernels.attention(
            *projected,
            heads=self.heads,
            kv_heads=self.kv_heads,
            causal=self.causal,
            mask=mask,
            rotation=self.rotation(length, self._head_size(x)),
            dropout=0.0 if seeds is None else self.dropout,
            seeds=seeds,
        )

    def rotation(self, length: int, size: int) -> np.ndarray | Array | None:
        """The kernels' table of rotary angles for heads of this size, or None without ``rotary``."""
        base = 10000.0 if self.rotary is True else self.rotary
        if not self.rotary:
            return None
        if jax.export.is_symbolic_dim(length):  # an export leaves it open
            return _turns(jnp, length, size, base, self.rotary_scaling)
        return _rotation(length, size, base, self.rotary_scaling)

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return context.masks[0]

    def _head_size(self, x: Spec | Array) -> int:
        return self.head_units or (self.units or x.shape[-1]) // self.heads

    def _check_rotary(self, *inputs: Spec) -> None:
        if len(inputs) > 1:
            raise InputError(
                "it has rotary positions and two inputs",
                hint="positions in different sequences cannot be compared; remove rotary",
            )
        if (size := self._head_size(inputs[0])) % 2:
            raise InputError(
                f"rotary positions turn pairs of features, and its heads have {size}",
                hint="change heads, or set head_units to an even number",
            )


@functools.lru_cache(maxsize=8)  # Layers that share the array share one constant in the program.
def _rotation(length: int, size: int, base: float, scaling: RotaryScaling | None) -> np.ndarray:
    return _turns(np, length, size, base, scaling)


def _turns(xp: Any, length: Any, size: int, base: float, scaling: RotaryScaling | None) -> Any:
    """``[length, size]``: the cosines of each position's angles, and then their sines."""
    frequencies = base ** (-np.arange(0, size, 2) / size)
    if scaling is not None:
        frequencies = scaling.apply(frequencies)
    angles = xp.outer(xp.arange(length), frequencies)
    return xp.concatenate([xp.cos(angles), xp.sin(angles)], 1).astype(np.float32)

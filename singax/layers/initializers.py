"""How parameters start. A weight is ``[..., in, out]``; the leading axes count towards both fans."""

import math
from collections.abc import Callable
from typing import Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import model_validator

from singax.base.errors import InputError
from singax.base.options import NonNegative, Positive
from singax.base.registry import Component, Registry

Shape = tuple[int, ...]


class Initializer(Component):
    """Draws the first value of a parameter, in float32."""

    def __call__(self, key: Array, shape: Shape) -> Array:
        raise NotImplementedError


INITIALIZERS = Registry("initializer", Initializer)
register_initializer = INITIALIZERS.register


def _drawn(sampler: Callable[..., Array], key: Array, shape: Shape, *options: Any) -> Array:
    """The same numbers as ``sampler(key, shape)``, which XLA takes four times as long to compile."""
    return sampler(key, (math.prod(shape),), *options).reshape(shape)


@register_initializer("constant")
class Constant(Initializer):
    """Every element is ``value``."""

    value: float = 0.0
    """The value."""

    def __call__(self, key: Array, shape: Shape) -> Array:
        return jnp.full(shape, self.value, jnp.float32)


@register_initializer("uniform")
class Uniform(Initializer):
    """Uniform between ``low`` and ``high``."""

    low: float = -1.0
    """The lower end."""
    high: float = 1.0
    """The upper end."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low > self.high:
            raise ValueError("low is above high")
        return self

    def __call__(self, key: Array, shape: Shape) -> Array:
        return _drawn(jax.random.uniform, key, shape, jnp.float32, self.low, self.high)


@register_initializer("gaussian")
class Gaussian(Initializer):
    """Normal, not truncated."""

    mean: float = 0.0
    """The mean."""
    std: NonNegative = 1.0
    """The standard deviation."""
    sparse: Positive | None = None
    """Keep each weight with probability ``sparse / out`` and zero the rest, as Caffe does."""

    def __call__(self, key: Array, shape: Shape) -> Array:
        value_key, keep_key = jax.random.split(key)
        values = self.mean + self.std * _drawn(jax.random.normal, value_key, shape, jnp.float32)
        if self.sparse is None:
            return values
        return values * jax.random.bernoulli(keep_key, self.sparse / shape[-1], shape)


class _FanScaled(Initializer):
    fan: Literal["in", "out", "average"] = "in"
    """Which fan ``n`` is."""

    def n(self, shape: Shape) -> float:
        fan_in = math.prod(shape[:-1])
        fan_out = math.prod(shape[:-2]) * shape[-1]
        return {"in": fan_in, "out": fan_out, "average": (fan_in + fan_out) / 2}[self.fan]


@register_initializer("xavier")
class Xavier(_FanScaled):
    """Uniform with variance ``1 / n``. Glorot's own rule is ``fan: average``."""

    def __call__(self, key: Array, shape: Shape) -> Array:
        limit = math.sqrt(3 / self.n(shape))
        return _drawn(jax.random.uniform, key, shape, jnp.float32, -limit, limit)


@register_initializer("msra")
class Msra(_FanScaled):
    """Normal with variance ``2 / n`` (He et al.), for layers that a relu follows."""

    def __call__(self, key: Array, shape: Shape) -> Array:
        return math.sqrt(2 / self.n(shape)) * _drawn(jax.random.normal, key, shape, jnp.float32)


@register_initializer("positive_unit_ball")
class PositiveUnitBall(Initializer):
    """Positive weights that sum to 1 for each output."""

    def __call__(self, key: Array, shape: Shape) -> Array:
        _check_axes(self, shape, 2, "a weight matrix or filter")
        values = 1 - _drawn(jax.random.uniform, key, shape, jnp.float32)
        return values / values.sum(tuple(range(len(shape) - 1)), keepdims=True)


@register_initializer("bilinear")
class Bilinear(Initializer):
    """The interpolation filter in every channel pair.

    A ``conv_transpose`` with a group for each channel, stride ``f``, kernel ``2 * f - f % 2`` and
    padding ``f // 2`` then upsamples by ``f``.
    """

    centre: float | None = None
    """The tap at which it peaks. By default the middle; for some sizes, Caffe's is not."""

    def __call__(self, key: Array, shape: Shape) -> Array:
        _check_axes(self, shape, 3, "the weight of a convolution")
        window = np.ones(())
        for size in shape[:-2]:
            centre = (size - 1) / 2 if self.centre is None else self.centre
            tent = 1 - abs(np.arange(size) - centre) / math.ceil(size / 2)
            window = np.multiply.outer(window, tent)
        return jnp.broadcast_to(jnp.asarray(window[..., None, None], jnp.float32), shape)


@register_initializer("orthogonal")
class Orthogonal(Initializer):
    """Orthonormal columns (rows, if they are fewer) of the weight seen as ``[fan in, out]``."""

    gain: float = 1.0
    """Multiplies the whole weight."""

    def __call__(self, key: Array, shape: Shape) -> Array:
        _check_axes(self, shape, 2, "a weight matrix or filter")
        return jax.nn.initializers.orthogonal(self.gain)(key, shape, jnp.float32)


def _check_axes(initializer: Initializer, shape: Shape, fewest: int, purpose: str) -> None:
    if len(shape) < fewest:
        raise InputError(
            f"the {initializer.type_name} initializer is for {purpose}, not for {list(shape)}",
            hint="constant, uniform and gaussian suit any shape",
        )

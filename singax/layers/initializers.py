"""Weight initializers.

A weight is laid out ``[..., in, out]``. Its leading axes, such as a filter's height and width,
count towards both fan-in and fan-out.
"""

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
    """Base class for weight initializers, which draw a parameter's initial value."""

    def __call__(self, key: Array, shape: Shape) -> Array:
        """Draw a float32 array of the given shape from the random ``key``."""
        raise NotImplementedError


INITIALIZERS = Registry("initializer", Initializer)
register_initializer = INITIALIZERS.register


def _sample(sampler: Callable[..., Array], key: Array, shape: Shape, *options: Any) -> Array:
    """Draw ``sampler(key, shape)`` as a flat array, which XLA compiles four times as fast."""
    return sampler(key, (math.prod(shape),), *options).reshape(shape)


@register_initializer("constant")
class Constant(Initializer):
    """Constant initialization: sets every element to ``value``."""

    value: float = 0.0
    """The initial value of every element."""

    def __call__(self, key: Array, shape: Shape) -> Array:
        return jnp.full(shape, self.value, jnp.float32)


@register_initializer("uniform")
class Uniform(Initializer):
    """Draws initial values uniformly between ``low`` and ``high``."""

    low: float = -1.0
    """The lower bound of the uniform distribution."""
    high: float = 1.0
    """The upper bound of the uniform distribution."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.low > self.high:
            raise ValueError("low is above high")
        return self

    def __call__(self, key: Array, shape: Shape) -> Array:
        return _sample(jax.random.uniform, key, shape, jnp.float32, self.low, self.high)


@register_initializer("gaussian")
class Gaussian(Initializer):
    """Draws initial values from a normal distribution, without truncation."""

    mean: float = 0.0
    """The mean of the normal distribution."""
    std: NonNegative = 1.0
    """The standard deviation of the normal distribution."""
    sparse: Positive | None = None
    """Caffe's sparse initialization: keep each weight with probability ``sparse / out``, where
    ``out`` is the size of the last axis, and zero the rest.
    """

    def __call__(self, key: Array, shape: Shape) -> Array:
        value_key, keep_key = jax.random.split(key)
        values = self.mean + self.std * _sample(jax.random.normal, value_key, shape, jnp.float32)
        if self.sparse is None:
            return values
        return values * jax.random.bernoulli(keep_key, self.sparse / shape[-1], shape)


class _FanScaled(Initializer):
    """Base class for initializers whose variance is inversely proportional to a weight's fan."""

    fan: Literal["in", "out", "average"] = "in"
    """The number ``n`` that scales the variance: the fan-in, the fan-out or their average."""

    def n(self, shape: Shape) -> float:
        """The fan-in, the fan-out or their average, for a weight of this shape."""
        fan_in = math.prod(shape[:-1])
        fan_out = math.prod(shape[:-2]) * shape[-1]
        return {"in": fan_in, "out": fan_out, "average": (fan_in + fan_out) / 2}[self.fan]


@register_initializer("xavier")
class Xavier(_FanScaled):
    """Xavier initialization: uniform on ``[-sqrt(3 / n), sqrt(3 / n)]``, so of variance ``1 / n``.

    ``n`` is the fan-in by default, as in Caffe. Glorot's original rule is ``fan: average``.
    """

    def __call__(self, key: Array, shape: Shape) -> Array:
        limit = math.sqrt(3 / self.n(shape))
        return _sample(jax.random.uniform, key, shape, jnp.float32, -limit, limit)


@register_initializer("msra")
class Msra(_FanScaled):
    """He (Kaiming, MSRA) initialization, for ReLU nets: normal with variance ``2 / n``.

    ``n`` is the fan-in by default.
    """

    def __call__(self, key: Array, shape: Shape) -> Array:
        return math.sqrt(2 / self.n(shape)) * _sample(jax.random.normal, key, shape, jnp.float32)


@register_initializer("positive_unit_ball")
class PositiveUnitBall(Initializer):
    """Draws positive weights, normalised so that those into each output unit sum to 1."""

    def __call__(self, key: Array, shape: Shape) -> Array:
        _check_axes(self, shape, 2, "a weight matrix or filter")
        values = 1 - _sample(jax.random.uniform, key, shape, jnp.float32)
        return values / values.sum(tuple(range(len(shape) - 1)), keepdims=True)


@register_initializer("bilinear")
class Bilinear(Initializer):
    """Fills a convolution's weight with the bilinear interpolation filter.

    Every pair of channels gets the same filter. A ``conv_transpose`` with a group for each channel,
    stride ``f``, kernel ``2 * f - f % 2`` and padding ``f // 2`` then upsamples by ``f``.
    """

    centre: float | None = None
    """The index at which the filter peaks. By default its middle; for some kernel sizes Caffe's
    filter peaks elsewhere.
    """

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
    """Orthogonal initialization of the weight, viewed as a ``[fan_in, out]`` matrix.

    The columns are orthonormal, or the rows if there are fewer of them.
    """

    gain: float = 1.0
    """The factor by which the orthogonal matrix is multiplied."""

    def __call__(self, key: Array, shape: Shape) -> Array:
        _check_axes(self, shape, 2, "a weight matrix or filter")
        return jax.nn.initializers.orthogonal(self.gain)(key, shape, jnp.float32)


def _check_axes(initializer: Initializer, shape: Shape, fewest: int, purpose: str) -> None:
    if len(shape) < fewest:
        raise InputError(
            f"the {initializer.type_name} initializer is for {purpose}, not for {list(shape)}",
            hint="constant, uniform and gaussian suit any shape",
        )

"""Global average pooling, scaling and shifting. All sum over leading axes, which XLA does slowly.

The elementwise steps that XLA can fuse with a neighbouring sum are left to it.
"""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from singax.kernels.autodiff import differentiable
from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape
from singax.kernels.operation import BY_BATCH, REPLICATED, Operation, accumulator


def pool_operation(x: Array) -> Operation:
    """Describe a call of `Kernels.global_avg_pool`."""

    def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
        if library:
            yield Candidate("native", _native_pool(library, shape), prod(shape))

    return Operation("global_avg_pool", partial(pool_reference), (x,), candidates, (BY_BATCH,))


def pool_reference(x: Array) -> Array:
    """The reference form of pooling, in plain JAX."""
    return x.astype(accumulator(x)).mean(tuple(range(1, x.ndim - 1))).astype(x.dtype)


def scale_operation(x: Array, factor: Array, sigmoid: bool) -> Operation:
    """Describe a call of `Kernels.scale`."""

    def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
        if library and factor.ndim < x.ndim and factor.shape in (shape[-1:], (len(x), shape[-1])):
            yield Candidate("native", _native_scale(library, sigmoid), prod(shape))

    specs = BY_BATCH, BY_BATCH if factor.ndim == 2 else REPLICATED
    plain = partial(scale_reference, sigmoid=sigmoid)
    return Operation("scale", plain, (x, factor), candidates, specs)


def scale_reference(x: Array, factor: Array, *, sigmoid: bool) -> Array:
    """The reference form of scaling, in plain JAX."""
    factor = jax.nn.sigmoid(factor) if sigmoid else factor
    return x * (_over_positions(factor, x.ndim) if factor.ndim == 2 else factor)


def shift_operation(x: Array, offset: Array) -> Operation:
    """Describe a call of `Kernels.shift`."""

    def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
        if library and offset.shape == shape[1:]:
            yield Candidate("native", _native_shift(library), prod(shape))

    return Operation("shift", partial(jnp.add), (x, offset), candidates, (BY_BATCH, REPLICATED))


def _over_positions(values: Array, ndim: int) -> Array:
    return jnp.expand_dims(values, range(1, ndim - 1))


def _native_pool(library: Library, shape: Shape) -> Any:
    positions = prod(shape[1:-1])

    def forward(x: Array, saving: bool) -> Any:
        [sums] = library.call("channel_sums", [x, None], [(shape[0], shape[-1])])
        return sums / positions, ()

    def backward(_: Any, dy: Array) -> tuple[Array]:
        return (jnp.broadcast_to(_over_positions(dy / positions, len(shape)), shape),)

    return differentiable(forward, backward)


def _native_scale(library: Library, sigmoid: bool) -> Any:
    scaled = partial(scale_reference, sigmoid=sigmoid)

    def forward(x: Array, factor: Array, saving: bool) -> Any:
        if factor.ndim == 1:
            y = scaled(x, factor)
        else:
            operands = [x, jax.nn.sigmoid(factor) if sigmoid else factor]
            reuse = {0: 0} if sigmoid or not saving else None
            [y] = library.call("scale_channels", operands, [x.shape], overwrite=reuse)
        # x * sigmoid'(factor) is y * sigmoid(-factor), and the next layer keeps y anyway.
        return y, (y if sigmoid else x, factor)

    def backward(saved: Any, dy: Array) -> tuple[Array, Array]:
        values, factor = saved
        [sums] = library.call("channel_sums", [dy, values], [factor.shape])
        return scaled(dy, factor), sums * jax.nn.sigmoid(-factor) if sigmoid else sums

    return differentiable(forward, backward)


def _native_shift(library: Library) -> Any:
    def backward(_: Any, dy: Array) -> tuple[Array, Array]:
        rows = dy.reshape(len(dy), -1)
        [sums] = library.call("channel_sums", [rows, None], [rows.shape[1:]])
        return dy, sums.reshape(dy.shape[1:])

    return differentiable(lambda x, offset, saving: (x + offset, ()), backward)

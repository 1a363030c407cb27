"""The reference implementations in plain JAX, which every other kernel must match.

They run on every platform and in every floating-point type, and are what gets exported. The methods
of ``Kernels`` with the same names document their arguments.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Sizes = tuple[int, ...]
Padding = tuple[tuple[int, int], ...]
Carry = tuple[Array, Array]


def conv(
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None,
    *,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
    relu: bool,
) -> Array:
    last = x.ndim - 1
    channels_last = (0, last, *range(1, last))
    y = lax.conv_general_dilated(
        x,
        weight,
        stride,
        padding,
        rhs_dilation=dilation,
        dimension_numbers=lax.ConvDimensionNumbers(
            channels_last, (last, last - 1, *range(last - 1)), channels_last
        ),
        feature_group_count=groups,
    )
    return _epilogue(y, bias, residual, relu)


def dense(x: Array, weight: Array, bias: Array | None, *, relu: bool) -> Array:
    return _epilogue(x @ weight, bias, None, relu)


def max_pool(x: Array, *, kernel: Sizes, stride: Sizes, padding: Padding) -> Array:
    return lax.reduce_window(x, -np.inf, lax.max, *_window(kernel, stride, padding))


def avg_pool(
    x: Array, *, kernel: Sizes, stride: Sizes, padding: Padding, counted: Padding
) -> Array:
    wide = x.astype(_accumulator(x))
    sums = lax.reduce_window(wide, 0.0, lax.add, *_window(kernel, stride, padding))
    counts = window_counts(x.shape[1:-1], kernel, stride, padding, counted)
    return (sums / counts[..., None].astype(sums.dtype)).astype(x.dtype)


def window_counts(
    sizes: Sequence[int], kernel: Sizes, stride: Sizes, padding: Padding, counted: Padding
) -> np.ndarray:
    """Average pooling's divisors: each window's cells in the input or in the counted padding."""
    counts = np.ones(())
    for size, width, step, (low, high), (before, after) in zip(
        sizes, kernel, stride, padding, counted, strict=True
    ):
        starts = np.arange(-low, size + high - width + 1, step)
        inside = np.minimum(starts + width, size + after) - np.maximum(starts, -before)
        counts = np.multiply.outer(counts, np.maximum(inside, 1))
    return counts


def batch_norm(
    x: Array, scale: Array, bias: Array, residual: Array | None, *, eps: float, relu: bool
) -> tuple[Array, Array, Array]:
    axes = tuple(range(x.ndim - 1))
    wide = x.astype(_accumulator(x))
    # When the mean is far larger than the deviations, its rounding error can exceed them. Distances
    # from one of the values are then exact, and their mean is small enough to round harmlessly.
    pivot = lax.stop_gradient(wide).max(axes, initial=-np.inf)
    shifted = wide - pivot
    offset = shifted.mean(axes)
    centred = shifted - offset
    variance = jnp.square(centred).mean(axes)
    y = (centred * (scale * lax.rsqrt(variance + eps)) + bias).astype(x.dtype)
    return _epilogue(y, None, residual, relu), *lax.stop_gradient((pivot + offset, variance))


def lstm(
    x: Array, weight_in: Array, weight_hidden: Array, bias: Array, carry: Carry, mask: Array | None
) -> tuple[Array, Carry]:
    def step(carry: Carry, inputs: tuple[Array, Array | None]) -> tuple[Carry, Array]:
        (h, c), (projected, valid) = carry, inputs
        i, f, g, o = jnp.split(projected + h @ weight_hidden, 4, axis=-1)
        cell = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        y = jax.nn.sigmoid(o) * jnp.tanh(cell)
        if valid is None:
            return (y.astype(h.dtype), cell.astype(c.dtype)), y
        kept = jnp.where(valid, y, h).astype(h.dtype), jnp.where(valid, cell, c).astype(c.dtype)
        return kept, jnp.where(valid, y, 0)

    projected = x.swapaxes(0, 1) @ weight_in + bias
    carry, ys = lax.scan(step, carry, (projected, None if mask is None else mask.T[..., None]))
    return ys.swapaxes(0, 1), carry


def _epilogue(y: Array, bias: Array | None, residual: Array | None, relu: bool) -> Array:
    if bias is not None:
        y = y + bias
    if residual is not None:
        y = y + residual
    return jax.nn.relu(y) if relu else y


def _window(kernel: Sizes, stride: Sizes, padding: Padding) -> tuple[Sizes, Sizes, Padding]:
    return (1, *kernel, 1), (1, *stride, 1), ((0, 0), *padding, (0, 0))


def _accumulator(x: Array) -> np.dtype:
    return jnp.promote_types(x.dtype, jnp.float32)

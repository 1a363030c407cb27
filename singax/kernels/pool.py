"""Pooling kernels: native ones, and a max pool in plain JAX for non-overlapping windows."""

from collections.abc import Iterator
from functools import partial, reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from singax.kernels.autodiff import differentiable
from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape
from singax.kernels.reference import Padding, Sizes, window_counts
from singax.kernels.window import Window

# The tiled form traces one slice for each element of the window.
_MAX_SLICES = 16


def max_candidates(library: Library | None, x: Shape, window: Window) -> Iterator[Candidate]:
    """Yield the max pooling kernels that support this window: native, and tiled in plain JAX."""
    if library and window.stencil:
        yield Candidate("native", _max_pool(library, x, window), prod(x) / library.lanes)
    tiles = window.kernel == window.stride and not any(map(any, window.padding))
    if tiles and prod(window.kernel) <= _MAX_SLICES:
        yield Candidate("tiled", partial(_tiled_max_pool, kernel=window.kernel), prod(x))


def avg_candidates(
    library: Library, x: Shape, window: Window, counted: Padding
) -> Iterator[Candidate]:
    """Yield the native average pooling kernel, if it supports this window."""
    if not window.stencil:
        return
    y = window.output_shape(x, x[-1])
    attributes: dict[str, Any] = window.attributes
    counts = window_counts(window.sizes, window.kernel, window.stride, window.padding, counted)
    shares = (1 / counts).astype(np.float32)

    def call(kernel: str, operand: Array, result: Shape) -> Array:
        each_pixel = jnp.broadcast_to(shares, y[:-1])
        return library.call(kernel, [operand, each_pixel], [result], **attributes)[0]

    function = differentiable(
        lambda operand, saving: (call("avg_pool", operand, y), ()),
        lambda _, dy: [call("avg_pool_gradient", dy, x)],
    )
    yield Candidate("native", function, prod(x) / library.lanes)


def _max_pool(library: Library, x: Shape, window: Window) -> Any:
    y = window.output_shape(x, x[-1])
    taps = jax.ShapeDtypeStruct((*y[:-1], library.vectors(x[-1]) * library.lanes), np.uint8)
    attributes: dict[str, Any] = window.attributes

    def forward(operand: Array, saving: bool) -> Any:
        return library.call("max_pool", [operand], [y, taps if saving else None], **attributes)

    def backward(winners: Array, dy: Array) -> Any:
        return library.call("max_pool_gradient", [dy, winners], [x], **attributes)

    return differentiable(forward, backward)


def _tiled_max_pool(x: Array, kernel: Sizes) -> Array:
    """Max pooling of non-overlapping windows, by a reshape of each axis to (window, offset)."""
    splits = [(size // taps, taps) for size, taps in zip(x.shape[1:-1], kernel, strict=True)]
    whole = x[:, *(slice(windows * taps) for windows, taps in splits)]
    return _first_maximum(whole.reshape(len(x), *(n for split in splits for n in split), -1))


@jax.custom_jvp
def _first_maximum(tiles: Array) -> Array:
    """Each tile's maximum, with the whole gradient going to the first of equal maxima."""
    return reduce(jnp.maximum, _taps(tiles))


@_first_maximum.defjvp
def _(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    # JAX's own rule would share the gradient among equal maxima.
    [tiles], axes = primals, tuple(range(2, primals[0].ndim - 1, 2))
    y, taps = _first_maximum(tiles), _taps(tiles)
    first = jnp.full(y.shape, len(taps) - 1)
    for number in reversed(range(len(taps) - 1)):
        first = jnp.where(taps[number] == y, number, first)
    shape = [size if axis in axes else 1 for axis, size in enumerate(tiles.shape)]
    won = np.arange(len(taps)).reshape(shape) == jnp.expand_dims(first, axes)
    return y, jnp.where(won, tangents[0], 0).sum(axes)


def _taps(tiles: Array) -> list[Array]:
    """One slice for each offset in the window. XLA fuses these, but reduces inner axes slowly."""
    return [
        tiles[:, *(index for tap in position for index in (slice(None), tap))]
        for position in np.ndindex(tiles.shape[2:-1:2])
    ]

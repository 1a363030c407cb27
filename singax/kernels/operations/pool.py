"""Pooling kernels: native ones, and a max pool in plain JAX for non-overlapping windows."""

from collections.abc import Iterator, Sequence
from functools import partial, reduce
from math import prod
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from singax.kernels.autodiff import differentiable
from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape
from singax.kernels.operation import BY_BATCH, Operation, accumulator
from singax.kernels.operations.window import Padding, Sizes, Window

# The tiled form traces one slice for each element of the window.
_MAX_SLICES = 16


def max_operation(x: Array, *, kernel: Sizes, stride: Sizes, padding: Padding) -> Operation:
    """Describe a call of `Kernels.max_pool`."""
    window = Window(x.shape[1:-1], kernel, stride, padding, (1,) * len(kernel))
    plain = partial(max_reference, kernel=kernel, stride=stride, padding=padding)
    candidates = partial(_max_candidates, window=window)
    return Operation("max_pool", plain, (x,), candidates, (BY_BATCH,))


def avg_operation(
    x: Array, *, kernel: Sizes, stride: Sizes, padding: Padding, counted: Padding
) -> Operation:
    """Describe a call of `Kernels.avg_pool`."""
    window = Window(x.shape[1:-1], kernel, stride, padding, (1,) * len(kernel))

    def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
        if library:
            yield from _avg_candidates(library, shape, window, counted)

    plain = partial(avg_reference, kernel=kernel, stride=stride, padding=padding, counted=counted)
    return Operation("avg_pool", plain, (x,), candidates, (BY_BATCH,))


def max_reference(x: Array, *, kernel: Sizes, stride: Sizes, padding: Padding) -> Array:
    """The reference form, in plain JAX."""
    return lax.reduce_window(x, -np.inf, lax.max, *_window(kernel, stride, padding))


def avg_reference(
    x: Array, *, kernel: Sizes, stride: Sizes, padding: Padding, counted: Padding
) -> Array:
    """The reference form, in plain JAX."""
    wide = x.astype(accumulator(x))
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


def _window(kernel: Sizes, stride: Sizes, padding: Padding) -> tuple[Sizes, Sizes, Padding]:
    return (1, *kernel, 1), (1, *stride, 1), ((0, 0), *padding, (0, 0))


def _max_candidates(library: Library | None, x: Shape, window: Window) -> Iterator[Candidate]:
    """Yield the max pooling kernels that support this window: native, and tiled in plain JAX."""
    if library and window.stencil:
        yield Candidate("native", _max_pool(library, x, window), prod(x) / library.lanes)
    tiles = window.kernel == window.stride and not any(map(any, window.padding))
    if tiles and prod(window.kernel) <= _MAX_SLICES:
        yield Candidate("tiled", partial(_tiled_max_pool, kernel=window.kernel), prod(x))


def _avg_candidates(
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
    first, best = jnp.zeros(y.shape, jnp.int32), taps[0]
    for number, tap in enumerate(taps[1:], 1):  # never `tap == y`: extrema.py says why
        first, best = jnp.where(tap > best, number, first), jnp.maximum(best, tap)
    shape = [size if axis in axes else 1 for axis, size in enumerate(tiles.shape)]
    won = np.arange(len(taps)).reshape(shape) == jnp.expand_dims(first, axes)
    return y, jnp.where(won, tangents[0], 0).sum(axes)


def _taps(tiles: Array) -> list[Array]:
    """One slice for each offset in the window. XLA fuses these, but reduces inner axes slowly."""
    return [
        tiles[:, *(index for tap in position for index in (slice(None), tap))]
        for position in np.ndindex(tiles.shape[2:-1:2])
    ]

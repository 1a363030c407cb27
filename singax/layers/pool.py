"""Pooling."""

from typing import Annotated, Literal, TypedDict

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from singax.base.errors import InputError
from singax.base.options import Count
from singax.layers import masks, moments
from singax.layers.layer import Arrays, Context, Inputs, Layer, Result, Spec, register_layer
from singax.layers.shapes import (
    Margins,
    Pairs,
    Sizes,
    check_window,
    margins,
    per_axis,
    show,
    spatial,
)


class _Window(TypedDict):
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Pairs


class _Pool(Layer):
    kernel: Sizes
    """The size of a window."""
    stride: Sizes | None = None
    """The step from one window to the next. By default the kernel."""
    padding: Margins = 0
    """Cells added on each side."""
    ceil: bool = False
    """Round the output size up, as Caffe does. A window that starts past the input is dropped."""

    def check(self, *inputs: Spec) -> None:
        sizes = spatial(inputs[0])
        window = self._window(sizes)
        declared = margins(self.padding, len(sizes))
        if any(max(pair) >= k for pair, k in zip(declared, window["kernel"], strict=True)):
            raise InputError(
                "its padding must be smaller than its kernel",
                hint="otherwise a window would hold nothing but padding",
            )
        check_window(sizes, window["kernel"], window["padding"])

    def _window(self, sizes: tuple[int, ...]) -> _Window:
        """The kernel's arguments, with the overhang of a last partial window as more padding."""
        kernel = per_axis(self.kernel, len(sizes), "kernel")
        stride = per_axis(self.stride or self.kernel, len(sizes), "stride")
        padding = []
        for size, k, s, (lo, hi) in zip(
            sizes, kernel, stride, margins(self.padding, len(sizes)), strict=True
        ):
            last_start = -((k - size - lo - hi) // s) * s
            partial = self.ceil and 0 <= last_start < size + lo
            padding.append((lo, last_start + k - size - lo if partial else hi))
        return {"kernel": kernel, "stride": stride, "padding": tuple(padding)}

    def _along_time(self, x: Array) -> tuple[int, int, int, int]:
        """The kernel, the stride and the declared padding before and after, on axis 1."""
        window = self._window(x.shape[1:-1])
        return window["kernel"][0], window["stride"][0], *margins(self.padding, x.ndim - 2)[0]

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        kernel, stride, lo, hi = self._along_time(inputs[0])
        reach = max(kernel - stride - hi, 0) - lo if self.ceil else kernel - 1 - lo - hi
        return masks.of_windows(context.masks[0], output.shape[1], stride, reach)


@register_layer("max_pool")
class MaxPool(_Pool):
    """The largest value of each window of ``[batch, *sizes, channels]``.

    Among equal values, the first gets the gradient.
    """

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        x = _lowered(inputs[0], context)
        y = context.kernels.max_pool(x, **self._window(x.shape[1:-1]))
        return (masks.fill(y, self.mask(y, inputs, context)),), state


@register_layer("avg_pool")
class AvgPool(_Pool):
    """The mean of each window of ``[batch, *sizes, channels]``.

    As in Caffe and PyTorch, the padding counts as zeros and the overhang of ``ceil`` does not count.
    """

    count_padding: bool = True
    """Whether the padding counts among a window's cells."""

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        x, mask = context.filled(inputs[0]), context.masks[0]
        counted = margins(self.padding if self.count_padding else 0, x.ndim - 2)
        if not self.count_padding:
            cause = "where it ends would change what counts"
            masks.refuse(mask, cause, "use count_padding: true")
        y = context.kernels.avg_pool(x, **self._window(x.shape[1:-1]), counted=counted)
        if mask is None or not self.ceil:
            return (y,), state
        # The overhang begins where each sequence ends, and the kernel knew only the batch's end.
        kernel, stride, lo, hi = self._along_time(x)
        starts = np.arange(y.shape[1]) * stride - lo
        divisor = jnp.minimum(kernel, x.shape[1] + hi - starts)
        own_divisor = jnp.clip(masks.ends(mask)[:, None] + hi - starts, 1, kernel)
        return (y * masks.against(divisor / own_divisor, y).astype(y.dtype),), state


class _GlobalPool(Layer):
    keep_dims: bool = False
    """Keep the spatial axes, with size 1."""

    def check(self, *inputs: Spec) -> None:
        spatial(inputs[0])

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return None


@register_layer("global_avg_pool")
class GlobalAvgPool(_GlobalPool):
    """The mean over all positions that are not masked: to ``[batch, channels]``."""

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,), axes = inputs, tuple(range(1, inputs[0].ndim - 1))
        y = moments.mean(moments.widened(x), axes, context.valid(x))
        return ((y if self.keep_dims else y.squeeze(axes)).astype(x.dtype),), state


@register_layer("global_max_pool")
class GlobalMaxPool(_GlobalPool):
    """The largest value over all positions that are not masked: to ``[batch, channels]``."""

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,), mask = inputs, context.masks[0]
        y = _lowered(x, context).max(tuple(range(1, x.ndim - 1)), keepdims=self.keep_dims)
        return (y if mask is None else masks.fill(y, mask.any(1)),), state


@register_layer("spp")
class Spp(Layer):
    """Spatial pyramid pooling: ``[batch, *sizes, channels]`` to as many features at any size.

    Level ``i`` pools ``2 ** i`` bins along each spatial axis, with Caffe's windows: a kernel of
    ``ceil(size / bins)``, centred by padding. The levels are flattened and joined, coarsest first.
    """

    levels: Annotated[Count, Field(le=16)]
    """The height of the pyramid."""
    operation: Literal["max", "mean"] = "max"
    """What is taken of each bin."""
    by_channel: bool = False
    """List a level's bins channel by channel, as Caffe does, rather than bin by bin."""

    def _pool(self, level: int, sizes: tuple[int, ...]) -> _Pool:
        kernel = tuple(-(-size // 2**level) for size in sizes)
        padding = tuple(
            (k * 2**level - size + 1) // 2 for k, size in zip(kernel, sizes, strict=True)
        )
        if any(pad >= k for pad, k in zip(padding, kernel, strict=True)):
            raise InputError(
                f"sizes of {show(sizes)} leave some of {2**level} bins empty",
                hint=f"use levels: {level}, or a larger input",
            )
        return (MaxPool if self.operation == "max" else AvgPool)(kernel=kernel, padding=padding)

    def check(self, *inputs: Spec) -> None:
        for level in range(self.levels):
            self._pool(level, spatial(inputs[0]))

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        hint = "use global_avg_pool or global_max_pool"
        masks.refuse(context.masks[0], "its bins depend on the length", hint)
        pools = (self._pool(level, x.shape[1:-1]) for level in range(self.levels))
        pooled = (pool(params, state, inputs, context)[0][0] for pool in pools)
        ordered = (jnp.moveaxis(y, -1, 1) if self.by_channel else y for y in pooled)
        return (jnp.hstack([y.reshape(x.shape[0], -1) for y in ordered]),), state


def _lowered(x: Array, context: Context) -> Array:
    """``x`` with masked positions that no maximum picks."""
    return context.filled(x, float(jnp.finfo(x.dtype).min))

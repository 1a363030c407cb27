"""Max, average, global and spatial pyramid pooling."""

from typing import Annotated, Literal, TypedDict

import jax.numpy as jnp
import numpy as np
from jax import Array
from pydantic import Field

from singax.base.errors import InputError
from singax.base.options import Count
from singax.kernels import extrema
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
    """The geometry of a pooling window, as the pooling kernels take it."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: Pairs


class _Pool(Layer):
    """Base class for pooling over a sliding window."""

    kernel: Sizes
    """The size of the pooling window."""
    stride: Sizes | None = None
    """The stride of the pooling window. By default its size, so that windows do not overlap."""
    padding: Margins = 0
    """The padding on each side of the input. It must be smaller than the window."""
    ceil: bool = False
    """Round the output size up, like Caffe and PyTorch's ``ceil_mode``. A window that would start
    past the input is dropped.
    """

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
        """The window's geometry for this input, with ``ceil`` expressed as extra end padding."""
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
        """The window size, stride, and padding before and after, along the time axis of ``x``."""
        window = self._window(x.shape[1:-1])
        return window["kernel"][0], window["stride"][0], *margins(self.padding, x.ndim - 2)[0]

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        kernel, stride, lo, hi = self._along_time(inputs[0])
        reach = max(kernel - stride - hi, 0) - lo if self.ceil else kernel - 1 - lo - hi
        return masks.of_windows(context.masks[0], output.shape[1], stride, reach)


@register_layer("max_pool")
class MaxPool(_Pool):
    """Max pooling over the spatial axes of ``[batch, *sizes, channels]``.

    If a window has several equal maxima, the first gets the gradient.
    """

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        x = _fill_with_lowest(inputs[0], context)
        y = context.kernels.max_pool(x, **self._window(x.shape[1:-1]))
        return (masks.fill(y, self.mask(y, inputs, context)),), state


@register_layer("avg_pool")
class AvgPool(_Pool):
    """Average pooling over the spatial axes of ``[batch, *sizes, channels]``.

    As in Caffe and PyTorch, padding counts as zeros, while the part of a window that ``ceil`` lets
    overhang the padded input does not count.
    """

    count_padding: bool = True
    """Whether padding counts in the average's divisor, like PyTorch's ``count_include_pad``."""

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        x, mask = context.filled(inputs[0]), context.masks[0]
        counted = margins(self.padding if self.count_padding else 0, x.ndim - 2)
        if not self.count_padding:
            cause = "where it ends would change what counts"
            masks.refuse(mask, cause, "use count_padding: true")
        y = context.kernels.avg_pool(x, **self._window(x.shape[1:-1]), counted=counted)
        if mask is None or not self.ceil:
            return (y,), state
        # The kernel's divisor assumed full-length sequences; correct it for each one's own end.
        kernel, stride, lo, hi = self._along_time(x)
        starts = np.arange(y.shape[1]) * stride - lo
        divisor = jnp.minimum(kernel, x.shape[1] + hi - starts)
        own_divisor = jnp.clip(masks.ends(mask)[:, None] + hi - starts, 1, kernel)
        return (y * masks.against(divisor / own_divisor, y).astype(y.dtype),), state


class _GlobalPool(Layer):
    """Base class for pooling over all spatial positions at once."""

    keep_dims: bool = False
    """Keep the pooled spatial axes in the output, with size 1."""

    def check(self, *inputs: Spec) -> None:
        spatial(inputs[0])

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return None


@register_layer("global_avg_pool")
class GlobalAvgPool(_GlobalPool):
    """Global average pooling: ``[batch, *sizes, channels]`` to ``[batch, channels]``.

    Masked positions are left out.
    """

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,), axes = inputs, tuple(range(1, inputs[0].ndim - 1))
        if context.masks[0] is None:
            y = context.kernels.global_avg_pool(x)
        else:
            y = moments.mean(moments.widened(x), axes, context.valid(x)).squeeze(axes)
        return ((jnp.expand_dims(y, axes) if self.keep_dims else y).astype(x.dtype),), state


@register_layer("global_max_pool")
class GlobalMaxPool(_GlobalPool):
    """Global max pooling: ``[batch, *sizes, channels]`` to ``[batch, channels]``.

    Masked positions are left out.
    """

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,), mask = inputs, context.masks[0]
        axes = tuple(range(1, x.ndim - 1))
        y = extrema.amax(_fill_with_lowest(x, context), axes, keepdims=self.keep_dims)
        return (y if mask is None else masks.fill(y, mask.any(1)),), state


@register_layer("spp")
class Spp(Layer):
    """Spatial pyramid pooling: ``[batch, *sizes, channels]`` to a vector of fixed length.

    Level ``i`` pools ``2 ** i`` bins along each spatial axis, with Caffe's windows: a kernel of
    ``ceil(size / bins)``, centred by padding. The levels are flattened and concatenated, coarsest
    first, so the number of features does not depend on the input's sizes.
    """

    levels: Annotated[Count, Field(le=16)]
    """The number of levels in the pyramid."""
    operation: Literal["max", "mean"] = "max"
    """The pooling operation within each bin."""
    by_channel: bool = False
    """Flatten each level channel by channel, as Caffe does, instead of bin by bin."""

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


def _fill_with_lowest(x: Array, context: Context) -> Array:
    """Fill the masked positions of ``x`` with its dtype's lowest number, for a maximum to skip."""
    return context.filled(x, float(jnp.finfo(x.dtype).min))

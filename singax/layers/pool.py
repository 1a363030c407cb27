"""Pooling."""

from typing import Any

import jax.numpy as jnp

from singax.base.errors import InputError
from singax.layers.layer import Arrays, Context, Inputs, Layer, Result, Spec, register_layer
from singax.layers.shapes import Margins, Sizes, check_window, margins, per_axis, spatial


class _Pool(Layer):
    kernel: Sizes
    stride: Sizes | None = None
    """The kernel, unless given."""
    padding: Margins = 0
    ceil: bool = False
    """Round the output size up, as Caffe does. A window that starts past the input is dropped."""

    def check(self, *inputs: Spec) -> None:
        sizes = spatial(inputs[0])
        window = self._window(sizes)
        declared = margins(self.padding, len(sizes))
        if any(max(pair) >= k for pair, k in zip(declared, window["kernel"], strict=True)):
            raise InputError("its padding must be smaller than its kernel")
        check_window(sizes, window["kernel"], window["padding"])

    def _window(self, sizes: tuple[int, ...]) -> dict[str, Any]:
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


@register_layer("max_pool")
class MaxPool(_Pool):
    """The largest value of each window of ``[batch, *sizes, channels]``.

    Among equal values, the first gets the gradient.
    """

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        return (context.kernels.max_pool(x, **self._window(x.shape[1:-1])),), state


@register_layer("avg_pool")
class AvgPool(_Pool):
    """The mean of each window of ``[batch, *sizes, channels]``.

    As in Caffe and PyTorch, the padding counts as zeros and the overhang of ``ceil`` does not count.
    """

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,) = inputs
        counted = margins(self.padding, x.ndim - 2)
        return (context.kernels.avg_pool(x, **self._window(x.shape[1:-1]), counted=counted),), state


class _GlobalPool(Layer):
    def check(self, *inputs: Spec) -> None:
        spatial(inputs[0])


@register_layer("global_avg_pool")
class GlobalAvgPool(_GlobalPool):
    """The mean over all positions that are not masked: to ``[batch, channels]``."""

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,), axes = inputs, tuple(range(1, inputs[0].ndim - 1))
        valid = context.valid(x)
        if valid is None:
            return (x.mean(axes),), state
        count = jnp.broadcast_to(valid, x.shape).sum(axes)
        return (x.sum(axes, where=valid) / jnp.maximum(count, 1).astype(x.dtype),), state


@register_layer("global_max_pool")
class GlobalMaxPool(_GlobalPool):
    """The largest value over all positions that are not masked: to ``[batch, channels]``."""

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        (x,), axes = inputs, tuple(range(1, inputs[0].ndim - 1))
        valid = context.valid(x)
        if valid is None:
            return (x.max(axes),), state
        largest = jnp.where(valid, x, -jnp.inf).max(axes)
        return (jnp.where(valid.any(axes), largest, 0),), state

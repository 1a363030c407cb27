"""Convolution and transposed convolution, over any number of spatial axes."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
from jax import Array, lax

from singax.base.errors import InputError
from singax.base.options import Count
from singax.layers import masks
from singax.layers.initializers import Constant, Xavier
from singax.layers.layer import (
    Arrays,
    Context,
    Inputs,
    KernelLayer,
    Layer,
    Param,
    Spec,
    register_layer,
)
from singax.layers.shapes import (
    Margins,
    Offsets,
    Pairs,
    Sizes,
    check_window,
    margins,
    per_axis,
    show,
    spatial,
)


class _Convolution(Layer):
    """The options and parameters that convolution and transposed convolution share."""

    filters: Count
    """The number of output channels."""
    kernel: Sizes
    """The spatial size of each filter."""
    stride: Sizes = 1
    """The stride of the filter along each spatial axis."""
    padding: Margins | Literal["same", "valid"] = 0
    """Zero padding on each side. ``same`` gives ``ceil(size / stride)`` outputs, and ``valid``
    means no padding.
    """
    groups: Count = 1
    """The number of channel groups of a grouped convolution. With one group for each input channel
    it is depthwise.
    """
    dilation: Sizes = 1
    """The spacing between a filter's elements. Above 1 the convolution is dilated (atrous)."""
    bias: bool = True
    """Whether to add a learned ``bias`` for each filter."""

    def _strides(self, axes: int) -> tuple[int, ...]:
        return per_axis(self.stride, axes, "stride")

    def _dilations(self, axes: int) -> tuple[int, ...]:
        return per_axis(self.dilation, axes, "dilation")

    def _window(self, axes: int) -> list[int]:
        """The extent of the dilated filter along each spatial axis."""
        kernel = per_axis(self.kernel, axes, "kernel")
        return [d * (k - 1) + 1 for k, d in zip(kernel, self._dilations(axes), strict=True)]

    def check(self, *inputs: Spec) -> None:
        spatial(inputs[0])
        channels = inputs[0].shape[-1]
        if channels % self.groups or self.filters % self.groups:
            raise InputError(
                f"its {self.groups} groups must divide both its {channels} input channels "
                f"and its {self.filters} filters",
                hint="change groups or filters",
            )

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        (x,) = inputs
        kernel = per_axis(self.kernel, x.ndim - 2, "kernel")
        weight = {"weight": Param((*kernel, x.shape[-1] // self.groups, self.filters), Xavier())}
        return weight | ({"bias": Param((self.filters,), Constant())} if self.bias else {})


@register_layer("conv")
class Conv(_Convolution, KernelLayer):
    """Convolution (cross-correlation) over all axes between the batch and the channels.

    ``[batch, *sizes, in]`` becomes ``[batch, *new_sizes, filters]``. With ``padding`` summed over
    both sides, each new size is:

        (size + padding - dilation * (kernel - 1) - 1) // stride + 1

    ``weight`` is ``[*kernel, in / groups, filters]`` and starts uniform with variance
    ``1 / fan_in``. ``bias`` starts at 0.
    """

    def _padding(self, sizes: tuple[int, ...]) -> Pairs:
        axes = len(sizes)
        if not isinstance(self.padding, str):
            return margins(self.padding, axes)
        kind = self.padding.upper()
        pairs = lax.padtype_to_pads(sizes, self._window(axes), self._strides(axes), kind)
        return tuple((int(lo), int(hi)) for lo, hi in pairs)

    def check(self, *inputs: Spec) -> None:
        super().check(*inputs)
        sizes = spatial(inputs[0])
        check_window(sizes, self._window(len(sizes)), self._padding(sizes))

    def bind(self, params: Arrays, state: Arrays, x: Array, context: Context) -> Callable[..., Any]:
        axes = x.ndim - 2
        if self.padding == "same" and min(self._strides(axes)[0], self._window(axes)[0]) > 1:
            cause = "with a stride, padding: same depends on the length"
            masks.refuse(context.masks[0], cause, f"use padding: {self._window(axes)[0] // 2}")
        return partial(
            context.kernels.conv,
            context.filled(x),
            params["weight"],
            params.get("bias"),
            stride=self._strides(axes),
            padding=self._padding(x.shape[1:-1]),
            dilation=self._dilations(axes),
            groups=self.groups,
        )

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        sizes = inputs[0].shape[1:-1]
        reach = self._window(len(sizes))[0] - 1 - sum(self._padding(sizes)[0])
        stride = self._strides(len(sizes))[0]
        return masks.of_windows(context.masks[0], output.shape[1], stride, reach)


@register_layer("conv_transpose")
class ConvTranspose(_Convolution, KernelLayer):
    """Transposed convolution, the adjoint of ``conv``. Caffe calls it deconvolution.

    ``[batch, *sizes, in]`` becomes ``[batch, *new_sizes, filters]``. With ``padding`` summed over
    both sides, each new size is:

        (size - 1) * stride + dilation * (kernel - 1) + 1 - padding + output_padding

    ``weight`` is ``[*kernel, in / groups, filters]`` and starts uniform with variance
    ``1 / fan_in``. ``bias`` starts at 0. Sharing an ungrouped conv's weight with
    ``transpose: true`` gives the exact adjoint of that conv.
    """

    padding: Margins | Literal["same", "valid"] = 0
    """The positions cropped from each side of the output. ``same`` gives ``size * stride`` outputs,
    and ``valid`` crops nothing.
    """
    output_padding: Offsets = 0
    """Extra output positions at the end of each axis, to restore a size that a strided conv rounded
    down.
    """

    def _crops(self, axes: int) -> Pairs:
        """The positions cropped from each side of the full output; a negative number pads it."""
        if self.padding == "same":
            excess = [w - s for w, s in zip(self._window(axes), self._strides(axes), strict=True)]
            crops = tuple((max(e, 0) // 2, e - max(e, 0) // 2) for e in excess)
        else:
            crops = margins(0 if self.padding == "valid" else self.padding, axes)
        extra = per_axis(self.output_padding, axes, "output_padding")
        return tuple((lo, hi - more) for (lo, hi), more in zip(crops, extra, strict=True))

    def _size_for_one_input(self, axes: int) -> list[int]:
        """The output's size along each spatial axis for an input of size 1."""
        pairs = zip(self._window(axes), self._crops(axes), strict=True)
        return [window - sum(crop) for window, crop in pairs]

    def check(self, *inputs: Spec) -> None:
        super().check(*inputs)
        sizes = np.array(spatial(inputs[0]))
        result = (sizes - 1) * self._strides(len(sizes)) + self._size_for_one_input(len(sizes))
        if result.min() < 1:
            raise InputError(
                f"its padding cuts its output down to {show(result.clip(0).tolist())}",
                hint="padding makes a transposed conv's output smaller; use less",
            )

    def bind(self, params: Arrays, state: Arrays, x: Array, context: Context) -> Callable[..., Any]:
        axes = x.ndim - 2
        return partial(
            context.kernels.conv_transpose,
            context.filled(x),
            params["weight"],
            params.get("bias"),
            stride=self._strides(axes),
            crop=self._crops(axes),
            dilation=self._dilations(axes),
            groups=self.groups,
        )

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        if context.masks[0] is None:
            return None
        axes = output.ndim - 2
        beyond = np.arange(output.shape[1]) - self._size_for_one_input(axes)[0]
        return masks.at(context.masks[0], beyond // self._strides(axes)[0] + 1)

"""ONNX rules for JAX's convolution and pooling primitives."""

import math
from collections.abc import Sequence
from typing import Any

from singax.exporters.onnx.tensors import (
    Tensor,
    Unsupported,
    constant,
    flip,
    node,
    pad,
    reshape,
    strided_slice,
    transpose,
)
from singax.exporters.onnx.translation import Equation, rule
from singax.exporters.onnx.views import View, view

Margins = Sequence[tuple[int, int]]


def _pads(margins: Margins) -> tuple[int, ...]:
    return tuple(pair[side] for side in (0, 1) for pair in margins)


def _padded(x: Tensor, margins: Margins, value: float = 0) -> Tensor:
    return pad(x, [(0, 0), (0, 0), *margins], constant(value, x.dtype))


@rule("conv_general_dilated")
def _convolution(equation: Equation, x: View, weight: View) -> View:
    given = equation.params
    x_order, weight_order, order = given["dimension_numbers"]
    if given["batch_group_count"] != 1 or x.dtype.kind != "f" or x.ndim < 3:
        raise Unsupported("a convolution of integers, in batch groups or without a spatial axis")
    images, filters = x.full(x_order), weight.full(weight_order)
    settings = {
        "kernel_shape": filters.shape[2:],
        "dilations": given["rhs_dilation"],
        "group": given["feature_group_count"],
    }
    if max(given["lhs_dilation"]) > 1:
        y = _transposed_convolution(
            images, filters, given["lhs_dilation"], given["padding"], settings
        )
        steps = zip(y.shape, (1, 1, *given["window_strides"]), strict=True)
        return view(strided_slice(y, [(0, size, step) for size, step in steps]), order)
    images = _padded(images, [(min(low, 0), min(high, 0)) for low, high in given["padding"]])
    settings["pads"] = tuple(max(size, 0) for size in _pads(given["padding"]))
    shape = tuple(equation.outvars[0].aval.shape[axis] for axis in order)
    y = node("Conv", images, filters, shape=shape, strides=given["window_strides"], **settings)
    return view(y, order)


def _transposed_convolution(
    x: Tensor, filters: Tensor, strides: Sequence[int], margins: Margins, settings: dict[str, Any]
) -> Tensor:
    """Write a convolution with input dilation as ``ConvTranspose``.

    JAX spreads the input out and pads it; ONNX adds up copies of a flipped filter, and crops.
    """
    (outputs, inputs, *kernel), groups = filters.shape, settings["group"]
    grouped = reshape(filters, (groups, outputs // groups, inputs, *kernel))
    swapped = transpose(grouped, (0, 2, 1, *range(3, len(grouped.shape))))
    filters = reshape(swapped, (groups * inputs, outputs // groups, *kernel))
    filters = flip(filters, range(2, len(filters.shape)))
    shape, cuts, extra, left = [x.shape[0], outputs], [], [], []
    for axis, (stride, (low, high)) in enumerate(zip(strides, margins, strict=True)):
        reach = (kernel[axis] - 1) * settings["dilations"][axis]
        cuts.append((max(reach - low, 0), max(reach - high, 0)))
        extra.append(min(max(high - reach, 0), stride - 1))
        left.append((max(low - reach, 0), max(high - reach, 0) - extra[-1]))
        shape.append((x.shape[axis + 2] - 1) * stride + reach + 1 - sum(cuts[-1]) + extra[-1])
    more = {"strides": tuple(strides), "pads": _pads(cuts), "output_padding": tuple(extra)}
    return _padded(node("ConvTranspose", x, filters, shape=tuple(shape), **settings, **more), left)


@rule("reduce_window_max", "reduce_window_min", "reduce_window_sum")
def _pool(equation: Equation, x: View) -> View:
    given, kind = equation.params, equation.primitive.name.rpartition("_")[2]
    keys = ("window_dimensions", "window_strides", "padding", "window_dilation")
    windows = list(zip(*(given[key] for key in keys), strict=True))
    unpooled = [axis for axis in x.order if windows[axis][:3] == (1, 1, (0, 0))]
    if len(unpooled) == x.ndim:
        return x
    # ONNX wants a batch and channels in front. A window across the channels gets an axis of 1.
    ends = [axis for axis in (0, x.ndim - 1) if axis in unpooled]
    front = list(x.order[:2]) if unpooled[:2] == list(x.order[:2]) else ends
    spatial = [axis for axis in x.order if axis not in front]
    dilated = max(given["base_dilation"]) > 1
    if kind == "sum":  # MaxPool dilates its window, and AveragePool cannot
        dilated = dilated or max(given["window_dilation"]) > 1
    if dilated or len(spatial) > 3 or x.dtype.kind != "f":
        raise Unsupported("pooling of integers, with dilation or over more than three axes")

    def shaped(sizes: Sequence[Any]) -> tuple[Any, ...]:
        return (*[*(sizes[axis] for axis in front), 1, 1][:2], *(sizes[axis] for axis in spatial))

    order, result = (*front, *spatial), equation.outvars[0].aval.shape
    images = reshape(x.full(order), shaped(x.shape))
    y = _pooled(
        kind, images, shaped(result), *zip(*(windows[axis] for axis in spatial), strict=True)
    )
    return view(reshape(y, (result[axis] for axis in order)), order)


def _pooled(kind: str, x: Tensor, shape: tuple[Any, ...], *window: Any) -> Tensor:
    kernel, strides, margins, dilations = window
    if kind == "min":
        return node("Neg", _pooled("max", node("Neg", x), shape, *window))
    if not all(0 <= size < k for pair, k in zip(margins, kernel, strict=True) for size in pair):
        x, margins = _padded(x, margins, -math.inf if kind == "max" else 0), [(0, 0)] * len(kernel)
    settings = {"kernel_shape": kernel, "strides": strides, "pads": _pads(margins)}
    if kind == "max":
        return node("MaxPool", x, shape=shape, dilations=dilations, **settings)
    mean = node("AveragePool", x, shape=shape, count_include_pad=1, **settings)
    return node("Mul", mean, constant(math.prod(kernel), x.dtype))

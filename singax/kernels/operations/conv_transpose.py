"""Transposed convolution. Its native kernels are those of the convolution whose adjoint it is."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import jax.numpy as jnp
from jax import Array, lax

from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape
from singax.kernels.operation import BY_BATCH, REPLICATED, Operation, shapes_match
from singax.kernels.operations import conv, epilogue
from singax.kernels.operations.epilogue import Activation
from singax.kernels.operations.window import Padding, Sizes, Window


def operation(
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None,
    *,
    stride: Sizes,
    crop: Padding,
    dilation: Sizes,
    groups: int,
    activation: Activation | None,
) -> Operation:
    """Describe a call of `Kernels.conv_transpose`."""
    kernel, filters = weight.shape[:-2], weight.shape[-1]
    sizes = tuple(
        (size - 1) * step + (taps - 1) * gap + 1 - sum(cut)
        for size, taps, step, cut, gap in zip(
            x.shape[1:-1], kernel, stride, crop, dilation, strict=True
        )
    )

    def swapped(adjoint: Callable[..., Array], x: Array, weight: Array, *added: Array) -> Array:
        return adjoint(x, _swap_channels(weight, groups), *added)

    def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
        if library and shapes_match((bias, (filters,)), (residual, (len(x), *sizes, filters))):
            shapes = (shape[0], *sizes, filters), (*kernel, filters // groups, shape[-1])
            window = Window(sizes, kernel, stride, crop, dilation)
            for algorithm in conv.algorithms(library, *shapes, window):
                adjoint = algorithm.candidate(activation, transposed=True)
                yield replace(adjoint, function=partial(swapped, adjoint.function))

    plain = partial(
        reference, stride=stride, crop=crop, dilation=dilation, groups=groups, activation=activation
    )
    operands = x, weight, bias, residual
    specs = BY_BATCH, REPLICATED, REPLICATED, BY_BATCH
    return Operation("conv_transpose", plain, operands, candidates, specs, needs_shard_map=True)


def reference(
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None,
    *,
    stride: Sizes,
    crop: Padding,
    dilation: Sizes,
    groups: int,
    activation: Activation | None,
) -> Array:
    """The reference form, in plain JAX."""
    axes = x.ndim - 2
    reach = [(taps - 1) * gap for taps, gap in zip(weight.shape[:-2], dilation, strict=True)]
    y = lax.conv_general_dilated(
        x,
        jnp.flip(weight, range(axes)),
        window_strides=(1,) * axes,
        padding=[(far - low, far - high) for far, (low, high) in zip(reach, crop, strict=True)],
        lhs_dilation=stride,
        rhs_dilation=dilation,
        dimension_numbers=conv.channels_last(axes),
        feature_group_count=groups,
    )
    return epilogue.reference(y, bias, residual, activation)


def _swap_channels(weight: Array, groups: int) -> Array:
    """Turn ``[*kernel, in / groups, out]`` into ``[*kernel, out / groups, in]``."""
    *kernel, inputs, filters = weight.shape
    grouped = weight.reshape(*kernel, inputs, groups, filters // groups)
    return grouped.swapaxes(-1, -3).reshape(*kernel, filters // groups, groups * inputs)

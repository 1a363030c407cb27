"""Convolution: its native kernels (direct, depthwise and Winograd) and their cost models."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

from jax import Array, lax

from singax.kernels.autodiff import differentiable
from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape
from singax.kernels.operation import BY_BATCH, REPLICATED, Operation, shapes_match
from singax.kernels.operations import epilogue
from singax.kernels.operations.epilogue import Activation
from singax.kernels.operations.window import Padding, Sizes, Window

# For each filter size, the output tiles that `csrc/winograd.cc` is compiled for.
_WINOGRAD_TILES: dict[Shape, Shape] = {(3, 3): (2, 4), (5, 5): (4,)}


def operation(
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None,
    window: Window,
    groups: int,
    activation: Activation | None,
) -> Operation:
    """Describe a call of `Kernels.conv`."""
    y = window.output_shape(x.shape, weight.shape[-1])

    def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
        if library and shapes_match((bias, y[-1:]), (residual, y)):
            yield from _candidates(library, shape, weight.shape, window, activation=activation)

    plain = partial(
        reference, stride=window.stride, padding=window.padding, dilation=window.dilation
    )
    plain = partial(plain, groups=groups, activation=activation)
    operands = x, weight, bias, residual
    specs = BY_BATCH, REPLICATED, REPLICATED, BY_BATCH
    return Operation("conv", plain, operands, candidates, specs, needs_shard_map=groups > 1)


def reference(
    x: Array,
    weight: Array,
    bias: Array | None,
    residual: Array | None,
    *,
    stride: Sizes,
    padding: Padding,
    dilation: Sizes,
    groups: int,
    activation: Activation | None,
) -> Array:
    """The reference form, in plain JAX."""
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
    return epilogue.reference(y, bias, residual, activation)


def _candidates(
    library: Library, x: Shape, weight: Shape, window: Window, *, activation: Activation | None
) -> Iterator[Candidate]:
    """Yield the native convolutions that support these input and weight shapes."""
    if not window.native:
        return
    channels, (*_, inputs, filters) = x[-1], weight

    def kernel(algorithm: str, **options: int) -> Any:
        return _convolution(library, algorithm, window, activation, options)

    yield Candidate("direct", kernel("direct"), *_direct_cost(library, x, weight, window))
    if inputs == 1 and channels == filters and window.stencil:
        cost = x[0] * prod(window.outputs) * prod(window.kernel) * library.vectors(filters)
        yield Candidate("depthwise", kernel("depthwise"), cost, 4 * 32 * prod(weight))
    if inputs == channels and window.stride == window.dilation == (1, 1):
        for tile in _WINOGRAD_TILES.get(window.kernel, ()):
            costs = _winograd_cost(library, x, weight, window, tile)
            yield Candidate(f"winograd{tile}", kernel("winograd", tile=tile), *costs)


def _direct_cost(library: Library, x: Shape, weight: Shape, window: Window) -> tuple[float, int]:
    """The estimated cycles and scratch bytes of the direct convolution."""
    groups, depth = x[-1] // weight[-2], prod(weight[:-1])
    vectors = groups * library.vectors(weight[-1] // groups)
    pixels = x[0] * prod(window.outputs)
    cycles = vectors * (pixels * (0.55 * depth + 3) + 4 * depth)
    if prod(window.kernel) == 1 and not any(map(any, window.padding)):
        return cycles, 0
    # The larger of the padded input and, for the input gradient, the padded output.
    inputs = x[-1] * prod(n + sum(pad) for n, pad in zip(window.sizes, window.padding, strict=True))
    reach = zip(window.outputs, window.kernel, window.dilation, strict=True)
    outputs = weight[-1] * prod(n + 2 * (taps - 1) * gap for n, taps, gap in reach)
    return cycles + 3 * x[0] * inputs / library.lanes, 4 * x[0] * max(inputs, outputs)


def _winograd_cost(
    library: Library, x: Shape, weight: Shape, window: Window, tile: int
) -> tuple[float, int]:
    """The estimated cycles and scratch bytes of a Winograd convolution with this output tile."""
    taps, _, channels, filters = weight
    points = (tile + taps - 1) ** 2
    tiles = x[0] * prod(-(-size // tile) for size in window.outputs)
    inputs, outputs = library.vectors(channels), library.vectors(filters)
    products = tiles * outputs * (0.55 * channels + 1)
    transforms = 4 * tiles * (inputs + outputs) + 8 * channels * outputs
    floats = library.lanes * (channels * outputs + min(tiles, 128) * (inputs + outputs))
    return points * (products + transforms), 4 * points * floats


def _convolution(
    library: Library,
    algorithm: str,
    window: Window,
    activation: Activation | None,
    options: dict[str, int],
) -> Any:
    """A differentiable convolution from the forward and the two gradient kernels of ``algorithm``."""

    attributes: dict[str, Any] = {**window.attributes, **options, **epilogue.attribute(activation)}

    def forward(
        x: Array, weight: Array, bias: Array | None, residual: Array | None, saving: bool
    ) -> tuple[Array, Any]:
        shape = window.output_shape(x.shape, weight.shape[-1])
        results = [shape, shape if saving and epilogue.needs_input(activation) else None]
        y, z = library.call(f"{algorithm}_conv", [x, weight, bias, residual], results, **attributes)
        # Of the residual, the backward pass needs to know only whether there was one.
        added = None if residual is None else ()
        return y, (x, weight, bias, epilogue.saved(activation, y, z), added)

    def backward(saved: Any, dy: Array) -> tuple[Array | None, ...]:
        x, weight, bias, z, added = saved
        dz, dbias, _ = epilogue.gradient(library, dy, bias, activation, z)
        [dx] = library.call(f"{algorithm}_input_gradient", [dz, weight], [x.shape], **attributes)
        [dw] = library.call(f"{algorithm}_weight_gradient", [x, dz], [weight.shape], **attributes)
        return dx, dw, dbias, None if added is None else dz

    return differentiable(forward, backward)

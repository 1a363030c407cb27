"""Convolution: its native kernels (direct, depthwise and Winograd) and their cost models."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

from jax import Array, lax

from singax.kernels.autodiff import differentiable
from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape
from singax.kernels.operation import BY_BATCH, REPLICATED, Operation, shapes_match
from singax.kernels.operations import dense, epilogue
from singax.kernels.operations.epilogue import Activation
from singax.kernels.operations.window import Padding, Sizes, Window

# For each filter size, the output tiles that `csrc/conv/winograd.cc` is compiled for.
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
            for each in algorithms(library, shape, weight.shape, window):
                yield each.candidate(activation)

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
    y = lax.conv_general_dilated(
        x,
        weight,
        stride,
        padding,
        rhs_dilation=dilation,
        dimension_numbers=channels_last(x.ndim - 2),
        feature_group_count=groups,
    )
    return epilogue.reference(y, bias, residual, activation)


def channels_last(axes: int) -> lax.ConvDimensionNumbers:
    """The layouts of singax's images and filters, which have ``axes`` spatial axes."""
    images = (0, axes + 1, *range(1, axes + 1))
    return lax.ConvDimensionNumbers(images, (axes + 1, axes, *range(axes)), images)


@dataclass(frozen=True)
class Algorithm:
    """A native way to convolve: a forward and two gradient kernels, and their estimated cost."""

    library: Library
    family: str
    window: Window
    groups: int
    cycles: float
    workspace: int
    tile: int = 0
    """The side of Winograd's output tile."""

    def candidate(self, activation: Activation | None, *, transposed: bool = False) -> Candidate:
        """The differentiable convolution, or if ``transposed`` its adjoint with the same weight."""
        there, back = (self._adjoint, self._apply) if transposed else (self._apply, self._adjoint)

        def forward(
            x: Array, weight: Array, bias: Array | None, residual: Array | None, saving: bool
        ) -> tuple[Array, Any]:
            keep = saving and epilogue.needs_input(activation)
            y, z = there(x, weight, bias, residual, activation=activation, keep=keep)
            # Of the residual, the backward pass needs to know only whether there was one.
            added = None if residual is None else ()
            return y, (x, weight, bias, epilogue.saved(activation, y, z), added)

        def backward(saved: Any, dy: Array) -> tuple[Array | None, ...]:
            x, weight, bias, z, added = saved
            dz, dbias, _ = epilogue.gradient(self.library, dy, bias, activation, z)
            dx, _ = back(dz, weight, None, None)
            pair = (dz, x) if transposed else (x, dz)
            dweight, _ = self._call("weight_gradient", pair, weight.shape)
            return dx, dweight, dbias, None if added is None else dz

        name = f"{self.family}{self.tile or ''}"
        return Candidate(name, differentiable(forward, backward), self.cycles, self.workspace)

    def _apply(self, x: Array, weight: Array, *added: Array | None, **options: Any) -> Any:
        shape = self.window.output_shape(x.shape, weight.shape[-1])
        packed = self.library.fixed_weights and self.groups == 1 and self.family != "depthwise"
        operands = x, dense.packed(self.library, weight) if packed else weight, *added
        return self._call("conv", operands, shape, packed=packed, **options)

    def _adjoint(self, y: Array, weight: Array, *added: Array | None, **options: Any) -> Any:
        shape = len(y), *self.window.sizes, self.groups * weight.shape[-2]
        return self._call("input_gradient", (y, weight, *added), shape, **options)

    def _call(
        self,
        kernel: str,
        operands: tuple[Array | None, ...],
        shape: Shape,
        *,
        activation: Activation | None = None,
        keep: bool = False,
        packed: bool = False,
    ) -> Any:
        """Run one of the kernels. With ``keep``, its second result is the activation's input."""
        attributes: dict[str, Any] = {"groups": self.groups, "tile": self.tile, "packed": packed}
        attributes |= self.window.attributes | epilogue.attribute(activation)
        results = [shape, shape if keep else None]
        return self.library.call(f"{self.family}_{kernel}", operands, results, **attributes)


def algorithms(library: Library, x: Shape, weight: Shape, window: Window) -> Iterator[Algorithm]:
    """Yield the native convolutions that support these input and weight shapes."""
    if not window.native:
        return
    channels, (*_, inputs, filters) = x[-1], weight
    algorithm = partial(Algorithm, library)
    groups = channels // inputs
    yield algorithm("direct", window, groups, *_direct_cost(library, x, weight, window))
    if inputs == 1 and channels == filters:
        cycles = x[0] * prod(window.outputs) * prod(window.kernel) * library.vectors(filters)
        yield algorithm("depthwise", window, groups, cycles, 4 * 32 * prod(weight))
    if groups == 1 and window.stride == window.dilation == (1, 1):
        for tile in _WINOGRAD_TILES.get(window.kernel, ()):
            costs = _winograd_cost(library, x, weight, window, tile)
            yield algorithm("winograd", window, groups, *costs, tile)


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
    image = max(inputs, outputs)
    at_once = min(x[0] * image, image + 2 * max(1 << 19, 4 * prod(weight)))
    return cycles + 3 * x[0] * inputs / library.lanes, 4 * at_once


def _winograd_cost(
    library: Library, x: Shape, weight: Shape, window: Window, tile: int
) -> tuple[float, int]:
    """The estimated cycles and scratch bytes of a Winograd convolution with this output tile."""
    taps, _, channels, filters = weight
    points = (tile + taps - 1) ** 2
    tiles = x[0] * prod(-(-size // tile) for size in window.outputs)
    inputs, outputs = library.vectors(channels), library.vectors(filters)
    products = tiles * outputs * (0.55 * channels + 1)
    transforms = 5 * tiles * (inputs + outputs) + 4.5 * channels * outputs * -(-tiles // 128)
    # A batch of transformed tiles, and the weight gradient's partial sums.
    floats = points * min(tiles, 128) * inputs * library.lanes + min(16 * prod(weight), 1 << 20)
    return points * (products + transforms), 4 * floats

"""The native CPU kernel for batch normalisation, synchronized across devices."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from singax.kernels.autodiff import differentiable
from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape
from singax.kernels.operation import BY_BATCH, REPLICATED, Operation, accumulator, shapes_match
from singax.kernels.operations import epilogue
from singax.kernels.operations.epilogue import Activation


def operation(
    x: Array,
    scale: Array,
    bias: Array,
    *,
    eps: float,
    residual: Array | None,
    activation: Activation | None,
    axis: tuple[str, ...] | None,
) -> Operation:
    """Describe a call of `Kernels.batch_norm`. ``axis`` names the mesh axes that split the batch."""

    def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
        channels = shape[-1:]
        if activation not in (None, "relu"):
            return
        if library and shapes_match((scale, channels), (bias, channels), (residual, x.shape)):
            yield from _candidates(library, shape, eps=eps, activation=activation, axis=axis)

    plain = partial(reference, eps=eps, activation=activation)
    operands = x, scale, bias, residual
    specs = BY_BATCH, REPLICATED, REPLICATED, BY_BATCH
    result_specs = BY_BATCH, REPLICATED, REPLICATED
    return Operation("batch_norm", plain, operands, candidates, specs, result_specs)


def reference(
    x: Array,
    scale: Array,
    bias: Array,
    residual: Array | None,
    *,
    eps: float,
    activation: Activation | None,
) -> tuple[Array, Array, Array]:
    """The reference form, in plain JAX."""
    axes = tuple(range(x.ndim - 1))
    wide = x.astype(accumulator(x))
    # When the mean is far larger than the deviations, its rounding error can exceed them. Distances
    # from one of the values are then exact, and their mean is small enough to round harmlessly.
    pivot = lax.stop_gradient(wide).max(axes, initial=-np.inf)
    shifted = wide - pivot
    offset = shifted.mean(axes)
    centred = shifted - offset
    variance = jnp.square(centred).mean(axes)
    y = (centred * (scale * lax.rsqrt(variance + eps)) + bias).astype(x.dtype)
    return epilogue.reference(y, None, residual, activation), *lax.stop_gradient(
        (pivot + offset, variance)
    )


def _candidates(
    library: Library,
    shape: Shape,
    *,
    eps: float,
    activation: Activation | None,
    axis: tuple[str, ...] | None,
) -> Iterator[Candidate]:
    """Yield the native batch norm kernel for an input of ``shape`` on one device.

    ``axis`` names the mesh axes that the batch is split over, or is None if it is not split.
    """
    channels, eps, relu = shape[-1], float(eps), activation == "relu"

    def forward(x: Array, scale: Array, bias: Array, residual: Array | None, saving: bool) -> Any:
        [moments] = library.call("moments", [x], [(3, channels)])
        operands = x, _merge(moments, axis) if axis else moments, scale, bias
        [y] = library.call("normalize", [*operands, residual], [shape], eps=eps, relu=relu)
        centre, offset, variance = operands[1]
        # After a residual, only y can tell which elements the relu let through.
        added = None if residual is None else (y if relu else None,)
        return (y, centre + offset, variance), (operands, added)

    def backward(saved: Any, cotangents: Any) -> tuple[Array | None, ...]:
        (operands, added), dy = saved, cotangents[0]
        y = added[0] if added else None
        options: dict[str, Any] = {"eps": eps, "relu": relu and not added}
        results = [(2, channels), None if y is None else shape]
        reuse = None if y is None else {4: 1}
        sums, passed = library.call(
            "normalize_sums", [*operands, dy, y], results, overwrite=reuse, **options
        )
        dy = dy if y is None else passed
        [dx] = library.call(
            "normalize_gradient",
            [*operands, dy, lax.pmean(sums, axis) if axis else sums],
            [shape],
            overwrite={0: 0},
            **options,
        )
        return dx, sums[1], sums[0], dy if added else None

    if shape[:-1]:
        cost = prod(shape[:-1]) * library.vectors(channels)
        yield Candidate("native", differentiable(forward, backward), cost)


def _merge(moments: Array, axis: tuple[str, ...]) -> Array:
    """Combine the moments of equal shards of a batch into those of the whole batch."""
    # Each shard fills its own row, so that one exchange gives every device all the moments.
    table = jnp.zeros((lax.axis_size(axis), *moments.shape), moments.dtype)
    centres, offsets, variances = lax.psum(
        table.at[lax.axis_index(axis)].set(moments), axis
    ).swapaxes(0, 1)
    distances = centres - centres[0] + offsets
    return jnp.stack([centres[0], distances.mean(0), variances.mean(0) + distances.var(0)])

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
    channels = shape[-1]

    def call(
        kernel: str, activation: Activation | None, operands: Any, results: Any, **options: Any
    ) -> Any:
        attributes = epilogue.attribute(activation)
        return library.call(kernel, operands, results, eps=float(eps), **attributes, **options)

    def forward(x: Array, scale: Array, bias: Array, residual: Array | None, saving: bool) -> Any:
        [moments] = library.call("moments", [x], [(3, channels)])
        operands = x, _merge(moments, axis) if axis else moments, scale, bias
        [y] = call("normalize", activation, [*operands, residual], [shape])
        centre, offset, variance = operands[1]
        return (y, centre + offset, variance), (operands, saved_residual(activation, residual, y))

    def backward(saved: Any, cotangents: Any) -> tuple[Array | None, ...]:
        (operands, added), dy = saved, cotangents[0]
        # A relu alone is cheaper to apply in both passes than its gradient is to store.
        stores = activation is not None and (activation != "relu" or bool(added))
        sums, dz = call(
            "normalize_sums",
            activation,
            [*operands, dy, added[0] if added else None],
            [(2, channels), shape if stores else None],
            overwrite={4: 1} if stores else None,
        )
        dz = dz if stores else dy
        [dx] = call(
            "normalize_gradient",
            None if stores else activation,
            [*operands, dz, lax.pmean(sums, axis) if axis else sums],
            [shape],
            overwrite={4 if stores and not added else 0: 0},
        )
        return dx, sums[1], sums[0], dz if added else None

    if shape[:-1]:
        cost = prod(shape[:-1]) * library.vectors(channels)
        yield Candidate("native", differentiable(forward, backward), cost)


def saved_residual(
    activation: Activation | None, residual: Array | None, y: Array
) -> tuple[Array | None, ...]:
    """What the activation's gradient needs after a residual, as one item; without one, no item."""
    if residual is None:
        return ()
    return (y if activation == "relu" else residual if activation else None,)


def _merge(moments: Array, axis: tuple[str, ...]) -> Array:
    """Combine the moments of equal shards of a batch into those of the whole batch."""
    # Each shard fills its own row, so that one exchange gives every device all the moments.
    table = jnp.zeros((lax.axis_size(axis), *moments.shape), moments.dtype)
    centres, offsets, variances = lax.psum(
        table.at[lax.axis_index(axis)].set(moments), axis
    ).swapaxes(0, 1)
    distances = centres - centres[0] + offsets
    return jnp.stack([centres[0], distances.mean(0), variances.mean(0) + distances.var(0)])

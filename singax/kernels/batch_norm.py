"""The native CPU kernel for batch normalisation, synchronized across devices."""

from collections.abc import Iterator
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from singax.kernels.autodiff import differentiable
from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape


def candidates(
    library: Library, shape: Shape, *, eps: float, relu: bool, axis: tuple[str, ...] | None
) -> Iterator[Candidate]:
    """Yield the native batch norm kernel for an input of ``shape`` on one device.

    ``axis`` names the mesh axes that the batch is split over, or is None if it is not split.
    """
    channels, eps = shape[-1], float(eps)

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

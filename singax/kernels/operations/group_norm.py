"""Group normalisation, with a residual and an activation after it."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

from jax import Array

from singax.kernels.autodiff import differentiable
from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape
from singax.kernels.operation import BY_BATCH, REPLICATED, Operation, shapes_match
from singax.kernels.operations import batch_norm, epilogue, layer_norm
from singax.kernels.operations.epilogue import Activation


def operation(
    x: Array,
    scale: Array,
    bias: Array,
    residual: Array | None,
    *,
    groups: int,
    eps: float,
    activation: Activation | None,
) -> Operation:
    """Describe a call of `Kernels.group_norm`."""

    def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
        if library and shapes_match((scale, shape[-1:]), (bias, shape[-1:]), (residual, x.shape)):
            cost = prod(shape[:-1]) * library.vectors(shape[-1])
            yield Candidate("native", _native(library, groups, float(eps), activation), cost)

    plain = partial(reference, groups=groups, eps=eps, activation=activation)
    specs = BY_BATCH, REPLICATED, REPLICATED, BY_BATCH
    return Operation("group_norm", plain, (x, scale, bias, residual), candidates, specs)


def reference(
    x: Array,
    scale: Array,
    bias: Array,
    residual: Array | None,
    *,
    groups: int,
    eps: float,
    activation: Activation | None,
) -> Array:
    """The reference form, in plain JAX."""
    grouped = x.reshape(*x.shape[:-1], groups, x.shape[-1] // groups)
    y = layer_norm.standardised(grouped, (*range(1, x.ndim - 1), -1), eps).reshape(x.shape)
    return epilogue.reference((y * scale + bias).astype(x.dtype), None, residual, activation)


def _native(library: Library, groups: int, eps: float, activation: Activation | None) -> Any:
    options = {"groups": groups, "eps": eps, **epilogue.attribute(activation)}

    def forward(x: Array, scale: Array, bias: Array, residual: Array | None, saving: bool) -> Any:
        results = [x.shape, (len(x), 3, len(scale))]
        y, moments = library.call("group_norm", [x, scale, bias, residual], results, **options)
        return y, ((x, moments, scale, bias), batch_norm.saved_residual(activation, residual, y))

    def backward(saved: Any, dy: Array) -> tuple[Array | None, ...]:
        operands, added = saved
        dx, sums, dz = library.call(
            "group_norm_gradient",
            [*operands, dy, added[0] if added else None],
            [dy.shape, (2, dy.shape[-1]), dy.shape if added else None],
            overwrite={4: 2 if added else 0},
            **options,
        )
        return dx, sums[1], sums[0], dz if added else None

    return differentiable(forward, backward)

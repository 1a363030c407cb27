"""Layer norm and RMS norm, with the dropout and the residual sum that come before them."""

from collections.abc import Iterator
from functools import partial
from math import prod
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from singax.kernels.autodiff import differentiable
from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape
from singax.kernels.operation import BY_BATCH, REPLICATED, Operation, accumulator, shapes_match


def operation(
    x: Array,
    scale: Array,
    bias: Array,
    residual: Array | None,
    kept: Array | None,
    valid: Array | None,
    **options: Any,
) -> Operation:
    """Describe a call of `Kernels.layer_norm`. The ``options`` are those of `reference`."""
    channels, flags = x.shape[-1:], (kept, valid)
    fits = shapes_match(
        (scale, channels),
        (bias, channels),
        (residual, x.shape),
        (kept, x.shape),
        (valid, x.shape[:-1]),
    ) and all(each is None or each.dtype == bool for each in flags)

    def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
        if library and fits:
            cost = prod(shape[:-1]) * library.vectors(shape[-1])
            yield Candidate("native", _native(library, **options), cost)

    operands = x, scale, bias, residual, kept, valid
    specs = BY_BATCH, REPLICATED, REPLICATED, BY_BATCH, BY_BATCH, BY_BATCH
    plain = partial(reference, **options)
    return Operation("layer_norm", plain, operands, candidates, specs, integers=flags)


def reference(
    x: Array,
    scale: Array,
    bias: Array,
    residual: Array | None,
    kept: Array | None,
    valid: Array | None,
    *,
    eps: float,
    centred: bool,
    rate: float,
    return_sum: bool,
) -> Any:
    """The reference form, in plain JAX."""
    if kept is not None:
        x = jnp.where(kept, x / (1 - rate), 0)
    if residual is not None:
        x = x + residual
    rows = x if valid is None else jnp.where(valid[..., None], x, 0)
    y = (standardised(rows, (-1,), eps, centred=centred) * scale + bias).astype(x.dtype)
    return (y, x) if return_sum else y


def standardised(x: Array, axes: tuple[int, ...], eps: float, *, centred: bool = True) -> Array:
    """``x``, less its mean if ``centred``, over its root mean square; in at least float32."""
    x = x.astype(accumulator(x))
    if centred:
        # The second subtraction removes the rounding error of a mean that dwarfs the deviations.
        x = x - lax.stop_gradient(x.mean(axes, keepdims=True))
        x = x - x.mean(axes, keepdims=True)
    return x * lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + eps)


def _native(library: Library, *, eps: float, centred: bool, rate: float, return_sum: bool) -> Any:
    options: dict[str, Any] = {"centred": centred, "rate": float(rate)}

    def forward(x: Array, scale: Array, bias: Array, *rest: Any, saving: bool) -> Any:
        residual, kept, valid = rest
        stores_sum = (residual is not None or kept is not None) and (saving or return_sum)
        y, total, statistics = library.call(
            "layer_norm",
            [x, scale, kept, valid, bias, residual],
            [x.shape, x.shape if stores_sum else None, (*x.shape[:-1], 3) if saving else None],
            overwrite={0: 1} if stores_sum and kept is not None else None,
            eps=float(eps),
            **options,
        )
        total = total if stores_sum else x
        # Of the residual, the backward pass needs to know only whether there was one.
        saved = (total, scale, kept, valid, statistics), None if residual is None else ()
        return (y, total) if return_sum else y, saved

    def backward(saved: Any, cotangents: Any) -> tuple[Array | None, ...]:
        operands, added = saved
        dy, skipped = cotangents if return_sum else (cotangents, None)
        dropped = operands[2] is not None
        dsum, dx, dbias, dscale = library.call(
            "layer_norm_gradient",
            [*operands, dy, skipped],
            [dy.shape, dy.shape if dropped else None, dy.shape[-1:], dy.shape[-1:]],
            overwrite={5: 0, 6: 1} if dropped and return_sum else {5: 0},
            **options,
        )
        return dx if dropped else dsum, dscale, dbias, None if added is None else dsum, None, None

    return differentiable(forward, backward)

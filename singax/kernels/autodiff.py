"""Reverse-mode derivatives for native kernels, which JAX cannot differentiate itself.

``jax.custom_vjp`` would suffice for gradients, but in forward mode or for a second derivative its
errors speak of JAX's internals. Here the derivative is a linear primitive that can only be
transposed, so every other use gets one message that says what to do.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jax.tree import unflatten

from singax.base.errors import InputError


def differentiable(
    forward: Callable[..., tuple[Any, Any]], backward: Callable[[Any, Any], Sequence[Array | None]]
) -> Callable[..., Any]:
    """Join a forward and a backward pass into a function that jit, grad and vmap accept.

    Args:
        forward: ``forward(*operands, saving)`` returns the results, and what ``backward`` needs.
            ``saving`` is false when no gradient will be taken.
        backward: ``backward(saved, cotangents)`` returns a gradient for each operand, and None for
            an operand that is None or not floating-point. XLA drops the calls whose results go
            unused.
    """

    @jax.custom_jvp
    def function(*operands: Any) -> Any:
        return forward(*operands, saving=False)[0]

    @function.defjvp
    def _(operands: tuple[Any, ...], tangents: tuple[Any, ...]) -> tuple[Any, Any]:
        results, saved = not_differentiable(partial(forward, saving=True))(*operands)
        flat_results, results_tree = jax.tree.flatten(results)
        flat_saved, saved_tree = jax.tree.flatten(saved)

        def transpose(saved: Sequence[Array], cotangents: Sequence[Array]) -> list[Array]:
            trees = unflatten(saved_tree, saved), unflatten(results_tree, cotangents)
            return jax.tree.leaves(not_differentiable(backward)(*trees))

        flat_tangents = _derivative.bind(
            *flat_saved,
            *(each for each in jax.tree.leaves(tangents) if each.dtype != jax.dtypes.float0),
            saved=len(flat_saved),
            transpose=transpose,
            shapes=tuple(result.shape for result in flat_results),
        )
        return results, unflatten(results_tree, flat_tangents)

    return function


def _refuse(*_: Any, **__: Any) -> NoReturn:
    raise InputError(
        "the native CPU kernels have no forward-mode or second derivatives",
        hint="turn them off with --set train.kernels=reference",
    )


def not_differentiable(function: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap ``function`` so that differentiating it raises a clear `InputError`."""
    guarded = jax.custom_jvp(lambda *operands: function(*operands))
    guarded.defjvp(_refuse)
    return guarded


def _abstract_eval(*operands: Any, shapes: Sequence[tuple[int, ...]], **_: Any) -> list[Any]:
    return [jax.core.ShapedArray(shape, operands[-1].dtype) for shape in shapes]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, saved: int, transpose: Any, **_: Any
) -> list[Array | None]:
    """The transpose rule of the derivative primitive: run the kernel's backward pass."""
    gradients = transpose(operands[:saved], [ad.instantiate_zeros(each) for each in cotangents])
    return [
        gradient if ad.is_undefined_primal(operand) else None
        for gradient, operand in zip([None] * saved + gradients, operands, strict=True)
    ]


def _batch(
    operands: Sequence[Array],
    axes: Sequence[int | None],
    *,
    saved: int,
    transpose: Any,
    shapes: Any,
) -> tuple[Sequence[Array], list[int]]:
    """The ``vmap`` rule of the derivative primitive."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    stacked = [
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    ]
    shapes = tuple((size, *shape) for shape in shapes)
    results = _derivative.bind(*stacked, saved=saved, transpose=jax.vmap(transpose), shapes=shapes)
    return results, [0] * len(results)


# Maps the forward pass's residuals and the operands' tangents to the results' tangents.
_derivative = Primitive("kernel_derivative")
_derivative.multiple_results = True
_derivative.def_abstract_eval(_abstract_eval)
_derivative.def_impl(_refuse)
mlir.register_lowering(_derivative, _refuse)
ad.primitive_jvps[_derivative] = _refuse
ad.primitive_transposes[_derivative] = _transpose
batching.primitive_batchers[_derivative] = _batch

"""Elementwise functions and matrix products of other layers' outputs."""

from collections.abc import Callable
from typing import ClassVar, Literal

import jax.numpy as jnp
from jax import Array

from singax.base.errors import InputError
from singax.kernels import extrema
from singax.layers import masks
from singax.layers.layer import Arrays, Context, Inputs, Layer, Result, Spec, register_layer


def _as_numbers(compare: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    return lambda a, b: compare(a, b).astype(jnp.result_type(a, b))


UNARY: dict[str, Callable[..., Array]] = {
    "sign": jnp.sign,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "ceil": jnp.ceil,
    "floor": jnp.floor,
}
BINARY: dict[str, Callable[..., Array]] = {
    "add": jnp.add,
    "subtract": jnp.subtract,
    "multiply": jnp.multiply,
    "divide": jnp.divide,
    "power": jnp.power,
    "maximum": extrema.maximum,
    "minimum": extrema.minimum,
    "less": _as_numbers(jnp.less),
    "less_equal": _as_numbers(jnp.less_equal),
    "equal": _as_numbers(jnp.equal),
    "not_equal": _as_numbers(jnp.not_equal),
}


@register_layer("math")
class Math(Layer):
    """Applies an elementwise NumPy function to one or two inputs. A comparison gives 1 or 0.

    Two inputs must have the same number of axes. An axis of size 1 in either is broadcast.
    """

    function: Literal[tuple(UNARY | BINARY)]  # type: ignore[valid-type]
    """The function to apply. ``sign``, ``sin``, ``cos``, ``ceil`` and ``floor`` take one input, and
    the others two.
    """

    arity: ClassVar = (1, 2)

    def check(self, *inputs: Spec) -> None:
        if len(inputs) != (count := 1 if self.function in UNARY else 2):
            raise InputError(f"{self.function} takes {count} input(s), not {len(inputs)}")
        a, b = inputs[0].shape, inputs[-1].shape
        if len(a) != len(b) or any(m != n and 1 not in (m, n) for m, n in zip(a, b, strict=True)):
            raise InputError(
                "its inputs do not broadcast", hint="a reshape layer can add axes of size 1"
            )

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        if self.function in ("divide", "power"):  # a 0 in the padding would put NaN in gradients
            pairs = zip(inputs, context.masks, strict=True)
            inputs = tuple(masks.fill(x, mask, 1) for x, mask in pairs)
        return ((UNARY | BINARY)[self.function](*inputs),), state


@register_layer("matmul")
class Matmul(Layer):
    """Batched matrix product of two inputs: ``a @ b``.

    ``[batch, ..., n, k]`` and ``[batch, ..., k, m]`` give ``[batch, ..., n, m]``.
    """

    arity: ClassVar = (2, 2)

    def check(self, *inputs: Spec) -> None:
        a, b = (x.shape for x in inputs)
        if min(len(a), len(b)) < 3 or a[:-2] != b[:-2] or a[-1] != b[-2]:
            raise InputError(
                "its inputs should be [batch, ..., n, k] and [batch, ..., k, m]",
                hint="a dense layer multiplies by a learned matrix",
            )

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        a, b = (masks.fill(x, mask) for x, mask in zip(inputs, context.masks, strict=True))
        return (a @ b,), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return context.masks[0]

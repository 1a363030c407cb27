"""Layers that combine several inputs: sums, elementwise operations and concatenation."""

import functools
import operator
from collections.abc import Callable
from typing import ClassVar, Literal

import jax.numpy as jnp
from jax import Array

from singax.base.errors import InputError
from singax.base.options import Integer
from singax.kernels import extrema
from singax.layers.layer import Arrays, Context, Inputs, Layer, Result, Spec, register_layer
from singax.layers.shapes import feature_axis

_COMBINE: dict[str, Callable[[Array, Array], Array]] = {
    "sum": jnp.add,
    "product": jnp.multiply,
    "max": extrema.maximum,
}


def check_same_shape(*inputs: Spec) -> None:
    """Raise an `InputError`, with a hint for a residual connection, if the shapes differ."""
    first = inputs[0].shape
    other = next((x.shape for x in inputs if x.shape != first), None)
    if other is None:
        return
    if len(first) > 2 and len(first) == len(other):
        stride = " with the stride of the other branch" if first[1:-1] != other[1:-1] else ""
        hint = f"give the shortcut a 1x1 conv{stride}, so that sizes and channels agree"
    else:
        hint = "give one branch a dense layer with the units of the other, or use concat"
    raise InputError("its inputs differ in shape", hint=hint)


@register_layer("add")
class Add(Layer):
    """Elementwise sum of inputs of the same shape, as in a residual connection."""

    arity: ClassVar = (2, None)

    def check(self, *inputs: Spec) -> None:
        check_same_shape(*inputs)

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return (functools.reduce(operator.add, inputs),), state


@register_layer("eltwise")
class Eltwise(Layer):
    """Elementwise weighted sum, product or maximum of inputs of the same shape."""

    operation: Literal["sum", "product", "max"] = "sum"
    """The elementwise operation that combines the inputs."""
    coefficients: tuple[float, ...] | None = None
    """A factor for each input of a sum: ``[1, -1]`` subtracts."""

    arity: ClassVar = (2, None)

    def check(self, *inputs: Spec) -> None:
        check_same_shape(*inputs)
        if self.coefficients is None:
            return
        if self.operation != "sum":
            raise InputError(
                f"coefficients are for a sum, not a {self.operation}",
                hint="remove them, or scale an input with a power layer",
            )
        if len(self.coefficients) != len(inputs):
            raise InputError(
                f"it has {len(self.coefficients)} coefficients for {len(inputs)} inputs",
                hint="give one for each input",
            )

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        if self.coefficients is not None:
            inputs = tuple(c * x for c, x in zip(self.coefficients, inputs, strict=True))
        return (functools.reduce(_COMBINE[self.operation], inputs),), state


@register_layer("concat")
class Concat(Layer):
    """Concatenates its inputs along one axis.

    Padded sequences that are joined along time keep their padding where it was, still masked.
    """

    axis: Integer = -1
    """The axis to concatenate along. Axis 0 is the batch."""

    arity: ClassVar = (2, None)
    moves_only: ClassVar = True

    def check(self, *inputs: Spec) -> None:
        axis = feature_axis(self.axis, inputs[0])
        if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in inputs}) > 1:
            raise InputError(
                f"its inputs differ in more than axis {self.axis}",
                hint="flatten them first, or give both branches the same strides and padding",
            )

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return (jnp.concatenate(inputs, self.axis),), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        if feature_axis(self.axis, output) != 1 or all(m is None for m in context.masks):
            return super().mask(output, inputs, context)
        pieces = zip(inputs, context.masks, strict=True)
        return jnp.hstack([jnp.ones(x.shape[:2], bool) if m is None else m for x, m in pieces])

"""Layers that join several inputs."""

import functools
import operator
from typing import ClassVar

import jax.numpy as jnp

from singax.base.errors import InputError
from singax.base.options import Integer
from singax.layers.layer import Arrays, Context, Inputs, Layer, Result, Spec, register_layer
from singax.layers.shapes import feature_axis


def check_same_shape(*inputs: Spec) -> None:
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
    """The sum of inputs of one shape."""

    arity: ClassVar = (2, None)

    def check(self, *inputs: Spec) -> None:
        check_same_shape(*inputs)

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return (functools.reduce(operator.add, inputs),), state


@register_layer("concat")
class Concat(Layer):
    """The inputs side by side along one axis."""

    arity: ClassVar = (2, None)
    axis: Integer = -1

    def check(self, *inputs: Spec) -> None:
        axis = feature_axis(self.axis, inputs[0])
        if len({(x.ndim, x.shape[:axis], x.shape[axis + 1 :]) for x in inputs}) > 1:
            raise InputError(
                f"its inputs differ in more than axis {self.axis}",
                hint="flatten them first, or give both branches the same strides and padding",
            )

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return (jnp.concatenate(inputs, self.axis),), state

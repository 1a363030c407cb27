"""Layers that scale or shift their input, by learned values or by another layer's output."""

from typing import ClassVar

from jax import Array

from singax.base.errors import InputError
from singax.layers.initializers import Constant
from singax.layers.layer import Arrays, Context, Inputs, Layer, Param, Result, Spec, register_layer
from singax.layers.shapes import Axes, feature_axes, show


class _Broadcast(Layer):
    """Base class for layers that broadcast a parameter, or a second input, over the first input."""

    axis: Axes = -1
    """The axis or axes along which the values vary; they are broadcast over the others. ``[]``
    gives a single value.
    """

    arity: ClassVar = (1, 2)

    def _sizes(self, x: Spec) -> tuple[int, ...]:
        return tuple(x.shape[axis] for axis in feature_axes(self.axis, x))

    def check(self, *inputs: Spec) -> None:
        sizes = self._sizes(inputs[0])
        if len(inputs) == 2 and _without_ones(inputs[1].shape[1:]) != _without_ones(sizes):
            raise InputError(
                f"its second input should be {show((inputs[0].shape[0], *sizes))}",
                hint="list under axis the first input's axes that the second input has too",
            )

    def _constant_param(self, x: Spec, value: float) -> Param:
        return Param(self._sizes(x) or (1,), Constant(value=value))

    def _expanded(self, values: Array, x: Array, rows: int = 1) -> Array:
        """Reshape ``values`` so that they broadcast against ``x`` along the layer's axes."""
        axes = feature_axes(self.axis, x)
        return values.reshape(rows, *(x.shape[a] if a in axes else 1 for a in range(1, x.ndim)))

    def _operand(self, name: str, params: Arrays, inputs: Inputs) -> Array:
        """The second input if there is one, or else the parameter ``name``, ready to broadcast."""
        x = inputs[0]
        if len(inputs) == 2:
            return self._expanded(inputs[1], x, x.shape[0])
        return self._expanded(params[name], x)


def _without_ones(sizes: tuple[int, ...]) -> list[int]:
    return [size for size in sizes if size != 1]


@register_layer("scale")
class Scale(_Broadcast):
    """Per-channel scaling: ``x * scale``, where ``scale`` is learned and starts at 1.

    A second input replaces ``scale`` and gives each example its own factors, as in
    squeeze-and-excitation: ``[batch, height, width, channels]`` times ``[batch, channels]``.
    """

    bias: bool = False
    """Whether to add a learned ``bias``, which starts at 0, after scaling."""

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        scale = {} if inputs[1:] else {"scale": self._constant_param(inputs[0], 1)}
        return scale | ({"bias": self._constant_param(inputs[0], 0)} if self.bias else {})

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        x = inputs[0]
        if feature_axes(self.axis, x) == (x.ndim - 1,):
            factor = inputs[1].reshape(x.shape[0], -1) if inputs[1:] else params["scale"]
            y = context.kernels.scale(x, factor)
        else:
            y = x * self._operand("scale", params, inputs)
        return (y + self._expanded(params["bias"], y) if self.bias else y,), state


@register_layer("bias")
class Bias(_Broadcast):
    """Per-channel offset: ``x + bias``, where ``bias`` is learned and starts at 0.

    A second input replaces ``bias`` and gives each example its own offsets.
    """

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return {} if inputs[1:] else {"bias": self._constant_param(inputs[0], 0)}

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return (inputs[0] + self._operand("bias", params, inputs),), state

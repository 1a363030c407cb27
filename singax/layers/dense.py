"""The fully connected layer."""

from collections.abc import Callable
from functools import partial
from typing import Any

from jax import Array

from singax.base.options import Count
from singax.layers.initializers import Constant, Xavier
from singax.layers.layer import Arrays, Context, Inputs, KernelLayer, Param, Spec, register_layer
from singax.layers.shapes import check_features


@register_layer("dense")
class Dense(KernelLayer):
    """Fully connected (linear) layer: ``x @ weight + bias``, on the last axis.

    ``[batch, ..., in]`` becomes ``[batch, ..., units]``. ``weight`` is ``[in, units]`` and starts
    uniform with variance ``1 / in``. ``bias`` starts at 0. To connect a whole image, put a
    ``flatten`` layer first.
    """

    units: Count
    """The number of output features."""
    bias: bool = True
    """Whether to add a learned ``bias`` to each output feature."""

    def check(self, *inputs: Spec) -> None:
        check_features(inputs[0])

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        weight = {"weight": Param((inputs[0].shape[-1], self.units), Xavier())}
        return weight | ({"bias": Param((self.units,), Constant())} if self.bias else {})

    def bind(self, params: Arrays, state: Arrays, x: Array, context: Context) -> Callable[..., Any]:
        weight, bias = params["weight"], params.get("bias")
        if x.ndim == 2:  # a masked [batch, time] input: its padding must not reach the sum
            x = context.filled(x)
        return partial(context.kernels.dense, x, weight, bias)

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return context.masks[0] if output.ndim > 2 else None

"""Fully connected layers."""

import jax
from jax import Array

from singax.base.options import Count
from singax.layers.initializers import Constant, Xavier
from singax.layers.layer import Arrays, Context, Fusable, Inputs, Param, Spec, register_layer
from singax.layers.shapes import check_features


@register_layer("dense")
class Dense(Fusable):
    """``x @ weight + bias`` on the last axis: ``[batch, ..., in]`` to ``[batch, ..., units]``.

    ``weight`` is ``[in, units]``. Put a ``flatten`` first to connect a whole image.
    """

    units: Count
    """The number of outputs."""
    bias: bool = True
    """Whether to add a learned ``bias``."""

    def check(self, *inputs: Spec) -> None:
        check_features(inputs[0])

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        weight = {"weight": Param((inputs[0].shape[-1], self.units), Xavier())}
        return weight | ({"bias": Param((self.units,), Constant())} if self.bias else {})

    def forward(
        self,
        params: Arrays,
        state: Arrays,
        x: Array,
        context: Context,
        *,
        residual: Array | None = None,
        relu: bool = False,
    ) -> tuple[Array, Arrays]:
        weight, bias = params["weight"], params.get("bias")
        if x.ndim == 2:  # A mask here means that the features are the positions.
            x = context.filled(x)
        if residual is None:
            return context.kernels.dense(x, weight, bias, relu=relu), state
        y = context.kernels.dense(x, weight, bias) + residual
        return jax.nn.relu(y) if relu else y, state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return context.masks[0] if output.ndim > 2 else None

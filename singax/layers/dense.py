"""Fully connected layers."""

import jax
from jax import Array

from singax.base.errors import InputError
from singax.base.options import Count
from singax.layers.initializers import Constant, Xavier
from singax.layers.layer import Arrays, Context, Fusable, Param, Spec, register_layer


@register_layer("dense")
class Dense(Fusable):
    """``x @ weight + bias`` on the last axis: ``[batch, ..., in]`` to ``[batch, ..., units]``.

    ``weight`` is ``[in, units]``. Put a ``flatten`` first to connect a whole image.
    """

    units: Count
    bias: bool = True

    def check(self, *inputs: Spec) -> None:
        if inputs[0].ndim < 2:
            raise InputError("its input has no feature axis", hint="put a flatten layer before it")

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
        if residual is None:
            return context.kernels.dense(x, weight, bias, relu=relu), state
        y = context.kernels.dense(x, weight, bias) + residual
        return jax.nn.relu(y) if relu else y, state

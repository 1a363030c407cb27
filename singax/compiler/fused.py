"""The fused layers that compiler passes create. A job file cannot name them."""

from typing import ClassVar

from jax import Array
from pydantic import InstanceOf

from singax.layers import BatchNorm, Conv, Dense, masks
from singax.layers.layer import Arrays, Context, Fusable, Inputs, Layer, Param, Result, Spec, State

NORM = "norm_"


class Folded(Fusable):
    """A conv or dense layer with the following batch norm folded into its weight and bias."""

    linear: InstanceOf[Conv] | InstanceOf[Dense]
    norm: InstanceOf[BatchNorm]

    def _channels(self, x: Spec) -> Spec:
        return Spec((1, self.linear.parameters(x)["weight"].shape[-1]), x.dtype)

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        norm = self.norm.parameters(self._channels(inputs[0]))
        return self.linear.parameters(*inputs) | {NORM + k: v for k, v in norm.items()}

    def state(self, *inputs: Spec) -> dict[str, State]:
        return self.norm.state(self._channels(inputs[0]))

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
        norm = {name: params[NORM + name] for name in ("scale", "bias") if NORM + name in params}
        gain, offset = self.norm.affine(norm, state)
        folded = {"weight": params["weight"] * gain, "bias": params.get("bias", 0) * gain + offset}
        folded = {name: array.astype(x.dtype) for name, array in folded.items()}
        y, _ = self.linear.forward(folded, {}, x, context, residual=residual, relu=relu)
        return y, state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return self.linear.mask(output, inputs, context)


class Fused(Layer):
    """A layer fused with a residual sum, a ReLU or both: ``relu(first(x) + residual)``.

    The residual is an optional second input.
    """

    arity: ClassVar = (1, 2)
    first: InstanceOf[Fusable]
    relu: bool = False

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        return self.first.parameters(inputs[0])

    def state(self, *inputs: Spec) -> dict[str, State]:
        return self.first.state(inputs[0])

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        residual = inputs[1] if len(inputs) > 1 else None
        y, state = self.first.forward(
            params, state, inputs[0], context, residual=residual, relu=self.relu
        )
        return (y,), state

    def mask(self, output: Array, inputs: Inputs, context: Context) -> Array | None:
        return masks.intersection(
            [self.first.mask(output, inputs[:1], context), *context.masks[1:]]
        )

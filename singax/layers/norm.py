"""Normalisation."""

import math

import jax
import jax.numpy as jnp
from jax import Array

from singax.base.errors import InputError
from singax.base.options import Fraction, Positive
from singax.layers.initializers import Constant
from singax.layers.layer import Arrays, Context, Fusable, Param, Spec, State, register_layer


@register_layer("batch_norm")
class BatchNorm(Fusable):
    """``(x - mean) / sqrt(var + eps) * scale + bias`` for each channel (the last axis).

    Training uses the statistics of the batch, masked positions aside, and keeps their moving
    averages in ``mean`` and ``var`` (unbiased, as in PyTorch). Other phases, and a frozen layer,
    use those averages.
    """

    momentum: Fraction = 0.9
    """The share of the old average that is kept. PyTorch's ``momentum`` is one minus this."""
    eps: Positive = 1e-5

    def check(self, *inputs: Spec) -> None:
        if inputs[0].ndim < 2:
            raise InputError("its input has no channel axis", hint="put a flatten layer before it")

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        channels = inputs[0].shape[-1:]
        return {"scale": Param(channels, Constant(value=1)), "bias": Param(channels, Constant())}

    def state(self, *inputs: Spec) -> dict[str, State]:
        channels = inputs[0].shape[-1:]
        return {"mean": State(channels), "var": State(channels, fill=1)}

    def affine(self, params: Arrays, statistics: Arrays) -> tuple[Array, Array]:
        """The gain and offset that the layer amounts to under fixed statistics."""
        gain = params["scale"] * jax.lax.rsqrt(statistics["var"] + self.eps)
        return gain, params["bias"] - statistics["mean"] * gain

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
        learning = context.training and not context.frozen
        valid = context.valid(x)
        if learning and valid is None:
            y, mean, var = context.kernels.batch_norm(
                x, params["scale"], params["bias"], eps=self.eps, residual=residual, relu=relu
            )
            return y, self._averaged(state, mean, var, math.prod(x.shape[:-1]))
        mean, var = state["mean"], state["var"]
        if learning and valid is not None:
            mean, var, count = _masked_moments(x.astype(mean.dtype), valid)
            state = jax.lax.stop_gradient(self._averaged(state, mean, var, count))
        gain = params["scale"] * jax.lax.rsqrt(var + self.eps)
        y = ((x - mean) * gain + params["bias"]).astype(x.dtype)
        y = y if residual is None else y + residual
        return jax.nn.relu(y) if relu else y, state

    def _averaged(self, state: Arrays, mean: Array, var: Array, count: Array | int) -> Arrays:
        batch = {"mean": mean, "var": var * (count / jnp.maximum(count - 1, 1))}
        return {k: self.momentum * state[k] + (1 - self.momentum) * batch[k] for k in batch}


def _masked_moments(x: Array, valid: Array) -> tuple[Array, Array, Array]:
    axes = tuple(range(x.ndim - 1))
    count = jnp.maximum(jnp.broadcast_to(valid, x.shape).sum(axes), 1)
    mean = x.sum(axes, where=valid) / count
    return mean, jnp.square(x - mean).sum(axes, where=valid) / count, count

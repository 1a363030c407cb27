"""Recurrent layers. The formulas and the order of the gates are PyTorch's."""

import math
from typing import ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from singax.base.options import Count
from singax.layers.initializers import Constant, Uniform
from singax.layers.layer import (
    Arrays,
    Context,
    Inputs,
    Layer,
    Param,
    Result,
    Spec,
    State,
    register_layer,
)
from singax.layers.shapes import check_sequence

Carry = tuple[Array, ...]
_REVERSE = "reverse_"


class _Recurrent(Layer):
    units: Count
    """The size of the hidden state."""
    bidirectional: bool = False
    """Also read backwards, with parameters named ``reverse_*``, and give ``2 * units`` features."""

    gates: ClassVar[int]
    carried: ClassVar[tuple[str, ...]] = ("hidden",)

    def check(self, *inputs: Spec) -> None:
        check_sequence(inputs[0])

    def _one_direction(self, features: int) -> dict[str, Param]:
        limit, width = 1 / math.sqrt(self.units), self.gates * self.units
        uniform = Uniform(low=-limit, high=limit)
        return {
            "weight": Param((features, width), uniform),
            "hidden_weight": Param((self.units, width), uniform),
            "bias": Param((width,), Constant()),
        }

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        forward = self._one_direction(inputs[0].shape[-1])
        reverse = {_REVERSE + name: param for name, param in forward.items()}
        return forward | reverse if self.bidirectional else forward

    def state(self, *inputs: Spec) -> dict[str, State]:
        return dict.fromkeys(self.carried, State((inputs[0].shape[0], self.units), carry=True))

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        x, mask = context.filled(inputs[0]), context.masks[0]
        start = tuple(state[name].astype(x.dtype) for name in self.carried)
        y, carry = self._scan(params, x, start, mask, context)
        if self.bidirectional:
            # The reverse direction starts in the future, so nothing is carried into it.
            reverse = {k.removeprefix(_REVERSE): v for k, v in params.items() if _REVERSE in k}
            zeros = tuple(map(jnp.zeros_like, start))
            flipped_mask = None if mask is None else mask[:, ::-1]
            backwards, _ = self._scan(reverse, x[:, ::-1], zeros, flipped_mask, context)
            y = jnp.concatenate([y, backwards[:, ::-1]], -1)
        return (y,), dict(zip(self.carried, carry, strict=True))

    def _scan(
        self, params: Arrays, x: Array, carry: Carry, mask: Array | None, context: Context
    ) -> tuple[Array, Carry]:
        def step(h: Array, at: tuple[Array, Array | None]) -> tuple[Array, Array]:
            projected, real = at
            new = self._cell(params, projected, h)
            if real is None:
                return new, new
            return jnp.where(real[:, None], new, h), jnp.where(real[:, None], new, 0)

        projected = context.kernels.dense(x.swapaxes(0, 1), params["weight"], params["bias"])
        h, y = jax.lax.scan(step, carry[0], (projected, None if mask is None else mask.T))
        return y.swapaxes(0, 1), (h,)

    def _cell(self, params: Arrays, projected: Array, h: Array) -> Array:
        raise NotImplementedError


@register_layer("rnn")
class Rnn(_Recurrent):
    """``h' = tanh(x @ weight + bias + h @ hidden_weight)`` at each position.

    ``[batch, time, features]`` becomes ``[batch, time, units]``. A masked position keeps ``h``
    and gives zeros; so it does in ``gru`` and ``lstm``.
    """

    gates: ClassVar = 1

    def _cell(self, params: Arrays, projected: Array, h: Array) -> Array:
        return jnp.tanh(projected + h @ params["hidden_weight"])


@register_layer("gru")
class Gru(_Recurrent):
    """A gated recurrent unit: ``[batch, time, features]`` to ``[batch, time, units]``.

    The gates are reset, update and candidate. The reset gate multiplies
    ``h @ hidden_weight + hidden_bias``, and ``h' = update * h + (1 - update) * candidate``.
    """

    gates: ClassVar = 3

    def _one_direction(self, features: int) -> dict[str, Param]:
        return super()._one_direction(features) | {"hidden_bias": Param((self.units,), Constant())}

    def _cell(self, params: Arrays, projected: Array, h: Array) -> Array:
        x_reset, x_update, x_new = jnp.split(projected, 3, -1)
        h_reset, h_update, h_new = jnp.split(h @ params["hidden_weight"], 3, -1)
        reset, update = jax.nn.sigmoid(x_reset + h_reset), jax.nn.sigmoid(x_update + h_update)
        candidate = jnp.tanh(x_new + reset * (h_new + params["hidden_bias"]))
        return update * h + (1 - update) * candidate


@register_layer("lstm")
class Lstm(_Recurrent):
    """Long short-term memory: ``[batch, time, features]`` to ``[batch, time, units]``.

    The gates are input, forget, candidate and output. ``bias`` is the sum of PyTorch's two.
    """

    gates: ClassVar = 4
    carried: ClassVar = ("hidden", "cell")

    def _scan(
        self, params: Arrays, x: Array, carry: Carry, mask: Array | None, context: Context
    ) -> tuple[Array, Carry]:
        weights = params["weight"], params["hidden_weight"], params["bias"]
        return context.kernels.lstm(x, *weights, (carry[0], carry[1]), mask=mask)

"""The native CPU LSTM: one matrix product for all inputs, then one call for the recurrence."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array

from singax.kernels import dense
from singax.kernels.autodiff import differentiable
from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape
from singax.kernels.reference import Carry


def candidates(library: Library, x: Shape, units: int) -> Iterator[Candidate]:
    """Yield the native LSTM kernel for an input of shape ``[batch, time, features]``."""
    batch, steps, features = x
    state, states, gates = (batch, units), (batch, steps, units), (batch, steps, 4 * units)

    def forward(x: Array, weights: Any, carry: Carry, mask: Array | None, saving: bool) -> Any:
        weight_in, weight_hidden, bias = weights
        history = states if saving else None
        activated, ys, h, c, h_before, c_before = library.call(
            "lstm",
            [dense.affine(library, x, weight_in, bias), weight_hidden, *carry, mask],
            [gates, states, state, state, history, history],
            overwrite={0: 0},
        )
        return (ys, (h, c)), (x, weights, mask, activated, h_before, c_before)

    def backward(saved: Any, cotangents: Any) -> Any:
        x, (weight_in, weight_hidden, bias), mask, activated, h_before, c_before = saved
        dys, dcarry = cotangents
        dgates, dh, dc = library.call(
            "lstm_gradient",
            [activated, weight_hidden, c_before, dys, *dcarry, mask],
            [gates, state, state],
            overwrite={0: 0},
        )
        dweights = (
            dense.weight_gradient(library, x, dgates),
            dense.weight_gradient(library, h_before, dgates),
            dense.epilogue_gradient(library, dgates, None, bias)[1],
        )
        dmask = None if mask is None else jnp.zeros_like(mask)
        return dense.input_gradient(library, dgates, weight_in), dweights, (dh, dc), dmask

    def function(
        x: Array, w_in: Array, w_hidden: Array, bias: Array, carry: Carry, mask: Array | None
    ) -> Any:
        mask = None if mask is None else mask.astype(x.dtype)
        return differentiable(forward, backward)(x, (w_in, w_hidden, bias), carry, mask)

    cost = batch * steps * (features + units) * library.vectors(4 * units) / 2
    yield Candidate("native", function, cost, workspace=4 * 4 * units * units)

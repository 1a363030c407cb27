"""The native CPU LSTM: one matrix product for all inputs, then one call for the recurrence."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from singax.kernels.autodiff import differentiable
from singax.kernels.choice import Candidate
from singax.kernels.native import Library, Shape
from singax.kernels.operation import BY_BATCH, REPLICATED, Operation, shapes_match
from singax.kernels.operations import dense, epilogue

Carry = tuple[Array, Array]


def operation(
    x: Array,
    weight_in: Array,
    weight_hidden: Array,
    bias: Array,
    carry: Carry,
    mask: Array | None,
) -> Operation:
    """Describe a call of `Kernels.lstm`."""
    units = len(weight_hidden)
    state, gates = (x.shape[0], units), 4 * units
    weights = (
        (weight_in, (x.shape[-1], gates)),
        (weight_hidden, (units, gates)),
        (bias, (gates,)),
    )
    fits = shapes_match(*weights, (carry[0], state), (carry[1], state), (mask, x.shape[:2]))

    def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
        if library and fits:
            yield from _candidates(library, shape, units)

    operands = x, weight_in, weight_hidden, bias, tuple(carry), mask
    specs = BY_BATCH, REPLICATED, REPLICATED, REPLICATED, BY_BATCH, BY_BATCH
    plain = partial(reference)
    return Operation("lstm", plain, operands, candidates, specs, integers=(mask,))


def reference(
    x: Array, weight_in: Array, weight_hidden: Array, bias: Array, carry: Carry, mask: Array | None
) -> tuple[Array, Carry]:
    """The reference form, in plain JAX."""

    def step(carry: Carry, inputs: tuple[Array, Array | None]) -> tuple[Carry, Array]:
        (h, c), (projected, valid) = carry, inputs
        i, f, g, o = jnp.split(projected + h @ weight_hidden, 4, axis=-1)
        cell = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
        y = jax.nn.sigmoid(o) * jnp.tanh(cell)
        if valid is None:
            return (y.astype(h.dtype), cell.astype(c.dtype)), y
        kept = jnp.where(valid, y, h).astype(h.dtype), jnp.where(valid, cell, c).astype(c.dtype)
        return kept, jnp.where(valid, y, 0)

    projected = x.swapaxes(0, 1) @ weight_in + bias
    carry, ys = lax.scan(step, carry, (projected, None if mask is None else mask.T[..., None]))
    return ys.swapaxes(0, 1), carry


def _candidates(library: Library, x: Shape, units: int) -> Iterator[Candidate]:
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
            epilogue.gradient(library, dgates, bias)[1],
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

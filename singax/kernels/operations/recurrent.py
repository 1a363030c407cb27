"""The LSTM and the GRU. Natively: one matrix product for all inputs, then one call for the steps.

With a ``table``, ``x`` is token ids, and the inputs are their rows of the table.
"""

from collections.abc import Callable, Iterator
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
Weights = tuple[Array, Array, Array]
"""The input weight, the hidden weight and the bias."""

_GATES = {"lstm": 4, "gru": 3}
_MAX_KEPT_TABLE = 4 << 20  # the floats of a projected table that a loaded model may keep


def lstm_operation(
    x: Array, weights: Weights, carry: Carry, mask: Array | None, table: Array | None
) -> Operation:
    """Describe a call of `Kernels.lstm`."""
    state = len(x), len(weights[1])
    fits = shapes_match((carry[0], state), (carry[1], state))
    return _operation("lstm", x, weights, [(tuple(carry), BY_BATCH)], mask, table, fits)


def gru_operation(
    x: Array,
    weights: Weights,
    hidden_bias: Array,
    h: Array,
    mask: Array | None,
    table: Array | None,
) -> Operation:
    """Describe a call of `Kernels.gru`."""
    units = len(weights[1])
    fits = shapes_match((hidden_bias, (units,)), (h, (len(x), units)))
    own = [(hidden_bias, REPLICATED), (h, BY_BATCH)]
    return _operation("gru", x, weights, own, mask, table, fits)


def _operation(
    cell: str,
    x: Array,
    weights: Weights,
    own: list[tuple[Any, Any]],
    mask: Array | None,
    table: Array | None,
    fits: bool,
) -> Operation:
    """What the two cells share. ``own`` has a cell's other operands, each with its sharding."""
    units, features = len(weights[1]), (x if table is None else table).shape[-1]
    gates = _GATES[cell] * units
    shapes = (features, gates), (units, gates), (gates,)
    fits &= shapes_match(*zip(weights, shapes, strict=True), (mask, x.shape[:2]))
    fits &= x.ndim == 3 if table is None else x.ndim == table.ndim == 2
    reference, native = (lstm_reference, _lstm) if cell == "lstm" else (gru_reference, _gru)

    def candidates(library: Library | None, shape: Shape) -> Iterator[Candidate]:
        if library and fits:
            cost = shape[0] * shape[1] * (features + units) * library.vectors(gates) / 2
            yield Candidate("native", partial(native, library), cost, workspace=4 * gates * units)

    # Stored runs know an LSTM without a table by a key that leaves it out.
    pairs = [(x, BY_BATCH), *((each, REPLICATED) for each in weights), *own, (mask, BY_BATCH)]
    operands, specs = zip(*pairs, *([] if table is None else [(table, REPLICATED)]), strict=True)
    integers = mask, None if table is None else x
    return Operation(cell, partial(reference), operands, candidates, specs, integers=integers)


def lookup(table: Array, tokens: Array) -> Array:
    """The rows of ``table`` that ``tokens`` select. An id out of range gives NaN, not another row."""
    return table.at[tokens].get(mode="fill", wrap_negative_indices=False)


def lstm_cell(weight_hidden: Array, projected: Array, h: Array, c: Array) -> Carry:
    """One step of an LSTM, from ``x @ weight_in + bias`` and the old state."""
    i, f, g, o = jnp.split(projected + h @ weight_hidden, 4, axis=-1)
    c = jax.nn.sigmoid(f) * c + jax.nn.sigmoid(i) * jnp.tanh(g)
    return jax.nn.sigmoid(o) * jnp.tanh(c), c


def gru_cell(weight_hidden: Array, hidden_bias: Array, projected: Array, h: Array) -> tuple[Array]:
    """One step of a GRU, from ``x @ weight_in + bias`` and the old state."""
    x_r, x_z, x_n = jnp.split(projected, 3, -1)
    h_r, h_z, h_n = jnp.split(h @ weight_hidden, 3, -1)
    r, z = jax.nn.sigmoid(x_r + h_r), jax.nn.sigmoid(x_z + h_z)
    return (z * h + (1 - z) * jnp.tanh(x_n + r * (h_n + hidden_bias)),)


def lstm_reference(
    x: Array,
    weight_in: Array,
    weight_hidden: Array,
    bias: Array,
    carry: Carry,
    mask: Array | None,
    table: Array | None = None,
) -> tuple[Array, Carry]:
    """The reference LSTM, in plain JAX."""
    cell = partial(lstm_cell, weight_hidden)
    return _scan(cell, x, weight_in, bias, carry, mask, table)


def gru_reference(
    x: Array,
    weight_in: Array,
    weight_hidden: Array,
    bias: Array,
    hidden_bias: Array,
    h: Array,
    mask: Array | None,
    table: Array | None = None,
) -> tuple[Array, Array]:
    """The reference GRU, in plain JAX."""
    cell = partial(gru_cell, weight_hidden, hidden_bias)
    ys, (h,) = _scan(cell, x, weight_in, bias, (h,), mask, table)
    return ys, h


def _scan(
    cell: Callable[..., tuple[Array, ...]],
    x: Array,
    weight_in: Array,
    bias: Array,
    carry: tuple[Array, ...],
    mask: Array | None,
    table: Array | None,
) -> tuple[Array, Any]:
    def step(old: Any, inputs: tuple[Array, Array | None]) -> tuple[Any, Array]:
        projected, valid = inputs
        new = cell(projected, *old)
        y = new[0]
        if valid is not None:
            new, y = jax.tree.map(partial(jnp.where, valid), new, old), jnp.where(valid, y, 0)
        return tuple(a.astype(b.dtype) for a, b in zip(new, old, strict=True)), y

    x = x if table is None else lookup(table, x)
    projected = x.swapaxes(0, 1) @ weight_in + bias
    carry, ys = lax.scan(step, carry, (projected, None if mask is None else mask.T[..., None]))
    return ys.swapaxes(0, 1), carry


def _lstm(library: Library, x: Array, *operands: Any) -> tuple[Array, Carry]:
    return _native(library, "lstm", x, operands[:3], *operands[3:])


def _gru(library: Library, x: Array, *operands: Any) -> tuple[Array, Array]:
    hidden_bias, h, *rest = operands[3:]
    carry = h, jnp.broadcast_to(hidden_bias, h.shape)  # the kernel takes it as a constant state
    ys, (h, _) = _native(library, "gru", x, operands[:3], carry, *rest)
    return ys, h


def _native(
    library: Library,
    cell: str,
    x: Array,
    weights: Any,
    carry: Carry,
    mask: Array | None,
    table: Array | None = None,
) -> tuple[Array, Carry]:
    function = differentiable(partial(_forward, library, cell), partial(_backward, library, cell))
    mask = None if mask is None else mask.astype(jnp.float32)
    if table is None:
        return function(x, None, weights, carry, mask)
    # A small vocabulary has fewer rows to project than the batch has.
    kept = library.fixed_weights and len(table) * len(weights[2]) <= _MAX_KEPT_TABLE
    if kept or 2 * len(table) <= x.size:
        return function(table, x.astype(jnp.int32), weights, carry, mask)
    return function(lookup(table, x), None, weights, carry, mask)


def _forward(
    library: Library,
    cell: str,
    x: Array,
    tokens: Array | None,
    weights: Weights,
    carry: Carry,
    mask: Array | None,
    saving: bool,
) -> Any:
    """The forward pass on ``x``, or on the rows of it that ``tokens`` select."""
    weight_in, weight_hidden, bias = weights
    rows, state = (x if tokens is None else tokens).shape[:2], carry[0].shape
    states, gates = (*rows, len(weight_hidden)), (*rows, len(bias))
    projected = dense.affine(library, x, weight_in, bias)
    ys, h, c, *history = library.call(
        cell,
        [projected, tokens, dense.packed(library, weight_hidden), *carry, mask],
        [states, state, state, *([gates, states, states] if saving else [None] * 3)],
        overwrite={0: 3} if saving and tokens is None else None,
    )
    return (ys, (h, c)), (x, tokens, weights, mask, history)


def _backward(library: Library, cell: str, saved: Any, cotangents: Any) -> Any:
    x, tokens, (weight_in, weight_hidden, bias), mask, history = saved
    dys, dcarry = cotangents
    gates, state = history[0].shape, dcarry[0].shape
    # An LSTM adds the input's and the hidden part of its gates, so they have one gradient.
    dinput, dhidden, dh, dc = library.call(
        f"{cell}_gradient",
        [*history, dense.packed(library, weight_hidden, transposed=True), dys, *dcarry, mask],
        [gates, None if cell == "lstm" else gates, state, state],
        overwrite={0: 0},
    )
    dweight_hidden = dense.weight_gradient(library, history[1], dhidden if dhidden.size else dinput)
    if tokens is not None:
        (dinput,) = library.call("sum_by_token", [dinput, tokens], [(len(x), len(bias))])
    dbias = epilogue.gradient(library, dinput, bias)[1]
    dweights = dense.weight_gradient(library, x, dinput), dweight_hidden, dbias
    dmask = None if mask is None else jnp.zeros_like(mask)
    return dense.input_gradient(library, dinput, weight_in), None, dweights, (dh, dc), dmask

"""Recurrent layers: Elman RNN, GRU and LSTM, with PyTorch's formulas and gate order."""

import math
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array

from singax.base.errors import InputError
from singax.base.options import Count
from singax.kernels.operations.recurrent import gru_cell, lstm_cell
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
from singax.layers.shapes import check_sequence, show

Carry = tuple[Array, ...]
_REVERSE = "reverse_"


class _Recurrent(Layer):
    """Base class that scans a recurrent cell over ``[batch, time, features]``."""

    units: Count
    """The size of the hidden state."""
    bidirectional: bool = False
    """Also run over the sequence in reverse, with parameters named ``reverse_*``, and concatenate
    the two outputs to ``2 * units`` features.
    """
    resets: bool = False
    """Take an extra input, ``[batch, time]``, that multiplies the state before each step. A 0
    resets the state.
    """
    static: bool = False
    """Take an extra input, ``[batch, features]``, that is projected by ``static_weight`` and added
    to the gates at every step.
    """
    expose_state: bool = False
    """Take the initial state as the last inputs, and return the final state as extra outputs: the
    hidden state, then an LSTM's cell state.
    """

    arity: ClassVar = (1, 5)
    gates: ClassVar[int]
    """The number of gates, each of which has ``units`` columns in the weights."""
    carried: ClassVar[tuple[str, ...]] = ("hidden",)
    """The names of the state arrays that pass from one step to the next."""

    @property
    def _static_index(self) -> int:
        """The position of the ``static`` input: after the sequence and any ``resets``."""
        return 2 if self.resets else 1

    def check(self, *inputs: Spec) -> None:
        check_sequence(inputs[0])
        rows, time, _ = inputs[0].shape
        wanted: list[tuple[int, ...]] = []
        if self.resets:
            wanted.append((rows, time))
        if self.static:
            static = inputs[min(self._static_index, len(inputs) - 1)]
            wanted.append((rows, *static.shape[-1:]))
        if self.expose_state:
            wanted += [(rows, self.units) for _ in self.carried]
        if [x.shape for x in inputs[1:]] != wanted:
            raise InputError(
                f"after the sequence it takes {' and '.join(map(show, wanted)) or 'no input'}",
                hint="resets, static and expose_state each add inputs, in this order",
            )
        if wanted and self.bidirectional:
            raise InputError("a bidirectional layer takes one input", hint="use one direction")

    def _weight(self, rows: int) -> Param:
        limit = 1 / math.sqrt(self.units)
        return Param((rows, self.gates * self.units), Uniform(low=-limit, high=limit))

    def _one_direction(self, features: int) -> dict[str, Param]:
        return {
            "weight": self._weight(features),
            "hidden_weight": self._weight(self.units),
            "bias": Param((self.gates * self.units,), Constant()),
        }

    def parameters(self, *inputs: Spec) -> dict[str, Param]:
        forward = self._one_direction(inputs[0].shape[-1])
        if self.static:
            forward["static_weight"] = self._weight(inputs[self._static_index].shape[-1])
        reverse = {_REVERSE + name: param for name, param in forward.items()}
        return forward | reverse if self.bidirectional else forward

    def state(self, *inputs: Spec) -> dict[str, State]:
        carry = State((inputs[0].shape[0], self.units), carry=True)
        return {} if self.expose_state else dict.fromkeys(self.carried, carry)

    def __call__(self, params: Arrays, state: Arrays, inputs: Inputs, context: Context) -> Result:
        return self.run(params, state, inputs, context)

    def run(
        self,
        params: Arrays,
        state: Arrays,
        inputs: Inputs,
        context: Context,
        table: Array | None = None,
    ) -> Result:
        """Call the layer. An LSTM or GRU can take token ids, and look them up in ``table``."""
        x, mask = context.filled(inputs[0]), context.masks[0]
        given = inputs[-len(self.carried) :] if self.expose_state else map(state.get, self.carried)
        start = tuple(jnp.asarray(array, (x if table is None else table).dtype) for array in given)
        if self.resets or self.static:
            y, carry = self._steps(params, (x, *inputs[1:]), start, mask, context)
        else:
            y, carry = self._scan(params, x, start, context, mask=mask, table=table)
        if self.bidirectional:
            # The previous batch's state lies at the wrong end for this direction, so start at 0.
            reverse = {k.removeprefix(_REVERSE): v for k, v in params.items() if _REVERSE in k}
            zeros = tuple(map(jnp.zeros_like, start))
            flipped = None if mask is None else mask[:, ::-1]
            backwards, _ = self._scan(
                reverse, x[:, ::-1], zeros, context, mask=flipped, table=table
            )
            y = jnp.concatenate([y, backwards[:, ::-1]], -1)
        if self.expose_state:
            return (y, *carry), state
        return (y,), dict(zip(self.carried, carry, strict=True))

    def _scan(
        self, params: Arrays, x: Array, carry: Carry, context: Context, **options: Any
    ) -> tuple[Array, Carry]:
        """Run one direction over a sequence with no extra inputs, by a kernel if the cell has one.

        ``options`` are the kernel's ``mask`` and ``table``.
        """
        return self._steps(params, (x,), carry, options["mask"], context)

    def _steps(
        self, params: Arrays, inputs: Inputs, carry: Carry, mask: Array | None, context: Context
    ) -> tuple[Array, Carry]:
        """Run one direction with ``lax.scan``, and return all outputs and the final state."""

        def step(old: Carry, at: tuple[Array, Array | None, Array | None]) -> tuple[Carry, Array]:
            projected, kept, valid = at
            before = old if kept is None else tuple(kept[:, None] * part for part in old)
            new = self._cell(params, projected, *before)
            if valid is None:
                return new, new[0]
            held = (jnp.where(valid[:, None], a, b) for a, b in zip(new, old, strict=True))
            return tuple(held), jnp.where(valid[:, None], new[0], 0)

        x = inputs[0].swapaxes(0, 1)
        projected = context.kernels.dense(x, params["weight"], params["bias"])
        if self.static:
            projected += inputs[self._static_index] @ params["static_weight"]
        along = projected, inputs[1].T if self.resets else None, None if mask is None else mask.T
        carry, y = jax.lax.scan(step, carry, along)
        return y.swapaxes(0, 1), carry

    def _cell(self, params: Arrays, projected: Array, *carry: Array) -> Carry:
        """One time step: the new state, hidden state first, from ``x @ weight + bias`` and the old."""
        raise NotImplementedError


@register_layer("rnn")
class Rnn(_Recurrent):
    """Elman recurrent layer: ``[batch, time, features]`` to ``[batch, time, units]``.

    Each step outputs the new hidden state:

        h = tanh(x @ weight + bias + h @ hidden_weight)

    A masked position keeps the state and outputs zeros. The weights start uniform within
    ``1 / sqrt(units)`` of 0, and the bias at 0.
    """

    gates: ClassVar = 1

    def _cell(self, params: Arrays, projected: Array, *carry: Array) -> Carry:
        return (jnp.tanh(projected + carry[0] @ params["hidden_weight"]),)


@register_layer("gru")
class Gru(_Recurrent):
    """Gated recurrent unit (GRU): ``[batch, time, features]`` to ``[batch, time, units]``.

    The gates are reset, update and candidate, in PyTorch's order. Each step outputs ``h``:

        x_r, x_z, x_n = split(x @ weight + bias)
        h_r, h_z, h_n = split(h @ hidden_weight)
        r, z = sigmoid(x_r + h_r), sigmoid(x_z + h_z)
        h = z * h + (1 - z) * tanh(x_n + r * (h_n + hidden_bias))

    A masked position keeps the state and outputs zeros. The weights start uniform within
    ``1 / sqrt(units)`` of 0, and the biases at 0.
    """

    gates: ClassVar = 3

    def _one_direction(self, features: int) -> dict[str, Param]:
        return super()._one_direction(features) | {"hidden_bias": Param((self.units,), Constant())}

    def _scan(
        self, params: Arrays, x: Array, carry: Carry, context: Context, **options: Any
    ) -> tuple[Array, Carry]:
        weights = params["weight"], params["hidden_weight"], params["bias"], params["hidden_bias"]
        y, h = context.kernels.gru(x, *weights, carry[0], **options)
        return y, (h,)

    def _cell(self, params: Arrays, projected: Array, *carry: Array) -> Carry:
        return gru_cell(params["hidden_weight"], params["hidden_bias"], projected, *carry)


@register_layer("lstm")
class Lstm(_Recurrent):
    """Long short-term memory (LSTM): ``[batch, time, features]`` to ``[batch, time, units]``.

    The gates are input, forget, candidate and output, in PyTorch's order. Each step outputs ``h``:

        i, f, g, o = split(x @ weight + bias + h @ hidden_weight)
        c = sigmoid(f) * c + sigmoid(i) * tanh(g)
        h = sigmoid(o) * tanh(c)

    A masked position keeps the state and outputs zeros. The weights start uniform within
    ``1 / sqrt(units)`` of 0. ``bias`` starts at 0, and corresponds to the sum of PyTorch's two
    biases.
    """

    gates: ClassVar = 4
    carried: ClassVar = ("hidden", "cell")

    def _scan(
        self, params: Arrays, x: Array, carry: Carry, context: Context, **options: Any
    ) -> tuple[Array, Carry]:
        weights = params["weight"], params["hidden_weight"], params["bias"]
        return context.kernels.lstm(x, *weights, (carry[0], carry[1]), **options)

    def _cell(self, params: Arrays, projected: Array, *carry: Array) -> Carry:
        return lstm_cell(params["hidden_weight"], projected, *carry)

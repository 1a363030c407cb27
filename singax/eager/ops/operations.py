"""The operations on tensors, as pure functions of arrays."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from singax.base.errors import InputError
from singax.eager.values import Value
from singax.graph.views import channels_last
from singax.layers import Abs, Relu, Sigmoid, Tanh, masks
from singax.layers.arithmetic import BINARY, UNARY
from singax.layers.shapes import show


@dataclass(frozen=True)
class Operation:
    """A pure function of values. Equal operations share their compiled programs."""

    name: str

    def __call__(self, operands: Sequence[Value], platform: str) -> tuple[Value, ...]:
        raise NotImplementedError

    def shown(self, operands: Sequence[Value]) -> Sequence[Value]:
        """The operands that the user passed."""
        return operands


def check_one_type(arrays: Sequence[Any]) -> None:
    """Python's numbers, which JAX types weakly, go with any tensor."""
    types = dict.fromkeys(str(x.dtype) for x in arrays if not jax.typeof(x).weak_type)
    if len(types) > 1:
        raise InputError(f"it cannot mix {' and '.join(types)}", hint="convert one with as_type")


def _refuse_padding(mask: Array | None) -> None:
    hint = 'use a layer, such as autograd.layer("last") or autograd.layer("reduction")'
    masks.refuse(mask, "this operation would count the padding", hint)


ELEMENTWISE: dict[str, Callable[..., Array]] = {
    **UNARY,
    **BINARY,
    "abs": Abs().function,
    "relu": Relu().function,
    "sigmoid": lambda x: Sigmoid().function(x * 1.0),
    "tanh": Tanh().function,
    "exp": jnp.exp,
    "log": jnp.log,
    "sqrt": jnp.sqrt,
    "stop_gradient": lax.stop_gradient,
    "clone": lambda x: x,
}


@dataclass(frozen=True)
class Elementwise(Operation):
    """One of `ELEMENTWISE`, with broadcasting. Images stay in the order that they are stored in."""

    def __call__(self, operands: Sequence[Value], platform: str) -> tuple[Value, ...]:
        check_one_type([x.array for x in operands])
        shape = jnp.broadcast_shapes(*(x.shape for x in operands))
        last = any(x.last and len(x.shape) == len(shape) for x in operands)
        arrays = [_with_axes(x, len(shape)).laid(last) for x in operands]
        function = ELEMENTWISE[self.name]
        if self.name != "clone":
            # To compute it again, fused into the backward pass, is cheaper than to save anything.
            function = jax.checkpoint(function, prevent_cse=False)
        alike = (x for x in operands if len(x.shape) == len(shape) and x.shape[:2] == shape[:2])
        return (Value(function(*arrays), masks.intersection(x.mask for x in alike), last),)


def _with_axes(x: Value, count: int) -> Value:
    missing = count - len(x.shape)
    return Value(jnp.expand_dims(x.laid(), range(missing))) if missing else x


@dataclass(frozen=True)
class Plain(Operation):
    """One of `PLAIN`, which see arrays as the user does. ``options`` follow the operands."""

    options: tuple[Any, ...] = ()

    def __call__(self, operands: Sequence[Value], platform: str) -> tuple[Value, ...]:
        arrays = [x.laid() for x in operands]
        check_one_type(arrays)
        y = PLAIN[self.name](*arrays, *self.options)
        return (Value(y, self._mask(operands[0], y)),)

    def _mask(self, x: Value, y: Array) -> Array | None:
        """A padded sequence keeps its mask where the time axis is sure to stay as it is."""
        if self.name != "as_type" and not (self.name == "matmul" and y.ndim > 2):
            _refuse_padding(x.mask)
        return x.mask


@dataclass(frozen=True)
class Concatenation(Operation):
    """Images stay in the order that they are stored in."""

    axis: int

    def __call__(self, operands: Sequence[Value], platform: str) -> tuple[Value, ...]:
        check_one_type([x.array for x in operands])
        axes = len(operands[0].shape)
        last = all(x.last for x in operands) and -axes <= self.axis < axes
        axis = channels_last(axes).index(self.axis % axes) if last else self.axis
        y = jnp.concatenate([x.laid(last) for x in operands], axis)
        mask = masks.intersection(x.mask for x in operands)
        if axis % axes < 2:
            _refuse_padding(mask)
        return (Value(y, mask, last),)


PLAIN: dict[str, Callable[..., Array]] = {
    "transpose": jnp.transpose,
    "as_type": jnp.astype,
    "outer": jnp.outer,
    "tensordot": jnp.tensordot,
    "einsum": lambda *given: jnp.einsum(given[-1], *given[:-1]),
    "sum": lambda x, axes: jnp.atleast_1d(x.sum(axes)),
    "average": lambda x, axes: jnp.atleast_1d(x.mean(axes)),
    "max": lambda x, axes: jnp.atleast_1d(x.max(axes)),
    "argmax": lambda x: x.argmax().astype(jnp.int32),
}


def _plain(function: Callable[..., Array]) -> Callable[..., Array]:
    return PLAIN.setdefault(function.__name__.lstrip("_"), function)


@_plain
def _reshape(x: Array, shape: tuple[int, ...]) -> Array:
    known = math.prod(size for size in shape if size != -1)
    if x.size % max(known, 1) if -1 in shape else x.size != known:
        raise InputError(f"{show(x.shape)} does not have the values to fill {show(shape)}")
    return x.reshape(shape)


@_plain
def _repeat(x: Array, repeats: int | tuple[int, ...], axis: int | None) -> Array:
    counts = np.asarray(repeats)
    if (counts < 0).any():
        raise InputError(f"it cannot repeat {repeats} times")
    return jnp.repeat(x, repeats if isinstance(repeats, int) else counts, axis)


@_plain
def _matmul(a: Array, b: Array) -> Array:
    if a.ndim and b.ndim and a.shape[-1] != (rows := b.shape[-2:][0]):
        raise InputError(f"the first has {a.shape[-1]} columns, and the second {rows} rows")
    return a @ b


@_plain
def _softmax(x: Array, axis: int) -> Array:
    if not -x.ndim <= axis < x.ndim:
        raise InputError(f"there is no axis {axis}")
    return jax.nn.softmax(x * 1.0, tuple(range(axis % x.ndim, x.ndim)))


@_plain
def _index(x: Array, *given: Any) -> Array:
    """Where each axis starts is an operand, so that a moving window is compiled once."""
    *starts, cuts = given
    window = lax.dynamic_slice(x, starts, [cut.span for cut in cuts])
    return window[tuple(slice(None, None, cut.step) if cut.step else 0 for cut in cuts)]


@_plain
def _copy(target: Array, source: Array, target_start: Array, start: Array, size: int) -> Array:
    part = lax.dynamic_slice(source.ravel(), [start], [size])
    return lax.dynamic_update_slice(target.ravel(), part, [target_start]).reshape(target.shape)

"""The operations on eager tensors, as pure functions of their values."""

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
from singax.graph import views
from singax.kernels import extrema
from singax.layers import Abs, Relu, Sigmoid, Tanh, masks
from singax.layers.arithmetic import BINARY, UNARY
from singax.layers.shapes import show


@dataclass(frozen=True)
class Operation:
    """Base class of eager operations: hashable, pure functions from values to values.

    Equal operations share their compiled programs.
    """

    name: str

    def __call__(self, operands: Sequence[Value], platform: str) -> tuple[Value, ...]:
        raise NotImplementedError

    def user_inputs(self, operands: Sequence[Value]) -> Sequence[Value]:
        """The operands that the user passed, without any that the operation added."""
        return operands


def check_one_type(arrays: Sequence[Any]) -> None:
    """Raise `InputError` unless the arrays have one type. Python numbers match any type."""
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
    """An elementwise operation of `ELEMENTWISE`, with broadcasting. Images keep their layout."""

    def __call__(self, operands: Sequence[Value], platform: str) -> tuple[Value, ...]:
        check_one_type([x.array for x in operands])
        shape = jnp.broadcast_shapes(*(x.shape for x in operands))
        channels_last = any(x.channels_last and len(x.shape) == len(shape) for x in operands)
        arrays = [_with_axes(x, len(shape)).in_layout(channels_last) for x in operands]
        function = ELEMENTWISE[self.name]
        if self.name != "clone":
            # Recomputing it, fused into the backward pass, is cheaper than saving its results.
            function = jax.checkpoint(function, prevent_cse=False)
        alike = (x for x in operands if len(x.shape) == len(shape) and x.shape[:2] == shape[:2])
        return (Value(function(*arrays), masks.intersection(x.mask for x in alike), channels_last),)


def _with_axes(x: Value, count: int) -> Value:
    """Prepend axes of size 1 until a value has ``count`` axes, as broadcasting does."""
    missing = count - len(x.shape)
    return Value(jnp.expand_dims(x.in_layout(), range(missing))) if missing else x


@dataclass(frozen=True)
class ArrayOperation(Operation):
    """An operation of `ARRAY_FUNCTIONS`, which runs on arrays in the user's layout.

    ``options`` are its static arguments, passed after the operands.
    """

    options: tuple[Any, ...] = ()

    def __call__(self, operands: Sequence[Value], platform: str) -> tuple[Value, ...]:
        arrays = [x.in_layout() for x in operands]
        check_one_type(arrays)
        y = ARRAY_FUNCTIONS[self.name](*arrays, *self.options)
        return (Value(y, self._mask(operands[0], y)),)

    def _mask(self, x: Value, y: Array) -> Array | None:
        """Pass on a sequence's padding mask if the time axis is unchanged; else refuse padding."""
        if self.name != "as_type" and not (self.name == "matmul" and y.ndim > 2):
            _refuse_padding(x.mask)
        return x.mask


@dataclass(frozen=True)
class Concatenation(Operation):
    """The concatenation of tensors along ``axis``. Channels-last images keep their layout."""

    axis: int

    def __call__(self, operands: Sequence[Value], platform: str) -> tuple[Value, ...]:
        check_one_type([x.array for x in operands])
        axes = len(operands[0].shape)
        channels_last = all(x.channels_last for x in operands) and -axes <= self.axis < axes
        axis = views.channels_last(axes).index(self.axis % axes) if channels_last else self.axis
        y = jnp.concatenate([x.in_layout(channels_last) for x in operands], axis)
        mask = masks.intersection(x.mask for x in operands)
        if axis % axes < 2:
            _refuse_padding(mask)
        return (Value(y, mask, channels_last),)


def _reshape(x: Array, shape: tuple[int, ...]) -> Array:
    known = math.prod(size for size in shape if size != -1)
    fits = x.size % max(known, 1) == 0 if -1 in shape else x.size == known
    if not fits:
        raise InputError(f"{show(x.shape)} does not have the values to fill {show(shape)}")
    return x.reshape(shape)


def _repeat(x: Array, repeats: int | tuple[int, ...], axis: int | None) -> Array:
    counts = np.asarray(repeats)
    if (counts < 0).any():
        raise InputError(f"it cannot repeat {repeats} times")
    return jnp.repeat(x, repeats if isinstance(repeats, int) else counts, axis)


def _matmul(a: Array, b: Array) -> Array:
    if a.ndim and b.ndim and a.shape[-1] != (rows := b.shape[-2:][0]):
        raise InputError(f"the first has {a.shape[-1]} columns, and the second {rows} rows")
    return a @ b


def _softmax(x: Array, axis: int) -> Array:
    if not -x.ndim <= axis < x.ndim:
        raise InputError(f"there is no axis {axis}")
    return jax.nn.softmax(x * 1.0, tuple(range(axis % x.ndim, x.ndim)))


def _index(x: Array, *given: Any) -> Array:
    """Index an array. The start of each axis is an operand, so a moving window compiles once."""
    *starts, cuts = given
    window = lax.dynamic_slice(x, starts, [cut.span for cut in cuts])
    return window[tuple(slice(None, None, cut.step) if cut.step else 0 for cut in cuts)]


def _copy(target: Array, source: Array, target_start: Array, start: Array, size: int) -> Array:
    part = lax.dynamic_slice(source.ravel(), [start], [size])
    return lax.dynamic_update_slice(target.ravel(), part, [target_start]).reshape(target.shape)


ARRAY_FUNCTIONS: dict[str, Callable[..., Array]] = {
    "reshape": _reshape,
    "transpose": jnp.transpose,
    "repeat": _repeat,
    "index": _index,
    "copy": _copy,
    "as_type": jnp.astype,
    "matmul": _matmul,
    "outer": jnp.outer,
    "tensordot": jnp.tensordot,
    "einsum": lambda *given: jnp.einsum(given[-1], *given[:-1]),
    "softmax": _softmax,
    "sum": lambda x, axes: jnp.atleast_1d(x.sum(axes)),
    "average": lambda x, axes: jnp.atleast_1d(x.mean(axes)),
    "max": lambda x, axes: jnp.atleast_1d(extrema.amax(x, axes)),
    "argmax": lambda x: x.argmax().astype(jnp.int32),
}

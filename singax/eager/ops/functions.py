"""Functions of tensors: making and converting them, maths value by value, and sums."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from singax.base.errors import InputError
from singax.eager.devices import Device, device_of
from singax.eager.dtypes import TYPES
from singax.eager.ops.operations import Concatenation, Elementwise, Operation, Plain
from singax.eager.tensor import Operand, Tensor, as_tensor, run
from singax.eager.tensor_base import as_shape
from singax.eager.values import Value

Axes = int | Sequence[int] | None


def into(out: Tensor | None, operation: Operation, *operands: Operand) -> Tensor:
    """The result of an operation, put into ``out`` if there is one."""
    result = run(operation, *operands)
    return result if out is None else as_tensor("the output", out)._receive(result, operation.name)


def from_numpy(np_array: np.ndarray, dev: Device | None = None) -> Tensor:
    """A copy of an array. Other floats than the tensor's become float32, and other integers int32."""
    return Tensor(data=np_array, device=dev)


def to_numpy(t: Tensor) -> np.ndarray:
    """A copy as a NumPy array."""
    return np.array(t)


def from_dlpack(array: Any) -> Tensor:
    """A copy of any array that speaks DLPack, on its device, with the types of `from_numpy`.

    The other way round, ``torch.from_dlpack(t)`` shares a tensor's memory: only read it.
    """
    if not hasattr(array, "__dlpack__"):
        raise InputError(f"from_dlpack: a {type(array).__name__} does not speak DLPack")
    with jax.enable_x64(True):  # or JAX would cut wide integers short without a word
        shared = jnp.from_dlpack(array)
    device = device_of(shared.device)
    if shared.dtype not in TYPES:
        return Tensor(data=shared, device=device)
    copy = jax.device_put(jnp.array(shared), shared.device).block_until_ready()
    return Tensor._holding(Value(copy), device)


def to_host(t: Tensor) -> Tensor:
    """A copy on the CPU."""
    return t.clone().to_host()


def zeros_like(t: Tensor) -> Tensor:
    """Zeros with the shape, type and device of ``t``."""
    return Tensor(t.shape, t.device, t.dtype)


def ones_like(t: Tensor) -> Tensor:
    """Ones with the shape, type and device of ``t``."""
    return zeros_like(t).set_value(1)


def copy_data_to_from(
    dst: Tensor, src: Tensor, size: int, dst_offset: int = 0, src_offset: int = 0
) -> Tensor:
    """Copy ``size`` values, on any devices. The offsets count values, as if both were flat."""
    return as_tensor("copy", dst)._copy(as_tensor("copy", src), size, dst_offset, src_offset)


def bernoulli(p: float, t: Tensor) -> Tensor:
    """``t.bernoulli(p)``."""
    return t.bernoulli(p)


def uniform(low: float, high: float, t: Tensor) -> Tensor:
    """``t.uniform(low, high)``."""
    return t.uniform(low, high)


def gaussian(mean: float, std: float, t: Tensor) -> Tensor:
    """``t.gaussian(mean, std)``."""
    return t.gaussian(mean, std)


def reshape(t: Tensor, shape: Sequence[int]) -> Tensor:
    """``t.reshape(shape)``."""
    return t.reshape(shape)


def transpose(t: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """``t.transpose(axes)``."""
    return t.transpose(axes)


def repeat(t: Tensor, repeats: int | Sequence[int], axis: int | None = None) -> Tensor:
    """``t.repeat(repeats, axis)``."""
    return t.repeat(repeats, axis)


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """The tensors side by side along an axis."""
    return run(Concatenation("concatenate", axis), *tensors)


class _Unary(Protocol):
    def __call__(self, t: Tensor, out: Tensor | None = None) -> Tensor: ...


class _Binary(Protocol):
    def __call__(self, lhs: Operand, rhs: Operand, ret: Tensor | None = None) -> Tensor: ...


def _unary(name: str, meaning: str) -> _Unary:
    operation = Elementwise(name)

    def function(t: Tensor, out: Tensor | None = None) -> Tensor:
        return into(out, operation, t)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = meaning
    return function


def _binary(name: str, function_name: str, meaning: str, *, swapped: bool = False) -> _Binary:
    operation = Elementwise(function_name)

    def function(lhs: Operand, rhs: Operand, ret: Tensor | None = None) -> Tensor:
        return into(ret, operation, *((rhs, lhs) if swapped else (lhs, rhs)))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = meaning
    return function


abs = _unary("abs", "The absolute value, with a gradient of 0 at 0.")
exp = _unary("exp", "``e ** t``.")
log = _unary("log", "The natural logarithm.")
relu = _unary("relu", "``max(t, 0)``, with a gradient of 0 at 0.")
sigmoid = _unary("sigmoid", "``1 / (1 + exp(-t))``.")
sign = _unary("sign", "-1, 0 or 1.")
sqrt = _unary("sqrt", "The square root.")
tanh = _unary("tanh", "The hyperbolic tangent.")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")
ceil = _unary("ceil", "Rounded up.")
floor = _unary("floor", "Rounded down.")

add = _binary("add", "add", "``lhs + rhs``.")
sub = _binary("sub", "subtract", "``lhs - rhs``.")
eltwise_mult = _binary("eltwise_mult", "multiply", "``lhs * rhs``, value by value.")
div = _binary("div", "divide", "``lhs / rhs``.")
lt = _binary("lt", "less", "1 where ``lhs < rhs``, else 0.")
le = _binary("le", "less_equal", "1 where ``lhs <= rhs``, else 0.")
gt = _binary("gt", "less", "1 where ``lhs > rhs``, else 0.", swapped=True)
ge = _binary("ge", "less_equal", "1 where ``lhs >= rhs``, else 0.", swapped=True)
eq = _binary("eq", "equal", "1 where ``lhs == rhs``, else 0.")


def square(t: Tensor, out: Tensor | None = None) -> Tensor:
    """``t * t``."""
    return into(out, Elementwise("multiply"), t, t)


def pow(t: Operand, x: Operand, out: Tensor | None = None) -> Tensor:
    """``t ** x``."""
    return into(out, Elementwise("power"), t, x)


def clamp(
    t: Tensor, min: float | None = None, max: float | None = None, *, out: Tensor | None = None
) -> Tensor:
    """``t`` held between ``min`` and ``max``."""
    if min is not None and max is not None and min > max:
        raise InputError(f"clamp: min is {min}, which is above max, {max}")
    raised = t if min is None else run(Elementwise("maximum"), t, min)
    if max is None:
        return into(out, Elementwise("clone"), raised)
    return into(out, Elementwise("minimum"), raised, max)


def softmax(t: Tensor, axis: int | None = None, out: Tensor | None = None) -> Tensor:
    """Normalise each row of ``t``, seen as a matrix whose rows are the axes before ``axis``.

    By default ``axis`` is 1, and 0 for a vector.
    """
    if isinstance(axis, Tensor):  # SINGA's earlier releases have the output in this place
        return softmax(t, None, axis)
    return into(out, Plain("softmax", (int(len(t.shape) > 1) if axis is None else axis,)), t)


def _reduction(name: str, axis: Axes) -> Operation:
    return Plain(name, (None if axis is None else as_shape(axis),))


def sum(t: Tensor, axis: Axes = None, out: Tensor | None = None) -> Tensor:
    """The sum along an axis or several; by default over all, with the shape ``(1,)``."""
    return into(out, _reduction("sum", axis), t)


def average(t: Tensor, axis: Axes = None) -> Tensor:
    """The mean along an axis or several; by default over all, with the shape ``(1,)``."""
    return run(_reduction("average", axis), t)


def _matrix(action: str, M: Tensor) -> Tensor:
    if len(M.shape) != 2:
        raise InputError(f"{action}: it takes a matrix, not {list(M.shape)}")
    return M


def sum_rows(M: Tensor) -> Tensor:
    """The rows of a matrix added up, ``(1, columns)``."""
    return sum(_matrix("sum_rows", M), 0).reshape((1, -1))


def sum_columns(M: Tensor) -> Tensor:
    """The columns of a matrix added up, ``(rows, 1)``."""
    return sum(_matrix("sum_columns", M), 1).reshape((-1, 1))


def row_max(M: Tensor) -> Tensor:
    """The largest value in each row of a matrix, ``(rows,)``."""
    return run(_reduction("max", 1), _matrix("row_max", M))

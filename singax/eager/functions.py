"""Functions of eager tensors: creation, conversion, elementwise mathematics and reductions."""

from collections.abc import Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np

from singax.base.errors import InputError
from singax.eager.devices import Device, device_of
from singax.eager.dtypes import TYPES
from singax.eager.ops.operations import ArrayOperation, Concatenation, Elementwise, Operation
from singax.eager.tensor import Operand, Tensor, as_tensor, run
from singax.eager.tensor_base import as_shape
from singax.eager.values import Value

Axes = int | Sequence[int] | None


def _run_into(out: Tensor | None, operation: Operation, *operands: Operand) -> Tensor:
    """Run an operation, and write its result into ``out`` if that is given."""
    result = run(operation, *operands)
    return (
        result
        if out is None
        else as_tensor("the output", out)._assign_result(result, operation.name)
    )


def from_numpy(np_array: np.ndarray, dev: Device | None = None) -> Tensor:
    """Copy a NumPy array into a new tensor. Unsupported types become float32 or int32."""
    return Tensor(data=np_array, device=dev)


def to_numpy(t: Tensor) -> np.ndarray:
    """Copy a tensor into a new NumPy array."""
    return np.array(t)


def from_dlpack(array: Any) -> Tensor:
    """Copy any DLPack array into a new tensor on its device, with the types of `from_numpy`.

    In the other direction, ``torch.from_dlpack(t)`` shares a tensor's memory, and must only read
    it.
    """
    if not hasattr(array, "__dlpack__"):
        raise InputError(f"from_dlpack: a {type(array).__name__} does not speak DLPack")
    with jax.enable_x64(True):  # Otherwise JAX would silently truncate 64-bit integers.
        shared = jnp.from_dlpack(array)
    device = device_of(shared.device)
    if shared.dtype not in TYPES:
        return Tensor(data=shared, device=device)
    copy = jax.device_put(jnp.array(shared), shared.device).block_until_ready()
    return Tensor._from_value(Value(copy), device)


def to_host(t: Tensor) -> Tensor:
    """Copy a tensor to the CPU."""
    return t.clone().to_host()


def zeros_like(t: Tensor) -> Tensor:
    """Make a tensor of zeros with the shape, type and device of ``t``."""
    return Tensor(t.shape, t.device, t.dtype)


def ones_like(t: Tensor) -> Tensor:
    """Make a tensor of ones with the shape, type and device of ``t``."""
    return zeros_like(t).set_value(1)


def copy_data_to_from(
    dst: Tensor, src: Tensor, size: int, dst_offset: int = 0, src_offset: int = 0
) -> Tensor:
    """Copy ``size`` values from ``src`` to ``dst``, on any devices. Offsets are flat indices."""
    return as_tensor("copy", dst)._copy(as_tensor("copy", src), size, dst_offset, src_offset)


def bernoulli(p: float, t: Tensor) -> Tensor:
    """Fill ``t`` with random values: 1 with probability ``p``, and else 0."""
    return t.bernoulli(p)


def uniform(low: float, high: float, t: Tensor) -> Tensor:
    """Fill ``t`` with values drawn uniformly between ``low`` and ``high``."""
    return t.uniform(low, high)


def gaussian(mean: float, std: float, t: Tensor) -> Tensor:
    """Fill ``t`` with values drawn from a normal distribution."""
    return t.gaussian(mean, std)


def reshape(t: Tensor, shape: Sequence[int]) -> Tensor:
    """Return the values of ``t`` in a new shape, of which one size may be -1."""
    return t.reshape(shape)


def transpose(t: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """Return ``t`` with its axes permuted to this order; by default reversed."""
    return t.transpose(axes)


def repeat(t: Tensor, repeats: int | Sequence[int], axis: int | None = None) -> Tensor:
    """Return ``t`` with each value repeated, as ``numpy.repeat`` does."""
    return t.repeat(repeats, axis)


def concatenate(tensors: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Concatenate tensors along an axis."""
    return run(Concatenation("concatenate", axis), *tensors)


class _Unary(Protocol):
    """The signature of an elementwise function of one tensor."""

    def __call__(self, t: Tensor, out: Tensor | None = None) -> Tensor: ...


class _Binary(Protocol):
    """The signature of an elementwise function of two operands."""

    def __call__(self, lhs: Operand, rhs: Operand, ret: Tensor | None = None) -> Tensor: ...


def _unary(name: str, doc: str) -> _Unary:
    """Make the public function of an elementwise operation of one tensor."""
    operation = Elementwise(name)

    def function(t: Tensor, out: Tensor | None = None) -> Tensor:
        return _run_into(out, operation, t)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _binary(name: str, function_name: str, doc: str, *, swapped: bool = False) -> _Binary:
    """Make the public function of an elementwise operation of two operands."""
    operation = Elementwise(function_name)

    def function(lhs: Operand, rhs: Operand, ret: Tensor | None = None) -> Tensor:
        return _run_into(ret, operation, *((rhs, lhs) if swapped else (lhs, rhs)))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


abs = _unary("abs", "The absolute value, with a gradient of 0 at 0.")
exp = _unary("exp", "The exponential, ``e ** t``.")
log = _unary("log", "The natural logarithm.")
relu = _unary("relu", "The rectifier, ``max(t, 0)``, with a gradient of 0 at 0.")
sigmoid = _unary("sigmoid", "The logistic function, ``1 / (1 + exp(-t))``.")
sign = _unary("sign", "The sign of each value: -1, 0 or 1.")
sqrt = _unary("sqrt", "The square root.")
tanh = _unary("tanh", "The hyperbolic tangent.")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")
ceil = _unary("ceil", "Round each value up to a whole number.")
floor = _unary("floor", "Round each value down to a whole number.")

add = _binary("add", "add", "The elementwise sum, ``lhs + rhs``.")
sub = _binary("sub", "subtract", "The elementwise difference, ``lhs - rhs``.")
eltwise_mult = _binary("eltwise_mult", "multiply", "The elementwise product, ``lhs * rhs``.")
div = _binary("div", "divide", "The elementwise quotient, ``lhs / rhs``.")
lt = _binary("lt", "less", "Compare elementwise: 1 where ``lhs < rhs``, else 0.")
le = _binary("le", "less_equal", "Compare elementwise: 1 where ``lhs <= rhs``, else 0.")
gt = _binary("gt", "less", "Compare elementwise: 1 where ``lhs > rhs``, else 0.", swapped=True)
ge = _binary(
    "ge", "less_equal", "Compare elementwise: 1 where ``lhs >= rhs``, else 0.", swapped=True
)
eq = _binary("eq", "equal", "Compare elementwise: 1 where ``lhs == rhs``, else 0.")


def square(t: Tensor, out: Tensor | None = None) -> Tensor:
    """The elementwise square, ``t * t``."""
    return _run_into(out, Elementwise("multiply"), t, t)


def pow(t: Operand, x: Operand, out: Tensor | None = None) -> Tensor:
    """The elementwise power, ``t ** x``."""
    return _run_into(out, Elementwise("power"), t, x)


def clamp(
    t: Tensor, min: float | None = None, max: float | None = None, *, out: Tensor | None = None
) -> Tensor:
    """Clip the values of ``t`` to the range from ``min`` to ``max``."""
    if min is not None and max is not None and min > max:
        raise InputError(f"clamp: min is {min}, which is above max, {max}")
    raised = t if min is None else run(Elementwise("maximum"), t, min)
    if max is None:
        return _run_into(out, Elementwise("clone"), raised)
    return _run_into(out, Elementwise("minimum"), raised, max)


def softmax(t: Tensor, axis: int | None = None, out: Tensor | None = None) -> Tensor:
    """The softmax over all axes from ``axis`` on, taken together.

    By default ``axis`` is 1, and 0 for a vector.
    """
    if isinstance(axis, Tensor):  # SINGA's earlier releases have the output in this place
        return softmax(t, None, axis)
    if axis is None:
        axis = 1 if len(t.shape) > 1 else 0
    return _run_into(out, ArrayOperation("softmax", (axis,)), t)


def _reduction(name: str, axis: Axes) -> Operation:
    return ArrayOperation(name, (None if axis is None else as_shape(axis),))


def sum(t: Tensor, axis: Axes = None, out: Tensor | None = None) -> Tensor:
    """The sum along an axis or several; by default over all, with the shape ``(1,)``."""
    return _run_into(out, _reduction("sum", axis), t)


def average(t: Tensor, axis: Axes = None) -> Tensor:
    """The mean along an axis or several; by default over all, with the shape ``(1,)``."""
    return run(_reduction("average", axis), t)


def _matrix(action: str, M: Tensor) -> Tensor:
    if len(M.shape) != 2:
        raise InputError(f"{action}: it takes a matrix, not {list(M.shape)}")
    return M


def sum_rows(M: Tensor) -> Tensor:
    """Add up the rows of a matrix, giving the shape ``(1, columns)``."""
    return sum(_matrix("sum_rows", M), 0).reshape((1, -1))


def sum_columns(M: Tensor) -> Tensor:
    """Add up the columns of a matrix, giving the shape ``(rows, 1)``."""
    return sum(_matrix("sum_columns", M), 1).reshape((-1, 1))


def row_max(M: Tensor) -> Tensor:
    """The largest value in each row of a matrix, ``(rows,)``."""
    return run(_reduction("max", 1), _matrix("row_max", M))

"""`Tensor`: the methods and operators of an eager tensor."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Self, TypeAlias

import jax
import numpy as np

from singax.base.errors import InputError
from singax.eager import mode
from singax.eager.devices import Device, get_default_device
from singax.eager.dtypes import FLOATS, as_dtype, copy_as_supported, int8
from singax.eager.ops.indexing import parse_index
from singax.eager.ops.operations import ArrayOperation, Elementwise, Operation
from singax.eager.tensor_base import TensorBase, apply, as_device, as_shape
from singax.eager.values import Value
from singax.layers.shapes import show

Operand: TypeAlias = "Tensor | np.ndarray | float"


def run(operation: Operation, *operands: Operand) -> "Tensor":
    """Run an operation that has one output. At least one operand must be a tensor."""
    tensor = next((x for x in operands if isinstance(x, Tensor)), None)
    if tensor is None:
        raise not_a_tensor(operation.name, operands[0] if operands else None)
    return apply(operation, *(_operand(x, tensor, operation) for x in operands))[0]


def _operand(x: Any, beside: "Tensor", operation: Operation) -> "Tensor | Value":
    """Convert an operand: a number to a `Value`, an array to a tensor on ``beside``'s device."""
    if isinstance(x, Tensor):
        return x
    # A whole number that the tensor's type cannot hold would wrap around, and a float does not.
    limit = 2**7 if beside.dtype == int8 and isinstance(operation, Elementwise) else 2**31
    if isinstance(x, int | np.integer) and -limit <= int(x) < limit:
        return Value(int(x))
    if isinstance(x, int | float | np.integer | np.floating):
        return Value(float(x))
    if isinstance(x, np.ndarray | jax.Array):
        return Tensor(data=x, device=beside.device)
    raise not_a_tensor(operation.name, x)


def not_a_tensor(action: str, given: Any) -> InputError:
    message = f"{action}: it takes a tensor, not {type(given).__name__}"
    return InputError(message, hint="tensor.from_numpy makes one of an array")


def as_tensor(action: str, given: Any) -> "Tensor":
    """Return ``given`` if it is a tensor; else raise `InputError`, naming the operation."""
    if not isinstance(given, Tensor):
        raise not_a_tensor(action, given)
    return given


def _operator(name: str, *, swapped: bool = False) -> Callable[["Tensor", Operand], "Tensor"]:
    operation = Elementwise(name)
    return lambda a, b: run(operation, b, a) if swapped else run(operation, a, b)


def _in_place(name: str) -> Callable[["Tensor", Operand], "Tensor"]:
    operation = Elementwise(name)
    return lambda a, b: a._assign_result(run(operation, a, b), name)


class Tensor(TensorBase):
    """An eager array with automatic differentiation: zeros of ``shape``, or a copy of ``data``.

    The operators ``+ - * / ** @`` broadcast as in NumPy, also in place, and the comparisons give 1
    or 0. An index is made of whole numbers, slices and ``...``. ``float``, ``int`` and ``bool``
    read a tensor of one value.

    Args:
        device: By default the CPU.
        dtype: By default float32, or the nearest type to that of ``data``.
        requires_grad: Whether gradients flow through the tensor.
        stores_grad: Whether the tensor is a parameter, whose gradient `autograd.backward` returns.
    """

    __array_priority__ = 100  # so that `array + tensor` is a tensor

    def ndim(self) -> int:
        """The number of axes of the tensor."""
        return len(self.shape)

    def size(self) -> int:
        """The number of values in the tensor."""
        return math.prod(self.shape)

    def memsize(self) -> int:
        """The size of the tensor's values in bytes."""
        return self.size() * self.dtype.itemsize

    def l1(self) -> float:
        """The L1 norm divided by the number of values, as in SINGA."""
        return self._norm(1)

    def l2(self) -> float:
        """The L2 norm divided by the number of values, as in SINGA."""
        return self._norm(2)

    def _norm(self, order: int) -> float:
        values = np.asarray(self, np.float64).ravel()
        return float(np.linalg.norm(values, order)) / max(values.size, 1)

    def reshape(self, shape: Sequence[int]) -> "Tensor":
        """Return the same values in a new shape, of which one size may be -1."""
        return run(ArrayOperation("reshape", (as_shape(shape),)), self)

    def transpose(self, axes: Sequence[int] | None = None) -> "Tensor":
        """Return a tensor with the axes permuted to this order; by default reversed."""
        order = range(self.ndim())[::-1] if axes is None else axes
        return run(ArrayOperation("transpose", (as_shape(order),)), self)

    def T(self) -> "Tensor":
        """Return the transpose, with the axes reversed."""
        return self.transpose()

    def repeat(self, repeats: int | Sequence[int], axis: int | None = None) -> "Tensor":
        """Return a tensor with each value repeated, as ``numpy.repeat`` does."""
        counts = as_shape(repeats)
        return run(
            ArrayOperation("repeat", (counts[0] if len(counts) == 1 else counts, axis)), self
        )

    def as_type(self, dtype: Any) -> "Tensor":
        """Return a copy cast to ``dtype``, which may also be ``"int"`` or ``"float"``."""
        return run(ArrayOperation("as_type", (as_dtype(dtype),)), self)

    def clone(self) -> "Tensor":
        """Return a copy of the tensor, through which gradients flow."""
        return run(Elementwise("clone"), self)

    def detach(self) -> "Tensor":
        """Return a copy of the tensor that is cut off from the tape, so no gradient flows."""
        if mode.capture:
            return run(Elementwise("stop_gradient"), self)
        return Tensor._from_value(self._value, self.device)

    def to_device(self, device: Device) -> Self:
        """Move this tensor to a device, in place."""
        if as_device(device) is not self.device and self._value.is_concrete:
            self._value = jax.device_put(self._value, device._hardware)
        self._device = device
        return self

    def to_host(self) -> Self:
        """Move this tensor to the CPU, in place."""
        return self.to_device(get_default_device())

    def reset_like(self, t: "Tensor") -> Self:
        """Reset this tensor to zeros with the shape, type and device of ``t``."""
        return self._assign(Tensor(t.shape, t.device, t.dtype))

    def set_value(self, x: float) -> Self:
        """Fill the tensor with the number ``x``."""
        return self._fill(np.broadcast_to(copy_as_supported(x, self.dtype), self.shape))

    def copy_from_numpy(self, np_array: np.ndarray, *, offset: int | None = None) -> Self:
        """Copy an array of the same size into this tensor, which keeps its shape and type.

        With ``offset``, the array may be smaller, and is written from that flat index on.
        """
        array = np.asarray(np_array)
        if offset is not None:
            source = Tensor(data=array, device=self.device, dtype=self.dtype)
            return self._copy(source, array.size, offset, 0)
        self._check_size("copy_from_numpy", array.shape)
        return self._fill(array.reshape(self.shape))

    def copy_data(self, t: "Tensor") -> Self:
        """Copy into this tensor the values of one of the same size and type, on any device."""
        self._check_size("copy_data", as_tensor("copy_data", t).shape)
        source = t.clone() if t.shape == self.shape else t.reshape(self.shape)
        return self._assign_result(source.to_device(self.device), "copy_data")

    def bernoulli(self, p: float) -> Self:
        """Fill the tensor with random values: 1 with probability ``p``, and else 0."""
        if not 0 <= p <= 1:
            raise InputError(f"bernoulli: a probability lies between 0 and 1, and {p} does not")
        return self._fill(self._stream("bernoulli").random(self.shape) < p)

    def uniform(self, low: float, high: float) -> Self:
        """Fill the tensor with values drawn uniformly between ``low`` and ``high``."""
        if not low <= high:
            raise InputError(f"uniform: low is {low}, which is above high, {high}")
        return self._fill(self._stream("uniform").uniform(low, high, self.shape))

    def gaussian(self, mean: float, std: float) -> Self:
        """Fill the tensor with values drawn from a normal distribution."""
        if not std >= 0:
            raise InputError(f"gaussian: a standard deviation cannot be {std}")
        return self._fill(self._stream("gaussian").normal(mean, std, self.shape))

    def add_row(self, v: "Tensor") -> Self:
        """Add a vector to each row of this matrix."""
        return self._assign_result(self + as_row_or_column(self, v, "row"), "add_row")

    def add_column(self, v: "Tensor") -> Self:
        """Add a vector to each column of this matrix."""
        return self._assign_result(self + as_row_or_column(self, v, "column"), "add_column")

    def mult_row(self, v: "Tensor") -> Self:
        """Multiply each row of this matrix by a vector, elementwise."""
        return self._assign_result(self * as_row_or_column(self, v, "row"), "mult_row")

    def mult_column(self, v: "Tensor") -> Self:
        """Multiply each column of this matrix by a vector, elementwise."""
        return self._assign_result(self * as_row_or_column(self, v, "column"), "mult_column")

    def div_row(self, v: "Tensor") -> Self:
        """Divide each row of this matrix by a vector, elementwise."""
        return self._assign_result(self / as_row_or_column(self, v, "row"), "div_row")

    def div_column(self, v: "Tensor") -> Self:
        """Divide each column of this matrix by a vector, elementwise."""
        return self._assign_result(self / as_row_or_column(self, v, "column"), "div_column")

    def _fill(self, array: np.ndarray) -> Self:
        return self._assign(Tensor(data=array, device=self.device, dtype=self.dtype))

    def _stream(self, action: str) -> np.random.Generator:
        if action != "bernoulli" and self.dtype not in FLOATS:
            raise InputError(f"{action}: it draws floats, and the tensor is {self._value}")
        if mode.capture:
            mode.capture.on_random_fill(self, action)
        return self.device._stream

    def _check_size(self, action: str, shape: tuple[int, ...]) -> None:
        if math.prod(shape) != self.size():
            raise InputError(
                f"{action}: the tensor is {show(self.shape)}, and the source is {show(shape)}",
                hint="a batch of another size needs a tensor of its own",
            )

    def _copy(self, source: "Tensor", size: int, offset: int, source_offset: int) -> Self:
        for tensor, start in ((self, offset), (source, source_offset)):
            if not 0 <= start <= start + size <= tensor.size():
                raise InputError(
                    f"copy: {size} values from offset {start} lie outside {show(tensor.shape)}",
                    detail=f"it copies from {source._value} to {self._value}",
                )
        here = source.clone().to_device(self.device)
        return self._assign(
            run(ArrayOperation("copy", (int(size),)), self, here, offset, source_offset)
        )

    __add__, __radd__ = _operator("add"), _operator("add", swapped=True)
    __sub__, __rsub__ = _operator("subtract"), _operator("subtract", swapped=True)
    __mul__, __rmul__ = _operator("multiply"), _operator("multiply", swapped=True)
    __truediv__, __rtruediv__ = _operator("divide"), _operator("divide", swapped=True)
    __pow__, __rpow__ = _operator("power"), _operator("power", swapped=True)
    __lt__, __gt__ = _operator("less"), _operator("less", swapped=True)
    __le__, __ge__ = _operator("less_equal"), _operator("less_equal", swapped=True)
    __iadd__, __isub__ = _in_place("add"), _in_place("subtract")
    __imul__, __itruediv__ = _in_place("multiply"), _in_place("divide")
    __ipow__ = _in_place("power")
    __hash__ = object.__hash__

    def __eq__(self, other: Any) -> Any:
        return run(Elementwise("equal"), self, other) if _is_numeric(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return run(Elementwise("not_equal"), self, other) if _is_numeric(other) else NotImplemented

    def __neg__(self) -> "Tensor":
        return self * -1

    def __abs__(self) -> "Tensor":
        return run(Elementwise("abs"), self)

    def __matmul__(self, other: Operand) -> "Tensor":
        return run(ArrayOperation("matmul"), self, other)

    def __rmatmul__(self, other: Operand) -> "Tensor":
        return run(ArrayOperation("matmul"), other, self)

    def __imatmul__(self, other: Operand) -> Self:
        return self._assign_result(self @ other, "matmul")

    def __getitem__(self, key: Any) -> "Tensor":
        starts, cuts = parse_index(key, self.shape)
        return run(ArrayOperation("index", (cuts,)), self, *starts)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor without axes has no length")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.data, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.data.__dlpack_device__()  # type: ignore[attr-defined]

    def _item(self) -> Any:
        array = np.asarray(self)
        if array.size != 1:
            raise InputError(f"a tensor of {show(self.shape)} is not one number")
        return array.item()

    def __float__(self) -> float:
        return float(self._item())

    def __int__(self) -> int:
        return int(self._item())

    def __round__(self, digits: int | None = None) -> float:
        return round(float(self), digits)

    def __bool__(self) -> bool:
        return bool(self._item())

    def __format__(self, spec: str) -> str:
        return format(self._item(), spec) if spec else str(self)

    def __repr__(self) -> str:
        head = f"<Tensor {self._value} on {self.device}"
        if not self._value.is_concrete:
            return f"{head}>"
        return f"{head}:\n{np.asarray(self._value.in_layout())}>"


def _is_numeric(other: Any) -> bool:
    return isinstance(other, Tensor | int | float | np.number | np.ndarray | jax.Array)


def as_row_or_column(matrix: Tensor, vector: Tensor, line: str) -> Tensor:
    """Reshape a vector to broadcast over a matrix. ``line`` is ``"row"`` or ``"column"``."""
    axis = 1 if line == "row" else 0
    size = matrix.shape[axis] if len(matrix.shape) == 2 else None
    if as_tensor(f"a {line}", vector).size() != size:
        raise InputError(f"{show(vector.shape)} is not a {line} of a matrix {show(matrix.shape)}")
    shape = (size,) if line == "row" else (size, 1)
    return vector if vector.shape == shape else vector.reshape(shape)

"""The state of an eager tensor, and `apply`, through which every operation runs."""

import copy
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax import Array

from singax.base.errors import InputError
from singax.eager import mode
from singax.eager.devices import Device, get_default_device
from singax.eager.dtypes import FLOATS, as_dtype, copy_as_supported, float32
from singax.eager.ops.compiled import compile_operation
from singax.eager.ops.operations import Operation
from singax.eager.tape import GradientTarget, TapeEntry
from singax.eager.values import Value
from singax.graph import ParamOptions
from singax.layers.shapes import show


class TensorBase:
    """The state of a `Tensor`: its value, its device, and the tape entry that produced it.

    An in-place change swaps in another `Value`, so the one that the tape saved stays intact.
    """

    requires_grad = True
    stores_grad = False
    name: str | None = None
    _settings = ParamOptions()
    _entry: TapeEntry | None = None
    _output = 0

    def __init__(
        self,
        shape: Sequence[int] | int = (),
        device: Device | None = None,
        dtype: Any = None,
        *,
        data: Any = None,
        requires_grad: bool = True,
        stores_grad: bool = False,
        name: str | None = None,
    ) -> None:
        sizes = as_shape(shape)
        dtype = None if dtype is None else as_dtype(dtype)
        if min(sizes, default=0) < 0:
            raise InputError(f"a tensor cannot have the shape {show(sizes)}")
        array = (
            np.zeros(sizes, dtype or float32) if data is None else copy_as_supported(data, dtype)
        )
        if sizes and sizes != array.shape:
            raise InputError(f"the shape is {show(sizes)}, and the data is {show(array.shape)}")
        self._device = as_device(get_default_device() if device is None else device)
        self._value = Value(jax.device_put(array, self._device._hardware))
        self.requires_grad, self.stores_grad, self.name = requires_grad, stores_grad, name
        if mode.capture:
            mode.capture.on_create(self)

    @classmethod
    def _from_value(cls, value: Value, device: Device) -> Self:
        """Wrap an existing value in a tensor, without a copy or any check."""
        tensor = cls.__new__(cls)
        tensor._value, tensor._device = value, device
        if mode.capture:
            mode.capture.on_create(tensor)
        return tensor

    def __deepcopy__(self, memo: Any) -> Self:
        duplicate = copy.copy(self)
        duplicate._entry = None
        return duplicate

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each of the tensor's axes."""
        return self._value.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the tensor's values."""
        return self._value.array.dtype

    @property
    def device(self) -> Device:
        """The device that the tensor lives on."""
        return self._device

    @property
    def data(self) -> Array:
        """The tensor's values as a JAX array. No gradient flows through it."""
        if mode.capture:
            mode.capture.on_read(self)
        _check_concrete(self)
        return self._value.in_layout()

    def _gradient_target(self) -> GradientTarget | None:
        """Where backpropagation sends this tensor's gradient; None if it needs none."""
        if not (self.requires_grad and (self.stores_grad or self._entry) and self.dtype in FLOATS):
            return None
        leaf = self if self.stores_grad else None
        return GradientTarget(leaf, self._entry, self._output, self._value.channels_last)

    def _assign(self, other: "TensorBase") -> Self:
        """Take over another tensor's value and history. A parameter takes only the value."""
        if mode.capture:
            mode.capture.on_assign(self, other)
        self._value, self._device = other._value, other._device
        self._entry = None if self.stores_grad else other._entry
        self._output = other._output
        return self

    def _assign_result(self, result: "TensorBase", action: str) -> Self:
        """Assign an operation's result in place, after checking its shape, type and device."""
        check_one_device(action, [self, result])
        if (result.shape, result.dtype) != (self.shape, self.dtype):
            raise InputError(
                f"{action}: the result is {result._value}, and cannot be put into {self._value}"
            )
        return self._assign(result)


T = TypeVar("T", bound=TensorBase)


def as_shape(shape: Sequence[int] | int) -> tuple[int, ...]:
    """Parse an integer or a sequence of integers as a shape. Raises `InputError` otherwise."""
    sizes = np.atleast_1d(shape)
    if sizes.size and (sizes.dtype.kind not in "iu" or sizes.ndim > 1):
        hint = "tensor.from_numpy, or data=, makes a tensor of given values"
        raise InputError(f"a shape is a list of whole numbers, not {shape!r:.60}", hint=hint)
    return tuple(sizes.tolist())


def as_device(device: Any) -> Device:
    if not isinstance(device, Device):
        hint = "pass device.get_default_device() or device.create_cuda_gpu()"
        raise InputError(f"{device!r} is not a device", hint=hint)
    return device


def check_one_device(action: str, tensors: Sequence[TensorBase]) -> None:
    """Raise `InputError`, naming the operation ``action``, unless the tensors share a device."""
    first = tensors[0]
    for other in tensors:
        if other._device is not first._device:
            raise InputError(
                f"{action}: {first._value} is on {first.device}, "
                f"and {other._value} is on {other.device}",
                hint="move one with to_device",
            )


def _check_concrete(tensor: TensorBase) -> None:
    if not tensor._value.is_concrete:
        raise InputError("this tensor was made while singax.trace ran, and has no values")


def apply(operation: Operation, *operands: T | Value) -> list[T]:
    """Run an operation on tensors and plain values, and return its output tensors.

    In training mode it is recorded on the tape, if an operand needs a gradient. While a model is
    traced, it is captured instead of run, unless all its operands are constants.
    """
    tensors = [x for x in operands if not isinstance(x, Value)]
    check_one_device(operation.name, tensors)
    kind, device = type(tensors[0]), tensors[0]._device
    if mode.capture and mode.capture.tracks(tensors):
        return [kind._from_value(y, device) for y in mode.capture.add(operation, operands)]
    for tensor in tensors:
        _check_concrete(tensor)
    targets = {}
    if mode.training:
        for index, x in enumerate(operands):
            if not isinstance(x, Value) and (target := x._gradient_target()):
                targets[index] = target
    values = [x if isinstance(x, Value) else x._value for x in operands]
    compiled, leaves = compile_operation(
        operation, values, tuple(targets), device._hardware.platform
    )
    outputs, pullback = compiled(leaves)
    results = [kind._from_value(y, device) for y in outputs]
    if targets:
        entry = TapeEntry(pullback, list(targets.values()), len(results), device)
        for index, result in enumerate(results):
            if result.dtype in FLOATS:
                result._entry, result._output = entry, index
    return results

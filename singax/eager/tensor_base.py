"""The core of a tensor: its value, its place on the tape, and running an operation on it."""

import copy
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import jax
import numpy as np
from jax import Array

from singax.base.errors import InputError
from singax.eager import mode
from singax.eager.devices import Device, get_default_device
from singax.eager.dtypes import FLOATS, as_dtype, converted, float32
from singax.eager.ops.operations import Operation
from singax.eager.programs import program_for
from singax.eager.tape import Record, Source
from singax.eager.values import Value
from singax.graph import ParamOptions
from singax.layers.shapes import show


class Storage:
    """A change in place swaps in another `Value`, and leaves the one that the tape has alone."""

    requires_grad = True
    stores_grad = False
    name: str | None = None
    _settings = ParamOptions()
    _record: Record | None = None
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
        array = np.zeros(sizes, dtype or float32) if data is None else converted(data, dtype)
        if sizes and sizes != array.shape:
            raise InputError(f"the shape is {show(sizes)}, and the data is {show(array.shape)}")
        self._device = as_device(get_default_device() if device is None else device)
        self._value = Value(jax.device_put(array, self._device._hardware))
        self.requires_grad, self.stores_grad, self.name = requires_grad, stores_grad, name
        if mode.capture:
            mode.capture.made(self)

    @classmethod
    def _holding(cls, value: Value, device: Device) -> Self:
        tensor = cls.__new__(cls)
        tensor._value, tensor._device = value, device
        if mode.capture:
            mode.capture.made(tensor)
        return tensor

    def __deepcopy__(self, memo: Any) -> Self:
        twin = copy.copy(self)
        twin._record = None
        return twin

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of each axis."""
        return self._value.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its values."""
        return self._value.array.dtype

    @property
    def device(self) -> Device:
        """Where it lives."""
        return self._device

    @property
    def data(self) -> Array:
        """Its values as a JAX array, which the tape knows nothing of."""
        if mode.capture:
            mode.capture.reading(self)
        _check_computed(self)
        return self._value.laid()

    def _source(self) -> Source | None:
        """Where its gradient goes, if anywhere."""
        if not (self.requires_grad and (self.stores_grad or self._record) and self.dtype in FLOATS):
            return None
        keeper = self if self.stores_grad else None
        return Source(keeper, self._record, self._output, self._value.last)

    def _become(self, other: "Storage") -> Self:
        """Take over the value of a tensor. That of a parameter is an update, and has no history."""
        if mode.capture:
            mode.capture.assigning(self, other)
        self._value, self._device = other._value, other._device
        self._record, self._output = None if self.stores_grad else other._record, other._output
        return self

    def _receive(self, result: "Storage", action: str) -> Self:
        """As `_become`, for a result that has to fit."""
        check_one_device(action, [self, result])
        if (result.shape, result.dtype) != (self.shape, self.dtype):
            raise InputError(
                f"{action}: the result is {result._value}, and cannot be put into {self._value}"
            )
        return self._become(result)


T = TypeVar("T", bound=Storage)


def as_shape(shape: Sequence[int] | int) -> tuple[int, ...]:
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


def check_one_device(action: str, tensors: Sequence[Storage]) -> None:
    first = tensors[0]
    for other in tensors:
        if other._device is not first._device:
            raise InputError(
                f"{action}: {first._value} is on {first.device}, "
                f"and {other._value} is on {other.device}",
                hint="move one with to_device",
            )


def _check_computed(tensor: Storage) -> None:
    if not tensor._value.computed:
        raise InputError("this tensor was made while singax.trace ran, and has no values")


def apply(operation: Operation, *operands: T | Value) -> list[T]:
    """Run an operation on tensors and on plain values, and record it if a gradient will need it."""
    tensors = [x for x in operands if not isinstance(x, Value)]
    check_one_device(operation.name, tensors)
    kind, device = type(tensors[0]), tensors[0]._device
    if mode.capture and mode.capture.follows(tensors):
        return [kind._holding(y, device) for y in mode.capture.add(operation, operands)]
    for tensor in tensors:
        _check_computed(tensor)
    sources = {
        index: source
        for index, x in enumerate(operands if mode.training else ())
        if not isinstance(x, Value) and (source := x._source())
    }
    values = [x if isinstance(x, Value) else x._value for x in operands]
    program, leaves = program_for(operation, values, tuple(sources), device._hardware.platform)
    outputs, pullback = program(leaves)
    results = [kind._holding(y, device) for y in outputs]
    if sources:
        record = Record(pullback, list(sources.values()), len(results), device)
        for index, result in enumerate(results):
            if result.dtype in FLOATS:
                result._record, result._output = record, index
    return results

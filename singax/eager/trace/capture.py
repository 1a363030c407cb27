"""Recording the operations of an eager model, which runs on tensors that have no values."""

import inspect
import linecache
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import jax
import numpy as np

from singax.base.errors import InputError
from singax.base.files import display_path
from singax.base.position import Position
from singax.eager.layers.layer_calls import LayerCall
from singax.eager.ops.compiled import compile_operation
from singax.eager.ops.operations import Elementwise, Operation
from singax.eager.tensor_base import TensorBase
from singax.eager.values import Value
from singax.layers import Metric

Kind = Literal["batched", "unbatched", "reduced"]
"""How a traced value relates to the batch.

A batched value has a row for each example. An unbatched one, such as a parameter, does not depend
on the data. A reduced one, such as a loss, is summed over the batch.
"""


@dataclass(frozen=True, eq=False)
class Symbol:
    """A value in a traced model: an output of ``step``, a data field, or the stored ``tensor``."""

    value: Value
    kind: Kind
    step: "Step | None" = None
    output: int = 0
    tensor: TensorBase | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape


@dataclass(frozen=True, eq=False)
class Step:
    """One captured operation, its operands (symbols and numbers), and the user's line of code."""

    operation: Operation
    operands: tuple[Any, ...]
    position: Position | None


def user_code_position() -> Position | None:
    """The innermost line on the call stack that is not in singax, NumPy or JAX."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("singax", "numpy", "jax"):
            file, line = frame.f_code.co_filename, frame.f_lineno
            text = linecache.getline(file, line, frame.f_globals).rstrip()
            return Position(display_path(Path(file)), line, text or None)
        frame = frame.f_back
    return None


class Capture:
    """The record of one traced call of a model. Tensors call its hooks through `mode.capture`."""

    def __init__(self) -> None:
        self.results: dict[Step, list[Symbol]] = {}
        self._symbols: dict[Value, Symbol] = {}
        self.tensors: set[TensorBase] = set()
        """The tensors that were created during this call."""

    def field(self, example: TensorBase) -> Value:
        """Make the abstract value of a data field, with the shape and type of ``example``."""
        value = Value(jax.ShapeDtypeStruct(example.shape, example.dtype))
        self._symbols[value] = Symbol(value, "batched")
        return value

    def symbol(self, tensor: TensorBase) -> Symbol:
        """The `Symbol` that stands for a tensor in the trace. Raises if an earlier trace made it."""
        if tensor._value.is_concrete:
            return Symbol(tensor._value, "unbatched", tensor=tensor)
        if tensor._value not in self._symbols:
            raise self.error(
                "it uses a tensor that an earlier call of the model left behind",
                "a graph keeps nothing from batch to batch but the statistics of its layers",
            )
        return self._symbols[tensor._value]

    def tracks(self, tensors: Sequence[TensorBase]) -> bool:
        """Whether any of the tensors depends on the data or a parameter, and so is no constant."""
        return any(tensor.stores_grad or not tensor._value.is_concrete for tensor in tensors)

    def add(self, operation: Operation, operands: Sequence[TensorBase | Value]) -> list[Value]:
        """Record an operation, and return its outputs as abstract values."""
        given = [x.array if isinstance(x, Value) else self._operand(x) for x in operands]
        return [symbol.value for symbol in self._add(operation, given)]

    def _operand(self, tensor: TensorBase) -> Symbol:
        symbol = self.symbol(tensor)
        if symbol.step and not tensor.requires_grad:
            return self._add(Elementwise("stop_gradient"), [symbol])[0]
        return symbol

    def _add(self, operation: Operation, operands: list[Any]) -> list[Symbol]:
        step = Step(operation, tuple(operands), user_code_position())
        values = [x.value if isinstance(x, Symbol) else Value(x) for x in operands]
        try:
            program, _ = compile_operation(operation, values, (), "cpu")
        except InputError as error:
            raise InputError.of(
                replace(p, position=step.position) for p in error.problems
            ) from None
        kind = _kind(step)
        self.results[step] = results = [
            Symbol(replace(value), kind, step, index) for index, value in enumerate(program.outputs)
        ]
        self._symbols.update((symbol.value, symbol) for symbol in results)
        return results

    def on_create(self, tensor: TensorBase) -> None:
        self.tensors.add(tensor)

    def on_read(self, tensor: TensorBase) -> None:
        """Refuse to read values that depend on the data or on a parameter."""
        if self.tracks([tensor]):
            source = "a parameter" if tensor._value.is_concrete else "the data"
            raise self.error(
                f"it reads values that depend on {source}, which a graph cannot branch on",
                "use tensor operations, as in c * a + (1 - c) * b, or read them outside the model",
            )

    def on_assign(self, tensor: TensorBase, source: TensorBase) -> None:
        """Refuse an in-place change that would have to persist from one batch to the next."""
        if source._value.is_concrete:
            harmless = tensor in self.tensors or tensor.stores_grad or _same(tensor, source)
        else:
            harmless = tensor in self.tensors and not tensor.stores_grad
        if not harmless:
            raise self.error(
                "it changes a parameter, or a tensor that outlives the call, in place",
                "make a new tensor; if this only sets a first value, call the model once before",
            )

    def on_random_fill(self, tensor: TensorBase, action: str) -> None:
        """Refuse a random fill, unless it initializes a parameter."""
        if not tensor.stores_grad:
            raise self.error(
                f"{action} would be drawn once, and then stay the same for every batch",
                "use dropout, or give the noise as a field of the data",
            )

    def error(self, cause: str, hint: str) -> InputError:
        """Make the error for something that cannot be traced, at the user's line."""
        return InputError(f"the model cannot be traced: {cause}", user_code_position(), hint=hint)


def _same(a: TensorBase, b: TensorBase) -> bool:
    return a._value.is_concrete and np.array_equal(
        a._value.in_layout(), b._value.in_layout(), equal_nan=True
    )


def _kind(step: Step) -> Kind:
    operation = step.operation
    symbols = [x for x in step.operands if isinstance(x, Symbol)]
    kinds = {x.kind for x in symbols}
    if "reduced" in kinds or (
        isinstance(operation, LayerCall) and isinstance(operation.layer, Metric)
    ):
        return "reduced"
    if "batched" not in kinds:
        return "unbatched"
    if operation.name in ("sum", "average") and not isinstance(operation, LayerCall):
        (axes,), count = operation.options, len(symbols[0].shape)  # type: ignore[attr-defined]
        if axes is None or len(axes) == count:
            return "reduced"
    return "batched"

"""Watching a model run on tensors that have no values, and noting each operation."""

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
from singax.eager.ops.operations import Elementwise, Operation
from singax.eager.programs import program_for
from singax.eager.tensor_base import Storage
from singax.eager.values import Value
from singax.layers import Metric

Kind = Literal["rows", "fixed", "total"]
"""It has a row for each row of the batch; it does not depend on the data; it sums the batch up."""


@dataclass(frozen=True, eq=False)
class Symbol:
    """A value in a traced model: an output of ``step``, a data field, or what ``tensor`` holds."""

    value: Value
    kind: Kind
    step: "Step | None" = None
    output: int = 0
    tensor: Storage | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape


@dataclass(frozen=True, eq=False)
class Step:
    """An operation with its operands, which are symbols and numbers, and the user's line."""

    operation: Operation
    operands: tuple[Any, ...]
    position: Position | None


def users_line() -> Position | None:
    """The innermost line being run that is not in this package or in an array library."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("singax", "numpy", "jax"):
            file, line = frame.f_code.co_filename, frame.f_lineno
            text = linecache.getline(file, line, frame.f_globals).rstrip()
            return Position(display_path(Path(file)), line, text or None)
        frame = frame.f_back
    return None


class Capture:
    """One run of a model. Tensors tell it what happens to them while it is `mode.capture`."""

    def __init__(self) -> None:
        self.results: dict[Step, list[Symbol]] = {}
        self._symbols: dict[Value, Symbol] = {}
        self.tensors: set[Storage] = set()
        """Those that this run made."""

    def field(self, example: Storage) -> Value:
        value = Value(jax.ShapeDtypeStruct(example.shape, example.dtype))
        self._symbols[value] = Symbol(value, "rows")
        return value

    def symbol(self, tensor: Storage) -> Symbol:
        if tensor._value.computed:
            return Symbol(tensor._value, "fixed", tensor=tensor)
        if tensor._value not in self._symbols:
            raise self.refusal(
                "it uses a tensor that an earlier call of the model left behind",
                "a graph keeps nothing from batch to batch but the statistics of its layers",
            )
        return self._symbols[tensor._value]

    def follows(self, tensors: Sequence[Storage]) -> bool:
        """Whether a result depends on the data or the parameters. Any other is a constant."""
        return any(tensor.stores_grad or not tensor._value.computed for tensor in tensors)

    def add(self, operation: Operation, operands: Sequence[Storage | Value]) -> list[Value]:
        given = [x.array if isinstance(x, Value) else self._operand(x) for x in operands]
        return [symbol.value for symbol in self._add(operation, given)]

    def _operand(self, tensor: Storage) -> Symbol:
        symbol = self.symbol(tensor)
        if symbol.step and not tensor.requires_grad:
            return self._add(Elementwise("stop_gradient"), [symbol])[0]
        return symbol

    def _add(self, operation: Operation, operands: list[Any]) -> list[Symbol]:
        step = Step(operation, tuple(operands), users_line())
        values = [x.value if isinstance(x, Symbol) else Value(x) for x in operands]
        try:
            program, _ = program_for(operation, values, (), "cpu")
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

    def made(self, tensor: Storage) -> None:
        self.tensors.add(tensor)

    def reading(self, tensor: Storage) -> None:
        if self.follows([tensor]):
            source = "a parameter" if tensor._value.computed else "the data"
            raise self.refusal(
                f"it reads values that depend on {source}, which a graph cannot branch on",
                "use tensor operations, as in c * a + (1 - c) * b, or read them outside the model",
            )

    def assigning(self, tensor: Storage, source: Storage) -> None:
        if source._value.computed:
            harmless = tensor in self.tensors or tensor.stores_grad or _same(tensor, source)
        else:
            harmless = tensor in self.tensors and not tensor.stores_grad
        if not harmless:
            raise self.refusal(
                "it changes a parameter, or a tensor that outlives the call, in place",
                "make a new tensor; if this only sets a first value, call the model once before",
            )

    def drawing(self, tensor: Storage, action: str) -> None:
        if not tensor.stores_grad:
            raise self.refusal(
                f"{action} would be drawn once, and then stay the same for every batch",
                "use dropout, or give the noise as a field of the data",
            )

    def refusal(self, cause: str, hint: str) -> InputError:
        return InputError(f"the model cannot be traced: {cause}", users_line(), hint=hint)


def _same(a: Storage, b: Storage) -> bool:
    return a._value.computed and np.array_equal(a._value.laid(), b._value.laid(), equal_nan=True)


def _kind(step: Step) -> Kind:
    operation = step.operation
    symbols = [x for x in step.operands if isinstance(x, Symbol)]
    kinds = {x.kind for x in symbols}
    if "total" in kinds or (
        isinstance(operation, LayerCall) and isinstance(operation.layer, Metric)
    ):
        return "total"
    if "rows" not in kinds:
        return "fixed"
    if operation.name in ("sum", "average") and not isinstance(operation, LayerCall):
        (axes,), count = operation.options, len(symbols[0].shape)  # type: ignore[attr-defined]
        if axes is None or len(axes) == count:
            return "total"
    return "rows"

"""The global state that every eager operation reads: training mode, and the active trace."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from singax.base.errors import InputError
from singax.eager.ops.operations import Operation
from singax.eager.values import Value


class Tracer(Protocol):
    """The hooks that tensors call while a model is traced; see `trace.capture.Capture`."""

    def tracks(self, tensors: Sequence[Any]) -> bool: ...

    def add(self, operation: Operation, operands: Sequence[Any]) -> list[Value]: ...

    def on_create(self, tensor: Any) -> None: ...

    def on_read(self, tensor: Any) -> None: ...

    def on_assign(self, tensor: Any, source: Any) -> None: ...

    def on_random_fill(self, tensor: Any, action: str) -> None: ...

    def error(self, cause: str, hint: str) -> InputError: ...


training = False
"""Whether operations are recorded on the tape, and layers are in training mode."""
capture: Tracer | None = None
"""The tracer that receives the operations while `singax.trace` runs a model."""


@contextmanager
def override(train: bool, capturing: Tracer | None) -> Iterator[None]:
    """Set `training` and `capture` for the duration of a ``with`` block."""
    global training, capture
    before = training, capture
    training, capture = train, capturing
    try:
        yield
    finally:
        training, capture = before

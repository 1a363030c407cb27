"""What makes the steps, as the loop sees it."""

import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeAlias

from singax.layers.layer import Arrays
from singax.training.compiled_step import CompiledStep
from singax.training.state import TrainState


class StepRunner(Protocol):
    """Holds the training state and advances it.

    Attributes:
        waited: The seconds spent waiting for data so far.
    """

    waited: float

    @property
    def state(self) -> TrainState:
        """The state after just the steps that `advance` has reported, placed as `CompiledStep` does."""

    def advance(self, limit: int) -> int:
        """Make up to ``limit`` steps and say how many. It returns soon, so that signals are seen."""

    def assign(self, **fields: Any) -> None:
        """Replace small fields of the state: the display's ``window``, or the ``rate_factor``."""


OpenRunner: TypeAlias = Callable[[CompiledStep, TrainState], AbstractContextManager[StepRunner]]


class _Synchronous:
    def __init__(self, program: CompiledStep, state: TrainState, batches: Iterator[Arrays]) -> None:
        self._program, self._batches = program, batches
        self.state, self.waited = state, 0.0

    def advance(self, limit: int) -> int:
        asked = time.perf_counter()
        taken = [next(self._batches) for _ in range(min(self._program.steps_per_dispatch, limit))]
        self.waited += time.perf_counter() - asked
        self.state = self._program.advance(self.state, taken)
        return len(taken)

    def assign(self, **fields: Any) -> None:
        self.state = self.state._replace(**self._program.prepared.placement.put(fields))


@contextmanager
def synchronous(program: CompiledStep, state: TrainState) -> Iterator[StepRunner]:
    """All devices make each step together."""
    with program.feed(int(state.step)) as batches:
        yield _Synchronous(program, state, batches)

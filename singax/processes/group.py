"""The processes of a run, as the trainer sees them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np


class Requests(NamedTuple):
    """What a process wants, and what all must then do after the same step.

    Attributes:
        signal: The number of a signal that asks to stop, or 0.
        stop: A callback has asked to stop.
        save: The last checkpoint is too old.
    """

    signal: int = 0
    stop: bool = False
    save: bool = False


class ProcessGroup:
    """One process alone. `singax.cluster` has the group of many, which all make the same calls.

    The leader alone reads and writes the run folder, so the others need not be able to see it.
    """

    size = 1
    is_primary = True

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """An error in this block, which must not communicate, is raised in every process."""
        yield

    def broadcast(self, message: Any) -> Any:
        """The leader's message, which is plain JSON data."""
        return message

    def broadcast_arrays(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The leader's arrays."""
        return dict(arrays)

    def poll(self, step: int, own: Requests) -> Requests:
        """What is to be done now. A request is granted in a short while, if it is repeated."""
        return own

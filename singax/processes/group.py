"""The interface through which the trainer coordinates its processes, implemented for one process."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np


class LoopRequests(NamedTuple):
    """Requests to stop training or save a checkpoint, which all processes act on at the same step.

    Attributes:
        signal: The number of a signal that asks to stop, or 0.
        stop: A callback has asked to stop.
        save: The last checkpoint is too old.
    """

    signal: int = 0
    stop: bool = False
    save: bool = False


class ProcessGroup:
    """The processes of a training run; this base class is the group of a single process.

    `singax.distributed.process_group.JaxProcessGroup` is the group of many. Every method is a
    collective: all processes must call it, in the same order.

    Attributes:
        size: The number of processes.
        is_primary: Whether this is rank 0. Only rank 0 reads and writes the run folder, so the
            others need no shared file system.
    """

    size = 1
    is_primary = True

    @contextmanager
    def propagate_errors(self) -> Iterator[None]:
        """Raise in every process a singax error that any process raises inside the block.

        The block itself must not communicate.
        """
        yield

    def broadcast(self, message: Any) -> Any:
        """Send a JSON-serializable value from rank 0 to every process, and return it."""
        return message

    def broadcast_arrays(self, arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Send named NumPy arrays from rank 0 to every process, and return them."""
        return dict(arrays)

    def maximum(self, number: int) -> int:
        """The largest of the processes' numbers."""
        return number

    def poll(self, step: int, own: LoopRequests) -> LoopRequests:
        """Combine the processes' requests to stop or save, and return those to act on at this step.

        Several processes do not compare their requests at every step, so repeat a request until
        it is returned.
        """
        return own

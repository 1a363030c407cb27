"""Hooks into the training loop, for library users."""

from typing import Protocol

import numpy as np

from singax.job import Job
from singax.runs.logs import Record


class Training(Protocol):
    """What a callback sees of the run."""

    @property
    def job(self) -> Job: ...

    @property
    def step(self) -> int:
        """Updates made so far; the device may still be working on the last few."""

    @property
    def total_steps(self) -> int: ...

    def parameters(self) -> dict[str, np.ndarray]:
        """A copy of the current parameters. This waits for the device.

        In a run of several processes, all must call it at the same step.
        """

    def stop(self) -> None:
        """Save a checkpoint and return from `singax.train`. The run can be resumed."""


class Callback:
    """Override the hooks that you need, and pass an instance to `singax.train`."""

    def on_start(self, training: Training) -> None:
        """Before the first step of this process; after a resume, ``training.step`` is not 0."""

    def on_step(self, training: Training) -> None:
        """After each call of the device: each step, unless ``steps_per_dispatch`` joins several."""

    def on_record(self, training: Training, record: Record) -> None:
        """For each line of ``metrics.jsonl``."""

    def on_checkpoint(self, training: Training) -> None:
        """When the checkpoint of this step has been taken; it is written in the background."""

    def on_end(self, training: Training) -> None:
        """When the loop ends, for whatever reason."""

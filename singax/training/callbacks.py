"""Callbacks: users' hooks into the training loop."""

from typing import Protocol

import numpy as np

from singax.job import Job
from singax.runs.logs import Record


class Training(Protocol):
    """The run in progress, as each hook of a `Callback` receives it."""

    @property
    def job(self) -> Job:
        """The job that is being trained."""

    @property
    def step(self) -> int:
        """The number of updates made so far; the device may still be working on the last few."""

    @property
    def total_steps(self) -> int:
        """The step at which the run ends, unless it stops early."""

    def parameters(self) -> dict[str, np.ndarray]:
        """Copy the current parameters to the host. This waits for the device.

        In a run of several processes, all must call it at the same step.
        """

    def stop(self) -> None:
        """Ask the loop to save a checkpoint and return from `singax.train`. The run can resume."""


class Callback:
    """Base class for code that runs during training.

    Override the hooks that you need, and pass an instance to `singax.train`.
    """

    def on_start(self, training: Training) -> None:
        """Called before the first step. In a resumed run, ``training.step`` is not 0."""

    def on_step(self, training: Training) -> None:
        """Called after each step, or after each group of ``train.steps_per_dispatch`` steps."""

    def on_record(self, training: Training, record: Record) -> None:
        """Called with each training, validation or test result that goes to ``metrics.jsonl``."""

    def on_checkpoint(self, training: Training) -> None:
        """Called when a checkpoint has been taken. It may still be being written."""

    def on_end(self, training: Training) -> None:
        """Called when the training loop ends, for whatever reason."""

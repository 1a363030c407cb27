"""Writing a run folder during training: the manifest, logs, checkpoints and status."""

import logging
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Self

import jax
import numpy as np

from singax.base.errors import Interrupted, SingaxError
from singax.job.job import loss_names
from singax.prepare import PreparedJob
from singax.prepare.heads import ValidationFit
from singax.prepare.monitor import monitored
from singax.processes.group import ProcessGroup
from singax.runs.checkpoints import Checkpoint, Progress
from singax.runs.logs import Logs, Record
from singax.runs.remote import StoreUnreachable, as_url
from singax.runs.status import Result, State, Status, read_status, write_status
from singax.training.debug import Diverged
from singax.training.early_stopping import finished
from singax.training.loader import on_accelerator
from singax.training.resume import ResumePoint
from singax.training.state import TrainState, to_arrays, trainable

log = logging.getLogger("singax")

_MOST_BYTES_COPIED = 128 << 20
_SECONDS_BETWEEN_STATUS_WRITES = 2


class RunWriter:
    """Writes everything that training puts in its run folder. Only the primary process has one.

    Create it under the folder's lock. It drops logs and checkpoints that are later than the resume
    point, and as its ``with`` block ends it writes to ``status.json`` how the run ended.

    Attributes:
        tested: The test sets that are already logged at the resume point's step.
    """

    def __init__(self, prepared: PreparedJob, start: ResumePoint) -> None:
        self._prepared, self._folder, self._manifest = prepared, start.folder, start.manifest
        self._progress, self._status = start.progress, _initial_status(prepared, start)
        self._folder.write_manifest(self._manifest)
        self._folder.write_job(prepared.job)
        self._folder.checkpoints.clean_up(-1 if start.step is None else start.step)
        pending = start.progress.validation_pending
        self._logs = Logs(self._folder.path, start.step, validation_pending=pending)
        self.tested, self._closed = self._logs.tested, False
        self._folder.publish()

    def __enter__(self) -> Self:
        self._stack = ExitStack()
        self._new_kernels = self._stack.enter_context(self._prepared.net.kernels.recording())
        self._write_status()
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        self._stack.close()
        state: State = "stopped"
        cause = None
        if error is None and finished(self._progress, self._prepared):
            state = "finished"
        elif isinstance(error, Exception) and not isinstance(error, Interrupted):
            state = "diverged" if isinstance(error, Diverged) else "failed"
            cause = str(error).partition("\n")[0][:300] or type(error).__name__
        self._status = replace(self._status, state=state, error=cause)
        self._write_status()
        with suppress(SingaxError):
            self._folder.publish()

    def update(self, progress: Progress) -> None:
        """Note the run's progress, and store any newly chosen kernels for a resume to repeat."""
        self._progress = progress
        if self._new_kernels:
            chosen = {choice.operation: choice.kernel for choice in self._new_kernels}
            self._new_kernels.clear()
            self._manifest = replace(self._manifest, kernels=self._manifest.kernels | chosen)
            self._folder.write_manifest(self._manifest)

    def write(self, record: Record, progress: Progress) -> None:
        """Append a record to the logs."""
        self.update(progress)  # first, since a resume keeps a record that these kernels computed
        self._logs.write(record)
        self._upload_logs(urgent=False)
        if self._is_headline(record):
            result = Result(record.name, record.step, dict(record.metrics))
            self._status = replace(self._status, result=result)
        if time.monotonic() - self._status_written_at > _SECONDS_BETWEEN_STATUS_WRITES:
            self._write_status()

    def note_tests(self, results: Mapping[str, Mapping[str, float]]) -> None:
        """Keep the test sets' part of a run's final ``results``, for its last status."""
        tests = {name: dict[str, float | None](results[name]) for name in self._prepared.data.tests}
        self._status = replace(self._status, tests=tests)

    def save(self, checkpoint: Checkpoint, *, wait: bool = False) -> None:
        """Write a checkpoint, in the background unless ``wait``. Then older ones are pruned."""
        self.update(checkpoint.progress)
        self._logs.sync()
        self._upload_logs(urgent=True)
        self._folder.checkpoints.save(checkpoint, self._prepared.job.train.keep_checkpoints)
        self._write_status()
        if wait:
            self._folder.checkpoints.wait()

    def save_frozen(self, arrays: Mapping[str, np.ndarray]) -> int:
        """Write the frozen parameters, and return the checksum by which checkpoints name them."""
        return self._folder.checkpoints.frozen.write(arrays)

    def close(self) -> None:
        """Wait until all is written, or raise the failure. A second call does nothing."""
        if not self._closed:
            self._closed = True
            with closing(self._logs):
                self._folder.checkpoints.wait()
            self._upload_logs(urgent=True)

    def _is_headline(self, record: Record) -> bool:
        """Whether a record is the result that ``status.json`` shows; `Status` gives the rule."""
        data, shown = self._prepared.data, self._status.result
        if data.validation is not None:
            return record.phase == "validation" and record.step == self._progress.best_step
        if record.phase == "test":
            return record.name == next(iter(data.tests))
        return record.phase == "train" and (shown is None or shown.set == "train")

    def _write_status(self) -> None:
        self._status_written_at = time.monotonic()
        with suppress(OSError):  # no training depends on it
            write_status(self._folder.path, replace(self._status, step=self._progress.step))

    def _upload_logs(self, *, urgent: bool) -> None:
        """Send the logs to a folder's object store. An outage must not cost the run, so it warns."""
        try:
            self._folder.publish(urgent=urgent)
        except StoreUnreachable as error:
            log.warning("%s; the logs there are behind", error)


def _initial_status(prepared: PreparedJob, start: ResumePoint) -> Status:
    """The status of a run that is starting, with the result that it had at the resume point."""
    progress, before = start.progress, read_status(start.folder.path)
    monitor = None if prepared.data.validation is None else monitored(prepared.job, prepared.net)[0]
    result = None
    if before and before.result and progress.step > 0 and before.result.step <= progress.step:
        result = before.result
    if progress.best_step is not None and not (result and result.step == progress.best_step):
        result = Result("validation", progress.best_step, {str(monitor): progress.best_value})
    job, steps = prepared.job, prepared.total_steps
    return Status("running", job.name, None, steps, result, monitor, losses=loss_names(job))


class NotFiniteWeight(Exception):
    """Raised, with the weight's name, for a state that has diverged and so is not saved."""


class StateSaver:
    """Gathers the training state from the devices, for the primary process's `RunWriter`.

    Every process calls its methods, and those other than the primary have no ``writer``.
    """

    def __init__(
        self,
        prepared: PreparedJob,
        start: ResumePoint,
        group: ProcessGroup,
        release_memory: Callable[[], None],
    ) -> None:
        self._net, self._group, self._release_memory = prepared.net, group, release_memory
        self._may_wait = not (as_url(start.folder.location) or on_accelerator(prepared.placement))
        self._frozen_checksum = start.checkpoint.frozen if start.checkpoint else None

    def save_frozen(self, writer: RunWriter | None, state: TrainState) -> None:
        """Store the frozen parameters for all checkpoints to come, unless the run has them so."""
        frozen = {k: state.params[k] for k, each in self._net.parameters.items() if each.frozen}
        if not frozen or self._frozen_checksum is not None:
            return
        arrays = to_arrays(frozen, keep=self._group.is_primary, copy=False)
        with self._group.propagate_errors():
            checksum = writer.save_frozen(arrays) if writer else None
        self._frozen_checksum = self._group.broadcast(checksum)

    def save(
        self,
        writer: RunWriter | None,
        state: TrainState,
        progress: Progress,
        average_state: Mapping[str, np.ndarray],
        calibration: ValidationFit | None,
        *,
        last: bool,
    ) -> None:
        """Save a checkpoint, or raise `NotFiniteWeight`.

        The state is copied, so that training can go on meanwhile, unless this is the ``last`` step.
        A large one on a CPU is written in place instead, since its copy would set the peak of memory.
        """
        self.save_frozen(writer, state)
        state = state._replace(params=trainable(self._net, state.params))
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(state))
        if waits := self._may_wait and size > _MOST_BYTES_COPIED:
            self._release_memory()
        arrays = {f"average_state/{name}": array for name, array in average_state.items()}
        arrays |= to_arrays(state, keep=self._group.is_primary, copy=not (waits or last))
        fitted = calibration.model_dump(mode="json") if calibration else None
        checkpoint = Checkpoint(progress, arrays, self._frozen_checksum, fitted)
        weights = checkpoint.group("params") | checkpoint.group("state")
        not_finite = next((k for k, array in weights.items() if not np.isfinite(array).all()), None)
        if name := self._group.broadcast(not_finite):
            raise NotFiniteWeight(name)
        with self._group.propagate_errors():
            if writer:
                writer.save(checkpoint, wait=waits)

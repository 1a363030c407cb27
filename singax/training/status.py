"""Keeping a run's ``status.json`` up to date."""

import time
from contextlib import suppress
from dataclasses import replace
from typing import Self, cast

from singax.base.errors import Interrupted, SingaxError
from singax.prepare import PreparedJob
from singax.runs.folder import RunFolder
from singax.runs.logs import Record
from singax.runs.status import Result, State, Status, read_status, write_status
from singax.training.callbacks import Callback, Training
from singax.training.early_stopping import monitored
from singax.training.loop import Loop

_SECONDS_BETWEEN_WRITES = 2


class StatusKeeper(Callback):
    """Enter it under the folder's lock: it writes the ending as it is left."""

    def __init__(self, folder: RunFolder, prepared: PreparedJob) -> None:
        self._folder, self._written_at = folder, 0.0
        self._loop: Loop | None = None
        validated = prepared.data.validation is not None
        self._sets = ["validation"] if validated else [*list(prepared.data.tests)[:1], "train"]
        monitor = monitored(prepared)[0] if validated else None
        self._status = Status(
            "running", prepared.job.name, None, prepared.total_steps, None, monitor
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        state: State = "finished" if not error and self._loop and self._loop.finished else "stopped"
        cause = None
        if isinstance(error, Exception) and not isinstance(error, Interrupted):
            cause = str(error).partition("\n")[0][:300] or type(error).__name__
            state = "diverged" if cause.startswith("training diverged") else "failed"
        self._status = replace(self._status, state=state, error=cause)
        self._write()
        with suppress(SingaxError):
            self._folder.publish()

    def on_start(self, training: Training) -> None:
        self._loop = cast(Loop, training)
        before = read_status(self._folder.path)
        if before and before.result and before.result.step <= training.step > 0:
            self._status = replace(self._status, result=before.result)
        progress, result = self._loop.progress, self._status.result
        if progress.best_step is not None and not (result and result.step == progress.best_step):
            best = {str(self._status.monitor): progress.best_value}
            self._keep(Result("validation", progress.best_step, best))
        self._write()

    def on_record(self, training: Training, record: Record) -> None:
        if self._is_the_result(record):
            self._keep(Result(record.name, record.step, dict(record.metrics)))
        if time.monotonic() - self._written_at > _SECONDS_BETWEEN_WRITES:
            self._write()

    def on_checkpoint(self, training: Training) -> None:
        self._write()

    def _is_the_result(self, record: Record) -> bool:
        if record.phase not in ("train", "validation", "test") or record.name not in self._sets:
            return False
        if record.phase == "validation":
            return self._loop is not None and self._loop.progress.best_step == record.step
        held = self._status.result
        return record.phase == "test" or held is None or held.set == "train"

    def _keep(self, result: Result) -> None:
        self._status = replace(self._status, result=result)

    def _write(self) -> None:
        self._written_at = time.monotonic()
        step = self._loop.step if self._loop else None
        with suppress(OSError):  # no training depends on it
            write_status(self._folder.path, replace(self._status, step=step))

"""The training loop: steps, and between them whatever has come due."""

import functools
import math
import signal
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import jax
import numpy as np

from singax.base.errors import RunError
from singax.job import Job
from singax.processes.group import ProcessGroup, Requests
from singax.processes.signals import StopSignals
from singax.runs.checkpoints import Checkpoint, Progress
from singax.runs.logs import Record
from singax.training.callbacks import Callback
from singax.training.compiled_step import CompiledStep
from singax.training.debug import Probe
from singax.training.early_stopping import after_validation, stopped_early
from singax.training.evaluation import Evaluator
from singax.training.runner import StepRunner
from singax.training.state import TrainState, to_arrays
from singax.training.writer import Journal


@dataclass(frozen=True)
class Interval:
    """Due at step ``first``, which defaults to ``every``, and each ``every`` steps from there."""

    every: int | None
    first: int | None

    def next_from(self, step: int) -> float:
        first = self.every if self.first is None else self.first
        if first is None or (step > first and self.every is None):
            return math.inf
        return first if step <= first else step + (first - step) % (self.every or 1)

    def due(self, step: int) -> bool:
        return self.next_from(step) == step


@dataclass
class _Stretch:
    """The time spent on steps since the last display, and the part of it spent waiting for data."""

    steps: int = 0
    seconds: float = 0.0
    waiting: float = 0.0


class Loop:
    """Trains from a state to the end of the job, or until it is told to stop.

    Within a step, the records that change the state come before the checkpoint. Tests change
    nothing and come after it, so that their failure costs no training; a resume makes up for them.
    """

    def __init__(
        self,
        program: CompiledStep,
        engine: StepRunner,
        evaluator: Evaluator,
        progress: Progress,
        journal: Journal,
        group: ProcessGroup,
        callbacks: Sequence[Callback],
    ) -> None:
        self._prepared = prepared = program.prepared
        self._program, self._engine, self._evaluator = program, engine, evaluator
        self._journal, self._group, self._callbacks = journal, group, callbacks
        self.progress = progress
        self.latest: dict[str, Record] = {}
        train = prepared.job.train
        self._displays = Interval(train.display_every, train.display_first)
        self._validations = Interval(
            train.validate_every or prepared.steps_per_epoch, train.validate_first
        )
        self._tests = Interval(train.test_every, train.test_first)
        self._saves = Interval(train.checkpoint_every, train.checkpoint_first)
        self._saved_step: int | None = None
        self._saved_at = time.monotonic()
        self._tested: Collection[str] = ()
        self._stretch = _Stretch()
        self._stop_requested = False
        self._granted = Requests()

    def go_on_from(self, saved_step: int | None, tested: Collection[str]) -> None:
        """Say which checkpoint is resumed, and which test sets are logged at its step."""
        self._saved_step, self._tested = saved_step, tested

    @property
    def state(self) -> TrainState:
        return self._engine.state

    @property
    def signal(self) -> signal.Signals | None:
        """The signal, to any of the processes, that stopped the loop."""
        return signal.Signals(self._granted.signal) if self._granted.signal else None

    @property
    def job(self) -> Job:
        return self._prepared.job

    @property
    def step(self) -> int:
        return self.progress.step

    @property
    def total_steps(self) -> int:
        return self._prepared.total_steps

    @property
    def finished(self) -> bool:
        return self.step >= self.total_steps or stopped_early(self.progress, self._prepared)

    def parameters(self) -> dict[str, np.ndarray]:
        return to_arrays(self.state.params)

    def stop(self) -> None:
        self._stop_requested = True

    def run(self, signals: StopSignals) -> None:
        self._notify("on_start")
        try:
            if self._saved_step is None:
                self._do_what_is_due()
            else:
                self._test_if_due()
            self._tested = ()
            self._poll(signals)
            while not (self.finished or self._granted.stop or self._granted.signal):
                before = self.step
                self._train_until_due(signals)
                if self.step > before:
                    self._do_what_is_due()
                self._poll(signals)
            self._save()
            with self._group.propagate_errors():  # no process may leave while the leader is writing
                self._journal.close()
        finally:
            self._notify("on_end")
            self._journal.close()

    def _poll(self, signals: StopSignals) -> None:
        overdue = time.monotonic() - self._saved_at > 60 * self.job.train.checkpoint_minutes
        own = Requests(signals.received or 0, self._stop_requested, overdue)
        self._granted = Requests._make(map(max, self._granted, self._group.poll(self.step, own)))

    def _train_until_due(self, signals: StopSignals) -> None:
        intervals = [self._displays, self._tests, self._saves]
        intervals += [self._validations] * (self._prepared.data.validation is not None)
        until = int(min(self.total_steps, *(i.next_from(self.step + 1) for i in intervals)))
        started, waited, stretch = time.perf_counter(), self._engine.waited, self._stretch
        while self.step < until:
            if count := self._engine.advance(until - self.step):
                self.progress = replace(self.progress, step=self.step + count)
                stretch.steps += count
                self._notify("on_step")
            self._poll(signals)
            if self._granted.stop or self._granted.signal or (count and self._granted.save):
                break
        stretch.waiting += self._engine.waited - waited
        diverged_at = int(self.state.diverged_at)  # the one wait for the device
        stretch.seconds += time.perf_counter() - started
        if diverged_at:
            what = "the loss or a gradient" if self.job.train.debug else "the loss"
            # An asynchronous step saw parameters that are gone by now.
            found = (
                []
                if self.job.cluster.asynchronous
                else self._probe.explain(self.state, diverged_at)
            )
            raise self._divergence(f"{what} is not finite at step {diverged_at}", found)

    def _do_what_is_due(self) -> None:
        step, last = self.step, self.step >= self.total_steps
        if last or self._displays.due(step):
            self._display()
        if self._prepared.data.validation is not None and (last or self._validations.due(step)):
            self._validate()
        if self.finished and self._stretch.steps:
            self._display()
        new_best = self.progress.best_step == step
        if self.finished or new_best or self._saves.due(step) or self._granted.save:
            self._save()
        self._test_if_due()

    def _test_if_due(self) -> None:
        if not (self.finished or self._tests.due(self.step)):
            return
        limit = None if self.finished else self.job.train.eval_batches
        for name, dataset in self._prepared.data.tests.items():
            if name not in self._tested:
                results = self._evaluator.metrics(self.state.weights(), dataset, "test", limit)
                self._record(Record(self.step, "test", results, set=name))

    def _display(self) -> None:
        sums, stretch = jax.device_get(self.state.window), self._stretch
        self._engine.assign(window=jax.tree.map(np.zeros_like, sums))
        self._stretch = _Stretch()
        rate = float(self._program.rate(self.step - 1)) * self.progress.rate_factor
        details = {
            "epoch": round(self.step / self._prepared.steps_per_epoch, 4),
            "lr": float(f"{rate:.6g}"),  # as the job file gives it, not as float32 rounds it
            "samples_per_second": stretch.steps * self.job.train.batch_size / stretch.seconds,
            "data_wait_seconds": round(stretch.waiting, 6),
        }
        self._record(Record(self.step, "train", self._prepared.net.results(sums, "train"), details))
        if self.job.train.debug:
            self._record(Record(self.step, "debug", self._probe.magnitudes(self.state, self.step)))

    def _validate(self) -> None:
        dataset, limit = self._prepared.data.validation, self.job.train.eval_batches
        assert dataset is not None
        results = self._evaluator.metrics(self.state.weights(), dataset, "validation", limit)
        regular = self._validations.due(self.step)
        self.progress = after_validation(self.progress, results, self._prepared, regular=regular)
        self._engine.assign(rate_factor=np.float32(self.progress.rate_factor))
        self._record(Record(self.step, "validation", results))

    def _record(self, record: Record) -> None:
        self._journal.write(record)
        self.latest[record.name] = record
        self._notify("on_record", record)

    def _save(self) -> None:
        self._granted, self._saved_at = self._granted._replace(save=False), time.monotonic()
        if self._saved_step == self.step:
            return
        checkpoint = Checkpoint(self.progress, to_arrays(self.state, keep=self._group.is_primary))
        with self._group.propagate_errors():
            for name, array in (checkpoint.group("params") | checkpoint.group("state")).items():
                if not np.isfinite(array).all():
                    raise self._divergence(f"{name} is not finite after step {self.step}")
            self._journal.save(checkpoint, self.job.train.keep_checkpoints)
        self._saved_step, self._saved_at = self.step, time.monotonic()
        self._notify("on_checkpoint")

    def _divergence(self, cause: str, found: Sequence[str] = ()) -> RunError:
        step = self._saved_step
        kept = (
            "no checkpoint was saved" if step is None else f"the checkpoint of step {step} is kept"
        )
        hint = (
            "hint: lower updater.lr, set updater.clip_norm or scale the data, in a new run folder"
        )
        return RunError("\n  ".join([f"training diverged: {cause}", *found, kept, hint]))

    @functools.cached_property
    def _probe(self) -> Probe:
        return Probe(self._program)

    def _notify(self, hook: str, *arguments: Record) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self, *arguments)

"""The training loop: steps, and between them logging, validation, checkpoints and tests."""

import functools
import logging
import math
import signal
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
import numpy as np

from singax.base.errors import Interrupted
from singax.data import Dataset
from singax.job import Job
from singax.layers.layer import Arrays, Phase
from singax.processes.group import LoopRequests, ProcessGroup
from singax.processes.signals import StopSignals
from singax.runs.checkpoints import Checkpoint
from singax.runs.logs import Record
from singax.training.callbacks import Callback
from singax.training.compiled_step import CompiledStep
from singax.training.debug import Diverged, NanDebugger
from singax.training.early_stopping import after_validation, finished
from singax.training.evaluation import Evaluator
from singax.training.resume import ResumePoint
from singax.training.state import TrainState, to_arrays
from singax.training.summary import Summary, chosen_weights
from singax.training.writer import RunWriter

log = logging.getLogger("singax")


class StepRunner(Protocol):
    """Holds the training state and advances it for the loop: on a mesh, or on parameter servers.

    Attributes:
        waited: The seconds spent waiting for data so far.
    """

    waited: float

    @property
    def state(self) -> TrainState:
        """The training state after exactly the steps that `advance` has reported, on the devices."""

    def advance(self, limit: int) -> int:
        """Make up to ``limit`` steps and return how many. Returns soon, so that signals are seen."""

    def assign(self, **fields: Any) -> None:
        """Replace small fields of the training state: ``window`` or ``rate_factor``."""


@dataclass(frozen=True)
class Interval:
    """A periodic event: due at step ``first``, by default ``every``, and then each ``every`` steps."""

    every: int | None
    first: int | None

    def next_from(self, step: int) -> float:
        """The first step from ``step`` on at which the event is due; infinity if there is none."""
        first = self.every if self.first is None else self.first
        if first is None or (step > first and self.every is None):
            return math.inf
        return first if step <= first else step + (first - step) % (self.every or 1)

    def due(self, step: int) -> bool:
        return self.next_from(step) == step


@dataclass
class _Throughput:
    """The steps since the last training record, their time, and how much of it waited for data."""

    steps: int = 0
    seconds: float = 0.0
    waiting: float = 0.0


class Loop:
    """The training loop: it runs steps until the job ends or a signal or callback stops it.

    Between steps it logs, validates, saves a checkpoint and tests, in that order. Tests change no
    state and come last, so that their failure costs no training; a resume makes up for them.
    Callbacks get the loop itself, as their `Training`.

    Attributes:
        progress: The step, and the counters that validation keeps.
        latest: The newest record of each data set.
    """

    def __init__(
        self,
        step: CompiledStep,
        runner: StepRunner,
        start: ResumePoint,
        group: ProcessGroup,
        callbacks: Sequence[Callback],
    ) -> None:
        self._prepared = prepared = step.prepared
        self._loader, self._runner, self._start = step.loader, runner, start
        self._release_memory = step.release_memory
        self._group, self._callbacks = group, callbacks
        self._writer: RunWriter | None = None
        train = prepared.job.train
        rows = train.eval_batch_size or train.rows_per_part
        self._evaluator = Evaluator(
            prepared.net, prepared.job.data, prepared.data.schema, prepared.placement, rows
        )
        self.progress = start.progress
        self.latest: dict[str, Record] = {}
        self._learning_rate = jax.jit(prepared.learning_rate)
        self._displays = Interval(train.display_every, train.display_first)
        self._validations = Interval(
            train.validate_every or prepared.steps_per_epoch, train.validate_first
        )
        self._tests = Interval(train.test_every, train.test_first)
        self._saves = Interval(train.checkpoint_every, train.checkpoint_first)
        self._saved_step, self._saved_at = start.step, time.monotonic()
        self._throughput = _Throughput()
        self._stop_requested = False
        self._agreed = LoopRequests()

    @property
    def state(self) -> TrainState:
        return self._runner.state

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
        return finished(self.progress, self._prepared)

    def parameters(self) -> dict[str, np.ndarray]:
        return to_arrays(self.state.params)

    def stop(self) -> None:
        self._stop_requested = True

    def run(self, signals: StopSignals) -> Summary:
        """Train, with the primary process writing the run folder, and report the results.

        Raises:
            Diverged: The loss or a weight is no longer finite.
            Interrupted: A signal stopped the run, after a checkpoint was saved.
        """
        folder = self._start.folder
        with ExitStack() as stack:
            with self._group.propagate_errors():
                if self._group.is_primary:
                    self._writer = stack.enter_context(RunWriter(self._prepared, self._start))
            if self._start.checkpoint is None:
                log.info("training in %s: %s steps", folder, f"{self.total_steps:,}")
            self._train(signals, self._group.broadcast(self._writer and self._writer.tested))
            if self._agreed.signal and not self.finished:
                name = signal.Signals(self._agreed.signal).name
                message = f"stopped by {name} at step {self.step}, with a checkpoint saved"
                raise Interrupted(f"{message}; to go on, run: singax train {folder}", self.step)
            return self._summary()

    def _train(self, signals: StopSignals, already_tested: Collection[str]) -> None:
        self._notify("on_start")
        try:
            if self._start.checkpoint is None:
                self._do_what_is_due()
            else:
                self._test_if_due(skip=already_tested)
            self._poll(signals)
            while not (self.finished or self._agreed.stop or self._agreed.signal):
                before = self.step
                self._train_until_due(signals)
                if self.step > before:
                    self._do_what_is_due()
                self._poll(signals)
            self._save()
            with self._group.propagate_errors():  # no process may leave while the primary writes
                if self._writer:
                    self._writer.close()
        finally:
            self._notify("on_end")
            if self._writer:
                self._writer.close()

    def _poll(self, signals: StopSignals) -> None:
        """Agree with the other processes on whether to stop or to save a checkpoint."""
        overdue = time.monotonic() - self._saved_at > 60 * self.job.train.checkpoint_minutes
        own = LoopRequests(signals.received or 0, self._stop_requested, overdue)
        self._agreed = LoopRequests._make(map(max, self._agreed, self._group.poll(self.step, own)))

    def _train_until_due(self, signals: StopSignals) -> None:
        """Make steps until something else is due, without waiting for the device in between."""
        intervals = [self._displays, self._tests, self._saves]
        if self._prepared.data.validation is not None:
            intervals.append(self._validations)
        until = int(min(self.total_steps, *(i.next_from(self.step + 1) for i in intervals)))
        started, waited, throughput = time.perf_counter(), self._runner.waited, self._throughput
        while self.step < until:
            if count := self._runner.advance(until - self.step):
                self.progress = replace(self.progress, step=self.step + count)
                throughput.steps += count
                if self._writer:
                    self._writer.update(self.progress)
                self._notify("on_step")
            self._poll(signals)
            if self._agreed.stop or self._agreed.signal or (count and self._agreed.save):
                break
        throughput.waiting += self._runner.waited - waited
        diverged_at = int(self.state.diverged_at)  # the one wait for the device
        throughput.seconds += time.perf_counter() - started
        if diverged_at:
            what = "the loss or a gradient" if self.job.train.debug else "the loss"
            # An asynchronous step cannot be replayed: the parameters that it saw are gone.
            replayable = not self.job.cluster.asynchronous
            found = self._debugger.explain(self.state, diverged_at) if replayable else []
            raise self._divergence(f"{what} is not finite at step {diverged_at}", found)

    def _do_what_is_due(self) -> None:
        step, last = self.step, self.step >= self.total_steps
        if last or self._displays.due(step):
            self._display()
        if self._prepared.data.validation is not None and (last or self._validations.due(step)):
            self._validate()
        if self.finished and self._throughput.steps:
            self._display()
        new_best = self.progress.best_step == step
        if self.finished or new_best or self._saves.due(step) or self._agreed.save:
            self._save()
        self._test_if_due()

    def _test_if_due(self, skip: Collection[str] = ()) -> None:
        if not (self.finished or self._tests.due(self.step)):
            return
        limit = None if self.finished else self.job.train.eval_batches
        for name, dataset in self._prepared.data.tests.items():
            if name not in skip:
                results = self._evaluate(self.state.weights(), dataset, "test", limit)
                self._record(Record(self.step, "test", results, set=name))

    def _display(self) -> None:
        sums, throughput = jax.device_get(self.state.window), self._throughput
        self._runner.assign(window=jax.tree.map(np.zeros_like, sums))
        self._throughput = _Throughput()
        rate = float(self._learning_rate(self.step - 1)) * self.progress.rate_factor
        details = {
            "epoch": round(self.step / self._prepared.steps_per_epoch, 4),
            "lr": float(f"{rate:.6g}"),  # as the job file gives it, not as float32 rounds it
            "samples_per_second": throughput.steps * self.job.train.batch_size / throughput.seconds,
            "data_wait_seconds": round(throughput.waiting, 6),
        }
        self._record(Record(self.step, "train", self._prepared.net.results(sums, "train"), details))
        if self.job.train.debug:
            self._record(
                Record(self.step, "debug", self._debugger.magnitudes(self.state, self.step))
            )

    def _validate(self) -> None:
        dataset, limit = self._prepared.data.validation, self.job.train.eval_batches
        assert dataset is not None
        results = self._evaluate(self.state.weights(), dataset, "validation", limit)
        regular = self._validations.due(self.step)
        self.progress = after_validation(self.progress, results, self._prepared, regular=regular)
        self._runner.assign(rate_factor=np.float32(self.progress.rate_factor))
        self._record(Record(self.step, "validation", results))

    def _evaluate(
        self,
        weights: tuple[Arrays, Arrays],
        dataset: Dataset,
        phase: Phase,
        limit: int | None = None,
    ) -> dict[str, float]:
        self._release_memory()
        return self._evaluator.metrics(weights, dataset, phase, limit)

    def _record(self, record: Record) -> None:
        if self._writer:
            self._writer.write(record, self.progress)
        self.latest[record.name] = record
        self._notify("on_record", record)

    def _save(self) -> None:
        self._agreed, self._saved_at = self._agreed._replace(save=False), time.monotonic()
        if self._saved_step == self.step:
            return
        checkpoint = Checkpoint(self.progress, to_arrays(self.state, keep=self._group.is_primary))
        weights = checkpoint.group("params") | checkpoint.group("state")
        not_finite = next((k for k, array in weights.items() if not np.isfinite(array).all()), None)
        if name := self._group.broadcast(not_finite):
            raise self._divergence(f"{name} is not finite after step {self.step}")
        with self._group.propagate_errors():
            if self._writer:
                self._writer.save(checkpoint)
        self._saved_step, self._saved_at = self.step, time.monotonic()
        self._notify("on_checkpoint")

    def _summary(self) -> Summary:
        """The results of the checkpoint that `singax.load` picks, evaluated unless already logged."""
        data, best = self._prepared.data, self.progress.best_step
        step, weights = self.step, self.state.weights()
        if best is not None and best != step:
            step, stored = chosen_weights(self._start.folder, self._group)
            weights = self._prepared.placement.put(stored)
        metrics = {"train": self.latest["train"].metrics} if "train" in self.latest else {}
        for name, dataset in {"validation": data.validation, **data.tests}.items():
            record = self.latest.get(name)
            if record and record.step == step and self.job.train.eval_batches is None:
                metrics[name] = record.metrics
            elif dataset is not None:
                phase: Phase = "test" if name in data.tests else "validation"
                metrics[name] = self._evaluate(weights, dataset, phase)
        early = self.finished and self.step < self.total_steps
        return Summary(self.step, metrics, None if best is None else step, self._start.step, early)

    def _divergence(self, cause: str, found: Sequence[str] = ()) -> Diverged:
        step = self._saved_step
        kept = (
            "no checkpoint was saved" if step is None else f"the checkpoint of step {step} is kept"
        )
        hint = (
            "hint: lower updater.lr, set updater.clip_norm or scale the data, in a new run folder"
        )
        return Diverged("\n  ".join([f"training diverged: {cause}", *found, kept, hint]))

    @functools.cached_property
    def _debugger(self) -> NanDebugger:
        return NanDebugger(self._prepared, self._loader)

    def _notify(self, hook: str, *arguments: Record) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(self, *arguments)

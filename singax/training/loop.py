"""The training loop: steps, and between them logging, validation, checkpoints and tests."""

import functools
import logging
import math
import signal
import time
from collections.abc import Collection, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any, Protocol

import jax
import numpy as np

from singax.algorithms.extras import extra_results
from singax.base.errors import Interrupted
from singax.base.files import shell_word
from singax.compiler.hoisting import Weights
from singax.data import Dataset
from singax.job import Job
from singax.layers.layer import Phase
from singax.prepare.heads import ValidationFit
from singax.processes.group import LoopRequests, ProcessGroup
from singax.processes.signals import StopSignals
from singax.runs.logs import Record
from singax.training.averaged_statistics import AveragedStatistics
from singax.training.calibration import Calibrator
from singax.training.callbacks import Callback
from singax.training.compiled_step import CompiledStep
from singax.training.debug import Diverged, NanDebugger
from singax.training.early_stopping import (
    after_validation,
    best_may_be_outdated,
    finished,
    with_best_remeasured,
)
from singax.training.evaluation import Evaluator
from singax.training.resume import ResumePoint
from singax.training.state import GRADIENT_NORM, TrainState, to_arrays
from singax.training.summary import Summary, chosen_weights
from singax.training.writer import NotFiniteWeight, RunWriter, StateSaver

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

    @property
    def steps_per_second(self) -> float:
        """NaN in a resumed run that ends without a step of its own."""
        return self.steps / self.seconds if self.steps else math.nan


class _EvaluationStopped(Exception):
    """A stop signal came during a validation or a test, which the resumed run will do again."""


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
        self._averaged = AveragedStatistics(prepared, step.loader, start.checkpoint)
        self._calibrator = Calibrator(
            prepared.job, prepared.net, prepared.data.schema, self._evaluator
        )
        self._fits: dict[int, ValidationFit | None] = {}
        self._measured_at = start.step
        self._measured = start.checkpoint.group("average_state") if start.checkpoint else {}
        self.progress = start.progress
        self.latest: dict[str, Record] = {}
        self._learning_rate = jax.jit(prepared.learning_rate)
        self._displays = Interval(train.display_every, train.display_first)
        self._validations = Interval(
            train.validate_every or prepared.steps_per_epoch, train.validate_first
        )
        self._tests = Interval(train.test_every, train.test_first)
        self._saves = Interval(train.checkpoint_every, train.checkpoint_first)
        self._saved = start.checkpoint and start.checkpoint.progress
        self._saved_at = time.monotonic()
        self._saver = StateSaver(prepared, start, group, step.release_memory)
        self._throughput = _Throughput()
        self._stop_requested = self._overflows = False
        self._signals, self._agreed = StopSignals(), LoopRequests()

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
        folder, self._signals = self._start.folder, signals
        with ExitStack() as stack:
            with self._group.propagate_errors():
                if self._group.is_primary:
                    self._writer = stack.enter_context(RunWriter(self._prepared, self._start))
            if self._start.checkpoint is None:
                log.info("training in %s: %s steps", folder, f"{self.total_steps:,}")
            self._train(self._group.broadcast(self._writer and self._writer.tested))
            if self._agreed.signal and not self.finished:
                name = signal.Signals(self._agreed.signal).name
                message = f"stopped by {name} at step {self.step}, with a checkpoint saved"
                again = f"singax train {shell_word(folder)}"
                raise Interrupted(f"{message}; to go on, run: {again}", self.step)
            summary = self._summary()
            if self._writer:
                self._writer.note_tests(summary.metrics)
            return summary

    def _train(self, already_tested: Collection[str]) -> None:
        self._notify("on_start")
        try:
            with suppress(_EvaluationStopped):
                self._begin(already_tested)
                self._poll()
                while not (self.finished or self._agreed.stop or self._agreed.signal):
                    before = self.step
                    self._train_until_due()
                    if self.step > before:
                        self._do_what_is_due()
                    self._poll()
            self._save()
            with self._group.propagate_errors():  # no process may leave while the primary writes
                if self._writer:
                    self._writer.close()
        finally:
            self._notify("on_end")
            if self._writer:
                self._writer.close()

    def _begin(self, already_tested: Collection[str]) -> None:
        """Do what is due at the step that the run starts from, unless it has been done."""
        if not self.finished:  # now, so that the save after a stop signal is a short one
            self._saver.save_frozen(self._writer, self.state)
        if best_may_be_outdated(self.progress, self._prepared):
            self._remeasure_best()
        if self._start.checkpoint is None:
            self._do_what_is_due()
        elif self.progress.validation_pending:
            self._validate()
            self._save_and_test_if_due()
        else:
            self._test_if_due(skip=already_tested)

    def _poll(self) -> None:
        """Agree with the other processes on whether to stop or to save a checkpoint."""
        overdue = time.monotonic() - self._saved_at > 60 * self.job.train.checkpoint_minutes
        own = LoopRequests(self._signals.received or 0, self._stop_requested, overdue)
        self._agreed = LoopRequests._make(map(max, self._agreed, self._group.poll(self.step, own)))

    def _train_until_due(self) -> None:
        """Make steps until something else is due, without fetching any result in between."""
        intervals = [self._displays, self._tests, self._saves]
        if self._prepared.data.validation is not None:
            intervals.append(self._validations)
        until = int(min(self.total_steps, *(i.next_from(self.step + 1) for i in intervals)))
        if self._lacks_own_weights():
            until = self.step + 1
        started, waited, throughput = time.perf_counter(), self._runner.waited, self._throughput
        while self.step < until:
            if count := self._runner.advance(until - self.step):
                self.progress = replace(self.progress, step=self.step + count)
                throughput.steps += count
                if self._writer:
                    self._writer.update(self.progress)
                self._notify("on_step")
            self._poll()
            if self._agreed.stop or self._agreed.signal or (count and self._agreed.save):
                break
        throughput.waiting += self._runner.waited - waited
        diverged_at = int(self.state.diverged_at)  # waits for the device
        throughput.seconds += time.perf_counter() - started
        if diverged_at:
            what = "the loss or a gradient" if self.job.train.debug else "the loss"
            # An asynchronous step cannot be replayed: the parameters that it saw are gone.
            replayable = not self.job.cluster.asynchronous
            found = self._debugger.explain(self.state, diverged_at) if replayable else []
            raise self._divergence(f"{what} is not finite at step {diverged_at}", found)

    def _do_what_is_due(self) -> None:
        step, last = self.step, self.step >= self.total_steps
        if self._display_is_due():
            self._display()
        if self._prepared.data.validation is not None and (last or self._validations.due(step)):
            self._validate()
        self._save_and_test_if_due()

    def _display_is_due(self) -> bool:
        return self.step >= self.total_steps or self._displays.due(self.step)

    def _save_and_test_if_due(self) -> None:
        step = self.step
        if self.finished and step and not self._display_is_due():  # it has stopped early
            self._display()
        new_best = self.progress.best_step == step
        # A job that fails before its first step or record leaves its folder free for another.
        first = self._lacks_own_weights() and (step > 0 or bool(self.latest))
        if self.finished or new_best or first or self._saves.due(step) or self._agreed.save:
            self._save()
        self._test_if_due()

    def _lacks_own_weights(self) -> bool:
        """Whether the run could resume only from a pretrained model's files."""
        start = self.job.train.init_from
        return bool(start and start.models and not self._saved)

    def _test_if_due(self, skip: Collection[str] = ()) -> None:
        if not (self.finished or self._tests.due(self.step)):
            return
        limit = None if self.finished else self.job.train.eval_batches
        for name, dataset in self._prepared.data.tests.items():
            if name not in skip:
                results = self._evaluate(self._weights(), dataset, "test", limit)
                self._record(Record(self.step, "test", results, set=name))

    def _display(self) -> None:
        sums, throughput = jax.device_get(self.state.window), self._throughput
        self._runner.assign(window=jax.tree.map(np.zeros_like, sums))
        self._throughput = _Throughput()
        rate = float(self._learning_rate(self.step - 1)) * self.progress.rate_factor
        details = {
            "epoch": round(self.step / self._prepared.steps_per_epoch, 4),
            "lr": float(f"{rate:.6g}"),  # as the job file gives it, not as float32 rounds it
            "samples_per_second": throughput.steps_per_second * self.job.train.batch_size,
            "data_wait_seconds": round(throughput.waiting, 6),
        }
        if (norm := sums[GRADIENT_NORM])["count"]:
            details["grad_norm"] = float(norm["total"] / norm["count"])
        results = self._prepared.net.results(sums, "train")
        results |= extra_results(sums, self._prepared.extra_sums, results)
        self._record(Record(self.step, "train", results, details))
        self._check_loss_scale()
        if self.job.train.debug:
            self._record(
                Record(self.step, "debug", self._debugger.magnitudes(self.state, self.step))
            )

    def _check_loss_scale(self) -> None:
        scaling = self.state.loss_scale
        if scaling and not self._overflows and float(scaling.scale) < 1:
            self._overflows = True
            log.warning(
                "the f16 gradients overflow even without loss scaling, so at least 16 steps were "
                "skipped; use precision: bf16"
            )

    def _weights(self) -> Weights:
        """The parameters and statistics to evaluate with."""
        params, live = self.state.weights()
        return params, {**live, **self._prepared.placement.put(self._average_state())}

    def _average_state(self, *, hurried: bool = False) -> dict[str, np.ndarray]:
        """The statistics of the averaged weights, measured at most once at each step."""
        if self._measured_at != self.step:
            self._measured = self._averaged.measure(self.state, hurried=hurried)
            self._measured_at = self.step
        return self._measured

    def _validate(self) -> None:
        dataset, limit = self._prepared.data.validation, self.job.train.eval_batches
        assert dataset is not None
        self.progress = replace(self.progress, validation_pending=True)
        results = self._evaluate(self._weights(), dataset, "validation", limit)
        regular = self._validations.due(self.step)
        done = replace(self.progress, validation_pending=False)
        self.progress = after_validation(done, results, self._prepared, regular=regular)
        self._runner.assign(rate_factor=np.float32(self.progress.rate_factor))
        self._record(Record(self.step, "validation", results))

    def _remeasure_best(self) -> None:
        dataset, limit = self._prepared.data.validation, self.job.train.eval_batches
        assert dataset is not None
        step, weights = self._chosen_weights()
        if step == self.progress.best_step:
            results = self._evaluate(weights, dataset, "validation", limit)
            self.progress = with_best_remeasured(self.progress, results, self._prepared)

    def _chosen_weights(self) -> tuple[int, Weights]:
        """The step of the checkpoint that `singax.load` picks, and its weights on the devices."""
        step, stored = chosen_weights(self._start.folder, self._group)
        params, statistics = self._prepared.placement.put(stored)
        return step, ({**self.state.params, **params}, statistics)

    def _evaluate(
        self,
        weights: Weights,
        dataset: Dataset,
        phase: Phase,
        limit: int | None = None,
    ) -> dict[str, float]:
        self._release_memory()
        return self._evaluator.metrics(weights, dataset, phase, limit, self._check_signal)

    def _check_signal(self) -> None:
        """End an evaluation if any process has a stop signal, and there may be steps to save."""
        if self.finished or self._agreed.stop:
            return
        if number := self._group.maximum(self._signals.received or 0):
            self._agreed = self._agreed._replace(signal=number)
            raise _EvaluationStopped

    def _record(self, record: Record) -> None:
        if self._writer:
            self._writer.write(record, self.progress)
        self.latest[record.name] = record
        self._notify("on_record", record)

    def _save(self) -> None:
        self._agreed, self._saved_at = self._agreed._replace(save=False), time.monotonic()
        if self._saved == self.progress:
            return
        leaving = bool(self._agreed.signal) and not (self.finished or self._tests.due(self.step))
        statistics = self._average_state(hurried=leaving)
        best = self.progress.best_step
        fit = self._fit(hurried=leaving and best != self.step)
        self._fits = {step: each for step, each in self._fits.items() if step == best}
        self._fits[self.step] = fit
        try:
            self._saver.save(
                self._writer, self.state, self.progress, statistics, fit, last=self.finished
            )
        except NotFiniteWeight as error:
            raise self._divergence(f"{error} is not finite after step {self.step}") from None
        self._saved, self._saved_at = self.progress, time.monotonic()
        self._notify("on_checkpoint")

    def _fit(
        self, weights: Weights | None = None, *, hurried: bool = False
    ) -> ValidationFit | None:
        """The calibration and thresholds of ``weights`` or the present ones, if the job needs them."""
        if not self.job.predict.fitted_keys:
            return None
        validation = self._prepared.data.validation
        assert validation is not None
        self._release_memory()
        return self._calibrator.fit(weights or self._weights(), validation, hurried=hurried)

    def _summary(self) -> Summary:
        """The results of the checkpoint that `singax.load` picks, evaluated unless already logged."""
        data, best = self._prepared.data, self.progress.best_step
        step, weights = self.step, self._weights()
        if best is not None and best != step:
            step, weights = self._chosen_weights()
        metrics = {"train": self.latest["train"].metrics} if "train" in self.latest else {}
        for name, dataset in {"validation": data.validation, **data.tests}.items():
            record = self.latest.get(name)
            if record and record.step == step and self.job.train.eval_batches is None:
                metrics[name] = record.metrics
            elif dataset is not None:
                phase: Phase = "test" if name in data.tests else "validation"
                metrics[name] = self._evaluate(weights, dataset, phase)
        early = self.finished and self.step < self.total_steps
        stated = self._calibrator.stated(self._fits.get(step) or self._fit(weights))
        best = None if best is None else step
        return Summary(self.step, metrics, best, self._start.step, early, stated)

    def _divergence(self, cause: str, found: Sequence[str] = ()) -> Diverged:
        step = self._saved.step if self._saved else None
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

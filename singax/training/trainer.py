"""One invocation of training: start or resume a run folder, run the loop, sum up."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from singax.base.errors import Interrupted
from singax.job import Job
from singax.kernels import Choice
from singax.processes.group import ProcessGroup
from singax.processes.signals import StopSignals
from singax.runs.checkpoints import Progress
from singax.runs.folder import Manifest, RunFolder
from singax.runs.logs import Record
from singax.runs.weights import choose_checkpoint
from singax.training.callbacks import Callback, Training
from singax.training.compiled_step import CompiledStep
from singax.training.evaluation import Evaluator
from singax.training.loop import Loop
from singax.training.memory import estimate_memory
from singax.training.resume import Start, fresh, resumed, shared
from singax.training.runner import OpenRunner
from singax.training.state import from_arrays
from singax.training.status import StatusKeeper
from singax.training.writer import FolderJournal, Journal

log = logging.getLogger("singax")


@dataclass(frozen=True)
class Summary:
    """How training ended.

    Attributes:
        step: The last step.
        metrics: By data set, the results of the checkpoint that `singax.load` picks.
        best_step: That checkpoint's step, where there is validation data.
        resumed_from: The step that this invocation went on from, if it was a resume.
    """

    step: int
    metrics: dict[str, dict[str, float]]
    best_step: int | None = None
    resumed_from: int | None = None
    stopped_early: bool = False


def train(
    job: Job,
    folder: RunFolder | None,
    callbacks: Sequence[Callback],
    signals: StopSignals,
    *,
    engine: OpenRunner,
    group: ProcessGroup,
) -> tuple[RunFolder, Summary]:
    """Train in ``folder``, or in a new numbered one. Nothing is written until the job is sound."""
    with ExitStack() as stack:
        led = None
        with group.propagate_errors():
            if group.is_primary:
                folder, led = _claim(job, folder, group, stack)
        location = group.broadcast(folder and folder.location)
        folder, start = folder or RunFolder(location), shared(job, led, group)
        loop, evaluator = _open_loop(start, folder, callbacks, engine, group, stack)
        loop.run(signals)
        if loop.signal and not loop.finished:
            message = f"stopped by {loop.signal.name} at step {loop.step}, with a checkpoint saved"
            raise Interrupted(f"{message}; to go on, run: singax train {folder}", loop.step)
        return folder, _summary(start, loop, evaluator, folder, group)


def _claim(
    job: Job, folder: RunFolder | None, group: ProcessGroup, stack: ExitStack
) -> tuple[RunFolder, Start]:
    start = None
    if folder is not None:
        folder.check_usable()
    if folder is None or not folder.started:
        start = fresh(job, group)
        folder = folder or RunFolder.numbered(label(job))
    stack.enter_context(folder.locked())
    if folder.started:  # asked again, since another process may have come and gone
        start = resumed(job, folder, group)
    start = start or fresh(job, group)
    return folder, resumed(job, folder, group) if folder.take_over() else start


def _open_loop(
    start: Start,
    folder: RunFolder,
    callbacks: Sequence[Callback],
    open_engine: OpenRunner,
    group: ProcessGroup,
    stack: ExitStack,
) -> tuple[Loop, Evaluator]:
    prepared, checkpoint, job = start.prepared, start.checkpoint, start.prepared.job
    program = CompiledStep(prepared)
    estimate_memory(prepared, program.template)
    if checkpoint is None:
        state, progress = program.initial(start.weights), Progress()
    else:
        state = program.place(from_arrays(checkpoint.arrays, program.template))
        progress = checkpoint.progress
    saved_step = progress.step if checkpoint else None
    engine = stack.enter_context(open_engine(program, state))
    journal, tested, listeners = Journal(), [], list(callbacks)
    with group.propagate_errors():
        if group.is_primary:
            folder.write_manifest(start.manifest)
            folder.write_job(job)
            journal = opened = FolderJournal(folder, saved_step)
            tested = opened.tested
            choices = stack.enter_context(prepared.net.kernels.recording())
            listeners.insert(0, _KernelRecorder(folder, start.manifest, choices))
            listeners.insert(0, stack.enter_context(StatusKeeper(folder, prepared)))
    if checkpoint is None:
        log.info("training in %s: %s steps", folder, f"{prepared.total_steps:,}")
    rows = job.train.eval_batch_size or job.train.rows_per_part
    evaluator = Evaluator(prepared.net, job.data, prepared.data.schema, prepared.placement, rows)
    loop = Loop(program, engine, evaluator, progress, journal, group, listeners)
    loop.go_on_from(saved_step, group.broadcast(tested))
    return loop, evaluator


class _KernelRecorder(Callback):
    """Stores the kernels as they are chosen, so that a resume repeats them."""

    def __init__(self, folder: RunFolder, manifest: Manifest, choices: list[Choice]) -> None:
        self._folder, self._manifest, self._choices = folder, manifest, choices

    def on_step(self, training: Training) -> None:
        if self._choices:
            kernels = self._manifest.kernels | {c.operation: c.kernel for c in self._choices}
            self._choices.clear()
            self._manifest = replace(self._manifest, kernels=kernels)
            self._folder.write_manifest(self._manifest)

    def on_record(self, training: Training, record: Record) -> None:
        self.on_step(training)


def _summary(
    start: Start, loop: Loop, evaluator: Evaluator, folder: RunFolder, group: ProcessGroup
) -> Summary:
    data, best = start.prepared.data, loop.progress.best_step
    step, weights = loop.step, loop.state.weights()
    if best is not None and best != step:
        with group.propagate_errors():
            stored = choose_checkpoint(folder)[0] if group.is_primary else None
        step = group.broadcast(stored and stored.progress.step)
        params, state = map(group.broadcast_arrays, stored.weights() if stored else ({}, {}))
        weights = start.prepared.placement.put((params, state))
    sets = {"validation": data.validation, **data.tests}
    whole = loop.job.train.eval_batches is None
    metrics = {}
    for name, dataset in sets.items():
        record = loop.latest.get(name)
        if record and record.step == step and whole:
            metrics[name] = record.metrics
        elif dataset is not None:
            metrics[name] = evaluator.metrics(
                weights, dataset, "test" if name in data.tests else "validation"
            )
    if record := loop.latest.get("train"):
        metrics = {"train": record.metrics} | metrics
    resumed_from = start.checkpoint.progress.step if start.checkpoint else None
    early = loop.finished and loop.step < loop.total_steps
    return Summary(loop.step, metrics, None if best is None else step, resumed_from, early)


def label(job: Job) -> str:
    """What a job's run folders are called."""
    position = job.document.position
    return job.name or (Path(position.file).stem if position else "run")

"""Showing training progress: a bar on a terminal, plain lines in a batch log."""

import time
from collections.abc import Mapping
from datetime import timedelta
from typing import TextIO

from singax.job import Job
from singax.job.job import loss_names
from singax.runs.history import distinct_results
from singax.runs.logs import Record
from singax.training.callbacks import Callback, Training

_REDRAW_SECONDS = 0.2


def show_metrics(metrics: Mapping[str, float], job: Job) -> str:
    shown = distinct_results(metrics, loss_names(job))
    return "  ".join(f"{name} {value:.4g}" for name, value in shown.items())


def _show_debug(metrics: Mapping[str, float]) -> str:
    """Format a debug record's magnitudes as a table, with a line for each layer and parameter."""
    rows: dict[str, dict[str, float]] = {}
    for key, value in metrics.items():
        name, _, kind = key.rpartition("/")
        rows.setdefault(name, {})[kind] = value
    width = max(map(len, rows), default=0)
    return "".join(
        f"\n  {name:<{width}}" + "".join(f"  {kind:>10} {value:.2e}" for kind, value in row.items())
        for name, row in rows.items()
    )


def progress_display(stream: TextIO) -> Callback:
    """The callback that shows progress on ``stream``: a bar on a terminal, and lines elsewhere."""
    return Bar(stream) if stream.isatty() else Lines(stream)


class Lines(Callback):
    """Prints each training, validation and test result on a line of its own."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def on_record(self, training: Training, record: Record) -> None:
        total, details = training.total_steps, record.details
        line = f"step {record.step:>{len(str(total))}}/{total}  {record.name}  "
        if record.phase == "debug":
            return self.print(f"{line}mean absolute values{_show_debug(record.metrics)}")
        line += show_metrics(record.metrics, training.job)
        if details:
            if "grad_norm" in details:
                line += f"  grad norm {details['grad_norm']:.3g}"
            line += f"  lr {details['lr']:.4g}"
            if (rate := details["samples_per_second"]) > 0:
                samples = (total - record.step) * training.job.train.batch_size
                line += f"  {rate:,.0f} samples/s  {timedelta(seconds=round(samples / rate))} left"
        self.print(line)

    def print(self, line: str) -> None:
        print(line, file=self._stream, flush=True)


class Bar(Lines):
    """A progress bar with the latest training metrics; evaluation results are printed above it."""

    def __init__(self, stream: TextIO) -> None:
        # Imported here, since it takes 30 ms that a batch job need not wait.
        from rich.console import Console
        from rich.progress import (
            BarColumn,
            MofNCompleteColumn,
            Progress,
            TextColumn,
            TimeRemainingColumn,
        )

        self._bar = Progress(
            BarColumn(bar_width=20),
            MofNCompleteColumn(),
            TextColumn("{task.description}", markup=False),
            TimeRemainingColumn(elapsed_when_finished=True),
            console=Console(file=stream),
            auto_refresh=False,
        )
        self._drawn = 0.0

    def on_start(self, training: Training) -> None:
        self._task = self._bar.add_task("", total=training.total_steps, completed=training.step)
        self._bar.start()

    def on_step(self, training: Training) -> None:
        if time.monotonic() - self._drawn > _REDRAW_SECONDS:
            self._drawn = time.monotonic()
            self._bar.update(self._task, completed=training.step, refresh=True)

    def on_record(self, training: Training, record: Record) -> None:
        if not record.details:
            return super().on_record(training, record)
        rate = record.details["samples_per_second"]
        speed = f"  {rate:,.0f} samples/s" if rate > 0 else ""
        self._bar.update(self._task, description=show_metrics(record.metrics, training.job) + speed)

    def on_end(self, training: Training) -> None:
        self._bar.update(self._task, completed=training.step)
        self._bar.stop()

    def print(self, line: str) -> None:
        self._bar.console.print(line, markup=False, highlight=False, emoji=False)

"""A command's output: notices, errors, exit statuses, ``--json`` and tables."""

import logging
import os
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import TYPE_CHECKING, Any

import typer
from typer.core import TyperCommand

from singax.base.errors import InputError, Interrupted, SingaxError
from singax.base.json_text import to_json
from singax.base.plugins import load_plugins, plugin_problem

if TYPE_CHECKING:
    from singax.job import Job

_dropped_values: list[str] = []


class Command(TyperCommand):
    """A command that warns of a repeated flag which takes one value, since only the last is used."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        values, _, given = self.make_parser(ctx).parse_args(list(args))
        _dropped_values[:] = [
            f"{flag.opts[0]} takes one value and is given {times} times; "
            f'only the last is used, "{values[str(flag.name)]}"'
            for flag, times in Counter(given).items()
            if times > 1 and not flag.multiple and not getattr(flag, "is_flag", False)
        ]
        return super().parse_args(ctx, args)


class _Notices(logging.Handler):
    """Prints the library's log: notices on standard output, each warning once on standard error.

    Attributes:
        warnings: The warnings so far, with the messages of `singax.base.notices`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.warnings: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up now, since a progress bar swaps them while it is drawn.
        message = record.getMessage()
        is_warning = record.levelno >= logging.WARNING
        listed = message if is_warning else getattr(record, "listed", None)
        if listed in self.warnings:
            return
        if listed:
            self.warnings.append(listed)
        if is_warning:
            print(f"warning: {message}", file=sys.stderr, flush=True)
        elif not hasattr(record, "shown"):
            print(message, flush=True)


@contextmanager
def command(as_json: bool = False, *, show_errors: bool = True) -> Iterator[dict[str, Any]]:
    """Wrap a command's body, yielding a dictionary for it to fill with its result.

    With ``as_json``, that result and any ``warnings`` are all that reaches standard output. A
    `SingaxError` ends the process with its message and exit status, and no traceback.
    """
    logger, notices = logging.getLogger("singax"), _Notices()
    before = logger.level, logger.propagate
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(notices)
    result: dict[str, Any] = {}
    status = 0
    try:
        with _all_to_stderr() if as_json else nullcontext(), _running_plugins():
            while _dropped_values:
                logger.warning("%s", _dropped_values.pop(0))
            yield result
    except SingaxError as error:
        if error.reported:
            raise typer.Exit(error.exit_status) from None
        if show_errors:
            print(error, file=sys.stderr)
        status, result = error.exit_status, {"error": str(error)}
        if isinstance(error, Interrupted):
            result = {"step": error.step, "metrics": {}, "interrupted": True}
    finally:
        logger.removeHandler(notices)
        logger.setLevel(before[0])
        logger.propagate = before[1]
    if as_json:
        print(to_json(result | {"warnings": notices.warnings} if notices.warnings else result))
    if status:
        raise typer.Exit(status)


@contextmanager
def _running_plugins() -> Iterator[None]:
    """Load the plug-ins, and turn an exception that comes through one into an error at its line."""
    load_plugins()
    try:
        yield
    except Exception as error:
        # While training, a missing file has been taken for one of the run's.
        cause = error.__cause__ if isinstance(error.__cause__, FileNotFoundError) else error
        if not isinstance(cause, SingaxError | typer.Exit) and (problem := plugin_problem(cause)):
            raise InputError.of([problem]) from None
        raise


@contextmanager
def _all_to_stderr() -> Iterator[None]:
    """Redirect standard output to standard error, also for native code such as Gloo's greeting."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(saved, 1)
        os.close(saved)


def print_table(
    headings: Sequence[str], rows: Sequence[Sequence[str]], right: Sequence[int]
) -> None:
    """Print aligned columns, never cut to fit. The columns numbered in ``right`` align right."""
    widths = [max(map(len, column)) for column in zip(headings, *rows, strict=True)]
    for row in [headings, *rows]:
        cells = [
            c.rjust(w) if i in right else c.ljust(w)
            for i, (c, w) in enumerate(zip(row, widths, strict=True))
        ]
        print("  ".join(cells).rstrip())


def print_results(
    job: "Job",
    metrics: Mapping[str, Mapping[str, float]],
    baselines: Mapping[str, Mapping[str, float]],
) -> None:
    """Print a line of metrics for each data set, with its baseline if there is one."""
    from singax.layers.label_units import units_note
    from singax.training.console import show_metrics

    for name, results in metrics.items():
        line = f"{name}: {show_metrics(results, job)}"
        if baseline := baselines.get(name):
            kind = "the majority class" if "accuracy" in baseline else "the mean"
            line += f"  (baseline, {kind}: {show_metrics(baseline, job)})"
        print(line)
    if units := units_note(name for results in metrics.values() for name in results):
        print(units)


def print_task_metrics(results: Mapping[str, Mapping[str, Any]]) -> None:
    """Print each data set's usual metrics as tables, and then the notes on them."""
    from singax.inference.task_metrics.tables import metric_notes, metric_tables

    for name, found in results.items():
        for headings, rows in metric_tables(name, found):
            print()
            print_table(headings, rows, range(1, len(headings)))
        print("", *metric_notes(found), sep="\n")


def print_calibration(stated: Mapping[str, Any]) -> None:
    """Print a classifier's temperature and threshold."""
    from singax.prepare.heads import describe_calibration

    print(*describe_calibration(stated), sep="\n")

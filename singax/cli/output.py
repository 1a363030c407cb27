"""A command's output: notices, errors, exit statuses, ``--json`` and tables."""

import logging
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from typing import Any

import typer

from singax.base.errors import Interrupted, SingaxError
from singax.base.json_text import to_json


class _Notices(logging.Handler):
    """Prints the library's log: notices on standard output, warnings on standard error."""

    def emit(self, record: logging.LogRecord) -> None:
        # The streams are looked up now, since a progress bar swaps them while it is drawn.
        if record.levelno >= logging.WARNING:
            print(f"warning: {record.getMessage()}", file=sys.stderr, flush=True)
        else:
            print(record.getMessage(), flush=True)


@contextmanager
def command(as_json: bool = False, *, show_errors: bool = True) -> Iterator[dict[str, Any]]:
    """Wrap a command's body, yielding a dictionary for it to fill with its result.

    With ``as_json``, that result is all that reaches standard output. A `SingaxError` ends the
    process with its message and exit status, and no traceback.
    """
    logger, notices = logging.getLogger("singax"), _Notices()
    before = logger.level, logger.propagate
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(notices)
    result: dict[str, Any] = {}
    status = 0
    try:
        with _all_to_stderr() if as_json else nullcontext():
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
        print(to_json(result))
    if status:
        raise typer.Exit(status)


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
    metrics: Mapping[str, Mapping[str, float]], baselines: Mapping[str, Mapping[str, float]]
) -> None:
    """Print a line of metrics for each data set, with its baseline if there is one."""
    from singax.training.console import show_metrics

    for name, results in metrics.items():
        line = f"{name}: {show_metrics(results)}"
        if baseline := baselines.get(name):
            kind = "the majority class" if "accuracy" in baseline else "the mean"
            line += f"  (baseline, {kind}: {show_metrics(baseline)})"
        print(line)

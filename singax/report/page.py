"""Assembling a report's HTML document, and the shorter view that a notebook shows."""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from singax.base.errors import InputError, Problems, SingaxError
from singax.base.files import create_parent, display_path, write_file
from singax.base.version import __version__
from singax.job import Job
from singax.report import style
from singax.report.comparison import comparison_article
from singax.report.markup import Content, note, tag
from singax.report.one_run import full_article, summary_article, title
from singax.report.run_view import RunView
from singax.runs.outputs import check_safe_output

MAX_RUNS = len(style.COLOURS) * len(style.DASHES)
MAX_RUNS_IN_DETAIL = 4

_CONTENT_SECURITY_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(
    paths: Sequence[str | os.PathLike[str]], output: Path, *, rows: int, timing: bool
) -> list[str]:
    """Write the HTML report of one run, or the comparison of several.

    Args:
        rows: The most rows to evaluate each model on.
        timing: Whether to time each layer on this machine.

    Returns:
        A line for each part that had to be left out, with the cause.
    """
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"cannot write {display_path(output)}: its suffix should be .html")
    runs = _open_runs(paths)
    check_safe_output(output, _readable_jobs(runs), folders=[run.folder.path for run in runs])
    create_parent(output)
    if len(runs) == 1:
        (run,) = runs
        text = _document(title(run), full_article(run, curves=True, rows=rows, timing=timing))
        omissions = run.omissions()
    else:
        text = _document(f"{len(runs)} runs", _several_runs(runs, rows, timing))
        omissions = [f"{run}: {line}" for run in runs for line in run.omissions()]
    write_file(output, text)
    return omissions


def notebook_html(path: str | os.PathLike[str]) -> str:
    """A run's logged results, curves and net as HTML for a notebook. Nothing is evaluated."""
    return tag("div", tag("style", style.CONTENT), summary_article(RunView(path)), class_="singax")


def _open_runs(paths: Sequence[str | os.PathLike[str]]) -> list[RunView]:
    """Open each distinct run folder, and report all that cannot be opened in one error."""
    if len(paths) > MAX_RUNS:
        raise InputError(f"{len(paths):,} runs are past the limit of {MAX_RUNS} in one report")
    problems = Problems()
    by_location: dict[str, RunView] = {}
    for path in paths:
        with problems.gather():
            run = RunView(path)
            by_location.setdefault(run.folder.location, run)
    problems.check()
    return list(by_location.values())


def _readable_jobs(runs: Sequence[RunView]) -> Iterator[Job]:
    for run in runs:
        with suppress(SingaxError):  # the report says which jobs cannot be read
            yield run.job


def _several_runs(runs: Sequence[RunView], rows: int, timing: bool) -> Content:
    """The comparison of several runs, followed by each in detail if they are few."""
    comparison = comparison_article(runs)
    if len(runs) > MAX_RUNS_IN_DETAIL:
        hint = note(f"A report of up to {MAX_RUNS_IN_DETAIL} runs also shows each in detail.")
        return [comparison, hint]
    return [comparison, [full_article(run, curves=False, rows=rows, timing=timing) for run in runs]]


def _document(name: str, parts: Content) -> str:
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_CONTENT_SECURITY_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", name="generator", content=f"singax {__version__}"),
        tag("title", name),
        tag("style", style.PAGE, style.CONTENT),
    ]
    body = tag("body", tag("main", parts, class_="singax"))
    return f"<!doctype html>\n{tag('html', tag('head', head), body, lang='en')}\n"

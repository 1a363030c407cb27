"""One HTML page about one run or several. It holds all that it shows, and has no script."""

import os
from collections.abc import Sequence
from pathlib import Path

import singax
from singax.base.errors import InputError, Problems
from singax.base.files import display_path, replacing, writing
from singax.report import style
from singax.report.comparison import side_by_side
from singax.report.markup import Content, note, tag
from singax.report.one_run import all_about, glance_at, title
from singax.report.run_view import Subject

__all__ = ["glance", "write_report"]

MAX_RUNS = len(style.COLOURS) * len(style.DASHES)
MAX_RUNS_IN_DETAIL = 4

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def write_report(
    runs: Sequence[str | os.PathLike[str]], output: Path, *, rows: int, timing: bool
) -> list[str]:
    """Write the page, with each model judged on up to ``rows`` rows. Returns what it leaves out."""
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"cannot write {display_path(output)}: its suffix should be .html")
    subjects = _subjects(runs)
    with writing(output):
        output.parent.mkdir(parents=True, exist_ok=True)
    alone, parts = len(subjects) == 1, list[Content]()
    if not alone:
        parts.append(side_by_side(subjects))
    if len(subjects) <= MAX_RUNS_IN_DETAIL:
        parts += [
            all_about(subject, curves=alone, rows=rows, timing=timing) for subject in subjects
        ]
    else:
        parts.append(
            note(f"A report of up to {MAX_RUNS_IN_DETAIL} runs also shows each in detail.")
        )
    text = _document(title(subjects[0]) if alone else f"{len(subjects)} runs", parts)
    with writing(output), replacing(output) as scratch:
        scratch.write_text(text, "utf-8")
    return [f"{s}: " * (not alone) + line for s in subjects for line in s.omissions()]


def glance(run: str | os.PathLike[str]) -> str:
    """A run's results, curves and net, for a notebook. Nothing is evaluated or timed."""
    return tag("div", tag("style", style.CONTENT), glance_at(Subject(run)), class_="singax")


def _subjects(runs: Sequence[str | os.PathLike[str]]) -> list[Subject]:
    if len(runs) > MAX_RUNS:
        raise InputError(f"{len(runs):,} runs are past the limit of {MAX_RUNS} in one report")
    problems, found = Problems(), dict[str, Subject]()
    for run in runs:
        with problems.gather():
            subject = Subject(run)
            found.setdefault(subject.folder.location, subject)
    problems.check()
    return list(found.values())


def _document(name: str, parts: Content) -> str:
    head = [
        tag("meta", charset="utf-8"),
        tag("meta", http_equiv="Content-Security-Policy", content=_POLICY),
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", name="generator", content=f"singax {singax.__version__}"),
        tag("title", name),
        tag("style", style.PAGE, style.CONTENT),
    ]
    body = tag("body", tag("main", parts, class_="singax"))
    return f"<!doctype html>\n{tag('html', tag('head', head), body, lang='en')}\n"

"""The part of a page that sets several runs side by side."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from singax.job import Job
from singax.report.charts import key
from singax.report.curves import curves_together
from singax.report.markup import Content, Markup, note, number, section, shortened, table, tag
from singax.report.one_run import state
from singax.report.run_view import Subject
from singax.runs.changes import summarised

MAX_DIFFERENCES = 200
_ABSENT = "not set"
_SECTIONS = ("data.", "net.", "updater.", "train.", "cluster.")


def side_by_side(subjects: Sequence[Subject]) -> Markup:
    labelled = dict(zip(_labels(subjects), subjects, strict=True))
    names = {
        label: tag("span", key(style), label, title=str(subject))
        for style, (label, subject) in enumerate(labelled.items())
    }
    parts = [_results(labelled, names), _differences(labelled, names), curves_together(labelled)]
    return tag("article", tag("h1", f"{len(subjects)} runs"), parts)


def _labels(subjects: Sequence[Subject]) -> list[str]:
    """The folders without the part that all have in common."""
    paths = [subject.folder.location.split("/") for subject in subjects]
    levels = list(zip(*paths, strict=False))
    shared = next((n for n, names in enumerate(levels) if len(set(names)) > 1), len(levels) - 1)
    return ["/".join(path[shared:]) for path in paths]


def _results(subjects: Mapping[str, Subject], names: Mapping[str, Markup]) -> Content:
    found = {label: _logged(subject) for label, subject in subjects.items()}
    columns = list(dict.fromkeys(name for results in found.values() for name in results))
    named = len({subject.status.name for subject in subjects.values()}) > 1
    rows = [
        [names[label], state(s), *[s.status.name or ""] * named, s.status.progress]
        + [found[label].get(column, "") for column in columns]
        for label, s in subjects.items()
    ]
    headings = ["run", "state", *["name"] * named, "steps", *columns]
    told = note("Validation results are those of the best checkpoint; others are the last logged.")
    return [table(headings, rows, range(2 + named, len(headings))), told if columns else None]


def _logged(subject: Subject) -> dict[str, str]:
    """Training's results are shown only where there is nothing better."""
    last = {
        (name, metric): number(curve.values[-1])
        for metric, curves in subject.history.metrics.items()
        for name, curve in curves.items()
        if name != "validation"
    }
    result = subject.status.result
    validated = result.metrics if result and result.set == "validation" else {}
    held_out = {("validation", metric): result.shown(metric) for metric in validated if result}
    held_out |= {pair: value for pair, value in last.items() if pair[0] != "train"}
    return {" ".join(pair): value for pair, value in (held_out or last).items()}


def _differences(subjects: Mapping[str, Subject], names: Mapping[str, Markup]) -> Markup:
    read = {k: s.attempt("the job", partial(_settings, s)) for k, s in subjects.items()}
    jobs = {label: settings for label, settings in read.items() if settings}
    keys = dict.fromkeys(name for settings in jobs.values() for name in settings)
    values = {name: [settings.get(name, _ABSENT) for settings in jobs.values()] for name in keys}
    differing = sorted((name for name in values if _tells(name, values)), key=_section_order)
    unread = [note(f"The job of {label} cannot be read.") for label in read if label not in jobs]
    if not differing:
        return section("What differs", note("Nothing, in the jobs or their data."), unread)
    rows: list[list[Content]] = [
        [name, *(tag("span", shortened(value, 300), class_="prose") for value in values[name])]
        for name in differing[:MAX_DIFFERENCES]
    ]
    grid: list[list[Content]] = [["", *(names[label] for label in jobs)], *rows]
    if len(rows) < len(jobs):  # the longer side runs down the page
        grid = [list(column) for column in zip(*grid, strict=True)]
    more = len(differing) - len(rows)
    rest = note(f"{more:,} more settings differ.") if more else None
    return section("What differs", table(grid[0], grid[1:]), rest, unread)


def _tells(name: str, values: Mapping[str, list[str]]) -> bool:
    """Where a run lacks a layer, or has another updater, the keys that go with that are no news."""
    found, parts = set(values[name]), name.split(".")
    owners = (".".join([*parts[:end], "type"]) for end in range(1, len(parts)))
    if any(len(set(values.get(owner, ()))) > 1 for owner in owners if owner != name):
        found.discard(_ABSENT)
    return len(found) > 1 and name != "name"


def _section_order(name: str) -> int:
    return next((place for place, start in enumerate(_SECTIONS) if name.startswith(start)), 0)


def _settings(subject: Subject) -> dict[str, str]:
    """With what `summarised` leaves out: the data's content and the weights that it began with."""
    settings = summarised(subject.job) | _starting_point(subject.job)
    if subject.folder.exists:
        digests = subject.folder.manifest().fingerprints
        settings |= {f"data.{name} (hash)": digest[:8] for name, digest in digests.items()}
    return settings


def _starting_point(job: Job) -> dict[str, str]:
    paths: tuple[Path, ...] = job.train.init_from.paths if job.train.init_from else ()
    return {"train.init_from.path": ", ".join(map(str, paths))} if paths else {}

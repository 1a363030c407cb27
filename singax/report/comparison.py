"""The part of a report that compares several runs."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from singax.job import Job
from singax.report.charts import line_swatch
from singax.report.curves import compared_curves
from singax.report.markup import Content, Markup, note, number, section, shortened, table, tag
from singax.report.one_run import state_badge
from singax.report.run_view import RunView
from singax.runs.changes import flat_settings
from singax.runs.history import distinct_results

MAX_DIFFERENCES = 200
_MAX_UNSHARED_LAYERS = 6
"""Nets that differ in more layers than this are summed up, and not compared layer by layer."""
_ABSENT = "not set"
_SECTIONS = ("data.", "net", "params.", "updater.", "train.", "cluster.")


def comparison_article(runs: Sequence[RunView]) -> Markup:
    """A table of the runs' results, their curves together, and the settings in which they differ."""
    labelled = dict(zip(_short_names(runs), runs, strict=True))
    names = {
        label: tag("span", line_swatch(style), label, title=str(run))
        for style, (label, run) in enumerate(labelled.items())
    }
    parts = [
        _results_table(labelled, names),
        compared_curves(labelled),
        _differences_section(labelled, names),
    ]
    return tag("article", tag("h1", f"{len(runs)} runs"), parts)


def _short_names(runs: Sequence[RunView]) -> list[str]:
    """Each run's path, without the leading folders that all the runs share."""
    paths = [run.folder.location.split("/") for run in runs]
    levels = list(zip(*paths, strict=False))
    shared = next((n for n, names in enumerate(levels) if len(set(names)) > 1), len(levels) - 1)
    return ["/".join(path[shared:]) for path in paths]


def _results_table(runs: Mapping[str, RunView], names: Mapping[str, Markup]) -> Content:
    found = {label: _logged_results(run) for label, run in runs.items()}
    columns = list(dict.fromkeys(name for results in found.values() for name in results))
    named = len({run.status.name for run in runs.values()}) > 1
    rows = []
    for label, run in runs.items():
        job_name = [run.status.name or ""] if named else []
        values = [found[label].get(column, "") for column in columns]
        rows.append([names[label], state_badge(run), *job_name, run.status.progress, *values])
    text_headings = ["run", "state", "name"] if named else ["run", "state"]
    headings = [*text_headings, "steps", *columns]
    results = table(headings, rows, range(len(text_headings), len(headings)))
    remark = note(
        "Validation results are those of the best checkpoint; others are the last logged."
    )
    return [results, remark if columns else None]


def _logged_results(run: RunView) -> dict[str, str]:
    """A run's best validation and last test results, or failing those, its last training ones."""
    last = {
        (name, metric): number(curve.values[-1])
        for metric, curves in run.history.metrics.items()
        for name, curve in curves.items()
        if name != "validation"
    }
    result = run.status.result
    logged = result.metrics if result and result.set == "validation" else {}
    validated = distinct_results(logged, run.status.losses)
    held_out = {("validation", metric): result.shown(metric) for metric in validated if result}
    held_out |= {pair: value for pair, value in last.items() if pair[0] != "train"}
    return {" ".join(pair): value for pair, value in (held_out or last).items()}


def _differences_section(runs: Mapping[str, RunView], names: Mapping[str, Markup]) -> Markup:
    """A table of the settings whose values differ between the runs' jobs."""
    read = {label: run.attempt("the job", partial(_settings, run)) for label, run in runs.items()}
    jobs = {label: settings for label, settings in read.items() if settings}
    layers = [{node.name for node in runs[label].job.net} for label in jobs]
    if layers and len(set.union(*layers) - set.intersection(*layers)) > _MAX_UNSHARED_LAYERS:
        jobs = {label: _with_net_summary(found, runs[label].job) for label, found in jobs.items()}
    keys = dict.fromkeys(name for settings in jobs.values() for name in settings)
    values = {name: [settings.get(name, _ABSENT) for settings in jobs.values()] for name in keys}
    differing = sorted(
        (name for name in values if _really_differs(name, values)), key=_section_order
    )
    unreadable = [
        note(f"The job of {label} cannot be read.") for label in read if label not in jobs
    ]
    if not differing:
        return section("What differs", note("Nothing, in the jobs or their data."), unreadable)
    rows: list[list[Content]] = [
        [name, *(tag("span", shortened(value, 300), class_="prose") for value in values[name])]
        for name in differing[:MAX_DIFFERENCES]
    ]
    grid: list[list[Content]] = [["", *(names[label] for label in jobs)], *rows]
    if len(rows) < len(jobs):  # the longer side runs down the page
        grid = [list(column) for column in zip(*grid, strict=True)]
    more = len(differing) - len(rows)
    rest = note(f"{more:,} more settings differ.") if more else None
    return section("What differs", table(grid[0], grid[1:]), rest, unreadable)


def _with_net_summary(settings: Mapping[str, str], job: Job) -> dict[str, str]:
    """The settings with one that counts the layers by type, in place of those of each layer."""
    counts = Counter(node.layer.type_name for node in job.net)
    summary = ", ".join(f"{count:,} {kind}" for kind, count in counts.items())
    others = {name: value for name, value in settings.items() if not name.startswith("net.")}
    return others | {"net": summary}


def _really_differs(name: str, values: Mapping[str, list[str]]) -> bool:
    """Whether runs differ in a setting, other than through a different type of layer or updater.

    Where a run lacks a layer or has another type of updater, the ``type`` key already shows that.
    """
    found, parts = set(values[name]), name.split(".")
    type_keys = (".".join([*parts[:end], "type"]) for end in range(1, len(parts)))
    if any(len(set(values.get(key, ()))) > 1 for key in type_keys if key != name):
        found.discard(_ABSENT)
    return len(found) > 1 and name != "name"


def _section_order(name: str) -> int:
    return next((place for place, start in enumerate(_SECTIONS) if name.startswith(start)), 0)


def _settings(run: RunView) -> dict[str, str]:
    """A run's settings by dotted key, with the path of its initial weights and its data's hashes."""
    settings = flat_settings(run.job) | _init_from(run.job)
    if run.folder.exists:
        digests = run.folder.manifest().fingerprints
        settings |= {f"data.{name} (hash)": digest[:8] for name, digest in digests.items()}
    return settings


def _init_from(job: Job) -> dict[str, str]:
    paths: tuple[Path, ...] = job.train.init_from.paths if job.train.init_from else ()
    return {"train.init_from.path": ", ".join(map(str, paths))} if paths else {}

"""A report's training curves: metrics, learning rate, gradient norm and throughput against the step."""

from collections.abc import Mapping, Sequence

from singax.report.charts import Series, legend, line_chart
from singax.report.markup import Markup, note, section, shortened, tag
from singax.report.run_view import RunView
from singax.runs.history import DETAILS

MAX_CHARTS = 24
_TITLES = dict(zip(DETAILS, ("learning rate", "gradient norm", "rows per second"), strict=True))


def run_curves(run: RunView) -> Markup | None:
    """One run's curves: a chart for each metric, with a line for each data set."""
    history = run.history
    if history.damaged_lines:
        run.omit(f"{history.damaged_lines:,} line(s) of metrics.jsonl", "they are damaged")
    if not history.metrics:
        if run.status.state != "converted":
            run.omit("the curves", "nothing is logged yet")
        return None
    sets = dict.fromkeys(name for curves in history.metrics.values() for name in curves)
    order = dict.fromkeys(["train", "validation", *sets])
    styles = {name: style for style, name in enumerate(order) if name in sets}
    charts = [
        (metric, [Series(n, c, styles[n], _best_step(run, metric, n)) for n, c in curves.items()])
        for metric, curves in history.metrics.items()
    ]
    charts += [(_TITLES[k], [Series("train", curve, 0)]) for k, curve in history.details.items()]
    return _curves_section(charts, styles, run.last_step)


def compared_curves(runs: Mapping[str, RunView]) -> Markup | None:
    """Several runs' curves: a chart for each data set and metric, with a line for each run.

    A data set that was evaluated only once has no curve, and appears only in the table of results.
    """
    charts: dict[str, list[Series]] = {}
    details: dict[str, list[Series]] = {}
    for style, (label, run) in enumerate(runs.items()):
        for metric, curves in run.history.metrics.items():
            for name, curve in curves.items():
                series = Series(label, curve, style, _best_step(run, metric, name))
                charts.setdefault(f"{name} {metric}", []).append(series)
        for name, curve in run.history.details.items():
            details.setdefault(_TITLES[name], []).append(Series(label, curve, style))
    drawn = [
        (title, series)
        for title, series in [*charts.items(), *details.items()]
        if any(len(one.curve.steps) > 1 for one in series)
    ]
    styles = {label: style for style, label in enumerate(runs)}
    return (
        _curves_section(drawn, styles, max(s.last_step for s in runs.values())) if drawn else None
    )


def _best_step(run: RunView, metric: str, data_set: str) -> int | None:
    """The step of the best checkpoint, if this is the validation curve that chose it."""
    result = run.status.result
    chosen = result and data_set == "validation" and metric == run.status.monitor
    return result.step if result and chosen else None


def _curves_section(
    charts: Sequence[tuple[str, list[Series]]], styles: dict[str, int], last_step: float
) -> Markup:
    drawn = []
    for title, series in charts[:MAX_CHARTS]:
        # A learning rate schedule is recognized by its shape, which a log scale would bend.
        allow_log = title not in _TITLES.values() or len(series) > 1
        drawn.append(line_chart(shortened(title, 80), series, last_step, allow_log=allow_log))
    notes = []
    if any(one.marked is not None for _, series in charts for one in series):
        notes.append(note("A ring marks the best checkpoint."))
    if len(charts) > MAX_CHARTS:
        notes.append(note(f"These are the first {MAX_CHARTS} of {len(charts)}."))
    return section("Curves", legend(styles), tag("div", drawn, class_="charts"), notes)

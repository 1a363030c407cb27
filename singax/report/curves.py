"""The charts of the logs: one run's sets together, or several runs together."""

from collections.abc import Mapping, Sequence

from singax.report.charts import Series, legend, line_chart
from singax.report.markup import Markup, note, section, shortened, tag
from singax.report.run_view import Subject
from singax.runs.history import DETAILS

MAX_CHARTS = 24
_TITLES = dict(zip(DETAILS, ("learning rate", "rows per second"), strict=True))


def curves_of(subject: Subject) -> Markup | None:
    history = subject.history
    if history.unread:
        subject.leave_out(f"{history.unread:,} line(s) of metrics.jsonl", "they are damaged")
    if not history.metrics:
        if subject.status.state != "converted":
            subject.leave_out("the curves", "nothing is logged yet")
        return None
    sets = dict.fromkeys(name for curves in history.metrics.values() for name in curves)
    order = dict.fromkeys(["train", "validation", *sets])
    styles = {name: style for style, name in enumerate(order) if name in sets}
    charts = [
        (metric, [Series(n, c, styles[n], _best(subject, metric, n)) for n, c in curves.items()])
        for metric, curves in history.metrics.items()
    ]
    charts += [(_TITLES[k], [Series("train", curve, 0)]) for k, curve in history.details.items()]
    return _section(charts, styles, subject.last_step)


def curves_together(subjects: Mapping[str, Subject]) -> Markup | None:
    """A set that was judged only once has no curve, and is left to the table of runs."""
    charts: dict[str, list[Series]] = {}
    details: dict[str, list[Series]] = {}
    for style, (label, subject) in enumerate(subjects.items()):
        for metric, curves in subject.history.metrics.items():
            for name, curve in curves.items():
                series = Series(label, curve, style, _best(subject, metric, name))
                charts.setdefault(f"{name} {metric}", []).append(series)
        for name, curve in subject.history.details.items():
            details.setdefault(_TITLES[name], []).append(Series(label, curve, style))
    drawn = [
        (title, series)
        for title, series in [*charts.items(), *details.items()]
        if any(len(one.curve.steps) > 1 for one in series)
    ]
    styles = {label: style for style, label in enumerate(subjects)}
    return _section(drawn, styles, max(s.last_step for s in subjects.values())) if drawn else None


def _best(subject: Subject, metric: str, data_set: str) -> int | None:
    result = subject.status.result
    chosen = result and data_set == "validation" and metric == subject.status.monitor
    return result.step if result and chosen else None


def _section(
    charts: Sequence[tuple[str, list[Series]]], styles: dict[str, int], last_step: float
) -> Markup:
    drawn = [
        # One run's schedule is known by its shape, which a log scale would bend.
        line_chart(
            shortened(t, 80), series, last_step, log=t not in _TITLES.values() or len(series) > 1
        )
        for t, series in charts[:MAX_CHARTS]
    ]
    ringed = any(one.marked is not None for _, series in charts for one in series)
    return section(
        "Curves",
        legend(styles),
        tag("div", drawn, class_="charts"),
        note("A ring marks the best checkpoint.") if ringed else None,
        note(f"These are the first {MAX_CHARTS} of {len(charts)}.")
        if charts[MAX_CHARTS:]
        else None,
    )

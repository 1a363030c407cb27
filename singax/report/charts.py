"""Line and scatter charts as SVG, whose size stays bounded however long the series are."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from singax.report.markup import Content, Markup, number, tag
from singax.report.style import COLOURS, DASHES
from singax.runs.history import Curve

MAX_POINTS = 300
_WIDTH, _HEIGHT = 360, 220
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 346, 10, 184
_MAX_DOTS = 25
_LOG_RATIO = 50


@dataclass(frozen=True)
class Series:
    """One line of a chart.

    Attributes:
        style: The index of its colour and dash pattern.
        marked: A step to draw a ring around.
    """

    name: str
    curve: Curve
    style: int
    marked: int | None = None


@dataclass(frozen=True)
class Axis:
    """A linear or log scale from the values ``low..high`` to the SVG coordinates ``start..end``."""

    low: float
    high: float
    start: float
    end: float
    log: bool = False

    @classmethod
    def around(
        cls, values: np.ndarray, start: float, end: float, *, allow_log: bool = False
    ) -> "Axis":
        """An axis that spans the values with a margin; a log one if allowed and they range widely."""
        low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
        if allow_log and low > 0 and high > _LOG_RATIO * low:
            return cls(max(low / 1.2, 1e-308), high * 1.2, start, end, log=True)
        flat = high - low <= max(1e-6 * abs(high), 1e-300)
        margin = max(0.1 * abs(high), 1e-300 if high else 1) if flat else 0.04 * (high - low)
        return cls(low - margin, high + margin, start, end)

    def coordinates(self, values: np.ndarray | float) -> np.ndarray:
        scale = np.log10 if self.log else np.asarray
        share = (scale(values) - scale(self.low)) / (scale(self.high) - scale(self.low))
        return np.asarray(self.start + share * (self.end - self.start))

    def ticks(self, *, integer: bool = False) -> list[float]:
        """A few round values within the range, to label the axis with.

        >>> Axis(0.1, 9, 0, 1).ticks(), Axis(0.02, 9, 0, 1, log=True).ticks()
        ([2.0, 4.0, 6.0, 8.0], [0.03, 0.1, 0.3, 1.0, 3.0])
        """
        if self.log:
            powers = range(math.floor(math.log10(self.low)), math.floor(math.log10(self.high)) + 1)
            factors = (1, 3) if len(powers) <= 4 else (1,)
            found = [float(f"{f}e{p}") for p in powers[:: len(powers) // 7 + 1] for f in factors]
            return [tick for tick in found if self.low <= tick <= self.high]
        least = max((self.high - self.low) / 6, 1 if integer else 0)
        unit = 10.0 ** math.floor(math.log10(least))
        step = next(factor * unit for factor in (1, 2, 5, 10) if factor * unit >= least)
        counts = range(math.ceil(self.low / step), math.floor(self.high / step) + 1)
        return [float(f"{count * step:.12g}") for count in counts]


def line_chart(
    title: str, series: Sequence[Series], last_step: float, *, allow_log: bool
) -> Markup:
    """A chart of series against the training step.

    A series of more than `MAX_POINTS` points is drawn as bucket means, over a band from each
    bucket's minimum to its maximum.
    """
    values = np.concatenate([one.curve.values for one in series])
    x = Axis(0, max(last_step, 1), _LEFT, _RIGHT)
    y = Axis.around(values[np.isfinite(values)], _BOTTOM, _TOP, allow_log=allow_log)
    remarks = []
    if y.log:
        remarks.append("log scale")
    if np.isnan(values).any():
        remarks.append("\N{MULTIPLICATION SIGN} not finite")
    marks = [list(_series_marks(one, x, y, banded=len(series) <= 4)) for one in series]
    return _chart(title, ", ".join(remarks), [_axes(x, y, "step", integer=True), marks])


def scatter_chart(title: str, actual: np.ndarray, predicted: np.ndarray) -> Markup:
    """A scatter plot of predicted against actual values, with the diagonal drawn in."""
    keep = np.flatnonzero(np.isfinite(predicted))
    keep = keep[:: len(keep) // (5 * MAX_POINTS) + 1]
    both = np.concatenate([actual[keep], predicted[keep]]).astype(float)
    x, y = Axis.around(both, _LEFT, _RIGHT), Axis.around(both, _BOTTOM, _TOP)
    diagonal = f"M{_LEFT} {_BOTTOM}L{_RIGHT} {_TOP}"
    marks = [
        tag("path", d=diagonal, stroke="currentColor", stroke_dasharray="3 4", opacity=0.5),
        _dots(
            x.coordinates(actual[keep]), y.coordinates(predicted[keep]), COLOURS[0], 5, opacity=0.6
        ),
    ]
    return _chart(title, "", [_axes(x, y, "actual", integer=False), marks])


def line_swatch(style: int) -> Markup:
    """A short piece of line in one style, for a legend."""
    return tag("svg", _line("M0 5h22", style, 3), viewBox="0 0 22 10", class_="key")


def legend(styles: dict[str, int]) -> Markup:
    """A legend, from the style index of each series by its name."""
    return tag(
        "div", (tag("span", line_swatch(s), name) for name, s in styles.items()), class_="legend"
    )


def _chart(title: str, remark: str, content: Content) -> Markup:
    picture = tag("svg", content, viewBox=f"0 0 {_WIDTH} {_HEIGHT}", role="img", aria_label=title)
    caption = tag("figcaption", title, remark and [" ", tag("small", remark)])
    return tag("figure", caption, picture, class_="chart")


def _axes(x: Axis, y: Axis, label: str, *, integer: bool) -> Iterator[Markup]:
    grid_lines = [f"M{_LEFT} {y.coordinates(tick):.1f}H{_RIGHT}" for tick in y.ticks()]
    yield tag("path", d="".join(grid_lines), stroke="#8883")
    tick_marks = [f"M{x.coordinates(tick):.1f} {_BOTTOM}v4" for tick in x.ticks(integer=integer)]
    yield tag("path", d=f"M{_LEFT} {_BOTTOM}H{_RIGHT}" + "".join(tick_marks), stroke="#888")
    for tick in y.ticks():
        yield tag(
            "text",
            _tick_label(tick),
            x=_LEFT - 5,
            y=float(y.coordinates(tick)) + 4,
            text_anchor="end",
        )
    for tick in x.ticks(integer=integer):
        yield tag(
            "text",
            _tick_label(tick),
            x=float(x.coordinates(tick)),
            y=_BOTTOM + 16,
            text_anchor="middle",
        )
    yield tag("text", label, x=(_LEFT + _RIGHT) / 2, y=_HEIGHT - 4, text_anchor="middle")


def _tick_label(value: float) -> str:
    for size, letter in ((1e6, "M"), (1e3, "k")):
        if size <= abs(value) < 1e3 * size:
            return f"{value / size:g}{letter}"
    return f"{value:.7g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def _series_marks(series: Series, x: Axis, y: Axis, *, banded: bool) -> Iterator[Markup]:
    """Draw one series: crosses for NaN, a ring at the marked step, its band and its line."""
    steps, values = series.curve.steps, series.curve.values
    colour, finite = COLOURS[series.style % len(COLOURS)], np.isfinite(values)
    if not finite.all():
        places = np.unique(np.round(x.coordinates(steps[~finite]) / 8) * 8)
        crosses = "".join(f"M{place - 3:.0f} {_TOP - 6}l6 6m0 -6l-6 6" for place in places)
        yield tag("path", d=crosses, stroke=colour, stroke_width=1.5)
    steps, values = steps[finite], values[finite]
    xs, ys = x.coordinates(steps), y.coordinates(values)
    rings = np.flatnonzero(steps == series.marked)[:1]
    for ring in rings:
        tooltip = tag("title", f"best: {number(values[ring])} at step {series.marked:,}")
        place = {"cx": float(xs[ring]), "cy": float(ys[ring]), "r": 6.0}
        yield tag("circle", tooltip, fill="transparent", stroke=colour, stroke_width=1.5, **place)
    if len(xs) > MAX_POINTS:
        starts = np.linspace(0, len(xs), MAX_POINTS, endpoint=False).astype(int)
        edges = [np.minimum.reduceat(ys, starts), np.maximum.reduceat(ys, starts)[::-1]]
        xs, ys = (np.add.reduceat(v, starts) / np.diff(starts, append=len(v)) for v in (xs, ys))
        if banded:
            outline = _polyline(np.concatenate([xs, xs[::-1]]), np.concatenate(edges))
            yield tag("path", d=outline + "z", fill=colour, opacity=0.2)
    if len(xs):
        tooltip = tag("title", f"{series.name}: {number(values[-1])} at step {steps[-1]:,.0f}")
        dots = _dots(xs, ys, colour, 7 if len(xs) == 1 else 4.5) if len(xs) <= _MAX_DOTS else None
        yield tag("g", tooltip, _line(_polyline(xs, ys), series.style, 1.7), dots)


def _polyline(xs: np.ndarray, ys: np.ndarray) -> str:
    return "M" + " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys, strict=True))


def _line(path: str, style: int, width: float) -> Markup:
    turn, colour = divmod(style, len(COLOURS))
    stroke = {"stroke": COLOURS[colour], "stroke_dasharray": DASHES[turn % len(DASHES)]}
    return tag("path", d=path, fill="none", stroke_width=width, stroke_linejoin="round", **stroke)


def _dots(
    xs: np.ndarray, ys: np.ndarray, colour: str, size: float, opacity: float | None = None
) -> Markup:
    path = "".join(f"M{x:.1f} {y:.1f}h0" for x, y in zip(xs, ys, strict=True))
    stroke = {"stroke_width": size, "opacity": opacity}
    return tag("path", d=path, stroke=colour, stroke_linecap="round", **stroke)

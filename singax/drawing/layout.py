"""Laying a directed graph out from top to bottom, in rows, as Sugiyama does.

A group is laid out by itself and is then one figure among its neighbours, so frames never overlap.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

Point: TypeAlias = tuple[float, float]

_ROW_GAP, _COLUMN_GAP, _LANE_GAP = 18, 22, 12
_LONGEST_LANE = 40
"""A wire that passes more rows runs down the margin, which keeps the work linear in the wires."""
_MARGIN_LANES = 4
_LIGHT = 1e-6
"""The weight of what gives way, so that the main line stays straight: skips and data fields."""


class Wire(NamedTuple):
    """It goes down through its points, and ``arrives`` if the last is on a box."""

    points: list[Point]
    arrives: bool


@dataclass(eq=False)
class Figure:
    """A rectangle, which reads values at its top and gives others at its bottom.

    ``inlets`` and ``outlets`` say how far right of its middle; an inlet of None may be anywhere.
    """

    width: float
    height: float
    inlets: Mapping[str, float | None]
    outlets: Mapping[str, float]
    content: Any = None
    parts: list[tuple[Point, "Figure"]] = field(default_factory=list)
    wires: list[Wire] = field(default_factory=list)


@dataclass(eq=False)
class _Place:
    figure: Figure
    row: int
    weight: float = 1
    x: float = 0
    above: list["_Link"] = field(default_factory=list)
    below: list["_Link"] = field(default_factory=list)


class _Link(NamedTuple):
    value: str
    upper: _Place
    lower: _Place

    @property
    def start(self) -> float:
        return self.upper.x + self.upper.figure.outlets[self.value]

    @property
    def end(self) -> float:
        return self.lower.x + (self.lower.figure.inlets[self.value] or 0)


def arrange(figures: Sequence[Figure], leaving: Collection[str], padding: float = 0) -> Figure:
    """One figure of several, which come in order. ``leaving`` are the values read elsewhere."""
    given = {value for figure in figures for value in figure.outlets}
    entering = dict.fromkeys(v for figure in figures for v in figure.inlets if v not in given)
    inlets = [_Place(Figure(0, 0, {}, {value: 0}), 0) for value in entering]
    places = _in_rows(figures, inlets)
    last = 1 + max(place.row for place in places)
    outlets = [_Place(Figure(0, 0, {value: 0}, {}), last) for value in leaving]
    rows, long = _linked([*inlets, *places, *outlets])
    _align(rows)
    everything = [place for row in rows for place in row]
    left = min(place.x - place.figure.width / 2 for place in everything) - padding
    for place in everything:
        place.x -= left
    right = max(place.x + place.figure.width / 2 for place in everything)
    width = right + padding + _LANE_GAP * min(len({link.value for link in long}), _MARGIN_LANES)
    heights = _Heights(rows)
    return Figure(
        width,
        heights.bottoms[-1],
        inlets={value: place.x - width / 2 for value, place in zip(entering, inlets, strict=True)},
        outlets={value: place.x - width / 2 for value, place in zip(leaving, outlets, strict=True)},
        parts=[((p.x - p.figure.width / 2, heights.top(p)), p.figure) for p in places],
        wires=list(_wires(everything, long, heights, right)),
    )


def _in_rows(figures: Sequence[Figure], inlets: list[_Place]) -> list[_Place]:
    """Each goes just below its last input, and one without inputs just above its first reader."""
    row_of = {value: 0 for place in inlets for value in place.figure.outlets}
    places, first_read = [], dict[str, int]()
    for figure in figures:
        row = max((row_of[value] + 1 for value in figure.inlets), default=int(bool(inlets)))
        places.append(_Place(figure, row, 1 if figure.inlets else _LIGHT))
        row_of |= dict.fromkeys(figure.outlets, row)
        first_read |= {value: min(row, first_read.get(value, row)) for value in figure.inlets}
    for place in places:
        if not place.figure.inlets:
            readers = (first_read[value] for value in place.figure.outlets if value in first_read)
            place.row = min(readers, default=place.row + 1) - 1
    return places


def _linked(places: Sequence[_Place]) -> tuple[list[list[_Place]], list[_Link]]:
    """The rows, with a lane for each value that passes one, and the links that are too long."""
    rows: dict[int, list[_Place]] = defaultdict(list)
    for place in places:
        rows[place.row].append(place)
    lanes = {value: [place] for place in places for value in place.figure.outlets}
    readers, long = Counter(value for place in places for value in place.figure.inlets), []
    for place in places:
        for value in place.figure.inlets:
            lane = lanes[value]
            if (span := place.row - lane[0].row) > _LONGEST_LANE:
                long.append(_Link(value, lane[0], place))
                continue
            while len(lane) < span:
                weight = lane[0].weight if readers[value] == 1 else _LIGHT
                passing = _Place(Figure(0, 0, {value: 0}, {value: 0}), lane[-1].row + 1, weight)
                _link(value, lane[-1], passing)
                rows[passing.row].append(passing)
                lane.append(passing)
            _link(value, lane[span - 1], place)
    return [rows[row] for row in range(max(rows) + 1)], long


def _link(value: str, upper: _Place, lower: _Place) -> None:
    upper.below.append(link := _Link(value, upper, lower))
    lower.above.append(link)


def _align(rows: list[list[_Place]]) -> None:
    """Move each place towards its neighbours, down and up the rows; at last, only sources."""
    for downwards, sorts in [(True, True), (False, True), (True, False)]:
        for row in rows if downwards else reversed(rows):
            wishes = {place: _wish(place, downwards) for place in row}
            if sorts:
                row[:] = _in_order(wishes)
            _settle(row, wishes)
    for row in reversed(rows):
        wishes = {place: place.x if place.above else _wish(place, False) for place in row}
        row[:] = _in_order(wishes)
        _settle(row, wishes)


def _wish(place: _Place, downwards: bool) -> float:
    if downwards:
        pulls = [(link.start - link.end, link.upper.weight) for link in place.above]
    else:
        pulls = [(link.end - link.start, link.lower.weight) for link in place.below]
    return place.x + (_mean(pulls) if pulls else 0)


def _in_order(wishes: Mapping[_Place, float]) -> list[_Place]:
    """Of those that wish for about the same spot, the light ones go to the right."""
    return sorted(wishes, key=lambda place: (round(wishes[place] / _LANE_GAP), -place.weight))


def _mean(weighted: Sequence[tuple[float, float]]) -> float:
    return sum(x * weight for x, weight in weighted) / sum(weight for _, weight in weighted)


def _settle(row: list[_Place], wishes: Mapping[_Place, float]) -> None:
    """The places nearest to the wishes that keep their distance, by pooling adjacent violators."""
    offsets = [0.0] * bool(row)
    for a, b in itertools.pairwise(row):
        gap = _COLUMN_GAP if a.figure.width or b.figure.width else _LANE_GAP
        offsets.append(offsets[-1] + gap + (a.figure.width + b.figure.width) / 2)
    pools: list[tuple[float, float, int]] = []
    for place, offset in zip(row, offsets, strict=True):
        x, weight, count = wishes[place] - offset, place.weight, 1
        while pools and pools[-1][0] > x:
            other, heavy, more = pools.pop()
            x, weight, count = _mean([(x, weight), (other, heavy)]), weight + heavy, count + more
        pools.append((x, weight, count))
    shifts = (x for x, _, count in pools for _ in range(count))
    for place, offset, shift in zip(row, offsets, shifts, strict=True):
        place.x = shift + offset


class _Heights:
    """Where each row begins and ends. Wires that go far sideways get more room to bend."""

    def __init__(self, rows: list[list[_Place]]) -> None:
        self.tops: list[float] = []
        self.bottoms: list[float] = []
        for row in rows:
            sideways = max((abs(k.end - k.start) for p in row for k in p.above), default=0)
            gap = _ROW_GAP + min(sideways / 8, 2 * _ROW_GAP)
            self.tops.append(self.bottoms[-1] + gap if self.bottoms else 0)
            self.bottoms.append(self.tops[-1] + max((p.figure.height for p in row), default=0))

    def top(self, place: _Place) -> float:
        sinks = not place.figure.inlets
        return self.bottoms[place.row] - place.figure.height if sinks else self.tops[place.row]


def _wires(
    places: Iterable[_Place], long: Sequence[_Link], heights: _Heights, margin: float
) -> Iterator[Wire]:
    values = dict.fromkeys(link.value for link in long)
    lanes = {value: margin + _LANE_GAP * (1 + i % _MARGIN_LANES) for i, value in enumerate(values)}
    arriving = {place: [(link.start, link) for link in place.above] for place in places}
    for link in long:
        arriving[link.lower].append((lanes[link.value], link))
    for place, links in arriving.items():
        links.sort(key=lambda item: item[0])
        spacing = min(2 * _LANE_GAP, place.figure.width / 2 / (len(links) + 1))
        straight = (index for index, (x, _) in enumerate(links) if abs(x - place.x) < 1)
        middle = next(straight, (len(links) - 1) / 2)
        for index, (x, link) in enumerate(links):
            upper, on_box = link.upper, place.figure.inlets[link.value] is None
            points = [(link.start, heights.top(upper) + upper.figure.height)]
            points.append((link.start, heights.bottoms[upper.row]))
            if place.row > upper.row + 1:
                points += [(x, heights.tops[upper.row + 1]), (x, heights.bottoms[place.row - 1])]
            end = link.end + on_box * spacing * (index - middle)
            yield Wire([*points, (end, heights.tops[place.row])], on_box)

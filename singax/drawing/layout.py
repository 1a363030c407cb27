"""Layered (Sugiyama-style) layout of a directed acyclic graph, from top to bottom.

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
"""A wire that spans more rows than this runs down the margin, which keeps the work linear."""
_MARGIN_LANES = 4
_LOW_WEIGHT = 1e-6
"""The weight of skip connections and data fields, which give way so the main path is straight."""


class Wire(NamedTuple):
    """An edge's route from top to bottom.

    Attributes:
        arrives: Whether it ends on a box, with an arrowhead, and not at the edge of a frame.
    """

    points: list[Point]
    arrives: bool


@dataclass(eq=False)
class Figure:
    """A rectangle in the layout, a box or a whole group, with inputs on top and outputs below.

    Attributes:
        inlets: For each value that it reads, how far right of its centre the wire ends; None
            leaves that to the layout.
        outlets: For each value that it gives, how far right of its centre the wire starts.
        content: What to paint in it, which the layout does not look at.
        parts: A group's figures, each with the position of its top left corner.
        wires: A group's edges.
    """

    width: float
    height: float
    inlets: Mapping[str, float | None]
    outlets: Mapping[str, float]
    content: Any = None
    parts: list[tuple[Point, "Figure"]] = field(default_factory=list)
    wires: list[Wire] = field(default_factory=list)


@dataclass(eq=False)
class _Vertex:
    """A figure's row and the x of its centre. A higher ``weight`` pulls harder in the alignment."""

    figure: Figure
    row: int
    weight: float = 1
    x: float = 0
    above: list["_Link"] = field(default_factory=list)
    below: list["_Link"] = field(default_factory=list)


class _Link(NamedTuple):
    """An edge that carries one value from a vertex to one in a lower row."""

    value: str
    upper: _Vertex
    lower: _Vertex

    @property
    def start(self) -> float:
        return self.upper.x + self.upper.figure.outlets[self.value]

    @property
    def end(self) -> float:
        return self.lower.x + (self.lower.figure.inlets[self.value] or 0)


def arrange(figures: Sequence[Figure], leaving: Collection[str], padding: float = 0) -> Figure:
    """Lay figures out in rows, route their wires, and return the group as one figure.

    Args:
        figures: In topological order.
        leaving: The values that are read outside the group, which become its outlets.
        padding: The space to leave at each side.
    """
    given = {value for figure in figures for value in figure.outlets}
    entering = dict.fromkeys(v for figure in figures for v in figure.inlets if v not in given)
    inlets = [_Vertex(Figure(0, 0, {}, {value: 0}), 0) for value in entering]
    vertices = _assign_rows(figures, inlets)
    last = 1 + max(vertex.row for vertex in vertices)
    outlets = [_Vertex(Figure(0, 0, {value: 0}, {}), last) for value in leaving]
    rows, long = _link_rows([*inlets, *vertices, *outlets])
    _align_rows(rows)
    everything = [vertex for row in rows for vertex in row]
    left = min(vertex.x - vertex.figure.width / 2 for vertex in everything) - padding
    for vertex in everything:
        vertex.x -= left
    right = max(vertex.x + vertex.figure.width / 2 for vertex in everything)
    width = right + padding + _LANE_GAP * min(len({link.value for link in long}), _MARGIN_LANES)
    extents = _RowExtents(rows)
    return Figure(
        width,
        extents.bottoms[-1],
        inlets={value: v.x - width / 2 for value, v in zip(entering, inlets, strict=True)},
        outlets={value: v.x - width / 2 for value, v in zip(leaving, outlets, strict=True)},
        parts=[((v.x - v.figure.width / 2, extents.top(v)), v.figure) for v in vertices],
        wires=list(_wires(everything, long, extents, right)),
    )


def _assign_rows(figures: Sequence[Figure], inlets: list[_Vertex]) -> list[_Vertex]:
    """Assign each figure a row: below its lowest input, or if it has none, above its first reader."""
    row_of = {value: 0 for vertex in inlets for value in vertex.figure.outlets}
    vertices = []
    first_read: dict[str, int] = {}
    for figure in figures:
        row = max((row_of[value] + 1 for value in figure.inlets), default=1 if inlets else 0)
        vertices.append(_Vertex(figure, row, 1 if figure.inlets else _LOW_WEIGHT))
        row_of |= dict.fromkeys(figure.outlets, row)
        first_read |= {value: min(row, first_read.get(value, row)) for value in figure.inlets}
    for vertex in vertices:
        if not vertex.figure.inlets:
            readers = (first_read[value] for value in vertex.figure.outlets if value in first_read)
            vertex.row = min(readers, default=vertex.row + 1) - 1
    return vertices


def _link_rows(vertices: Sequence[_Vertex]) -> tuple[list[list[_Vertex]], list[_Link]]:
    """Link the vertices, adding a dummy vertex wherever an edge passes through a row.

    Returns:
        The vertices of each row, and the links that are so long that they run down the margin.
    """
    rows: dict[int, list[_Vertex]] = defaultdict(list)
    for vertex in vertices:
        rows[vertex.row].append(vertex)
    lanes = {value: [vertex] for vertex in vertices for value in vertex.figure.outlets}
    readers, long = Counter(value for vertex in vertices for value in vertex.figure.inlets), []
    for vertex in vertices:
        for value in vertex.figure.inlets:
            lane = lanes[value]
            if (span := vertex.row - lane[0].row) > _LONGEST_LANE:
                long.append(_Link(value, lane[0], vertex))
                continue
            while len(lane) < span:
                weight = lane[0].weight if readers[value] == 1 else _LOW_WEIGHT
                dummy = _Vertex(Figure(0, 0, {value: 0}, {value: 0}), lane[-1].row + 1, weight)
                _link(value, lane[-1], dummy)
                rows[dummy.row].append(dummy)
                lane.append(dummy)
            _link(value, lane[span - 1], vertex)
    return [rows[row] for row in range(max(rows) + 1)], long


def _link(value: str, upper: _Vertex, lower: _Vertex) -> None:
    upper.below.append(link := _Link(value, upper, lower))
    lower.above.append(link)


def _align_rows(rows: list[list[_Vertex]]) -> None:
    """Order and position each row by the barycentre heuristic, sweeping down and up."""
    for downwards, sorts in [(True, True), (False, True), (True, False)]:
        for row in rows if downwards else reversed(rows):
            targets = {vertex: _preferred_x(vertex, downwards) for vertex in row}
            if sorts:
                row[:] = _sorted_by_target(targets)
            _space_out(row, targets)
    for row in reversed(rows):
        targets = {v: v.x if v.above else _preferred_x(v, downwards=False) for v in row}
        row[:] = _sorted_by_target(targets)
        _space_out(row, targets)


def _preferred_x(vertex: _Vertex, downwards: bool) -> float:
    """The x that best lines a vertex up with its neighbours in the row above, or the one below."""
    if downwards:
        pulls = [(link.start - link.end, link.upper.weight) for link in vertex.above]
    else:
        pulls = [(link.end - link.start, link.lower.weight) for link in vertex.below]
    return vertex.x + (_weighted_mean(pulls) if pulls else 0)


def _sorted_by_target(targets: Mapping[_Vertex, float]) -> list[_Vertex]:
    """Order a row by preferred x. Among near ties, vertices of low weight go to the right."""
    return sorted(targets, key=lambda vertex: (round(targets[vertex] / _LANE_GAP), -vertex.weight))


def _weighted_mean(weighted: Sequence[tuple[float, float]]) -> float:
    return sum(x * weight for x, weight in weighted) / sum(weight for _, weight in weighted)


def _space_out(row: list[_Vertex], targets: Mapping[_Vertex, float]) -> None:
    """Set a row's x as near the targets as the gaps allow (isotonic regression, by pooling)."""
    if not row:
        return
    offsets = [0.0]
    for a, b in itertools.pairwise(row):
        gap = _COLUMN_GAP if a.figure.width or b.figure.width else _LANE_GAP
        offsets.append(offsets[-1] + gap + (a.figure.width + b.figure.width) / 2)
    pools: list[tuple[float, float, int]] = []
    for vertex, offset in zip(row, offsets, strict=True):
        x, weight, count = targets[vertex] - offset, vertex.weight, 1
        while pools and pools[-1][0] > x:
            other, other_weight, other_count = pools.pop()
            x = _weighted_mean([(x, weight), (other, other_weight)])
            weight, count = weight + other_weight, count + other_count
        pools.append((x, weight, count))
    shifts = (x for x, _, count in pools for _ in range(count))
    for vertex, offset, shift in zip(row, offsets, shifts, strict=True):
        vertex.x = shift + offset


class _RowExtents:
    """The top and bottom y of each row, with a wider gap where wires travel far sideways."""

    def __init__(self, rows: list[list[_Vertex]]) -> None:
        self.tops: list[float] = []
        self.bottoms: list[float] = []
        for row in rows:
            sideways = max((abs(link.end - link.start) for v in row for link in v.above), default=0)
            gap = _ROW_GAP + min(sideways / 8, 2 * _ROW_GAP)
            self.tops.append(self.bottoms[-1] + gap if self.bottoms else 0)
            self.bottoms.append(self.tops[-1] + max((v.figure.height for v in row), default=0))

    def top(self, vertex: _Vertex) -> float:
        if vertex.figure.inlets:
            return self.tops[vertex.row]
        return self.bottoms[vertex.row] - vertex.figure.height  # a source sits by its readers


def _wires(
    vertices: Iterable[_Vertex], long: Sequence[_Link], extents: _RowExtents, margin: float
) -> Iterator[Wire]:
    """Route every link, spreading the wires that arrive at one box along its top edge."""
    values = dict.fromkeys(link.value for link in long)
    lanes = {value: margin + _LANE_GAP * (1 + i % _MARGIN_LANES) for i, value in enumerate(values)}
    arriving = {vertex: [(link.start, link) for link in vertex.above] for vertex in vertices}
    for link in long:
        arriving[link.lower].append((lanes[link.value], link))
    for vertex, links in arriving.items():
        links.sort(key=lambda item: item[0])
        spacing = min(2 * _LANE_GAP, vertex.figure.width / 2 / (len(links) + 1))
        straight = (index for index, (x, _) in enumerate(links) if abs(x - vertex.x) < 1)
        middle = next(straight, (len(links) - 1) / 2)
        for index, (x, link) in enumerate(links):
            upper, on_box = link.upper, vertex.figure.inlets[link.value] is None
            points = [(link.start, extents.top(upper) + upper.figure.height)]
            points.append((link.start, extents.bottoms[upper.row]))
            if vertex.row > upper.row + 1:
                points += [(x, extents.tops[upper.row + 1]), (x, extents.bottoms[vertex.row - 1])]
            end = link.end + spacing * (index - middle) if on_box else link.end
            yield Wire([*points, (end, extents.tops[vertex.row])], on_box)

"""A diagram as SVG. It is built as a tree of elements, so a user's text can only be text."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from singax.base.units import show_count
from singax.drawing.diagram import Box, Frame
from singax.drawing.layout import Figure, Wire, arrange

# Okabe and Ito's colours, which people with any colour vision tell apart: a line and its tint.
PARTITION_COLOURS = {
    "data": ("#0072b2", "#dcedf8"),
    "model": ("#d55e00", "#fde6d2"),
    "none": ("#6b7280", "#e8eaed"),
    "mixed": ("#a8508a", "#f6e3ef"),
}
_MEANINGS = {"data": "split by batch", "model": "split by feature", "none": "not split"}
_STAGE_COLOURS = ("#009e73", "#5b3fa8", "#e6b400", "#cc79a7", "#56b4e9", "#7a5230")
_INK, _FAINT, _WIRE = "#1f2937", "#5b6472", "#8a93a0"
_FONTS = "Helvetica, Arial, 'Liberation Sans', sans-serif"
_MARGIN, _PADDING, _HEADER, _LINE = 16, 12, 48, 16
_LONGEST_TEXT = 44


class _Line(NamedTuple):
    """Of a box: a name in bold, words after it, and words at the right."""

    name: str
    words: str
    right: str

    @property
    def width(self) -> float:
        gaps = 5 * bool(self.words) + _PADDING * bool(self.right)
        return 1.08 * _width(self.name, 12) + _width(self.words + self.right, 11) + gaps


def to_svg(net: Frame, title: str, subtitle: str) -> str:
    boxes = list(net.boxes())
    stages = sorted({stage for box in boxes for stage in box.stages})
    painter = _Painter(net, stages if len(stages) > 1 else [])
    figure, legend = painter.figure(net), painter.legend(boxes)
    title = _shortened(title)
    width = max(figure.width, 1.08 * _width(title, 15), _width(subtitle, 11), 130) + 2 * _MARGIN
    bottom = _MARGIN + _HEADER + figure.height + _MARGIN
    height = bottom + _LINE * len(legend) + _MARGIN / 2
    size = {"width": width, "height": height}
    root = _add(None, "svg", xmlns="http://www.w3.org/2000/svg", font_family=_FONTS, **size)
    root.set("viewBox", f"0 0 {root.get('width')} {root.get('height')}")
    _add(root, "title", title)
    _add(root, "rect", rx=8, fill="white", **size)
    _add(
        root, "text", title, x=_MARGIN, y=_MARGIN + 12, font_size=15, font_weight="bold", fill=_INK
    )
    _add(root, "text", subtitle, x=_MARGIN, y=_MARGIN + 28, font_size=11, fill=_FAINT)
    painter.paint(root, figure, (width - figure.width) / 2, _MARGIN + _HEADER)
    for index, (words, line, tint) in enumerate(legend):
        y = bottom + _LINE * index
        _add(root, "rect", x=_MARGIN, y=y, width=14, height=10, rx=2, fill=tint, stroke=line)
        _add(root, "text", words, x=_MARGIN + 20, y=y + 9, font_size=11, fill=_FAINT)
    return tostring(root, "unicode") + "\n"


class _Painter:
    def __init__(self, net: Frame, stages: list[int]) -> None:
        self._stages = dict(zip(stages, itertools.cycle(_STAGE_COLOURS), strict=False))
        self._readers = Counter(source for box in net.boxes() for source in box.inputs)
        self._lines = dict(_all_lines(net))
        self._square_width = max(map(self._own_width, filter(_is_square, net.boxes())), default=0)

    def legend(self, boxes: Iterable[Box]) -> list[tuple[str, str, str]]:
        used = {box.partition for box in boxes if box.kind != "metric"}
        partitions = [
            (_MEANINGS.get(name, "split in several ways"), *colours)
            for name, colours in PARTITION_COLOURS.items()
            if name in used
        ]
        return partitions + [(f"stage {n}", colour, colour) for n, colour in self._stages.items()]

    def figure(self, frame: Frame) -> Figure:
        figures = [self.figure(m) if isinstance(m, Frame) else self._box(m) for m in frame.members]
        inside = Counter(source for box in frame.boxes() for source in box.inputs)
        leaving = [box.id for box in frame.boxes() if self._readers[box.id] > inside[box.id]]
        figure = arrange(figures, leaving, _PADDING if frame.name else 0)
        if frame.name:
            figure.content = frame.name.rpartition("/")[2]
            figure.height += 0 if leaving else _PADDING
        return figure

    def _box(self, box: Box) -> Figure:
        width = self._square_width if _is_square(box) else self._own_width(box)
        height = _LINE * len(self._lines[box.id]) + 8
        return Figure(width, height, dict.fromkeys(box.inputs), {box.id: 0}, box)

    def _own_width(self, box: Box) -> float:
        return max(line.width for line in self._lines[box.id]) + 2 * _PADDING

    def paint(self, parent: Element, figure: Figure, x: float, y: float) -> None:
        group = _add(parent, "g", transform=f"translate({x:.1f} {y:.1f})")
        size = {"width": figure.width, "height": figure.height}
        if isinstance(figure.content, Box):
            self._paint_box(group, figure.content, **size)
        elif figure.content is not None:
            _add(group, "rect", rx=8, fill=_INK, fill_opacity="0.035", stroke="#cbd0d8", **size)
            name = _shortened(figure.content)
            _add(
                group, "text", name, x=_PADDING, y=13, font_size=11, font_weight="bold", fill=_FAINT
            )
        if figure.wires:
            wires = "".join(map(_path, figure.wires))
            tips = "".join(_tip(wire) for wire in figure.wires if wire.arrives)
            _add(group, "path", d=wires, fill="none", stroke=_WIRE, stroke_width=1.2)
            _add(group, "path", d=tips or "M0 0", fill=_WIRE)
        for (left, top), part in figure.parts:
            self.paint(group, part, left, top)

    def _paint_box(self, group: Element, box: Box, width: float, height: float) -> None:
        _add(group, "title", "; ".join(filter(None, [box.id, _description(box)])))
        stroke, fill, radius = _FAINT, "white", height / 2
        if _is_square(box):
            stroke, tint = PARTITION_COLOURS[box.partition or "data"]
            fill, radius = tint if box.parameters or box.shares else "white", 5
        elif box.kind == "metric":
            stroke, fill = _INK, "#f3f4f6"
        for shift in (3, 0) if box.kind == "block" else (0,):
            place = {"x": shift, "y": shift, "width": width, "height": height}
            _add(group, "rect", rx=radius, fill=fill, stroke=stroke, **place)
        for index, stage in enumerate(box.stages if self._stages else ()):
            part = (height - 8) / len(box.stages)
            place = {"x": 4, "y": 4 + index * part, "width": 4, "height": part}
            _add(group, "rect", rx=2, fill=self._stages[stage], **place)
        for index, line in enumerate(self._lines[box.id]):
            y = _LINE * (index + 1)
            text = _add(group, "text", x=_PADDING, y=y, font_size=11, fill=_FAINT)
            if line.name:
                _add(text, "tspan", line.name, font_size=12, font_weight="bold", fill=_INK)
            if line.words:
                _add(text, "tspan", line.words, dx=5 * bool(line.name))
            if line.right:
                style = {"font_size": 11, "text_anchor": "end", "fill": _FAINT if index else _INK}
                _add(group, "text", line.right, x=width - _PADDING, y=y, **style)


def _is_square(box: Box) -> bool:
    return box.kind in ("layer", "block")


def _all_lines(frame: Frame) -> Iterator[tuple[str, list[_Line]]]:
    for member in frame.members:
        if isinstance(member, Frame):
            yield from _all_lines(member)
        else:
            name = member.id.removeprefix(f"{frame.name}/") if frame.name else member.id
            repeat = "/".join(member.id.split("/")[-2:])
            yield member.id, _lines(member, _shortened(repeat if name.isdecimal() else name))


def _lines(box: Box, name: str) -> list[_Line]:
    words = _description(box)
    if box.kind != "block" and name.rstrip("0123456789").removesuffix("_") in box.layers:
        words = words.removeprefix(box.layers[0]).removeprefix(", ")  # the name says it
    shapes = _shortened(", ".join("×".join(map(str, shape)) for shape in box.shapes))  # noqa: RUF001
    if box.parameters or box.shares or box.kind == "block":
        count = f"{show_count(box.parameters)} params" if box.parameters else ""
        right = count or (f"tied to {_shortened(box.shares[0])}" if box.shares else "")
        return [_Line(name, "", shapes), _Line("", _shortened(words), right)]
    return [_Line(name, _shortened(words), shapes)]


def _description(box: Box) -> str:
    if box.kind == "block":
        if len(box.layers) <= 3:
            return ", ".join(box.layers)
        ((kind, count),) = Counter(box.layers).most_common(1)
        return f"{len(box.layers)} layers, {count} of them {kind}"
    # The output's shape shows how many filters or units there are.
    options = [(k, v) for k, v in box.options if k not in ("filters", "units")]
    return ", ".join([*box.layers, *(_option(key, value) for key, value in options)])


def _option(key: str, value: Any) -> str:
    if isinstance(value, bool):
        return key if value else f"no {key}"
    if isinstance(value, list):
        square = len(value) == 2 and value[0] == value[1]
        return _option(key, value[0]) if square else f"{key} {value}"
    return f"{key} {value}"


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"


def _width(text: str, size: float) -> float:
    """An estimate: the viewer chooses the font."""

    def ems(letter: str) -> float:
        if letter in "mwMW@%…" or unicodedata.east_asian_width(letter) in "WF":
            return 1
        return 0.33 if letter in " iljtfr.,:/'[]" else 0.72 if letter.isupper() else 0.59

    return size * sum(map(ems, text))


def _path(wire: Wire) -> str:
    (x, y), *rest = wire.points
    steps = [f"M{x:.1f} {y:.1f}"]
    for index, (to_x, to_y) in enumerate(rest, 1):
        to_y -= 5 * (wire.arrives and index == len(rest))
        middle = (y + to_y) / 2
        if abs(to_x - x) > 0.05:
            steps.append(f"C{x:.1f} {middle:.1f} {to_x:.1f} {middle:.1f} {to_x:.1f} {to_y:.1f}")
        elif to_y != y:
            steps.append(f"V{to_y:.1f}")
        x, y = to_x, to_y
    return "".join(steps)


def _tip(wire: Wire) -> str:
    x, y = wire.points[-1]
    return f"M{x:.1f} {y:.1f}l-3.2 -6h6.4z"


def _add(parent: Element | None, tag: str, text: str = "", /, **attributes: Any) -> Element:
    written = {
        key.replace("_", "-"): value
        if isinstance(value, str)
        else f"{value:.1f}".removesuffix(".0")
        for key, value in attributes.items()
    }
    element = Element(tag, written) if parent is None else SubElement(parent, tag, written)
    element.text = "".join(letter if letter.isprintable() else " " for letter in text)
    return element

"""Rendering a net's diagram as SVG, through an element tree so that users' names are escaped."""

import itertools
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from singax.base.units import show_count
from singax.drawing.diagram import Box, Frame
from singax.drawing.layout import Figure, Wire, arrange

# A (line, fill) pair for each partition, from Okabe and Ito's colour-blind-safe palette.
PARTITION_COLOURS = {
    "data": ("#0072b2", "#dcedf8"),
    "model": ("#d55e00", "#fde6d2"),
    "none": ("#6b7280", "#e8eaed"),
    "mixed": ("#a8508a", "#f6e3ef"),
}
_PARTITION_LABELS = {"data": "split by batch", "model": "split by feature", "none": "not split"}
_STAGE_COLOURS = ("#009e73", "#5b3fa8", "#e6b400", "#cc79a7", "#56b4e9", "#7a5230")
_INK, _FAINT, _WIRE = "#1f2937", "#5b6472", "#8a93a0"
_FONTS = "Helvetica, Arial, 'Liberation Sans', sans-serif"
_MARGIN, _PADDING, _HEADER, _LINE_HEIGHT = 16, 12, 48, 16
_LONGEST_TEXT = 44
_BOLD_WIDTH = 1.08


class _TextLine(NamedTuple):
    """One line of text in a box: a bold name, plain words after it, and right-aligned words."""

    name: str
    words: str
    right: str

    @property
    def width(self) -> float:
        gaps = (5 if self.words else 0) + (_PADDING if self.right else 0)
        name = _BOLD_WIDTH * _estimated_width(self.name, 12)
        return name + _estimated_width(self.words + self.right, 11) + gaps


def to_svg(net: Frame, title: str, subtitle: str) -> str:
    """Lay out a folded net, and render it as an SVG document with a title and a legend."""
    boxes = list(net.boxes())
    stages = sorted({stage for box in boxes for stage in box.stages})
    painter = _Painter(net, stages if len(stages) > 1 else [])
    figure, legend = painter.figure(net), painter.legend(boxes)
    title = _shortened(title)
    header_width = max(_BOLD_WIDTH * _estimated_width(title, 15), _estimated_width(subtitle, 11))
    width = max(figure.width, header_width, 130) + 2 * _MARGIN
    bottom = _MARGIN + _HEADER + figure.height + _MARGIN
    height = bottom + _LINE_HEIGHT * len(legend) + _MARGIN / 2
    size = {"width": width, "height": height}
    root = _element(None, "svg", xmlns="http://www.w3.org/2000/svg", font_family=_FONTS, **size)
    root.set("viewBox", f"0 0 {root.get('width')} {root.get('height')}")
    _element(root, "title", title)
    _element(root, "rect", rx=8, fill="white", **size)
    _element(
        root, "text", title, x=_MARGIN, y=_MARGIN + 12, font_size=15, font_weight="bold", fill=_INK
    )
    _element(root, "text", subtitle, x=_MARGIN, y=_MARGIN + 28, font_size=11, fill=_FAINT)
    painter.paint(root, figure, (width - figure.width) / 2, _MARGIN + _HEADER)
    for index, (words, line, tint) in enumerate(legend):
        y = bottom + _LINE_HEIGHT * index
        _element(root, "rect", x=_MARGIN, y=y, width=14, height=10, rx=2, fill=tint, stroke=line)
        _element(root, "text", words, x=_MARGIN + 20, y=y + 9, font_size=11, fill=_FAINT)
    return tostring(root, "unicode") + "\n"


class _Painter:
    """Sizes a net's boxes, lays them out as figures, and paints those as SVG elements."""

    def __init__(self, net: Frame, stages: list[int]) -> None:
        self._stages = dict(zip(stages, itertools.cycle(_STAGE_COLOURS), strict=False))
        self._readers = Counter(source for box in net.boxes() for source in box.inputs)
        self._text_lines = dict(_lines_by_box(net))
        layers = filter(_is_rectangular, net.boxes())
        self._layer_width = max(map(self._text_width, layers), default=0)

    def legend(self, boxes: Iterable[Box]) -> list[tuple[str, str, str]]:
        """The legend's entries as ``(label, line colour, fill)``: the partitions, then the stages."""
        used = {box.partition for box in boxes if box.kind != "metric"}
        partitions = [
            (_PARTITION_LABELS.get(name, "split in several ways"), *colours)
            for name, colours in PARTITION_COLOURS.items()
            if name in used
        ]
        return partitions + [(f"stage {n}", colour, colour) for n, colour in self._stages.items()]

    def figure(self, frame: Frame) -> Figure:
        """Lay out a frame and, recursively, the frames in it."""
        figures = [self.figure(m) if isinstance(m, Frame) else self._box(m) for m in frame.members]
        inside = Counter(source for box in frame.boxes() for source in box.inputs)
        leaving = [box.id for box in frame.boxes() if self._readers[box.id] > inside[box.id]]
        figure = arrange(figures, leaving, _PADDING if frame.name else 0)
        if frame.name:
            figure.content = frame.name.rpartition("/")[2]
            if not leaving:
                figure.height += _PADDING
        return figure

    def _box(self, box: Box) -> Figure:
        width = self._layer_width if _is_rectangular(box) else self._text_width(box)
        height = _LINE_HEIGHT * len(self._text_lines[box.id]) + 8
        return Figure(width, height, dict.fromkeys(box.inputs), {box.id: 0}, box)

    def _text_width(self, box: Box) -> float:
        return max(line.width for line in self._text_lines[box.id]) + 2 * _PADDING

    def paint(self, parent: Element, figure: Figure, x: float, y: float) -> None:
        """Add a laid-out figure to ``parent``, with its top left corner at ``(x, y)``."""
        group = _element(parent, "g", transform=f"translate({x:z.1f} {y:z.1f})")
        size = {"width": figure.width, "height": figure.height}
        if isinstance(figure.content, Box):
            self._paint_box(group, figure.content, **size)
        elif figure.content is not None:
            _element(group, "rect", rx=8, fill=_INK, fill_opacity="0.035", stroke="#cbd0d8", **size)
            name = _shortened(figure.content)
            _element(
                group, "text", name, x=_PADDING, y=13, font_size=11, font_weight="bold", fill=_FAINT
            )
        if figure.wires:
            wires = "".join(map(_wire_path, figure.wires))
            arrowheads = "".join(_arrowhead(wire) for wire in figure.wires if wire.arrives)
            _element(group, "path", d=wires, fill="none", stroke=_WIRE, stroke_width=1.2)
            _element(group, "path", d=arrowheads or "M0 0", fill=_WIRE)
        for (left, top), part in figure.parts:
            self.paint(group, part, left, top)

    def _paint_box(self, group: Element, box: Box, width: float, height: float) -> None:
        _element(group, "title", "; ".join(filter(None, [box.id, _description(box)])))
        stroke, fill, radius = _FAINT, "white", height / 2
        if _is_rectangular(box):
            stroke, tint = PARTITION_COLOURS[box.partition or "data"]
            fill, radius = tint if box.parameters or box.shares else "white", 5
        elif box.kind == "metric":
            stroke, fill = _INK, "#f3f4f6"
        for shift in (3, 0) if box.kind == "block" else (0,):
            place = {"x": shift, "y": shift, "width": width, "height": height}
            _element(group, "rect", rx=radius, fill=fill, stroke=stroke, **place)
        for index, stage in enumerate(box.stages if self._stages else ()):
            part = (height - 8) / len(box.stages)
            place = {"x": 4, "y": 4 + index * part, "width": 4, "height": part}
            _element(group, "rect", rx=2, fill=self._stages[stage], **place)
        for index, line in enumerate(self._text_lines[box.id]):
            y = _LINE_HEIGHT * (index + 1)
            text = _element(group, "text", x=_PADDING, y=y, font_size=11, fill=_FAINT)
            if line.name:
                _element(text, "tspan", line.name, font_size=12, font_weight="bold", fill=_INK)
            if line.words:
                _element(text, "tspan", line.words, dx=5 if line.name else 0)
            if line.right:
                style = {"font_size": 11, "text_anchor": "end", "fill": _FAINT if index else _INK}
                _element(group, "text", line.right, x=width - _PADDING, y=y, **style)


def _is_rectangular(box: Box) -> bool:
    return box.kind in ("layer", "block")


def _lines_by_box(frame: Frame) -> Iterator[tuple[str, list[_TextLine]]]:
    for member in frame.members:
        if isinstance(member, Frame):
            yield from _lines_by_box(member)
        else:
            name = member.id.removeprefix(f"{frame.name}/") if frame.name else member.id
            repeat = "/".join(member.id.split("/")[-2:])
            yield member.id, _text_lines(member, _shortened(repeat if name.isdecimal() else name))


def _text_lines(box: Box, name: str) -> list[_TextLine]:
    """The text in a box: its name, description and shapes, and any parameter count."""
    words = _description(box)
    if box.kind != "block" and name.rstrip("0123456789").removesuffix("_") in box.layers:
        words = words.removeprefix(box.layers[0]).removeprefix(", ")  # the name has the type
    shapes = _shortened(", ".join("×".join(map(str, shape)) for shape in box.shapes))  # noqa: RUF001
    if box.parameters or box.shares or box.kind == "block":
        count = f"{show_count(box.parameters)} params" if box.parameters else ""
        right = count or (f"tied to {_shortened(box.shares[0])}" if box.shares else "")
        return [_TextLine(name, "", shapes), _TextLine("", _shortened(words), right)]
    return [_TextLine(name, _shortened(words), shapes)]


def _description(box: Box) -> str:
    """A layer's type and options as text, or a summary of a folded block's layers."""
    if box.kind == "block":
        if len(box.layers) <= 3:
            return ", ".join(box.layers)
        ((kind, count),) = Counter(box.layers).most_common(1)
        return f"{len(box.layers)} layers, {count} of them {kind}"
    # The output's shape shows how many filters or units there are.
    options = [(k, v) for k, v in box.options if k not in ("filters", "units")]
    return ", ".join([*box.layers, *(_option_text(key, value) for key, value in options)])


def _option_text(key: str, value: Any) -> str:
    if isinstance(value, bool):
        return key if value else f"no {key}"
    if isinstance(value, list):
        square = len(value) == 2 and value[0] == value[1]
        return _option_text(key, value[0]) if square else f"{key} {value}"
    return f"{key} {value}"


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 1] + "…"


def _estimated_width(text: str, size: float) -> float:
    """Estimate the width of text in pixels; the font is the viewer's, so it cannot be measured."""

    def ems(letter: str) -> float:
        if letter in "mwMW@%…" or unicodedata.east_asian_width(letter) in "WF":
            return 1
        if letter in " iljtfr.,:/'[]":
            return 0.33
        return 0.72 if letter.isupper() else 0.59

    return size * sum(map(ems, text))


def _wire_path(wire: Wire) -> str:
    """The SVG path data of a wire: vertical lines joined by cubic curves."""
    (x, y), *rest = wire.points
    steps = [f"M{x:z.1f} {y:z.1f}"]
    for index, (to_x, to_y) in enumerate(rest, 1):
        if wire.arrives and index == len(rest):
            to_y -= 5  # room for the arrowhead
        middle = (y + to_y) / 2
        if abs(to_x - x) > 0.05:
            steps.append(
                f"C{x:z.1f} {middle:z.1f} {to_x:z.1f} {middle:z.1f} {to_x:z.1f} {to_y:z.1f}"
            )
        elif to_y != y:
            steps.append(f"V{to_y:z.1f}")
        x, y = to_x, to_y
    return "".join(steps)


def _arrowhead(wire: Wire) -> str:
    x, y = wire.points[-1]
    return f"M{x:z.1f} {y:z.1f}l-3.2 -6h6.4z"


def _element(parent: Element | None, tag: str, text: str = "", /, **attributes: Any) -> Element:
    """Create an SVG element under ``parent``. In attribute names, ``_`` stands for ``-``."""
    written = {
        key.replace("_", "-"): value
        if isinstance(value, str)
        else f"{value:z.1f}".removesuffix(".0")
        for key, value in attributes.items()
    }
    element = Element(tag, written) if parent is None else SubElement(parent, tag, written)
    element.text = "".join(letter if letter.isprintable() else " " for letter in text)
    return element

"""Building HTML safely: every string is escaped, unless it is `Markup` that this module built."""

import html
from collections.abc import Iterable, Sequence
from typing import TypeAlias

_VOID_ELEMENTS = ("img", "meta")


class Markup(str):
    """A string of HTML that needs no escaping. Any `str` operation on it gives plain text again."""


Content: TypeAlias = str | Iterable["Content"] | None


def tag(name: str, /, *content: Content, **attributes: str | float | None) -> Markup:
    """An HTML element. In attribute names, ``_`` stands for ``-`` and a final one is dropped.

    >>> tag("p", "1 < 2", tag("b", "&"), class_='"')
    '<p class="&quot;">1 &lt; 2<b>&amp;</b></p>'
    """
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(
        f"<{name}{written}>" + ("" if name in _VOID_ELEMENTS else f"{joined(content)}</{name}>")
    )


def joined(content: Content) -> Markup:
    """Concatenate nested content into HTML, escaping plain strings and skipping None."""
    if isinstance(content, str):
        return content if isinstance(content, Markup) else Markup(_escaped(content))
    return Markup("".join(map(joined, content or ())))


def _attribute(value: str | float) -> str:
    return _escaped(value) if isinstance(value, str) else f"{value:.1f}".removesuffix(".0")


def _escaped(text: str) -> str:
    """Escape text for HTML, replacing control codes and the stray bytes of non-UTF-8 paths."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() or c.isspace() else "\ufffd" for c in text)
    return html.escape(text)


def table(
    headings: Sequence[Content], rows: Iterable[Sequence[Content]], numbers: Iterable[int] = ()
) -> Markup:
    """An HTML table that scrolls sideways if need be. The columns in ``numbers`` align right."""
    right = set(numbers)

    def row(kind: str, cells: Sequence[Content]) -> Markup:
        classes = ("number" if place in right else None for place in range(len(cells)))
        return tag("tr", (tag(kind, c, class_=k) for c, k in zip(cells, classes, strict=True)))

    body = tag("tbody", (row("td", cells) for cells in rows))
    return scrolling(tag("table", tag("thead", row("th", headings)), body))


def scrolling(content: Content) -> Markup:
    """Wrap content in a box that scrolls sideways when it is wider than the page."""
    return tag("div", content, class_="scrolls", tabindex=0)


def note(*content: Content) -> Markup:
    """A paragraph of small, faint text."""
    return tag("p", content, class_="note")


def section(heading: str, *content: Content) -> Markup:
    return tag("section", tag("h2", heading), content)


def number(value: float) -> str:
    """Format a number with four significant digits, or from 10,000 up, in full with commas."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def shortened(text: str, length: int) -> str:
    """Cut text to at most ``length`` characters, ending in an ellipsis if it was longer."""
    return text if len(text) <= length else text[: length - 1] + "…"

"""HTML in which whatever is not built here is text."""

import html
from collections.abc import Iterable, Sequence
from typing import TypeAlias

_VOID = ("img", "meta")


class Markup(str):
    """HTML that is safe as it stands. Any operation of `str` on it gives plain text again."""


Content: TypeAlias = str | Iterable["Content"] | None


def tag(name: str, /, *content: Content, **attributes: str | float | None) -> Markup:
    """An element. In an attribute's name ``_`` stands for ``-``, and is dropped at the end.

    >>> tag("p", "1 < 2", tag("b", "&"), class_='"')
    '<p class="&quot;">1 &lt; 2<b>&amp;</b></p>'
    """
    written = "".join(
        f' {key.rstrip("_").replace("_", "-")}="{_attribute(value)}"'
        for key, value in attributes.items()
        if value is not None
    )
    return Markup(f"<{name}{written}>" + ("" if name in _VOID else f"{joined(content)}</{name}>"))


def joined(content: Content) -> Markup:
    if isinstance(content, str):
        return content if isinstance(content, Markup) else Markup(_escaped(content))
    return Markup("".join(map(joined, content or ())))


def _attribute(value: str | float) -> str:
    return _escaped(value) if isinstance(value, str) else f"{value:.1f}".removesuffix(".0")


def _escaped(text: str) -> str:
    """Control codes, and the stray bytes of a path that is not UTF-8, cannot be in a page."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() or c.isspace() else "\ufffd" for c in text)
    return html.escape(text)


def table(
    headings: Sequence[Content], rows: Iterable[Sequence[Content]], numbers: Iterable[int] = ()
) -> Markup:
    """It scrolls sideways if it must. The columns in ``numbers`` are aligned right."""
    right = set(numbers)

    def row(kind: str, cells: Sequence[Content]) -> Markup:
        classes = ("number" if place in right else None for place in range(len(cells)))
        return tag("tr", (tag(kind, c, class_=k) for c, k in zip(cells, classes, strict=True)))

    body = tag("tbody", (row("td", cells) for cells in rows))
    return scrolling(tag("table", tag("thead", row("th", headings)), body))


def scrolling(content: Content) -> Markup:
    return tag("div", content, class_="scrolls", tabindex=0)


def note(*content: Content) -> Markup:
    return tag("p", content, class_="note")


def section(heading: str, *content: Content) -> Markup:
    return tag("section", tag("h2", heading), content)


def number(value: float) -> str:
    """Four digits, and whole numbers in full."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e12 else f"{value:.4g}"


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "…"

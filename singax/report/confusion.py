"""Which classes are taken for which."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from singax.report.markup import Content, Markup, note, scrolling, shortened, table, tag
from singax.report.rows import embedded

MAX_CLASSES_IN_A_TABLE = 24
_MAX_CELLS = 200
_COMMONEST = 12
_RIGHT, _WRONG = (43, 135, 200), (224, 113, 28)


def confusion(actual: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> Content:
    if len(names) <= MAX_CLASSES_IN_A_TABLE:
        told = note("A row is the true class, and a column the predicted one.")
        return [told, _matrix(_counts(actual, predicted, len(names)), names)]
    group = -(-len(names) // _MAX_CELLS)
    counts = _counts(actual // group, predicted // group, -(-len(names) // group))
    told = note(
        f"The {len(names):,} true classes run down, and the predicted ones across",
        f", {group} to a cell." if group > 1 else ".",
    )
    return [told, tag("div", _map(counts), _commonest(actual, predicted, names), class_="beside")]


def _counts(actual: np.ndarray, predicted: np.ndarray, size: int) -> np.ndarray:
    return np.bincount(actual * size + predicted, minlength=size * size).reshape(size, size)


def _strength(counts: np.ndarray) -> np.ndarray:
    """The root of a cell's share of its row, so that rare mistakes still show."""
    return np.asarray(np.sqrt(counts / np.maximum(counts.sum(1, keepdims=True), 1)))


def _matrix(counts: np.ndarray, names: Sequence[str]) -> Markup:
    strength, upright = _strength(counts), max(map(len, names)) > (3 if names[3:] else 12)

    def heading(name: str, turned: bool = False) -> Markup:
        shown = tag("span", shortened(name, 24), class_="upright" if turned else None)
        return tag("th", shown, title=name)

    def cell(row: int, column: int) -> Markup:
        if not counts[row, column]:
            return tag("td")
        red, green, blue = _RIGHT if row == column else _WRONG
        colour = f"background:rgba({red},{green},{blue},{0.75 * strength[row, column]:.2f})"
        return tag("td", f"{counts[row, column]:,}", style=colour)

    def recall(row: int) -> Markup:
        return tag("th", f"{counts[row, row] / total:.1%}" if (total := counts[row].sum()) else "")

    top = tag("tr", tag("th"), [heading(name, upright) for name in names], tag("th", "recall"))
    body = [
        tag("tr", heading(name), [cell(row, column) for column in range(len(names))], recall(row))
        for row, name in enumerate(names)
    ]
    return scrolling(tag("table", tag("thead", top), tag("tbody", body), class_="confusion"))


def _map(counts: np.ndarray) -> Markup:
    colours = np.where(np.eye(len(counts), dtype=bool)[..., None], _RIGHT, _WRONG)
    opacity = np.where(counts > 0, 70 + 185 * _strength(counts), 0)
    image = Image.fromarray(np.dstack([colours, opacity]).astype(np.uint8))
    return embedded(image, "the confusion matrix", "map pixels")


def _commonest(actual: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> Markup | None:
    if not (wrong := actual != predicted).any():
        return None
    pairs, counts = np.unique(actual[wrong] * len(names) + predicted[wrong], return_counts=True)
    totals, rows = np.bincount(actual), []
    for place in np.argsort(-counts, kind="stable")[:_COMMONEST]:
        true, taken = divmod(int(pairs[place]), len(names))
        share = f"{counts[place]:,} of {totals[true]:,}"
        rows.append([shortened(names[true], 32), shortened(names[taken], 32), share])
    return table(["true class", "taken for", "times"], rows, [2])

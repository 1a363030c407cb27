"""A classifier's errors as HTML: a confusion matrix, or a table of results for each label."""

import math
from collections.abc import Sequence

import numpy as np
from PIL import Image

from singax.report.markup import Content, Markup, note, scrolling, shortened, table, tag
from singax.report.row_display import png_tag

MAX_CLASSES_IN_A_TABLE = 24
_MAX_LABELS = 50
_MAX_CELLS = 200
_MAX_CONFUSIONS = 12
_RIGHT, _WRONG = (43, 135, 200), (224, 113, 28)


def confusion_matrix(actual: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> Content:
    """The confusion matrix as a table, or with many classes, as a heatmap and its top errors.

    Args:
        actual: The true class numbers, of shape ``[rows]``.
        predicted: The predicted class numbers, of the same shape.
        names: The name of each class.
    """
    if len(names) <= MAX_CLASSES_IN_A_TABLE:
        remark = note("A row is the true class, and a column the predicted one.")
        return [remark, _as_table(_counts(actual, predicted, len(names)), names)]
    group = math.ceil(len(names) / _MAX_CELLS)
    counts = _counts(actual // group, predicted // group, math.ceil(len(names) / group))
    remark = note(
        f"The {len(names):,} true classes run down, and the predicted ones across",
        f", {group} to a cell." if group > 1 else ".",
    )
    return [
        remark,
        tag(
            "div",
            _as_heatmap(counts),
            _commonest_confusions(actual, predicted, names),
            class_="beside",
        ),
    ]


def _counts(actual: np.ndarray, predicted: np.ndarray, size: int) -> np.ndarray:
    return np.bincount(actual * size + predicted, minlength=size * size).reshape(size, size)


def _intensity(counts: np.ndarray) -> np.ndarray:
    """Each cell's colour intensity: the square root of its share of its row, so rare errors show."""
    return np.asarray(np.sqrt(counts / np.maximum(counts.sum(1, keepdims=True), 1)))


def _as_table(counts: np.ndarray, names: Sequence[str]) -> Markup:
    intensity = _intensity(counts)
    upright = max(map(len, names)) > (3 if len(names) > 3 else 12)

    def heading(name: str, turned: bool = False) -> Markup:
        shown = tag("span", shortened(name, 24), class_="upright" if turned else None)
        return tag("th", shown, title=name)

    def cell(row: int, column: int) -> Markup:
        if not counts[row, column]:
            return tag("td")
        red, green, blue = _RIGHT if row == column else _WRONG
        colour = f"background:rgba({red},{green},{blue},{0.75 * intensity[row, column]:.2f})"
        return tag("td", f"{counts[row, column]:,}", style=colour)

    def recall(row: int) -> Markup:
        return tag("th", f"{counts[row, row] / total:.1%}" if (total := counts[row].sum()) else "")

    top = tag("tr", tag("th"), [heading(name, upright) for name in names], tag("th", "recall"))
    body = [
        tag("tr", heading(name), [cell(row, column) for column in range(len(names))], recall(row))
        for row, name in enumerate(names)
    ]
    return scrolling(tag("table", tag("thead", top), tag("tbody", body), class_="confusion"))


def _as_heatmap(counts: np.ndarray) -> Markup:
    colours = np.where(np.eye(len(counts), dtype=bool)[..., None], _RIGHT, _WRONG)
    opacity = np.where(counts > 0, 70 + 185 * _intensity(counts), 0)
    image = Image.fromarray(np.dstack([colours, opacity]).astype(np.uint8))
    return png_tag(image, "the confusion matrix", "map pixels")


def _commonest_confusions(
    actual: np.ndarray, predicted: np.ndarray, names: Sequence[str]
) -> Markup | None:
    """A table of the pairs of true and predicted class that are confused most often."""
    if not (wrong := actual != predicted).any():
        return None
    pairs, counts = np.unique(actual[wrong] * len(names) + predicted[wrong], return_counts=True)
    totals, rows = np.bincount(actual), []
    for place in np.argsort(-counts, kind="stable")[:_MAX_CONFUSIONS]:
        true, taken = divmod(int(pairs[place]), len(names))
        share = f"{counts[place]:,} of {totals[true]:,}"
        rows.append([shortened(names[true], 32), shortened(names[taken], 32), share])
    return table(["true class", "taken for", "times"], rows, [2])


def label_scores(actual: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> Content:
    """A table of each label's errors, precision, recall and F1, from booleans ``[rows, labels]``."""
    hits, extra, missed = (
        each.sum(0) for each in (actual & predicted, predicted & ~actual, actual & ~predicted)
    )
    shown = np.sort(np.argsort(-(extra + missed), kind="stable")[:_MAX_LABELS])
    rows = [
        [shortened(names[index], 32), *_label_cells(hits[index], extra[index], missed[index])]
        for index in shown
    ]
    headings = ["label", "true", "false positives", "false negatives", "precision", "recall", "F1"]
    remark = f"These are the {len(shown)} of {len(names):,} labels with the most errors."
    return [
        note(remark) if len(shown) < len(names) else None,
        scrolling(table(headings, rows, range(1, len(headings)))),
    ]


def _label_cells(hits: int, extra: int, missed: int) -> list[str]:
    wholes = hits + extra, hits + missed, hits + (extra + missed) / 2
    shares = [f"{hits / whole:.1%}" if whole else "" for whole in wholes]
    return [f"{hits + missed:,}", f"{extra:,}", f"{missed:,}", *shares]

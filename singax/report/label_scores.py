"""A multi-label classifier's results for each label, as HTML."""

from collections.abc import Sequence

import numpy as np

from singax.report.markup import Content, note, scrolling, shortened, table

_MAX_LABELS = 50


def label_scores(actual: np.ndarray, predicted: np.ndarray, names: Sequence[str]) -> Content:
    """A table of each label's errors, precision, recall and F1, from booleans ``[rows, labels]``."""
    hits, extra, missed = (
        each.sum(0) for each in (actual & predicted, predicted & ~actual, actual & ~predicted)
    )
    shown = np.sort(np.argsort(-(extra + missed), kind="stable")[:_MAX_LABELS])
    rows = [
        [shortened(names[index], 32), *_cells(hits[index], extra[index], missed[index])]
        for index in shown
    ]
    headings = ["label", "true", "false positives", "false negatives", "precision", "recall", "F1"]
    remark = f"These are the {len(shown)} of {len(names):,} labels with the most errors."
    return [
        note(remark) if len(shown) < len(names) else None,
        scrolling(table(headings, rows, range(1, len(headings)))),
    ]


def _cells(hits: int, extra: int, missed: int) -> list[str]:
    wholes = hits + extra, hits + missed, hits + (extra + missed) / 2
    shares = [f"{hits / whole:.1%}" if whole else "" for whole in wholes]
    return [f"{hits + missed:,}", f"{extra:,}", f"{missed:,}", *shares]

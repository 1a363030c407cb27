"""Task metrics as tables of text, for the terminal and the report."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

MAX_LISTED = 30

_TITLES = {
    "auc": "AUC",
    "f1": "F1",
    "iou": "IoU",
    "dice": "Dice",
    "rmse": "RMSE",
    "mae": "MAE",
    "r2": "R2",
}
_WORST_BY = ("f1", "iou", "r2")


class TextTable(NamedTuple):
    """Rows of cells under headings. The first column holds names, and the others numbers."""

    headings: list[str]
    rows: list[list[str]]


def metric_tables(name: str, found: Mapping[str, Any]) -> list[TextTable]:
    """The overall results of the data set ``name`` beside the baseline's, then those of each class."""
    overall = {key: value for key, value in found.items() if isinstance(value, float)}
    columns = {"model": overall} | ({"baseline": found["baseline"]} if "baseline" in found else {})
    rows = [
        [_title(key, found["task"]), *(_number(column[key]) for column in columns.values())]
        for key in overall
    ]
    count = f"{found['rows']:,} {'row' if found['rows'] == 1 else 'rows'}"
    tables = [TextTable([f"{name}, {count}", *columns], rows)]
    for kind in ("class", "label"):
        if each := found.get(f"per_{kind}"):
            keys = list(next(iter(each.values())))
            rows = [[n, *(_number(each[n][key]) for key in keys)] for n in _listed(each)]
            tables.append(TextTable([kind, *map(_title, keys)], rows))
    return tables


def metric_notes(found: Mapping[str, Any]) -> list[str]:
    """Sentences on what the tables' numbers are about, and on what they leave out."""
    task, each = found["task"], found.get("per_class") or found.get("per_label") or {}
    kinds, notes = "classes" if "per_class" in found else "labels", []
    if "positive" in found:
        notes.append(f'The positive class is "{found["positive"]}".')
    elif task == "multiclass":
        notes.append("AUC, average precision, precision, recall and F1 are means over the classes.")
    elif each:
        subject = "overall results but accuracy" if "accuracy" in found else "overall results"
        notes.append(f"The {subject} are means over the {kinds}.")
    if found.get("transformed"):
        notes.append("The errors are in the units that the job's transforms give the label.")
    elif task == "regression":
        notes.append("RMSE and MAE are in the label's own units.")
    if absent := [name for name, results in each.items() if results.get("support") == 0]:
        notes.append(
            f'These rows lack {len(absent):,} of the {len(each):,} {kinds}, such as "{absent[0]}".'
        )
    if len(each) > MAX_LISTED:
        notes.append(
            f"The worst {MAX_LISTED} of {len(each):,} {kinds} are listed; `eval --json` has all."
        )
    if "ranked_rows" in found:
        notes.append(f"AUC and average precision are of {found['ranked_rows']:,} random rows.")
    return notes


def _listed(each: Mapping[str, Mapping[str, float]]) -> list[str]:
    """All names in their order, or of too many, those that occur and have the worst results."""
    if len(each) <= MAX_LISTED:
        return list(each)
    key = next(key for key in _WORST_BY if key in next(iter(each.values())))
    return sorted(each, key=lambda n: (each[n].get("support") == 0, each[n][key]))[:MAX_LISTED]


def _title(key: str, task: str = "") -> str:
    if key == "accuracy" and task in ("multilabel", "segmentation"):
        return "subset accuracy" if task == "multilabel" else "pixel accuracy"
    return _TITLES.get(key, key.replace("_", " "))


def _number(value: float) -> str:
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:,.0f}"
    if math.isnan(value):
        return "-"
    return f"{value:.4f}" if 0.001 <= abs(value) < 10 or not value else f"{value:.4g}"

"""Reading ``metrics.jsonl`` back as curves, also while a run is writing it."""

import json
import math
from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from singax.base.files import reading

DETAILS = ("lr", "samples_per_second")


@dataclass(frozen=True)
class Curve:
    """A value that was not finite is NaN."""

    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class History:
    """A run's log.

    Attributes:
        metrics: By the metric's name, and then by the name of the data set.
        details: Those of `DETAILS` that training has logged.
        damaged_lines: How many whole lines are damaged.
    """

    metrics: dict[str, dict[str, Curve]]
    details: dict[str, Curve]
    damaged_lines: int


def read_history(folder: Path) -> History:
    points: dict[tuple[str, str | None], array[float]] = defaultdict(lambda: array("d"))
    path, damaged_lines = folder / "metrics.jsonl", 0
    if path.exists():
        with reading(path), path.open("rb") as file:
            for line in file:
                try:
                    for key, point in _points(json.loads(line)):
                        points[key].extend(point)
                except (
                    ValueError,
                    LookupError,
                    TypeError,
                    AttributeError,
                    ArithmeticError,
                    RecursionError,
                ):
                    damaged_lines += line.endswith(b"\n") and not line.isspace()
    metrics, details = dict[str, dict[str, Curve]](), dict[str, Curve]()
    for (name, data_set), flat in points.items():
        steps, values = np.frombuffer(flat).reshape(-1, 2).T
        order = np.argsort(steps, kind="stable")
        curve = Curve(steps[order], np.where(np.abs(values) < 1e300, values, np.nan)[order])
        if data_set is None:
            details[name] = curve
        else:
            metrics.setdefault(name, {})[data_set] = curve
    return History(metrics, details, damaged_lines)


def _points(record: Any) -> list[tuple[tuple[str, str | None], tuple[float, float]]]:
    if record["phase"] not in ("train", "validation", "test"):
        return []
    step, data_set = float(int(record["step"])), str(record.get("set", record["phase"]))
    values: dict[tuple[str, str | None], Any] = {
        (k, None): record[k] for k in DETAILS if k in record
    }
    values |= {(name, data_set): value for name, value in record["metrics"].items()}
    return [(key, (step, math.nan if v is None else float(v))) for key, v in values.items()]

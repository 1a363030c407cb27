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
"""The logged values that are drawn as curves although they are not metrics."""

_BAD_LINE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


@dataclass(frozen=True)
class Curve:
    """One logged value against the training step, sorted by step. Non-finite values are NaN."""

    steps: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class History:
    """The curves in a run's ``metrics.jsonl``.

    Attributes:
        metrics: Curves by the metric's name, and then by the data set's.
        details: The curves of the learning rate and the throughput, by their keys in `DETAILS`.
        damaged_lines: How many complete lines could not be read.
    """

    metrics: dict[str, dict[str, Curve]]
    details: dict[str, Curve]
    damaged_lines: int


def read_history(folder: Path) -> History:
    """Read the ``metrics.jsonl`` of a run folder, skipping damaged lines. It may be absent."""
    points: dict[tuple[str, str | None], array[float]] = defaultdict(lambda: array("d"))
    path, damaged_lines = folder / "metrics.jsonl", 0
    if path.exists():
        with reading(path), path.open("rb") as file:
            for line in file:
                try:
                    for key, point in _points(json.loads(line)):
                        points[key].extend(point)
                except _BAD_LINE:
                    # A last line without its newline may still be being written.
                    if line.endswith(b"\n") and not line.isspace():
                        damaged_lines += 1
    metrics: dict[str, dict[str, Curve]] = {}
    details: dict[str, Curve] = {}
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
    """The ``((name, data set), (step, value))`` pairs in one log line. A detail has no data set."""
    if record["phase"] not in ("train", "validation", "test"):
        return []
    step, data_set = float(int(record["step"])), str(record.get("set", record["phase"]))
    values: dict[tuple[str, str | None], Any] = {
        (k, None): record[k] for k in DETAILS if k in record
    }
    values |= {(name, data_set): value for name, value in record["metrics"].items()}
    return [(key, (step, math.nan if v is None else float(v))) for key, v in values.items()]

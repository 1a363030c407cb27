"""Reading ``metrics.jsonl`` back as curves, also while a run is writing it."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from singax.base.files import reading

Value = TypeVar("Value")

DETAILS = ("lr", "grad_norm", "samples_per_second")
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


def distinct_results(results: Mapping[str, Value], losses: Sequence[str]) -> dict[str, Value]:
    """Results to show, without that of a net's only loss layer if it repeats ``loss``.

    Args:
        losses: The names of the loss layers. A stored run may lack them, and then the results that
            end in ``_loss`` stand in.
    """
    known = losses or [name for name in results if name.endswith("_loss")]
    found = [name for name in known if name in results and name != "loss"]
    sole = len(found) == 1 and "total_loss" not in results
    # Compared as text, so that NaN equals NaN.
    repeats = sole and str(results[found[0]]) == str(results.get("loss", ""))
    return {name: value for name, value in results.items() if not (repeats and name in found)}


def read_history(folder: Path, losses: Sequence[str] = ()) -> History:
    """Read the ``metrics.jsonl`` of a run folder, skipping damaged lines. It may be absent.

    Args:
        losses: As for `distinct_results`.
    """
    points: dict[tuple[str, str | None], array[float]] = defaultdict(lambda: array("d"))
    path, damaged_lines = folder / "metrics.jsonl", 0
    if path.exists():
        with reading(path), path.open("rb") as file:
            for line in file:
                try:
                    for key, point in _points(json.loads(line), losses):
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


def _points(
    record: Any, losses: Sequence[str]
) -> list[tuple[tuple[str, str | None], tuple[float, float]]]:
    """The ``((name, data set), (step, value))`` pairs in one log line. A detail has no data set."""
    if record["phase"] not in ("train", "validation", "test"):
        return []
    step, data_set = float(int(record["step"])), str(record.get("set", record["phase"]))
    values: dict[tuple[str, str | None], Any] = {
        (k, None): record[k] for k in DETAILS if k in record
    }
    metrics = distinct_results(record["metrics"], losses)
    values |= {(name, data_set): value for name, value in metrics.items()}
    return [(key, (step, math.nan if v is None else float(v))) for key, v in values.items()]

"""Ranking a sweep's trials by their validation results. Test results are never read."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from singax.base.files import display_path, writing
from singax.data import write_csv
from singax.sweep.folder import Sweep
from singax.sweep.space import Values


@dataclass(frozen=True)
class TrialResult:
    """One trial's row in the ranking of a sweep.

    Attributes:
        rank: Its place among the finished trials, from 1; None if it has not finished.
        run: The path of its run folder.
        state: The state of its run, or ``waiting`` if it has not begun.
        validation: The validation metrics at ``best_step``.
    """

    rank: int | None
    run: str
    state: str
    values: Values
    best_step: int | None
    validation: dict[str, float | None]
    error: str | None


@dataclass(frozen=True)
class Ranking:
    """A sweep's trials ordered by the validation ``metric``, best first and unfinished ones last."""

    metric: str
    higher_is_better: bool
    trials: list[TrialResult]

    @property
    def best(self) -> TrialResult | None:
        return self.trials[0] if self.trials[0].rank else None

    def table(self, digits: int) -> tuple[list[str], list[list[str]]]:
        """The ranking as column headings and rows of text, with that many significant ``digits``."""
        metrics = dict.fromkeys([self.metric, *(k for t in self.trials for k in t.validation)])
        headings = ["rank", "run", "state", *self.trials[0].values, "best step"]
        cell = functools.partial(_cell, digits=digits)
        rows = [
            [cell(t.rank), t.run, t.state, *t.values.values(), cell(t.best_step)]
            + [cell(t.validation.get(name)) for name in metrics]
            for t in self.trials
        ]
        return headings + [f"validation {name}" for name in metrics], rows

    def write_csv(self, path: Path) -> None:
        headings, rows = self.table(digits=9)
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
        write_csv(path, dict(zip(headings, np.array(rows, object).T, strict=True)))


def rank_trials(sweep: Sweep, failures: Mapping[str, str]) -> Ranking:
    """Rank a sweep's trials by the best validation result in each run folder.

    Args:
        failures: Errors by trial name that the folders cannot show, as when a process was killed.
    """
    metric, higher = sweep.trials[0].monitor
    statuses, results = sweep.statuses(), []
    for trial in sweep.trials:
        status, failure = statuses[trial.name], failures.get(trial.name)
        result = status.result if status else None
        state = status.state if status else "waiting"
        results.append(
            TrialResult(
                rank=None,
                run=display_path(sweep.run_folder(trial)),
                state="failed" if failure else state,
                values=trial.values,
                best_step=result.step if result else None,
                validation=result.metrics if result else {},
                error=failure or (status.error if status else None),
            )
        )

    def sort_key(row: TrialResult) -> float:
        value = row.validation.get(metric) if row.state == "finished" else None
        if value is None:
            return math.inf
        return -value if higher else value

    ranked = [
        replace(row, rank=rank) if sort_key(row) < math.inf else row
        for rank, row in enumerate(sorted(results, key=sort_key), 1)
    ]
    return Ranking(metric, higher, ranked)


def _cell(value: float | None, digits: int) -> str:
    if value is None:
        return ""
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)

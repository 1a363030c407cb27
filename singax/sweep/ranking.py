"""Ranking a sweep's trials by their validation results. Test results never decide a rank."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from singax.base.files import create_parent, display_path
from singax.data import write_csv
from singax.job.job import loss_names
from singax.runs.history import distinct_results, read_history
from singax.runs.status import Result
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
        tests: Each test set's metrics there. A search leaves them out, lest they choose its winner.
        fold: The fold that it validates on, under ``--folds``.
        seed: Its ``train.seed``.
    """

    rank: int | None
    run: str
    state: str
    values: Values
    best_step: int | None
    validation: dict[str, float | None]
    tests: dict[str, dict[str, float | None]]
    error: str | None
    fold: int | None
    seed: int


@dataclass(frozen=True)
class Ranking:
    """A sweep's trials ordered by the validation ``metric``, best first and unfinished ones last.

    Attributes:
        losses: The names of the trials' loss layers.
    """

    metric: str
    higher_is_better: bool
    trials: list[TrialResult]
    losses: list[str]

    @property
    def best(self) -> TrialResult | None:
        return self.trials[0] if self.trials[0].rank else None

    def table(self, digits: int, *, distinct: bool = True) -> tuple[list[str], list[list[str]]]:
        """The ranking as column headings and rows of text, with that many significant ``digits``.

        Args:
            distinct: Whether to leave out a sole loss that repeats ``loss``.
        """
        results = [
            distinct_results(t.validation, self.losses) if distinct else t.validation
            for t in self.trials
        ]
        metrics = dict.fromkeys([self.metric, *(name for found in results for name in found)])
        headings = ["rank", "run", "state", *self.trials[0].values, "best step"]
        cell = functools.partial(_cell, digits=digits)
        rows = [
            [cell(t.rank), t.run, t.state, *t.values.values(), cell(t.best_step)]
            + [cell(t.validation.get(name)) for name in metrics]
            for t in self.trials
        ]
        return headings + [f"validation {name}" for name in metrics], rows

    def write_csv(self, path: Path) -> None:
        write_table(path, *self.table(digits=9, distinct=False))


def write_table(path: Path, headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    create_parent(path)
    write_csv(path, dict(zip(headings, np.array(rows, object).T, strict=True)))


def rank_trials(sweep: Sweep, failures: Mapping[str, str]) -> Ranking:
    """Rank a sweep's trials by the best validation result in each run folder.

    Args:
        failures: Errors by trial name that the folders cannot show, as when a process was killed.
    """
    metric, higher = sweep.trials[0].monitor

    def sort_key(row: TrialResult) -> float:
        value = row.validation.get(metric) if row.state == "finished" else None
        if value is None:
            return math.inf
        return -value if higher else value

    ranked = [
        replace(row, rank=rank) if sort_key(row) < math.inf else row
        for rank, row in enumerate(sorted(trial_results(sweep, failures), key=sort_key), 1)
    ]
    return Ranking(metric, higher, ranked, losses_of(sweep))


def losses_of(sweep: Sweep) -> list[str]:
    """The names of the loss layers of a sweep's trials."""
    return sorted({name for trial in sweep.trials for name in loss_names(trial.job)})


def trial_results(sweep: Sweep, failures: Mapping[str, str]) -> list[TrialResult]:
    """Each trial's results at its best checkpoint, in the trials' order and without a rank."""
    statuses, results = sweep.statuses(), []
    for trial in sweep.trials:
        status, failure = statuses[trial.name], failures.get(trial.name)
        result = status.result if status and trial.job.data.validation else None
        state = status.state if status else "waiting"
        results.append(
            TrialResult(
                rank=None,
                run=display_path(sweep.run_folder(trial)),
                state="failed" if failure else state,
                values=trial.values,
                best_step=result.step if result else None,
                validation=_metrics(sweep.run_folder(trial), result) if result else {},
                tests=status.tests if status and not trial.values else {},
                error=failure or (status.error if status else None),
                fold=trial.repeat.fold,
                seed=trial.job.train.seed,
            )
        )
    return results


def _metrics(folder: Path, result: Result) -> dict[str, float | None]:
    """A result's metrics. The status of a run that was killed may have only the monitored one."""
    if len(result.metrics) > 1:
        return result.metrics
    logged = {
        name: float(value) if np.isfinite(value) else None
        for name, curves in read_history(folder).metrics.items()
        if (curve := curves.get("validation"))
        for value in curve.values[curve.steps == result.step]
    }
    return logged | result.metrics


def _cell(value: float | None, digits: int) -> str:
    if value is None:
        return ""
    return f"{value:.{digits}g}" if isinstance(value, float) else str(value)

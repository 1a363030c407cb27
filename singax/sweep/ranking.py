"""A sweep's trials in the order of their validation results. No test result is read."""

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
class Standing:
    """One trial.

    Attributes:
        rank: From 1, among the finished trials. An unfinished one has none.
        state: As of any run, or ``waiting`` if it has not begun.
        validation: The results at ``best_step``.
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
    metric: str
    higher_is_better: bool
    trials: list[Standing]

    @property
    def best(self) -> Standing | None:
        return self.trials[0] if self.trials[0].rank else None

    def table(self, digits: int) -> tuple[list[str], list[list[str]]]:
        """Headings and rows of text."""
        metrics = dict.fromkeys([self.metric, *(k for t in self.trials for k in t.validation)])
        headings = ["rank", "run", "state", *self.trials[0].values, "best step"]

        def cell(value: float | None) -> str:
            return (
                ""
                if value is None
                else f"{value:.{digits}g}"
                if isinstance(value, float)
                else str(value)
            )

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


def ranking(sweep: Sweep, failures: Mapping[str, str]) -> Ranking:
    """``failures`` has what a trial's own folder cannot tell, as when its process was killed."""
    metric, higher = sweep.trials[0].monitor
    statuses, standings = sweep.statuses(), []
    for trial in sweep.trials:
        status, failure = statuses[trial.name], failures.get(trial.name)
        result = status.result if status else None
        standings.append(
            Standing(
                rank=None,
                run=display_path(sweep.run_folder(trial)),
                state="failed" if failure else status.state if status else "waiting",
                values=trial.values,
                best_step=result.step if result else None,
                validation=result.metrics if result else {},
                error=failure or (status.error if status else None),
            )
        )

    def badness(standing: Standing) -> float:
        value = standing.validation.get(metric) if standing.state == "finished" else None
        return math.inf if value is None else -value if higher else value

    ranked = [
        replace(standing, rank=rank) if badness(standing) < math.inf else standing
        for rank, standing in enumerate(sorted(standings, key=badness), 1)
    ]
    return Ranking(metric, higher, ranked)

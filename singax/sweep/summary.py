"""The mean and spread of each setting's repeats, and the ranking of the settings by that mean."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from singax.base.files import writing
from singax.base.stored import write_stored
from singax.data import Holdout
from singax.layers.label_units import units_note
from singax.runs.history import distinct_results
from singax.sweep.folder import Sweep
from singax.sweep.ranking import TrialResult, losses_of, trial_results, write_table
from singax.sweep.space import Values
from singax.sweep.trials import Trial

FILE = "results.json"
FORMAT = 1


@dataclass(frozen=True)
class Spread:
    """The mean and the sample standard deviation of ``n`` results. One result has no deviation."""

    mean: float
    std: float | None
    n: int

    @classmethod
    def of(cls, values: Sequence[float]) -> "Spread":
        std = statistics.stdev(values) if len(values) > 1 else None
        return cls(statistics.fmean(values), std, len(values))

    def __str__(self) -> str:
        mean = f"{self.mean:,.0f}" if 1e4 <= abs(self.mean) < 1e12 else f"{self.mean:.4g}"
        if self.std is None:
            return mean
        return f"{mean} ± {self.std:,.0f}" if 100 <= self.std < 1e12 else f"{mean} ± {self.std:.2g}"


@dataclass(frozen=True)
class SettingResult:
    """One combination of the varied keys, with its validation results over its finished repeats.

    Attributes:
        rank: Its place from 1, or None while a repeat has no result: the mean of the others is
            over other folds or seeds, and hides a failure.
        runs: The run folders of all its repeats.
        n: How many of those have a result.
    """

    rank: int | None
    values: Values
    runs: list[str]
    n: int
    validation: dict[str, Spread]


@dataclass(frozen=True)
class Summary:
    """A sweep's settings ordered by their mean validation ``metric``, best first.

    Attributes:
        trials: In the order of their settings, each with its setting's rank.
        losses: The names of the trials' loss layers.
        optimistic: Whether the rows that give the results also chose the checkpoints.
        notes: Sentences on what the figures are, and what they are not.
    """

    metric: str
    higher_is_better: bool
    settings: list[SettingResult]
    trials: list[TrialResult]
    losses: list[str]
    optimistic: bool
    notes: list[str]

    @property
    def best(self) -> SettingResult | None:
        return self.settings[0] if self.settings[0].rank else None

    def to_dict(self) -> dict[str, Any]:
        """Plain data, in which ``best`` is the first run of the best setting."""
        return asdict(self) | {"best": self.best and self.best.runs[0]}

    def table(self) -> tuple[list[str], list[list[str]]]:
        """Headings and rows to print, without repeated losses or errors that are also in units."""
        results = [distinct_results(s.validation, self.losses) for s in self.settings]
        names = dict.fromkeys([self.metric, *(name for found in results for name in found)])
        metrics = [name for name in names if f"{name}_in_units" not in names]
        rows = [
            [
                *(str(s.rank or ""), s.runs[0], *s.values.values()),
                str(s.n) if s.n == len(s.runs) else f"{s.n} of {len(s.runs)}",
                *(str(s.validation.get(name, "")) for name in metrics),
            ]
            for s in self.settings
        ]
        headings = ["rank", "first run", *self.settings[0].values, "n"]
        return headings + [f"validation {name}" for name in metrics], rows

    def write_csv(self, path: Path) -> None:
        """Write a row for each setting, with a mean and a standard deviation of every result."""
        metrics = dict.fromkeys([self.metric, *(k for s in self.settings for k in s.validation)])
        columns = [(name, part) for name in metrics for part in ("mean", "std")]
        rows = [
            [str(s.rank or ""), s.runs[0], *s.values.values(), str(s.n)]
            + [_cell(getattr(s.validation.get(name), part, None)) for name, part in columns]
            for s in self.settings
        ]
        headings = ["rank", "first run", *self.settings[0].values, "n"]
        write_table(path, headings + [f"validation {name} {part}" for name, part in columns], rows)

    def save(self, sweep: Sweep) -> None:
        """Write ``results.json`` into the sweep's folder."""
        with writing(sweep.path / FILE):
            write_stored(sweep.path / FILE, self.to_dict(), FORMAT)


def _cell(value: float | None) -> str:
    return "" if value is None else f"{value:.9g}"


def summarise(sweep: Sweep, failures: Mapping[str, str]) -> Summary:
    """Average the validation results of each setting's trials. Test results are never read.

    Args:
        failures: As for `rank_trials`.
    """
    metric, higher = sweep.trials[0].monitor
    results, losses = trial_results(sweep, failures), losses_of(sweep)
    names = list(dict.fromkeys(name for row in results for name in row.validation))
    metric = _in_units(metric, names, losses)
    repeats: dict[tuple[str, ...], list[TrialResult]] = {}
    for row in results:
        repeats.setdefault(tuple(row.values.values()), []).append(row)

    def sort_key(setting: SettingResult) -> tuple[bool, float]:
        found = setting.validation.get(metric)
        score = (-found.mean if higher else found.mean) if found else math.inf
        return setting.n < len(setting.runs), score

    ordered = sorted((_setting(rows, metric) for rows in repeats.values()), key=sort_key)
    settings = [
        replace(s, rank=rank) if s.n == len(s.runs) else s for rank, s in enumerate(ordered, 1)
    ]
    trials = [replace(t, rank=s.rank) for s in settings for t in repeats[tuple(s.values.values())]]
    optimistic = any(trial.chooses_checkpoint for trial in sweep.trials)
    notes = list(_notes(sweep.trials, metric, names, optimistic))
    return Summary(metric, higher, settings, trials, losses, optimistic, notes)


def _in_units(metric: str, names: Sequence[str], losses: Sequence[str]) -> str:
    """The same error in the label's units if there is one, since each fold has its own scale."""
    own = losses[0] if metric == "loss" and len(losses) == 1 else metric
    return f"{own}_in_units" if f"{own}_in_units" in names else metric


def _setting(repeats: Sequence[TrialResult], metric: str) -> SettingResult:
    scored = [r for r in repeats if r.state == "finished" and r.validation.get(metric) is not None]
    values: dict[str, list[float]] = {}
    for row in scored:
        for name, value in row.validation.items():
            if value is not None:
                values.setdefault(name, []).append(value)
    spreads = {name: Spread.of(found) for name, found in values.items()}
    return SettingResult(None, repeats[0].values, [r.run for r in repeats], len(scored), spreads)


def _notes(
    trials: Sequence[Trial], metric: str, names: Sequence[str], optimistic: bool
) -> Iterator[str]:
    first = trials[0]
    yield f"Mean ± standard deviation over {_repeated_over(trials)}."
    if optimistic:
        yield (
            "These figures are optimistic: each trial is scored at the checkpoint that was best on "
            "the same rows."
        )
    if len({tuple(trial.values.values()) for trial in trials}) > 1:
        yield "The best setting's figures are optimistic, since they chose it."
    if units_note(names):
        yield "*_in_units is in the label's own units (squared, for a squared error)."
    elif first.standardises_label:
        yield "The errors are of the standardised label; add an rmse or mae layer for its own units."
    if first.standardises_label and first.repeat.fold and "_in_units" not in metric:
        yield "Each fold standardises the label differently, which shifts any error not in units."


def _repeated_over(trials: Sequence[Trial]) -> str:
    split, parts = trials[0].job.data.validation, []
    if trials[0].repeat.fold and isinstance(split, Holdout):
        folds = f"{split.folds} folds"
        if split.time:
            folds += f' in the order of "{split.time}", each trained only on earlier rows'
        elif split.group:
            folds += f' that keep each "{split.group}" together'
        parts.append(folds)
    if seeds := len({trial.repeat.seed for trial in trials} - {None}):
        parts.append(f"{seeds} seed(s) on the same rows")
    return ", and ".join(parts)

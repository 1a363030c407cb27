"""The mean and spread of each setting's repeats, and the ranking of the settings by that mean."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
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
    """One combination of the varied keys, with its results over its finished repeats.

    Attributes:
        rank: Its place from 1, or None while a repeat has no result: the mean of the others is
            over other folds or seeds, and hides a failure.
        runs: The run folders of all its repeats.
        n: How many of those have a result.
        tests: The results on each test set, unless the sweep is a search.
    """

    rank: int | None
    values: Values
    runs: list[str]
    n: int
    validation: dict[str, Spread]
    tests: dict[str, dict[str, Spread]]

    @property
    def results(self) -> dict[str, dict[str, Spread]]:
        """The results by data set."""
        return ({"validation": self.validation} if self.validation else {}) | self.tests

    @property
    def count(self) -> str:
        return str(self.n) if self.n == len(self.runs) else f"{self.n} of {len(self.runs)}"


@dataclass(frozen=True)
class Summary:
    """A sweep's settings ordered by their mean validation ``metric``, best first.

    Attributes:
        trials: In the order of their settings, each with its setting's rank.
        losses: The names of the trials' loss layers.
        optimistic: Whether the validation rows also chose the checkpoints.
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
        """Headings and rows to print: a row for each setting of a search, or else each data set."""
        if not (first := self.settings[0]).values:
            metrics = self._shown(first.results.values())
            rows = [
                [name, first.count, *(str(spreads.get(metric, "")) for metric in metrics)]
                for name, spreads in first.results.items()
            ]
            return ["set", "n", *metrics], rows
        metrics = self._shown(s.validation for s in self.settings)
        rows = [
            [*_opening(s), s.count, *(str(s.validation.get(name, "")) for name in metrics)]
            for s in self.settings
        ]
        return [
            "rank",
            "first run",
            *first.values,
            "n",
            *(f"validation {m}" for m in metrics),
        ], rows

    def _shown(self, results: Iterable[Mapping[str, Spread]]) -> list[str]:
        """The metrics' names, without a repeated loss or errors that are also in units."""
        names = [name for found in results for name in distinct_results(found, self.losses)]
        shown = dict.fromkeys(sorted(names, key=lambda name: name != self.metric))
        return [name for name in shown if f"{name}_in_units" not in shown]

    def write_csv(self, path: Path) -> None:
        """Write a row for each setting, with a mean and a standard deviation of every result."""
        cells = [
            {
                f"{name} {metric} {part}": "" if value is None else f"{value:.9g}"
                for name, spreads in s.results.items()
                for metric, spread in spreads.items()
                for part, value in (("mean", spread.mean), ("std", spread.std))
            }
            for s in self.settings
        ]
        columns = dict.fromkeys(heading for row in cells for heading in row)
        rows = [
            [*_opening(s), str(s.n), *(row.get(heading, "") for heading in columns)]
            for s, row in zip(self.settings, cells, strict=True)
        ]
        write_table(path, ["rank", "first run", *self.settings[0].values, "n", *columns], rows)

    def save(self, sweep: Sweep) -> None:
        """Write ``results.json`` into the sweep's folder."""
        with writing(sweep.path / FILE):
            write_stored(sweep.path / FILE, self.to_dict(), FORMAT)


def _opening(setting: SettingResult) -> list[str]:
    """The cells that say which setting a row is of."""
    return [str(setting.rank or ""), setting.runs[0], *setting.values.values()]


def summarise(sweep: Sweep, failures: Mapping[str, str]) -> Summary:
    """Average the results of each setting's trials. Test results never decide a rank.

    Args:
        failures: As for `rank_trials`.
    """
    metric, higher = sweep.trials[0].monitor
    results, losses = trial_results(sweep, failures), losses_of(sweep)
    names = [name for row in results for of in (row.validation, *row.tests.values()) for name in of]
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
    finished = (row for row in repeats if row.state == "finished")
    scored = [row for row in finished if row.tests or row.validation.get(metric) is not None]
    sets = dict.fromkeys(name for row in scored for name in row.tests)
    return SettingResult(
        rank=None,
        values=repeats[0].values,
        runs=[row.run for row in repeats],
        n=len(scored),
        validation=_spreads(row.validation for row in scored),
        tests={name: _spreads(row.tests.get(name, {}) for row in scored) for name in sets},
    )


def _spreads(results: Iterable[Mapping[str, float | None]]) -> dict[str, Spread]:
    values: dict[str, list[float]] = {}
    for metrics in results:
        for name, value in metrics.items():
            if value is not None:
                values.setdefault(name, []).append(value)
    return {name: Spread.of(found) for name, found in values.items()}


def _notes(
    trials: Sequence[Trial], metric: str, names: Sequence[str], optimistic: bool
) -> Iterator[str]:
    first = trials[0]
    yield f"Mean ± standard deviation over {_repeated_over(trials)}."
    if optimistic:
        yield (
            "The validation figures are optimistic: each trial is scored at the checkpoint that was "
            "best on those rows."
        )
    if len({tuple(trial.values.values()) for trial in trials}) > 1:
        yield "The best setting's figures are optimistic, since they chose it."
    if first.job.predict.fitted_keys or first.job.predict.threshold:
        yield "These are the net's own results, with neither calibration nor a threshold."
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

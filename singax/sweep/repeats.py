"""``--seeds`` and ``--folds``: the trials that repeat each setting, and how their jobs differ."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace

from singax.base.errors import InputError, Problem
from singax.base.position import Position
from singax.data import Holdout
from singax.job import Job
from singax.sweep.space import MAX_TRIALS, Values

_FOLD_KEYS = {"data.validation", *(f"data.validation.{k}" for k in ("fraction", "folds", "fold"))}


@dataclass(frozen=True)
class Repeat:
    """Which of a setting's repeats a trial is. The default is a setting's only trial.

    Attributes:
        fold: The fold that it validates on, from 1.
        seed: What it adds to the job's ``train.seed``.
    """

    fold: int | None = None
    seed: int | None = None


@dataclass(frozen=True)
class Repeats:
    """The number of ``folds`` and of ``seeds`` that each setting of a sweep is trained with."""

    folds: int | None = None
    seeds: int | None = None

    def __bool__(self) -> bool:
        return bool(self.folds or self.seeds)

    def of(self, settings: Sequence[Values]) -> list[tuple[Values, Repeat]]:
        """Every repeat of every setting."""
        if self.seeds and "train.seed" in settings[0]:
            raise InputError("--seeds and --vary both set train.seed", hint="leave one of them out")
        if self.folds and (taken := sorted(_FOLD_KEYS & settings[0].keys())):
            raise InputError(
                f"--folds and --vary both set {taken[0]}", hint="leave one of them out"
            )
        if (count := len(settings) * (self.folds or 1) * (self.seeds or 1)) > MAX_TRIALS:
            message = f"the sweep has {count:,} trials, past the limit of {MAX_TRIALS:,}"
            raise InputError(message, hint="ask for fewer settings, seeds or folds")
        folds = range(1, self.folds + 1) if self.folds else [None]
        seeds = range(self.seeds) if self.seeds else [None]
        return [(one, Repeat(*at)) for one, *at in itertools.product(settings, folds, seeds)]

    def overrides(self, job: Job, repeat: Repeat) -> list[str]:
        """The ``KEY=VALUE`` overrides that turn a setting's job into that of one repeat."""
        overrides = []
        if repeat.seed is not None:
            seed = job.train.seed
            overrides += [f"data.seed={job.data.seed_or(seed)}", f"train.seed={seed + repeat.seed}"]
        if repeat.fold is not None:
            split = {"folds": self.folds, "fold": 1, **_split_rule(job)}
            # In two steps, so that a mistake which the folds share has one position.
            overrides.append(f"data.validation={json.dumps(split, ensure_ascii=False)}")
            overrides.append(f"data.validation.fold={repeat.fold}")
        return overrides

    def at_flag(self, problem: Problem) -> Problem:
        """Move a problem from the override that stands for ``--folds`` to that flag."""
        at = problem.position.file if problem.position else ""
        if self.folds and at.startswith('--set data.validation={"folds"'):
            return replace(problem, position=Position(f"--folds {self.folds}"))
        return problem


def _split_rule(job: Job) -> dict[str, str]:
    """The ``group`` or ``time`` that folds must respect: the validation set's, or else the test's."""
    if not isinstance(job.data.validation, Holdout | None):
        raise InputError(
            "--folds validates on parts of the training data, and the job has validation data of "
            "its own",
            job.at("data", "validation"),
            hint="use --seeds alone, or leave that data out with --set data.validation=null",
        )
    for split in (job.data.validation, job.data.test):
        if isinstance(split, Holdout) and (split.group or split.time):
            return split.model_dump(include={"group", "time"}, exclude_none=True)
    return {}

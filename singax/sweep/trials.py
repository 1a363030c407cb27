"""Every trial's job, checked against its data before any of them trains."""

import hashlib
import json
import logging
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import jax

from singax.base.errors import MAX_PROBLEMS_SHOWN, InputError, Problem
from singax.base.trust import is_trusted
from singax.job import Job
from singax.prepare import PreparedJob, prepare
from singax.prepare.warm_start import initial_weights
from singax.sharding.mesh import AXES
from singax.sweep.space import Values
from singax.training.early_stopping import monitored

log = logging.getLogger("singax")

Load = Callable[[Sequence[str]], Job]
"""The sweep's job, with these further overrides."""


@dataclass(frozen=True)
class Trial:
    """One point of the search.

    Attributes:
        name: Its number, from ``001``, which is also the name of its run folder.
        digest: A hash of its data and of the weights that it starts from.
        monitor: The validation result that ranks it, and whether higher is better.
    """

    name: str
    values: Values
    job: Job
    digest: str
    monitor: tuple[str, bool]

    def __str__(self) -> str:
        return _described(self.name, self.values)


def checked_trials(load: Load, values: Sequence[Values]) -> list[Trial]:
    """The trials, or an error with their distinct mistakes."""
    # The accelerators are the trials' to hold, and a login node has none.
    jax.config.update("jax_platforms", "cpu")
    named = {f"{number:03}": one for number, one in enumerate(values, 1)}
    mistakes, jobs = _Mistakes(named), dict[str, Job]()
    trials, judged_on = dict[str, Trial](), set[str]()
    prepared: PreparedJob | None = None
    with _each_notice_once():
        for name in named:
            with mistakes.of(name):
                jobs[name] = _sweepable(load(_overrides(named[name])))
        # The first mesh decides how many virtual devices there are.
        for name, job in sorted(jobs.items(), key=lambda item: -_devices(item[1])):
            with mistakes.of(name):
                anywhere = job.cluster.device in ("auto", "cpu")
                here = job if anywhere else load([*_overrides(named[name]), "cluster.device=cpu"])
                prepared = prepare(
                    here, data=prepared.data if prepared and _same_data(prepared, job) else None
                )
                trials[name] = _trial(name, named[name], job, prepared)
                judged_on.add(prepared.data.fingerprints["validation"])
    mistakes.check()
    _check_comparable(found := [trials[name] for name in named], len(judged_on))
    return found


def _overrides(values: Values) -> list[str]:
    return [f"{key}={text}" for key, text in values.items()]


def _described(name: str, values: Values) -> str:
    return f"trial {name} ({', '.join(_overrides(values))})"


def _sweepable(job: Job) -> Job:
    if job.data.validation is None:
        raise InputError(
            "a sweep ranks its trials on validation data, and the job has none",
            job.at("data"),
            detail="test data that has chosen a model can no longer say how good it is",
            hint="add --set data.validation=0.1 to hold out a tenth of the training rows",
        )
    # The trials read it from a file, however it came.
    if job.cluster.scheduler and not is_trusted():
        raise InputError(
            "cluster.scheduler runs the code that its cluster sends back",
            job.at("cluster", "scheduler"),
            hint="if the cluster is yours, put --trust before the command",
        )
    return job


def _devices(job: Job) -> int:
    return abs(math.prod(getattr(job.cluster.mesh, axis, 1) for axis in AXES))


def _same_data(prepared: PreparedJob, job: Job) -> bool:
    return (prepared.job.data, prepared.job.train.seed) == (job.data, job.train.seed)


def _trial(name: str, values: Values, job: Job, prepared: PreparedJob) -> Trial:
    weights = initial_weights(job, prepared.net, quiet=True)
    checksums = {key: zlib.crc32(array.tobytes()) for key, array in weights.items()}
    content = json.dumps([prepared.data.fingerprints, checksums], sort_keys=True)
    digest = hashlib.sha256(content.encode()).hexdigest()[:32]
    return Trial(name, values, job, digest, monitored(prepared))


def _check_comparable(trials: list[Trial], validation_sets: int) -> None:
    first = trials[0]
    if other := next((trial for trial in trials if trial.monitor != first.monitor), None):
        raise InputError(
            f'{first} is judged by "{first.monitor[0]}" and {other} by "{other.monitor[0]}", '
            "so they cannot be ranked",
            hint="give all the same train.monitor",
        )
    if validation_sets > 1:
        log.warning(
            "the trials are judged on different validation rows, so the ranking is partly luck; "
            "a fraction is drawn by train.seed, and a validation file would be the same for all"
        )


class _Mistakes:
    """Each distinct mistake once, with the first trial that has it unless all do."""

    def __init__(self, named: dict[str, Values]) -> None:
        self._named, self._found = named, dict[Problem, list[str]]()

    @contextmanager
    def of(self, name: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            for problem in error.problems:
                self._found.setdefault(problem, []).append(name)
            # A mistake that so many trials share is the job's, and the rest would only repeat it.
            if sum(map(len, self._found.values())) > MAX_PROBLEMS_SHOWN:
                self.check()

    def check(self) -> None:
        if self._found:
            raise InputError.of(self._placed(*pair) for pair in self._found.items()) from None

    def _placed(self, problem: Problem, names: list[str]) -> Problem:
        if len(names) >= min(len(self._named), MAX_PROBLEMS_SHOWN):
            return problem
        where = f"in {_described(names[0], self._named[names[0]])}"
        where += f" and {len(names) - 1} more" * (len(names) > 1)
        return replace(problem, detail="\n".join(filter(None, [problem.detail, where])))


@contextmanager
def _each_notice_once() -> Iterator[None]:
    seen = set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in seen
        seen.add(record.getMessage())
        return new

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)

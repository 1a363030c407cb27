"""A sweep's trials: loading each one's job, and checking all of them before any trains."""

import hashlib
import json
import logging
import math
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from singax.base.errors import MAX_PROBLEMS_SHOWN, InputError, Problem
from singax.base.trust import is_trusted
from singax.data import Schema
from singax.job import Job
from singax.job.opened_data import sharing_data
from singax.layers import Loss, Metric
from singax.prepare import PreparedJob, prepare
from singax.prepare.monitor import monitored
from singax.prepare.warm_start import initial_weights
from singax.runs.folder import RunFolder
from singax.sharding.mesh import AXES
from singax.sweep.space import Values

log = logging.getLogger("singax")

LoadJob = Callable[[Sequence[str]], Job]
"""A function that loads the sweep's job with a list of ``KEY=VALUE`` overrides."""


@dataclass(frozen=True)
class Trial:
    """One combination of a sweep's hyperparameters, and the job that trains it.

    Attributes:
        name: Its number, from ``001``, which is also the name of its run folder.
        digest: A hash of its data and of the weights that it starts from.
        monitor: The validation metric that ranks it, and whether higher is better.
        measure: The losses or the metric that give that result.
    """

    name: str
    values: Values
    job: Job
    digest: str
    monitor: tuple[str, bool]
    measure: tuple[Metric, ...]

    def __str__(self) -> str:
        return _describe(self.name, self.values)


def checked_trials(
    load: LoadJob, values: Sequence[Values], earlier: Path | None = None
) -> list[Trial]:
    """Load a job for each combination of ``values``, and check it against its data on the CPU.

    Args:
        earlier: The folder in which the trials may have run before.

    Raises:
        InputError: Some trials have mistakes, each of which is reported once.
    """
    # The trials need the accelerators' memory, and a login node has no accelerators.
    jax.config.update("jax_platforms", "cpu")
    named = {f"{number:03}": one for number, one in enumerate(values, 1)}
    errors, jobs = _TrialErrors(named), dict[str, Job]()
    trials, validation_sets = dict[str, Trial](), set[str]()
    prepared: PreparedJob | None = None
    schemas: dict[str, Schema | None] = {}
    with _without_repeated_logs(), sharing_data():
        for name in named:
            schemas[name] = _stored_schema(earlier / name) if earlier else None
            with errors.gather(name), _using(schemas[name]):
                jobs[name] = _checked_job(load(_overrides(named[name])))
        # The first mesh decides how many virtual devices there are.
        for name, job in sorted(jobs.items(), key=lambda item: -_mesh_size(item[1])):
            with errors.gather(name):
                on_cpu = job
                if job.cluster.device not in ("auto", "cpu"):
                    on_cpu = load([*_overrides(named[name]), "cluster.device=cpu"])
                data = prepared.data if prepared and _same_data(prepared, job) else None
                prepared = prepare(on_cpu, schema=schemas[name], data=data)
                trials[name] = _trial(name, named[name], job, prepared)
                validation_sets.add(prepared.data.fingerprints["validation"])
    errors.check()
    in_order = [trials[name] for name in named]
    _check_comparable(in_order, len(validation_sets))
    return in_order


def _stored_schema(path: Path) -> Schema | None:
    """The schema of a trial that has started from a pretrained model, whose files may be gone."""
    folder = RunFolder(path)
    with suppress(InputError):  # the sweep reports a damaged folder
        return folder.stored_schema() if folder.stored_models() else None
    return None


def _using(schema: Schema | None) -> AbstractContextManager[None]:
    return sharing_data(lambda: schema) if schema else nullcontext()


def _overrides(values: Values) -> list[str]:
    return [f"{key}={text}" for key, text in values.items()]


def _describe(name: str, values: Values) -> str:
    return f"trial {name} ({', '.join(_overrides(values))})"


def _checked_job(job: Job) -> Job:
    """Return the job, or raise `InputError` if it cannot be a trial of a sweep."""
    if job.data.validation is None:
        raise InputError(
            "a sweep ranks its trials on validation data, and the job has none",
            job.at("data"),
            detail="test data that has chosen a model can no longer say how good it is",
            hint="add --set data.validation=0.1 to hold out a tenth of the training rows",
        )
    # Even an override needs --trust here, since each trial reads its job from a file.
    if job.cluster.scheduler and not is_trusted():
        raise InputError(
            "cluster.scheduler runs the code that its cluster sends back",
            job.at("cluster", "scheduler"),
            hint="if the cluster is yours, add --trust",
        )
    return job


def _mesh_size(job: Job) -> int:
    return abs(math.prod(getattr(job.cluster.mesh, axis, 1) for axis in AXES))


def _same_data(prepared: PreparedJob, job: Job) -> bool:
    return (prepared.job.data, prepared.job.train.seed) == (job.data, job.train.seed)


def _trial(name: str, values: Values, job: Job, prepared: PreparedJob) -> Trial:
    weights = initial_weights(job, prepared.net, quiet=True, models="none")
    checksums = {key: zlib.crc32(array.tobytes()) for key, array in weights.items()}
    content = json.dumps([prepared.data.fingerprints, checksums], sort_keys=True)
    digest = hashlib.sha256(content.encode()).hexdigest()[:32]
    monitor, layers = monitored(prepared.job, prepared.net), prepared.net.metrics("validation")
    plain = monitor[0].partition("_in_units")[0]
    losses = tuple(layer for layer in layers.values() if isinstance(layer, Loss))
    measure = (layers[plain],) if plain in layers else losses
    return Trial(name, values, job, digest, monitor, measure)


def _criterion(trial: Trial) -> str:
    name, higher_is_better = trial.monitor
    return f'the {"highest" if higher_is_better else "lowest"} "{name}"'


def _check_comparable(trials: list[Trial], validation_sets: int) -> None:
    first = trials[0]
    if other := next((trial for trial in trials if trial.monitor != first.monitor), None):
        raise InputError(
            f"{first} is judged by {_criterion(first)} and {other} by {_criterion(other)}, "
            "so they cannot be ranked",
            hint="give all the same train.monitor and train.monitor_mode",
        )
    settings = [
        [each.model_dump() | {"type": each.type_name} for each in t.measure] for t in trials
    ]
    if any(each != settings[0] for each in settings):
        log.warning(
            'the trials differ in how "%s" is computed, so its values may not be comparable; '
            "set train.monitor to a metric that they share",
            first.monitor[0],
        )
    if validation_sets > 1:
        log.warning(
            "the trials are judged on different validation rows, so the ranking is partly luck; "
            "a fraction is drawn by train.seed, and a validation file would be the same for all"
        )


class _TrialErrors:
    """Collects the trials' input errors, to report each once with the first trial that has it."""

    def __init__(self, named: dict[str, Values]) -> None:
        self._named, self._found = named, dict[Problem, list[str]]()

    @contextmanager
    def gather(self, name: str) -> Iterator[None]:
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
            raise InputError.of(self._with_trials(*pair) for pair in self._found.items()) from None

    def _with_trials(self, problem: Problem, names: list[str]) -> Problem:
        if len(names) >= min(len(self._named), MAX_PROBLEMS_SHOWN):
            return problem
        where = f"in {_describe(names[0], self._named[names[0]])}"
        if len(names) > 1:
            where += f" and {len(names) - 1} more"
        return replace(problem, detail="\n".join(filter(None, [problem.detail, where])))


@contextmanager
def _without_repeated_logs() -> Iterator[None]:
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

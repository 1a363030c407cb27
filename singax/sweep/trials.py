"""A sweep's trials: loading each one's job, and checking all of them before any trains."""

import functools
import hashlib
import json
import logging
import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import jax

from singax.base.errors import MAX_PROBLEMS_SHOWN, InputError, Problem
from singax.base.trust import is_trusted
from singax.data import Schema
from singax.data.encodings.features import standard_deviations
from singax.job import Job
from singax.job.opened_data import sharing_data
from singax.layers import Loss, Metric
from singax.prepare import PreparedJob, prepare
from singax.prepare.monitor import monitored
from singax.prepare.warm_start import initial_weights
from singax.runs.folder import RunFolder
from singax.sharding.mesh import AXES
from singax.sweep.repeats import Repeat, Repeats
from singax.sweep.space import Values

log = logging.getLogger("singax")

LoadJob = Callable[[Sequence[str]], Job]
"""A function that loads the sweep's job with a list of ``KEY=VALUE`` overrides."""


@dataclass(frozen=True)
class Trial:
    """One combination of a sweep's hyperparameters, or one repeat of it, and the job that trains it.

    Attributes:
        name: Its number, from ``001``, which is also the name of its run folder.
        digest: A hash of its data and of the weights that it starts from.
        monitor: The validation metric that ranks it, and whether higher is better.
        measure: The losses or the metric that give that result.
        chooses_checkpoint: Whether it validates more than once, and keeps the best.
    """

    name: str
    values: Values
    repeat: Repeat
    job: Job
    digest: str
    monitor: tuple[str, bool]
    measure: tuple[Metric, ...]
    chooses_checkpoint: bool
    standardises_label: bool

    def __str__(self) -> str:
        seed = None if self.repeat.seed is None else self.job.train.seed
        return _describe(self.name, self.values, self.repeat.fold, seed)


def checked_trials(
    load: LoadJob,
    planned: Sequence[tuple[Values, Repeat]],
    earlier: Path | None = None,
    repeats: Repeats = Repeats(),  # noqa: B008 (it is frozen)
) -> list[Trial]:
    """Load the job of each ``planned`` trial, and check it against its data on the CPU.

    Args:
        earlier: The folder in which the trials may have run before.

    Raises:
        InputError: Some trials have mistakes, each of which is reported once.
    """
    # The trials need the accelerators' memory, and a login node has no accelerators.
    jax.config.update("jax_platforms", "cpu")
    named = {f"{number:03}": one for number, one in enumerate(planned, 1)}
    errors, trials = _TrialErrors(named, repeats), dict[str, Trial]()
    validation_sets = set[tuple[int | None, str | None]]()
    prepared: PreparedJob | None = None
    schemas = {name: _stored_schema(earlier / name) if earlier else None for name in named}
    with _without_repeated_logs(by_first_line=bool(repeats.folds)), sharing_data():
        jobs = _load_jobs(load, named, repeats, schemas, errors)
        # The first mesh decides how many virtual devices there are.
        for name, (job, overrides) in sorted(jobs.items(), key=lambda x: -_mesh_size(x[1][0])):
            with errors.gather(name):
                on_cpu = job
                if job.cluster.device not in ("auto", "cpu"):
                    on_cpu = load([*overrides, "cluster.device=cpu"])
                data = prepared.data if prepared and _same_data(prepared, job) else None
                prepared = prepare(on_cpu, schema=schemas[name], data=data)
                trials[name] = trial = _trial(name, *named[name], job, prepared)
                validation_sets.add(
                    (trial.repeat.fold, prepared.data.fingerprints.get("validation"))
                )
    errors.check()
    in_order = [trials[name] for name in named]
    _check_comparable(in_order, same_rows=len(validation_sets) == (repeats.folds or 1))
    return in_order


def _load_jobs(
    load: LoadJob,
    named: Mapping[str, tuple[Values, Repeat]],
    repeats: Repeats,
    schemas: Mapping[str, Schema | None],
    errors: "_TrialErrors",
) -> dict[str, tuple[Job, list[str]]]:
    """Each trial's job with its overrides, fold by fold, so that a fold's data is opened once."""
    overrides, jobs = dict[str, list[str]](), dict[str, tuple[Job, list[str]]]()
    load_setting = functools.cache(load)
    for name, (values, repeat) in named.items():
        with errors.gather(name), _using(schemas[name]):
            own = _overrides(values)
            overrides[name] = own + (
                repeats.overrides(load_setting(tuple(own)), repeat) if repeats else []
            )
    for name in sorted(overrides, key=lambda name: named[name][1].fold or 0):
        with errors.gather(name), _using(schemas[name]):
            job = _checked_job(load(overrides[name]), ranked=bool(named[name][0]))
            jobs[name] = job, overrides[name]
    return jobs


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


def _describe(name: str, values: Values, fold: int | None, seed: int | None = None) -> str:
    repeat = [f"{word} {n}" for word, n in (("fold", fold), ("seed", seed)) if n is not None]
    details = ", ".join(_overrides(values) + repeat)
    return f"trial {name} ({details})" if details else f"trial {name}"


def _checked_job(job: Job, *, ranked: bool) -> Job:
    """Return the job, or raise `InputError` if it cannot be a trial of a sweep."""
    hint = "add --set data.validation=0.1 to hold out a tenth of the training rows, or --folds 5"
    if job.data.validation is None and ranked:
        raise InputError(
            "a sweep ranks its trials on validation data, and the job has none",
            job.at("data"),
            detail="test data that has chosen a model can no longer say how good it is",
            hint=hint,
        )
    if job.data.splits.keys() == {"train"}:
        cause = "--seeds averages validation and test results, and the job has no such data"
        raise InputError(cause, job.at("data"), hint=hint)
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
    before, now = ((j.data, j.data.seed_or(j.train.seed)) for j in (prepared.job, job))
    return before == now


def _trial(name: str, values: Values, repeat: Repeat, job: Job, prepared: PreparedJob) -> Trial:
    weights = initial_weights(job, prepared.net, quiet=True, models="none")
    checksums = {key: zlib.crc32(array.tobytes()) for key, array in weights.items()}
    content = json.dumps([prepared.data.fingerprints, checksums], sort_keys=True)
    digest = hashlib.sha256(content.encode()).hexdigest()[:32]
    monitor, layers = monitored(prepared.job, prepared.net), prepared.net.metrics("validation")
    plain = monitor[0].partition("_in_units")[0]
    losses = tuple(layer for layer in layers.values() if isinstance(layer, Loss))
    measure = (layers[plain],) if plain in layers else losses
    first = job.train.validate_first
    if first is None:
        first = job.train.validate_every or prepared.steps_per_epoch
    label = prepared.data.schema.encodings.get("y")
    chooses = prepared.data.validation is not None and first < prepared.total_steps
    scaled = bool(label and standard_deviations(label))
    return Trial(name, values, repeat, job, digest, monitor, measure, chooses, scaled)


def _criterion(trial: Trial) -> str:
    name, higher_is_better = trial.monitor
    return f'the {"highest" if higher_is_better else "lowest"} "{name}"'


def _check_comparable(trials: list[Trial], *, same_rows: bool) -> None:
    first = trials[0]
    if other := next((trial for trial in trials if trial.monitor != first.monitor), None):
        raise InputError(
            f"{first} is judged by {_criterion(first)} and {other} by {_criterion(other)}, "
            "so they cannot be ranked",
            hint="give all the same train.monitor and train.monitor_mode",
        )
    if key := next((key for key in first.values if key.partition(".")[0] == "predict"), None):
        raise InputError(
            f"--vary {key}: it changes neither training nor the results that rank the trials",
            hint=f"train once, and compare `singax eval RUN --split validation --set {key}=...`",
        )
    settings = [
        [each.model_dump() | {"type": each.type_name} for each in trial.measure]
        for trial in trials
        if trial.repeat == first.repeat
    ]
    if any(each != settings[0] for each in settings):
        log.warning(
            'the trials differ in how "%s" is computed, so its values may not be comparable; '
            "set train.monitor to a metric that they share",
            first.monitor[0],
        )
    if not same_rows:
        log.warning(
            "the trials are judged on different validation rows, so the ranking is partly luck; "
            "a fraction is drawn by train.seed, unless you set data.seed or use --seeds"
        )


class _TrialErrors:
    """Collects the trials' input errors, to report each once with the first trial that has it."""

    def __init__(self, named: Mapping[str, tuple[Values, Repeat]], repeats: Repeats) -> None:
        self._named, self._repeats, self._found = named, repeats, dict[Problem, list[str]]()

    @contextmanager
    def gather(self, name: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            for problem in error.problems:
                self._found.setdefault(self._repeats.at_flag(problem), []).append(name)
            # A mistake that so many trials share is the job's, and the rest would only repeat it.
            if sum(map(len, self._found.values())) > MAX_PROBLEMS_SHOWN:
                self.check()

    def check(self) -> None:
        if self._found:
            raise InputError.of(self._with_trials(*pair) for pair in self._found.items()) from None

    def _with_trials(self, problem: Problem, names: list[str]) -> Problem:
        if len(names) >= min(len(self._named), MAX_PROBLEMS_SHOWN):
            return problem
        values, repeat = self._named[names[0]]
        where = f"in {_describe(names[0], values, repeat.fold)}"
        if len(names) > 1:
            where += f" and {len(names) - 1} more"
        return replace(problem, detail="\n".join(filter(None, [problem.detail, where])))


@contextmanager
def _without_repeated_logs(*, by_first_line: bool) -> Iterator[None]:
    """Log each message once. Folds differ in a warning's counts, which each trial's log has."""
    seen = set[str]()

    def is_new(record: logging.LogRecord) -> bool:
        text = record.getMessage().partition("\n")[0] if by_first_line else record.getMessage()
        new = text not in seen
        seen.add(text)
        return new

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)

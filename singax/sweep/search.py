"""``singax sweep``: opening a sweep, and training or submitting the trials that are left."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from singax.distributed.slurm import Submission, is_queued
from singax.job.sections.pretrained import pinning_models
from singax.runs.folder import RunFolder
from singax.runs.remote import as_url
from singax.sweep.folder import Sweep, in_stored_order, stored_models
from singax.sweep.local import train_locally
from singax.sweep.repeats import Repeats
from singax.sweep.slurm_array import submit_array
from singax.sweep.space import Values, read_space, trial_values
from singax.sweep.trials import LoadJob, Trial, checked_trials


@dataclass(frozen=True)
class SweepProgress:
    """What `run_pending` did about a sweep's unfinished trials.

    Attributes:
        failures: The error of each trial that failed on this machine, by the trial's name.
        submission: The Slurm job array, if one was submitted.
        queued: The trials that were left alone, because an earlier job array is still at work.
    """

    failures: Mapping[str, str] = field(default_factory=dict)
    submission: Submission | None = None
    queued: Sequence[Trial] = ()


def open_sweep(
    load: LoadJob,
    *,
    fixed: Sequence[str],
    vary: Sequence[str],
    count: int | None,
    seed: int | None,
    out: str | None,
    seeds: int | None = None,
    folds: int | None = None,
) -> Sweep:
    """Check the job of every trial and return the sweep, new or resumed. Nothing is written yet.

    Args:
        load: Loads the job with a list of ``KEY=VALUE`` overrides.
        fixed: The overrides that every trial has.
        vary: The search space, as ``KEY=VALUES`` strings.
        count: The number of trials of a random search, or None for the whole grid.
        seed: The seed of a random search.
        out: The sweep's folder; by default a new numbered one under ``runs/``.
        seeds: The number of seeds to train each setting with.
        folds: The number of folds to cross-validate each setting on.
    """
    repeats, settings = Repeats(folds, seeds), [Values()]
    if vary or not repeats or (count, seed) != (None, None):
        settings = trial_values(read_space(vary, fixed), count, seed)
    planned, earlier = repeats.of(settings), Path(out) if out and not as_url(out) else None
    if repeats and earlier:
        planned = in_stored_order(planned, earlier)
    with pinning_models(lambda: stored_models(earlier) if earlier else ()):
        trials = checked_trials(lambda varied: load([*fixed, *varied]), planned, earlier, repeats)
    name = f"{trials[0].job.label}-sweep"
    return Sweep(out or RunFolder.numbered(name, create=False).path, trials)


def run_pending(
    sweep: Sweep, *, parallel: int | None, slurm: Mapping[str, Any] | None, dry_run: bool
) -> SweepProgress:
    """Train a sweep's unfinished trials on this machine, or submit them as a Slurm job array.

    Args:
        parallel: The number of trials at once; by default one here, and all of them on Slurm.
        slurm: Values that replace those of ``cluster.slurm``, or None to train on this machine.
        dry_run: Only return Slurm's batch script, and write nothing.
    """
    with nullcontext() if dry_run else sweep.locked():
        if not (pending := sweep.pending()):
            return SweepProgress()
        if sweep.slurm_job is not None and is_queued(sweep.slurm_job):
            return SweepProgress(queued=pending)
        if slurm is None:
            return SweepProgress(failures=train_locally(sweep, parallel or 1))
        submission = submit_array(
            sweep, pending, parallel=parallel, overrides=slurm, dry_run=dry_run
        )
        return SweepProgress(submission=submission)

"""Training a sweep's trials as the tasks of a Slurm job array."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from singax.base.errors import InputError
from singax.distributed.slurm import Submission, node_count, submit
from singax.job.trust import check_slurm_trusted
from singax.prepare.checks import check_groups_can_start
from singax.processes.children import singax_argv
from singax.sweep.folder import JOBS, Sweep
from singax.sweep.trials import Trial

# The folder and the program are arguments, so that the shell never reads them as code.
_TASK = (
    'printf -v trial %03d "$SLURM_ARRAY_TASK_ID" && '
    f'exec "${{@:2}}" train "$1/{JOBS}/$trial.yaml" --out="$1/$trial"'
)


def submit_array(
    sweep: Sweep,
    trials: Sequence[Trial],
    *,
    parallel: int | None,
    overrides: Mapping[str, Any],
    dry_run: bool,
) -> Submission:
    """Submit a Slurm job array with one task for each of ``trials``.

    Args:
        parallel: The most tasks that may run at once; by default there is no limit.
        overrides: Values that replace those of ``cluster.slurm``.
        dry_run: Only return the batch script, and write nothing.
    """
    job = trials[0].job
    section = job.cluster.slurm
    if any(trial.job.cluster.slurm != section for trial in trials):
        raise InputError("the tasks of an array share one request, so cluster.slurm cannot vary")
    for trial in trials:
        check_groups_can_start(trial.job, node_count(section, overrides))
    array = as_ranges([int(trial.name) for trial in trials]) + (f"%{parallel}" if parallel else "")
    argv = ["bash", "-c", _TASK, "singax", str(sweep.path), *singax_argv()]
    submit_tasks = functools.partial(
        submit, section, argv, sweep.path, name=job.label, overrides=overrides, array=array
    )
    submission = submit_tasks(dry_run=True)  # refuses a bad request before anything is written
    if not dry_run:
        check_slurm_trusted(job)
        sweep.write(trials)
        submission = submit_tasks()
        assert submission.job_id is not None
        sweep.record_submission(submission.job_id)
    return submission


def as_ranges(numbers: Sequence[int]) -> str:
    """Ascending numbers in the range syntax of ``sbatch --array``.

    >>> as_ranges([1, 2, 3, 5, 7, 8])
    '1-3,5,7-8'
    """
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in group] for _, group in groups)
    return ",".join(f"{span[0]}-{span[-1]}" if len(span) > 1 else str(span[0]) for span in spans)

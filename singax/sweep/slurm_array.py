"""Training a sweep's trials as the tasks of a Slurm array."""

import itertools
import subprocess
from collections.abc import Mapping, Sequence
from typing import Any

from singax.base.errors import InputError
from singax.distributed.slurm import Submission, submit
from singax.job.trust import check_slurm_trusted
from singax.prepare.checks import check_groups_can_start
from singax.sweep.folder import JOBS, Sweep
from singax.sweep.trials import Trial

_SQUEUE_SECONDS = 60

# The folder and the program are arguments, so that the shell never reads them as code.
_TASK = (
    'printf -v trial %03d "$SLURM_ARRAY_TASK_ID" && '
    f'exec "${{@:2}}" train "$1/{JOBS}/$trial.yaml" --out="$1/$trial"'
)


def submit_array(
    sweep: Sweep,
    trials: Sequence[Trial],
    program: Sequence[str],
    *,
    at_once: int | None,
    flags: Mapping[str, Any],
    dry_run: bool,
) -> Submission:
    """Queue a task for each of ``trials``. A dry run writes nothing, and returns the script."""
    job = trials[0].job
    section = job.cluster.slurm
    if any(trial.job.cluster.slurm != section for trial in trials):
        raise InputError("the tasks of an array share one request, so cluster.slurm cannot vary")
    for trial in trials:
        check_groups_can_start(trial.job, flags.get("nodes") or (section.nodes if section else 1))
    array = as_ranges([int(trial.name) for trial in trials]) + (f"%{at_once}" if at_once else "")
    words = ["bash", "-c", _TASK, "singax", str(sweep.path), *program]
    options: dict[str, Any] = {"name": job.label, "flags": flags, "array": array}
    submission = submit(section, words, sweep.path, **options, dry_run=True)
    if not dry_run:
        check_slurm_trusted(job)
        sweep.write(trials)
        submission = submit(section, words, sweep.path, **options)
        assert submission.job_id is not None
        sweep.note_submission(submission.job_id)
    return submission


def is_queued(sweep: Sweep) -> bool:
    """Whether Slurm still has a task of the array that was submitted last."""
    if sweep.slurm_job is None:
        return False
    words = ["squeue", "--noheader", f"--jobs={sweep.slurm_job}", "--format=%T"]
    try:
        # Of a job that it has forgotten, squeue complains, and prints no line.
        return bool(
            subprocess.run(words, capture_output=True, timeout=_SQUEUE_SECONDS).stdout.strip()
        )
    except subprocess.TimeoutExpired:
        return True
    except OSError:
        return False


def as_ranges(numbers: Sequence[int]) -> str:
    """Rising numbers as sbatch reads them.

    >>> as_ranges([1, 2, 3, 5, 7, 8])
    '1-3,5,7-8'
    """
    groups = itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    spans = ([number for _, number in group] for _, group in groups)
    return ",".join(f"{span[0]}-{span[-1]}" if span[1:] else str(span[0]) for span in spans)

"""``singax train`` and ``singax launch``: training in this process, or in several."""

import sys
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from singax.cli.options import AsJson, JobSource, reads_job
from singax.cli.output import command, print_calibration, print_results
from singax.cli.slurm_flags import SlurmFlags, with_slurm_flags
from singax.processes.lifeline import watch_lifeline
from singax.processes.streams import ignoring_output_errors

if TYPE_CHECKING:
    from singax.job import Job
    from singax.runs.folder import RunFolder

Out = Annotated[
    str | None,
    Option(metavar="RUN", help="The run folder or its URL; by default a new one in runs/."),
]


@reads_job
def train(
    source: JobSource,
    out: Out = None,
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Multi-process: where rank 0 listens.")
    ] = None,
    processes: Annotated[
        int | None, Option(min=1, metavar="N", help="Multi-process: the number of processes.")
    ] = None,
    rank: Annotated[
        int | None, Option(min=0, metavar="R", help="Multi-process: this one's rank, from 0.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train a job; the same command again resumes.

    JOB may also be a run folder, which then resumes in place. Under Slurm, MPI or Kubernetes and on
    a TPU pod, the processes find each other.
    """
    launched = watch_lifeline(save_first=True)  # if so, the parent process prints the outcome
    with ignoring_output_errors(), command(as_json, show_errors=not launched) as result:
        from singax.launching import train_job
        from singax.processes.peers import find_peers
        from singax.training.console import progress_display

        peers = find_peers(coordinator, processes, rank)
        display, options = progress_display(sys.stdout), source.options()
        outcome = train_job(
            source.job, out, source.set or (), peers=peers, display=display, **options
        )
        if not outcome.is_primary:
            raise typer.Exit
        summary = {k: v for k, v in asdict(outcome.summary).items() if v is not None}
        result.update(summary, run=outcome.folder.location)
        if not launched:
            _print_summary(outcome.job, outcome.folder, result)


@reads_job
@with_slurm_flags
def launch(
    source: JobSource,
    flags: SlurmFlags,
    processes: Annotated[
        int | None,
        Option(
            min=1, metavar="N", help="The number of processes; on Slurm, by default one per node."
        ),
    ] = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Train in several processes of this machine, or submit the job to Slurm.

    When a process dies, all start again from the last checkpoint.
    """
    with ignoring_output_errors(), command(as_json) as result:
        from singax.distributed.launcher import launch_locally, launch_on_slurm

        overrides = flags.overrides()
        job, folder = _job_and_folder(source, out)
        if flags.slurm:
            submission = launch_on_slurm(
                job, source.argv(), folder, processes, overrides=overrides, dry_run=flags.dry_run
            )
            result.update(asdict(submission))
            print(submission)
        else:
            folder, summary = launch_locally(job, source.argv(), folder, processes)
            result.update(summary)
            _print_summary(job, folder, summary)


def _job_and_folder(source: JobSource, out: str | None) -> tuple["Job", "RunFolder | None"]:
    from singax.runs.folder import job_and_folder, loading_for

    path, folder = job_and_folder(source.job, out)
    with loading_for(folder):
        return replace(source, job=str(path)).load(training=True), folder


def _print_summary(job: "Job", folder: "RunFolder", summary: dict[str, Any]) -> None:
    ending = "stopped early" if summary["stopped_early"] else "finished"
    best = summary.get("best_step")
    chosen = "last checkpoint" if best is None else f"best checkpoint, step {best}"
    print(f"{folder} {ending} at step {summary['step']}; results of the {chosen}:")
    held_out = {name: found for name, found in summary["metrics"].items() if name != "train"}
    print_results(job, held_out or summary["metrics"], {})
    if stated := summary.get("calibration"):
        print_calibration(stated)

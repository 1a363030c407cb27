"""The commands that train: in this process, or in many."""

import json
import sys
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Option

from singax.base.errors import InputError, Interrupted, RunError, SingaxError
from singax.base.trust import is_trusted
from singax.cli.options import AsJson, JobSource, reads_job
from singax.cli.output import command, print_results
from singax.cli.slurm_flags import SlurmFlags, submits

if TYPE_CHECKING:
    from singax.job import Job
    from singax.runs.folder import RunFolder

PLUGINS: list[str] = []
"""What ``--plugin`` named, for the processes that this one starts."""

Out = Annotated[
    str | None,
    Option(metavar="RUN", help="The run folder or its URL; by default a new one in runs/."),
]


@reads_job
def train(
    source: JobSource,
    out: Out = None,
    coordinator: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Of many processes: where process 0 listens.")
    ] = None,
    processes: Annotated[
        int | None, Option(min=1, metavar="N", help="Of many processes: how many there are.")
    ] = None,
    rank: Annotated[
        int | None, Option(min=0, metavar="R", help="Of many processes: which this is, from 0.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train a job; the same command again resumes.

    JOB may also be a run folder, which then resumes in place. Under Slurm, MPI or Kubernetes and on
    a TPU pod, the processes find each other.
    """
    from singax.processes.lifeline import hold_lifeline

    launched = hold_lifeline()
    with command(as_json, show_errors=not launched) as result:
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
            _print_summary(outcome.folder, result)


@reads_job
@submits
def launch(
    source: JobSource,
    flags: SlurmFlags,
    processes: Annotated[
        int | None, Option(min=1, metavar="N", help="How many; under Slurm, one a node by default.")
    ] = None,
    out: Out = None,
    as_json: AsJson = False,
) -> None:
    """Train in several processes of this machine, or submit the job to Slurm.

    When a process dies, all start again from the last checkpoint.
    """
    with command(as_json) as result:
        from singax.distributed.launcher import check_processes
        from singax.prepare.checks import check_groups_can_start
        from singax.runs.folder import RunFolder

        given, slurm, dry_run = flags.keys(), flags.slurm, flags.dry_run
        job, folder = _job_and_folder(source, out)
        stored = job.cluster.slurm.nodes if slurm and job.cluster.slurm else None
        check_groups_can_start(job, processes or flags.nodes or stored or 1)
        if not slurm:
            check_processes(processes, job.cluster)
        folder = folder or RunFolder.numbered(job.label, create=not dry_run)
        folder.check_usable()
        words = [*program(), "train", *source.words(), f"--out={folder.location}"]
        if slurm:
            from singax.distributed.slurm import submit
            from singax.job.trust import check_slurm_trusted

            if not dry_run:
                check_slurm_trusted(job)
            options: dict[str, Any] = {"processes": processes, "flags": given, "dry_run": dry_run}
            found = submit(job.cluster.slurm, words, folder.location, name=job.label, **options)
            result.update(asdict(found))
            print(found)
        else:
            result.update(_launched(words, processes or 1, job, folder))
            _print_summary(folder, result)


def program() -> list[str]:
    """The words that start singax again as it was started. -P keeps the working folder's code out."""
    flags = [*(f"--plugin={name}" for name in PLUGINS), *["--trust"] * is_trusted()]
    return [sys.executable, "-P", "-m", "singax", *flags]


def _launched(words: list[str], processes: int, job: "Job", folder: "RunFolder") -> dict[str, Any]:
    from singax.distributed.launcher import launch

    ending, restarts = launch(
        [*words, "--json"],
        processes,
        restarts=job.cluster.restarts,
        progress=folder.checkpoints.steps,
    )
    answer = json.loads(ending.answer or "{}")
    if ending.status == 0:
        return answer | {"restarts": restarts}
    if ending.status == Interrupted.exit_status or ending.status < 0:
        step = max(folder.checkpoints.steps(), default=0)
        message = f"stopped by a signal at step {step}; to go on, run: singax launch {folder}"
        raise Interrupted(f"{message} --processes {processes}", step)
    kind: type[SingaxError] = InputError if ending.status == InputError.exit_status else RunError
    raise kind(answer.get("error") or f"process {ending.rank} failed, as its log above shows")


def _job_and_folder(source: JobSource, out: str | None) -> tuple["Job", "RunFolder | None"]:
    from singax.runs.folder import job_and_folder

    path, folder = job_and_folder(source.job, out)
    return replace(source, job=str(path)).load(training=True), folder


def _print_summary(folder: "RunFolder", summary: dict[str, Any]) -> None:
    ending, best = (
        "stopped early" if summary["stopped_early"] else "finished",
        summary.get("best_step"),
    )
    chosen = "last checkpoint" if best is None else f"best checkpoint, step {best}"
    print(f"{folder} {ending} at step {summary['step']}; results of the {chosen}:")
    held_out = {name: found for name, found in summary["metrics"].items() if name != "train"}
    print_results(held_out or summary["metrics"], {})

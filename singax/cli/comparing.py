"""The commands that compare runs: listing them, and searching over a job's keys."""

import shlex
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from singax.base.errors import InputError, RunError
from singax.cli.options import AsJson, JobSource, reads_job
from singax.cli.output import command, print_table
from singax.cli.slurm_flags import SlurmFlags, submits
from singax.cli.training import program

if TYPE_CHECKING:
    from singax.sweep.folder import Sweep
    from singax.sweep.ranking import Ranking


def runs(
    folder: Annotated[
        Path | None,
        Argument(metavar="[FOLDER]", help="Where to look; by default runs/, or else here."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """List runs, with their state and their best result."""
    with command(as_json) as result:
        from singax.base.files import display_path, reading
        from singax.runs.status import find_runs

        folder = folder or Path("runs" if Path("runs").is_dir() else ".")
        with reading(folder):
            next(folder.iterdir(), None)
        found = {display_path(path): status for path, status in find_runs(folder)}
        result["runs"] = [{"run": path, **asdict(status)} for path, status in found.items()]
        rows = [
            [path, s.name or "", s.state, s.progress, "; ".join(filter(None, [s.error, s.outcome]))]
            for path, s in found.items()
        ]
        if rows:
            print_table(["run", "name", "state", "step", "result"], _printable(rows), [3])
        else:
            print(f"there are no runs in {display_path(folder)}")


@reads_job
@submits
def sweep(
    source: JobSource,
    flags: SlurmFlags,
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=VALUES",
            help="A key with its values, as in updater.lr=0.1,0.01; or, with --trials, "
            "uniform:LOW:HIGH, log:LOW:HIGH or int:LOW:HIGH. Repeats.",
        ),
    ] = None,
    trials: Annotated[
        int | None, Option(metavar="N", help="Draw this many at random, instead of the whole grid.")
    ] = None,
    seed: Annotated[
        int | None, Option(min=0, metavar="N", help="Of those draws; by default 0.")
    ] = None,
    out: Annotated[
        str | None, Option(metavar="DIR", help="The sweep's folder; by default a new one in runs/.")
    ] = None,
    parallel: Annotated[
        int | None,
        Option(min=1, max=256, metavar="N", help="Trials at once; by default 1, on Slurm all."),
    ] = None,
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the table as a .csv.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Train a grid or a random search over a job's keys, and rank it on validation data.

    The same command with the same --out resumes.
    """
    with command(as_json) as result:
        from singax.sweep.ranking import ranking

        given, slurm, dry_run = flags.keys(), flags.slurm, flags.dry_run
        if output and output.suffix.lower() != ".csv":
            raise InputError(f"cannot write {output}: its suffix should be .csv")
        found = _opened(source, vary or [], trials, seed, out)
        result["sweep"] = str(found.path)
        with nullcontext() if dry_run else found.claimed():
            failures = _advance(found, parallel, given if slurm else None, dry_run, result)
        if "script" not in result:
            _conclude(ranking(found, failures), output, result)
        elif not dry_run:
            print(f"the same command with --out {shlex.quote(str(found))} will give the ranking")


def _opened(
    source: JobSource, vary: list[str], count: int | None, seed: int | None, out: str | None
) -> "Sweep":
    from singax.runs.folder import RunFolder
    from singax.sweep.folder import Sweep
    from singax.sweep.space import read_space, trial_values
    from singax.sweep.trials import checked_trials

    fixed = source.set or []
    values = trial_values(read_space(vary, fixed), count, seed)
    trials = checked_trials(lambda own: replace(source, set=[*fixed, *own]).load(True), values)
    name = f"{trials[0].job.label}-sweep"
    return Sweep(out or RunFolder.numbered(name, create=False).path, trials)


def _advance(
    found: "Sweep",
    parallel: int | None,
    slurm: dict[str, Any] | None,
    dry_run: bool,
    result: dict[str, Any],
) -> dict[str, str]:
    """Train or submit what is left. Returns the failures that were seen."""
    from singax.sweep.local import train_here
    from singax.sweep.slurm_array import is_queued, submit_array

    if not (left := found.unsettled()):
        return {}
    if is_queued(found):
        print(f"Slurm job {found.slurm_job} is still at work, with {len(left)} trial(s) to go")
        result["job_id"] = found.slurm_job
    elif slurm is None:
        return train_here(found, program(), parallel or 1)
    else:
        sent = submit_array(found, left, program(), at_once=parallel, flags=slurm, dry_run=dry_run)
        result.update(asdict(sent))
        print(sent)
    return {}


def _conclude(ranked: "Ranking", output: Path | None, result: dict[str, Any]) -> None:
    headings, rows = ranked.table(digits=4)
    best, keys = ranked.best, len(ranked.trials[0].values)
    result.update(asdict(ranked), best=best and best.run)
    right = [0, *range(3 + keys, len(headings))]
    print()
    print_table(_printable([headings])[0], _printable(rows), right)
    if output:
        ranked.write_csv(output)
        print(f"wrote {output}")
    if best:
        which = "highest" if ranked.higher_is_better else "lowest"
        print(f"\nthe {which} validation {ranked.metric} is that of {best.run}")
        print(f"to test it, run: singax eval {shlex.quote(best.run)}")
    elif "job_id" not in result:
        raise RunError("no trial has finished with a validation result")


def _printable(rows: list[list[str]]) -> list[list[str]]:
    """A stranger's run may have line ends or a terminal's control codes in its name."""
    return [["".join(c if c.isprintable() else " " for c in cell) for cell in row] for row in rows]

"""``singax sweep`` and ``singax runs``: searching over hyperparameters, and listing runs."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from singax.base.errors import InputError, RunError
from singax.base.files import shell_word
from singax.cli.options import AsJson, JobSource, reads_job
from singax.cli.output import command, print_table
from singax.cli.slurm_flags import SlurmFlags, with_slurm_flags
from singax.processes.streams import ignoring_output_errors

if TYPE_CHECKING:
    from singax.sweep.ranking import Ranking
    from singax.sweep.summary import Summary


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
        with reading(folder):  # a missing or unreadable folder is an error, not an empty list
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
@with_slurm_flags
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
        int | None,
        Option(metavar="N", help="Random search with N trials, instead of the whole grid."),
    ] = None,
    seed: Annotated[
        int | None, Option(min=0, metavar="N", help="The random search's seed; by default 0.")
    ] = None,
    seeds: Annotated[
        int | None,
        Option(min=1, metavar="N", help="Train each setting with N seeds, on the same rows."),
    ] = None,
    folds: Annotated[
        int | None, Option(min=2, metavar="K", help="Cross-validate each setting on K folds.")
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

    --seeds and --folds give a mean and a spread, with or without --vary. The same command with the
    same --out resumes.
    """
    with ignoring_output_errors(), command(as_json) as result:
        from singax.runs.outputs import check_safe_output
        from singax.sweep.ranking import rank_trials
        from singax.sweep.search import open_sweep, run_pending
        from singax.sweep.summary import summarise

        overrides = flags.overrides()
        if output and output.suffix.lower() != ".csv":
            raise InputError(f"cannot write {output}: its suffix should be .csv")
        opened = open_sweep(
            lambda settings: replace(source, set=list(settings)).load(training=True),
            fixed=source.set or [],
            vary=vary or [],
            count=trials,
            seed=seed,
            out=out,
            seeds=seeds,
            folds=folds,
        )
        if output:
            check_safe_output(output, [trial.job for trial in opened.trials], folders=[opened.path])
        result["sweep"] = str(opened.path)
        slurm = overrides if flags.slurm else None
        progress = run_pending(opened, parallel=parallel, slurm=slurm, dry_run=flags.dry_run)
        if progress.submission:
            result.update(asdict(progress.submission))
            print(progress.submission)
            if not flags.dry_run:
                print(f"the same command with --out {shell_word(opened)} will give the ranking")
            return
        if left := len(progress.queued):
            result["job_id"] = opened.slurm_job
            print(f"Slurm job {opened.slurm_job} is still at work, with {left} trial(s) to go")
        if seeds or folds:
            summary = summarise(opened, progress.failures)
            result.update(summary.to_dict())
            _print_summary(summary, output)
            if not flags.dry_run:
                summary.save(opened)
            scored = any(setting.n for setting in summary.settings)
        else:
            ranking = rank_trials(opened, progress.failures)
            result.update(asdict(ranking), best=ranking.best and ranking.best.run)
            _print_ranking(ranking, output)
            scored = ranking.best is not None
        if not scored and not progress.queued:
            raise RunError("no trial has finished with a result")


def _print_ranking(ranking: "Ranking", csv_file: Path | None) -> None:
    headings, rows = ranking.table(digits=4)
    first_result = 3 + len(ranking.trials[0].values)  # after rank, run, state and the varied keys
    print()
    headings, *rows = _printable([headings, *rows])
    print_table(headings, rows, [0, *range(first_result, len(headings))])
    if csv_file:
        ranking.write_csv(csv_file)
        print(f"wrote {csv_file}")
    if best := ranking.best:
        which = "highest" if ranking.higher_is_better else "lowest"
        print(f"\nthe {which} validation {ranking.metric} is that of {best.run}")
        print(f"to test it, run: singax eval {shell_word(best.run)}")


def _print_summary(summary: "Summary", csv_file: Path | None) -> None:
    headings, rows = summary.table()
    varied = len(summary.settings[0].values)
    print()
    headings, *rows = _printable([headings, *rows])
    numbers = [0, *range(2 + varied, len(headings))] if varied else [*range(1, len(headings))]
    print_table(headings, rows, numbers)
    print("", *summary.notes, sep="\n")
    for state in dict.fromkeys(t.state for t in summary.trials if t.state != "finished"):
        names = ", ".join(Path(t.run).name for t in summary.trials if t.state == state)
        print(
            f"Not counted{', so their settings have no rank' if varied else ''}: {state}: {names}."
        )
    if csv_file:
        summary.write_csv(csv_file)
        print(f"wrote {csv_file}")
    if varied and (best := summary.best):
        which = "highest" if summary.higher_is_better else "lowest"
        (values,) = _printable([[f"{key}={text}" for key, text in best.values.items()]])
        print(f"\nthe {which} mean validation {summary.metric} is that of {', '.join(values)}")
        print(f"to test its first run, run: singax eval {shell_word(best.runs[0])}")


def _printable(rows: list[list[str]]) -> list[list[str]]:
    """Replace line ends and terminal control codes, which a run's name may hold, with spaces."""
    return [["".join(c if c.isprintable() else " " for c in cell) for cell in row] for row in rows]

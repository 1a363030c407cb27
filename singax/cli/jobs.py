"""``singax init``, ``check``, ``bench`` and ``schema``: the commands for working on a job file."""

import json
import logging
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

from typer import Argument, Option

from singax.base.files import shell_word
from singax.base.notices import already_shown
from singax.base.units import show_bytes, show_count, show_some
from singax.cli.options import AsJson, JobSource, TextEncoding, reads_job
from singax.cli.output import command, print_table

if TYPE_CHECKING:
    from singax.profiling.summary import LengthSummary, Overview, RuleRow
    from singax.starter.config import ColumnGuess

_MAX_COLUMN_LINES = 30


def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where job.yaml is written.")],
    data: Annotated[
        Path | None, Option(metavar="FILE_OR_FOLDER", help="Fit the job to this data.")
    ] = None,
    label: Annotated[
        list[str] | None,
        Option(metavar="COLUMN", help="The column to predict. Repeats, for numbers or yes and no."),
    ] = None,
    task: Annotated[
        Literal["classification", "regression", "multi-label", "segmentation"] | None,
        Option(metavar="TASK", help="classification, regression, multi-label or segmentation."),
    ] = None,
    model: Annotated[
        str | None,
        Option(metavar="NAME", help="Fine-tune this model: a name on huggingface.co, or a folder."),
    ] = None,
    drop: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="A column that is no input. Repeats.")
    ] = None,
    date_order: Annotated[
        Literal["dmy", "mdy", "ymd"] | None,
        Option(
            metavar="ORDER", help="dmy, mdy or ymd, for dates such as 01/02/24 that fit several."
        ),
    ] = None,
    sheet: Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")] = None,
    encoding: TextEncoding = None,
    as_json: AsJson = False,
) -> None:
    """Write a commented job to start from."""
    with command(as_json) as result:
        from singax.starter import write_starter
        from singax.starter.config import Choices, printable

        asked = "multi_label" if task == "multi-label" else task
        choices = Choices(label or (), asked, encoding, sheet, drop or (), date_order)
        path, config = write_starter(folder, data, choices, model)
        guesses = [printable(guess) for guess in config.guesses] if config else []
        result.update(job=str(path), guesses=guesses)
        already_shown(guesses)
        print(f"wrote {path}, with these guesses:" if guesses else f"wrote {path}")
        for guess in guesses:
            print(f"  - {guess}")
        if config and config.columns:
            keys = ("name", "role", "kind", "options", "reason")
            listed = [{key: getattr(each, key) for key in keys} for each in config.columns]
            result.update(task=config.task, columns=listed)
            _print_columns(config.columns)
        for warning in config.warnings if config else ():
            logging.getLogger("singax").warning("%s", printable(warning))
        print(f"next: singax train {shell_word(path)}")


def _print_columns(columns: Sequence["ColumnGuess"]) -> None:
    """Print a line for each column or, if they are many, one for each kind of the obvious ones."""
    from singax.starter.config import printable, some_quoted

    many = len(columns) > _MAX_COLUMN_LINES
    shown = [each for each in columns if not (many and each.plain)][:_MAX_COLUMN_LINES]
    rows = [[each.name[:40], _taken_for(each), each.reason] for each in shown]
    named, others = {each.name for each in shown}, dict[str, list[str]]()
    for each in (each for each in columns if each.name not in named):
        others.setdefault(_taken_for(each), []).append(each.name)
    rows += [[f"({len(n):,} more)", kind, some_quoted(n, 3)] for kind, n in others.items()]
    print()
    print_table(["column", "taken for", "why"], [list(map(printable, row)) for row in rows], ())
    print("The job has a line for each column, with its reason.\n" if many else "")


def _taken_for(column: "ColumnGuess") -> str:
    roles = {"label": f"label: {column.kind}", "id": "ID", "drop": "dropped"}
    return roles.get(column.role, str(column.kind))


@reads_job
def check(source: JobSource, as_json: AsJson = False) -> None:
    """Validate a job and its data; show shapes, FLOPs and memory."""
    with command(as_json) as result:
        from singax.profiling.summary import check_job

        job = source.load()
        overview = check_job(job)
        result.update(asdict(overview), rows={} if job.lacks_data else overview.rows)
        _print_overview(overview)
        needs = []
        if job.lacks_data:
            needs.append("data")
        else:
            print("rows: " + ", ".join(f"{name} {n:,}" for name, n in overview.rows.items()))
        if overview.lengths:
            _print_lengths(overview.lengths)
        if not job.has_loss:
            needs.append("a loss")
        if needs:
            print(f"{source.job} is sound; to train, it needs {' and '.join(needs)}")
        elif unloaded := overview.frozen_and_unloaded:
            print(f"{source.job} can train, but {unloaded[0]} is FROZEN AND NOT LOADED")
        else:
            print(f"{source.job} is ready to train for {overview.steps:,} steps")


def _print_lengths(lengths: "LengthSummary") -> None:
    buckets = ", ".join(f"{count:,} of length {n}" for n, count in lengths.batches.items())
    print(f"tokens in a row: {lengths.mean:,.0f} on average, {lengths.longest:,} at most")
    print(f"batches in an epoch: {buckets}; {lengths.padding:.0%} padding")


def _print_overview(overview: "Overview") -> None:
    rows = [[name, "data", str(shape), "", "", ""] for name, shape in overview.fields.items()]
    for row in overview.layers:
        parameters = f"{row.parameters:,}" if row.parameters else ""
        flops = show_count(row.flops) if row.flops else ""
        rows.append([row.name, row.type, str(row.shape or ""), parameters, flops, row.kernel])
    print_table(["layer", "type", "output", "parameters", "FLOPs", "kernel"], rows, (3, 4))
    if overview.rules:
        print()
        _print_rules(overview.rules)
    memory = ", ".join(f"{k} {show_bytes(v)}" for k, v in overview.memory.items() if k != "total")
    print(f"\nparameters: {overview.parameters:,} ({overview.trainable_parameters:,} trainable)")
    print(f"FLOPs: {show_count(overview.flops)} for one row, forward")
    print(f"memory: about {show_bytes(overview.memory['total'])} ({memory})")


def _print_rules(rules: list["RuleRow"]) -> None:
    rows = []
    for row in rules:
        given = {k: v["type"] if isinstance(v, dict) else v for k, v in row.rule.items()}
        settings = [f"{k} {str(v).lower()}" for k, v in given.items() if k not in ("match", "ndim")]
        shown = [row.selector, ", ".join(settings), f"{row.parameters:,}", show_some(row.matched)]
        rows.append([row.label, *shown])
    print_table(["rule", "matches", "sets", "parameters", "in"], rows, (3,))
    for row in rules:
        if row.overrides:
            print(f"{row.label} overrides the net's own {show_some(row.overrides)}")


@reads_job
def bench(
    source: JobSource,
    seconds: Annotated[float, Option(min=0, max=3600, help="How long to measure.")] = 3.0,
    as_json: AsJson = False,
) -> None:
    """Time a whole training step, as train would run it."""
    with command(as_json) as result:
        from singax.prepare import prepare
        from singax.profiling.bench import bench

        timing = bench(prepare(source.load()), seconds)
        result.update(asdict(timing))
        low, high = timing.quartiles_ms
        print(
            f"step_ms {timing.step_ms:.3f} (quartiles {low:.3f} to {high:.3f}, {timing.steps} steps), "
            f"{timing.samples_per_second:,.0f} samples/s; "
            f"the first step took {timing.first_step_seconds:.1f} s"
        )


def schema() -> None:
    """Print the JSON Schema of job files, for an editor."""
    with command():
        from singax.job.json_schema import json_schema

        print(json.dumps(json_schema(), indent=1))

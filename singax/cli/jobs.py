"""The commands that take a job."""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from singax.cli.options import AsJson, JobArgument, Overrides
from singax.cli.output import command, print_results, print_table, show_bytes, show_count


def init(
    folder: Annotated[Path, Argument(metavar="DIR", help="Where job.yaml is written.")],
    data: Annotated[
        Path | None, Option(metavar="FILE_OR_FOLDER", help="Fit the job to this data.")
    ] = None,
    label: Annotated[str | None, Option(metavar="COLUMN", help="The column to predict.")] = None,
    as_json: AsJson = False,
) -> None:
    """Write a commented job to start from."""
    with command(as_json) as result:
        from singax.starter import write_starter

        path = write_starter(folder, data, label)
        result["job"] = str(path)
        print(f"wrote {path}; next: singax train {path}")


def check(job: JobArgument, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Validate a job and its data; show shapes, FLOPs and memory."""
    with command(as_json) as result:
        from singax.job import load_job, prepare
        from singax.report.overview import overview
        from singax.training.warm_start import initial_weights

        setup = prepare(load_job(job, overrides or ()))
        initial_weights(setup.job, setup.net)
        found = overview(setup)
        result.update(asdict(found))
        rows = [[name, "data", str(shape), "", "", ""] for name, shape in found.fields.items()]
        for row in found.layers:
            counts = (
                f"{row.parameters:,}" * bool(row.parameters),
                show_count(row.flops) * bool(row.flops),
            )
            rows.append([row.name, row.type, str(row.shape or ""), *counts, row.kernel])
        print_table(["layer", "type", "output", "parameters", "FLOPs", "kernel"], rows, (3, 4))
        memory = ", ".join(f"{k} {show_bytes(v)}" for k, v in found.memory.items() if k != "total")
        print(f"\nparameters: {found.parameters:,} ({found.trainable_parameters:,} trainable)")
        print(f"FLOPs: {show_count(found.flops)} for one row, forward")
        print(f"memory: about {show_bytes(found.memory['total'])} ({memory})")
        print("rows: " + ", ".join(f"{name} {count:,}" for name, count in found.rows.items()))
        print(f"{job} is ready to train for {found.steps:,} steps")


def train(
    job: JobArgument,
    out: Annotated[
        Path | None, Option(metavar="RUN", help="The run folder; by default a new one in runs/.")
    ] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Train a job; the same command again resumes.

    JOB may also be a run folder, which then resumes in place.
    """
    with command(as_json) as result:
        from singax.api import train_in_folder
        from singax.training.console import progress_display

        _, folder, summary = train_in_folder(
            job, overrides or (), out, [progress_display(sys.stdout)]
        )
        result.update(
            {k: v for k, v in asdict(summary).items() if v is not None}, run=str(folder.path)
        )
        ending = "stopped early" if summary.stopped_early else "finished"
        chosen = (
            "last checkpoint"
            if summary.best_step is None
            else f"best checkpoint, step {summary.best_step}"
        )
        print(f"{folder} {ending} at step {summary.step}; results of the {chosen}:")
        held_out = {name: found for name, found in summary.metrics.items() if name != "train"}
        print_results(held_out or summary.metrics, {})


def bench(
    job: JobArgument,
    seconds: Annotated[float, Option(min=0, max=3600, help="How long to measure.")] = 3.0,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Time a whole training step, as train would run it."""
    with command(as_json) as result:
        from singax.job import load_job, prepare
        from singax.training.bench import bench

        timing = bench(prepare(load_job(job, overrides or ())), seconds)
        result.update(asdict(timing))
        low, high = timing.quartiles_ms
        print(
            f"step_ms {timing.step_ms:.3f} (quartiles {low:.3f} to {high:.3f}, {timing.steps} steps), "
            f"{timing.samples_per_second:,.0f} samples/s; "
            f"the first step took {timing.first_step_seconds:.1f} s"
        )


def schema() -> None:
    """Print the JSON Schema of job files, for an editor."""
    from singax.job.json_schema import json_schema

    print(json.dumps(json_schema(), indent=1))

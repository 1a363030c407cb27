"""The commands that take a job."""

import json
import shlex
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from singax.base.units import show_bytes, show_count
from singax.cli.options import AsJson, JobSource, reads_job
from singax.cli.output import command, print_table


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

        path, guesses = write_starter(folder, data, label)
        result.update(job=str(path), guesses=guesses)
        print(f"wrote {path}" + ", with these guesses:" * bool(guesses))
        for guess in guesses:
            print(f"  - {guess}")
        print(f"next: singax train {shlex.quote(str(path))}")


@reads_job
def check(source: JobSource, as_json: AsJson = False) -> None:
    """Validate a job and its data; show shapes, FLOPs and memory."""
    with command(as_json) as result:
        from singax.prepare import prepare
        from singax.prepare.warm_start import initial_weights
        from singax.profiling.summary import overview

        job = source.load()
        prepared = prepare(job, trains=job.has_loss or not (job.origin or job.lacks_data))
        initial_weights(prepared.job, prepared.net)
        found = overview(prepared)
        result.update(asdict(found), rows={} if job.lacks_data else found.rows)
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
        if not job.lacks_data:
            print("rows: " + ", ".join(f"{name} {count:,}" for name, count in found.rows.items()))
        needs = ["data"] * job.lacks_data + ["a loss"] * (not job.has_loss)
        ready = f"ready to train for {found.steps:,} steps"
        print(
            f"{source.job} is",
            f"sound; to train, it needs {' and '.join(needs)}" if needs else ready,
        )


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
    from singax.job.json_schema import json_schema

    print(json.dumps(json_schema(), indent=1))

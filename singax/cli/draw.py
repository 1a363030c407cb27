"""``singax draw``: write a net's graph as SVG or JSON."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

from singax.base.errors import InputError
from singax.cli.options import AsJson, JobSource, reads_job
from singax.cli.output import command


@reads_job
def draw(
    source: JobSource,
    output: Annotated[
        Path | None,
        Option(metavar="FILE", help="An .svg or a .json; by default JOB's name with .svg, here."),
    ] = None,
    depth: Annotated[
        int | None, Option(metavar="N", min=0, help="Open this many levels of blocks.")
    ] = None,
    phase: Annotated[
        Literal["train", "validation", "test"], Option(help="Which variant of the net.")
    ] = "train",
    as_json: AsJson = False,
) -> None:
    """Draw the net, with its shapes, blocks, partitions and stages."""
    with command(as_json) as result:
        from singax.drawing.drawing import check_suffix, draw

        job_file = Path(source.job).resolve()
        output = output or Path(f"{job_file.stem}.svg")
        check_suffix(output)
        if output.resolve() == job_file:
            raise InputError(f"{output} is the job itself", hint="give another --output")
        draw(source.load(), phase=phase, depth=depth).save(output)
        result["output"] = str(output)
        print(f"wrote {output}")

"""``singax draw``: write a net's graph as SVG or JSON."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Option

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

        output = output or Path(f"{Path(source.job).resolve().stem}.svg")
        check_suffix(output)
        draw(source.load(), phase=phase, depth=depth).save(output)
        result["output"] = str(output)
        print(f"wrote {output}")

"""``singax report``: write an HTML page about one run or several."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from singax.base.notices import already_shown
from singax.cli.options import AsJson
from singax.cli.output import command


def report(
    runs: Annotated[
        list[str], Argument(metavar="RUN...", help="A run folder, or several to compare.")
    ],
    output: Annotated[Path, Option(metavar="FILE", help="The .html file.")] = Path("report.html"),
    rows: Annotated[
        int, Option(min=1, metavar="N", help="Evaluate the model on at most this many rows.")
    ] = 10_000,
    timing: Annotated[
        bool, Option("--timing/--no-timing", help="Time each layer on this machine.")
    ] = True,
    as_json: AsJson = False,
) -> None:
    """Write one HTML page with a run's curves, net, mistakes and times. It works offline."""
    with command(as_json) as result:
        from singax.report import write_report

        left_out = write_report(runs, output, rows=rows, timing=timing)
        result.update(output=str(output), left_out=left_out)
        already_shown(f"left out: {line}" for line in left_out)
        for line in left_out:
            print(f"left out: {line}")
        print(f"wrote {output}")

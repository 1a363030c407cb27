"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

JobArgument = Annotated[
    Path, Argument(metavar="JOB", help="A job file (YAML or JSON), or a folder with a job.yaml.")
]
RunArgument = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a key, as in updater.lr=0.1. Repeats."),
]
AsJson = Annotated[
    bool, Option("--json", help="Print one JSON object, and everything else on standard error.")
]
Checkpoint = Annotated[
    str | None,
    Option(
        metavar="best|last|STEP",
        help="By default the best where there is validation data, and otherwise the last.",
    ),
]

"""The arguments and options that several commands share."""

import dataclasses
import functools
import inspect
import logging
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from singax.base.errors import InputError
from singax.base.files import shell_word

if TYPE_CHECKING:
    from singax.job import Job

log = logging.getLogger("singax")

_DATA_SUFFIXES = (".csv", ".tsv", ".parquet", ".npz", ".tar", ".gz")

RunArgument = Annotated[
    str, Argument(metavar="RUN", help="A run folder, or a folder that convert wrote.")
]
Overrides = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a key, as in updater.lr=0.1. Repeats."),
]
TextEncoding = Annotated[
    str | None,
    Option(metavar="NAME", help="The data file's encoding, such as cp1251, shift_jis or gbk."),
]
Sheet = Annotated[str | None, Option(metavar="NAME", help="The sheet of a workbook.")]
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


def _option(flag: str, metavar: str, text: str) -> Any:
    return Option(flag, metavar=metavar, help=text)


@dataclasses.dataclass(frozen=True)
class JobSource:
    """A job as the command line gives it: a file, and the options on how to read it."""

    job: Annotated[
        str,
        Argument(
            metavar="JOB",
            help="A job (YAML or JSON) or its folder, a Caffe net or solver, or a SINGA job.",
        ),
    ]
    set: Overrides = None
    data: Annotated[
        Path | None, _option("--data", "FRAGMENT", "A YAML file whose data replaces the job's.")
    ] = None
    weights: Annotated[
        list[Path] | None,
        _option("--weights", "FILE", "Start from these, by layer name. Repeats; later ones win."),
    ] = None
    root: Annotated[
        Path | None, _option("--root", "DIR", "Caffe, SINGA: where the file's paths start.")
    ] = None
    input_shape: Annotated[
        str | None, _option("--input-shape", "C,H,W", "Caffe, SINGA: one row of the input.")
    ] = None
    until: Annotated[
        str | None, _option("--until", "BLOB", "Caffe, SINGA: leave out what comes after this.")
    ] = None
    map_layer: Annotated[
        list[str] | None,
        _option("--map-layer", "THEIRS=OURS", "Caffe, SINGA: our type for a layer. Repeats."),
    ] = None
    stage: Annotated[
        list[str] | None, _option("--stage", "NAME", "Caffe: a stage of the net. Repeats.")
    ] = None
    level: Annotated[int | None, _option("--level", "N", "Caffe: the level of the net.")] = None
    cluster: Annotated[
        Path | None, _option("--cluster", "FILE", "SINGA: the cluster half of an early job.")
    ] = None

    def load(self, training: bool = False) -> "Job":
        """Load the job. Except for ``training``, an imported net's data and weights may be absent."""
        from singax.loading import load_for_inspection, load_for_training, without_missing_weights

        if training:
            return load_for_training(self.job, self.set or (), **self.options())
        job = load_for_inspection(self.job, self.set or (), **self.options())
        return job if self.weights else without_missing_weights(job)

    def options(self) -> dict[str, Any]:
        """The command line's flags as keyword arguments of `singax.load_job`."""
        pairs = [text.partition("=") for text in self.map_layer or ()]
        if not all(theirs and ours.strip() for theirs, _, ours in pairs):
            raise InputError("--map-layer takes THEIRS=OURS", hint="as in --map-layer ReLU6=relu6")
        layers = {theirs: ours for theirs, _, ours in pairs}
        if twice := next((theirs for theirs, _, ours in pairs if layers[theirs] != ours), None):
            log.warning('--map-layer maps %s twice; the last is used, "%s"', twice, layers[twice])
        # Under init and eval, the same flag takes the data itself.
        if self.data and (os.path.isdir(self.data) or self.data.suffix.lower() in _DATA_SUFFIXES):  # noqa: PTH112
            raise InputError(
                f"--data takes a YAML file with a data section here, and {self.data} is not one",
                hint=f"`singax init DIR --data {shell_word(self.data)}` writes one to start from",
            )
        same = ("data", "weights", "root", "until", "level", "cluster")
        return {name: getattr(self, name) for name in same} | {
            "input_shape": self.input_shape and whole_numbers(self.input_shape, "--input-shape"),
            "layers": layers,
            "stages": self.stage,
        }

    def argv(self) -> list[str]:
        """The command-line arguments that give a child process the same job."""
        argv = [self.job]
        for field in dataclasses.fields(self)[1:]:
            if (value := getattr(self, field.name)) is not None:
                values = value if isinstance(value, list) else [value]
                argv += [f"--{field.name.replace('_', '-')}={one}" for one in values]
        return argv


def whole_numbers(text: str, flag: str) -> tuple[int, ...]:
    """Parse a flag's list of positive integers, written as ``3,32,32`` or ``3x32x32``."""
    parts = re.split(r"\s*[,x ]\s*", text.strip("[]() ").lower())
    if not all(re.fullmatch(r"0*[1-9][0-9]{0,8}", part) for part in parts):
        raise InputError(f'{flag} takes whole numbers above 0 with commas between, not "{text}"')
    return tuple(map(int, parts))


def reads_job(function: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command whose first parameter is a `JobSource`, giving it that class's flags."""
    job, *shared = inspect.signature(JobSource).parameters.values()
    _, *own = inspect.signature(function).parameters.values()
    parameters = [p.replace(kind=p.KEYWORD_ONLY) for p in (job, *own, *shared)]

    @functools.wraps(function)
    def run(**given: Any) -> None:
        function(JobSource(**{p.name: given.pop(p.name) for p in (job, *shared)}), **given)

    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run

"""The ``cluster.slurm`` section of a job: the resources to request from Slurm."""

import re
from typing import Annotated, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from singax.base.options import ONE_OR_LIST, Bytes, Count, Natural, Options

_WRITTEN_FROM_KEYS = {
    "partition": "partition",
    "account": "account",
    "nodes": "nodes",
    "gpus-per-node": "gpus",
    "cpus-per-task": "cpus",
    "mem": "memory",
    "time": "time",
    "signal": "notice",
    "requeue": "requeues",
    "no-requeue": "requeues",
}
_RESERVED = {"ntasks", "ntasks-per-node", "output", "error", "array", "wrap"}


def time_limit_seconds(text: str) -> int:
    """Convert a time limit in any of Slurm's six formats to seconds.

    >>> [time_limit_seconds(text) for text in ("90", "1:30", "1:30:00", "1-2")]
    [5400, 90, 5400, 93600]
    """
    match = re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,7}(?::\d{1,2}){0,2})", text, re.ASCII)
    if not match:
        raise ValueError("it should be minutes, hours:minutes:seconds or days-hours, as in 4:00:00")
    days, parts = match[1], [int(part) for part in match[2].split(":")]
    units = (3600, 60, 1) if days or len(parts) == 3 else (60, 1)
    return int(days or 0) * 86400 + sum(n * unit for n, unit in zip(parts, units, strict=False))


def _time_limit(text: str) -> str:
    time_limit_seconds(text)
    return text


def _one_line(text: str) -> str:
    if not text.strip() or not text.isprintable():
        raise ValueError("it should be one line of printable text")
    return text


def _gpus(text: str) -> str:
    if not re.fullmatch(r"([\w.-]+:)?[1-9]\d{0,3}", text, re.ASCII):
        raise ValueError("it should be a count, or a type and a count as in a100:4")
    return text


def _sbatch_option(text: str) -> str:
    match = re.fullmatch(r"--([a-z][a-z-]*)(=.+)?", _one_line(text))
    if not match:
        raise ValueError("it should be one long option of sbatch, as in --qos=high")
    if match[1] in _WRITTEN_FROM_KEYS:
        raise ValueError(f"--{match[1]} is written from the key {_WRITTEN_FROM_KEYS[match[1]]}")
    if match[1] in _RESERVED:
        raise ValueError(f"--{match[1]} would clash with the tasks and the log that singax sets up")
    return text


def _shell_code(text: str) -> str:
    if "\0" in text:
        raise ValueError("it should be text")
    return text.replace("\r\n", "\n")  # sbatch refuses a script with DOS line ends


_OrNumber = BeforeValidator(
    lambda value: str(value) if type(value) is int else value, json_schema_input_type=str | int
)
_Line = Annotated[str, AfterValidator(_one_line), _OrNumber]


class SlurmSection(Options):
    """What ``singax launch --slurm`` requests from Slurm. Unset keys take the site's defaults."""

    partition: _Line | None = None
    """The Slurm partition (queue), or several separated by commas."""
    account: _Line | None = None
    """The Slurm account to charge."""
    nodes: Count = 1
    """The number of nodes. Each runs one process, unless ``--processes`` asks for more."""
    gpus: Annotated[str, AfterValidator(_gpus), _OrNumber] | None = None
    """The GPUs on each node: a count, or a type and a count as in ``a100:4``."""
    cpus: Count | None = None
    """The number of CPU cores for each process."""
    memory: Annotated[Bytes, Field(ge=2**20)] | None = None
    """The memory on each node, such as ``64GiB``."""
    time: Annotated[str, AfterValidator(_time_limit), _OrNumber] | None = None
    """The time limit of one allocation: minutes, ``hours:minutes:seconds`` or ``days-hours``."""
    notice: Annotated[Count, Field(le=65535)] = 120
    """How many seconds before the time limit the run saves a checkpoint and requeues itself."""
    requeues: Natural = 100
    """The most times that the run may be requeued."""
    setup: Annotated[tuple[Annotated[str, AfterValidator(_shell_code)], ...], ONE_OR_LIST] = ()
    """Lines of Bash that run before the processes start, such as ``module load cuda``."""
    options: Annotated[tuple[Annotated[str, AfterValidator(_sbatch_option)], ...], ONE_OR_LIST] = ()
    """Extra ``sbatch`` options, such as ``--qos=high``."""

    @model_validator(mode="after")
    def _time_to_train(self) -> Self:
        # Slurm sends the notice up to a minute early.
        if self.time and 0 < (limit := time_limit_seconds(self.time)) <= self.notice + 60:
            raise ValueError(
                f"the time limit of {limit} s leaves none to train in: the notice comes "
                f"{self.notice} to {self.notice + 60} s before it; raise time or lower notice"
            )
        return self

"""The options that send a command's work to Slurm. Most replace a key of ``cluster.slurm``."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Annotated, Any

from typer import Option

from singax.base.errors import InputError


def _flag(metavar: str, text: str) -> Any:
    return Option(metavar=metavar, help=f"Slurm: {text}")


@dataclass(frozen=True)
class SlurmFlags:
    slurm: Annotated[bool, Option("--slurm", help="Submit a batch script to Slurm instead.")] = (
        False
    )
    dry_run: Annotated[bool, Option("--dry-run", help="Slurm: just print the script.")] = False
    partition: Annotated[str | None, _flag("NAME", "the queue.")] = None
    account: Annotated[str | None, _flag("NAME", "the account to charge.")] = None
    nodes: Annotated[int | None, _flag("N", "how many nodes.")] = None
    gpus: Annotated[str | None, _flag("[TYPE:]N", "GPUs on each node.")] = None
    cpus: Annotated[int | None, _flag("N", "cores for each process.")] = None
    memory: Annotated[str | None, _flag("SIZE", "memory on each node.")] = None
    time: Annotated[str | None, _flag("H:MM:SS", "the time limit of one turn.")] = None
    notice: Annotated[int | None, _flag("SECONDS", "save and requeue this long before it.")] = None
    requeues: Annotated[int | None, _flag("N", "requeue at most this often.")] = None
    setup: Annotated[list[str] | None, _flag("LINE", "Bash to run first. Repeats.")] = None
    sbatch: Annotated[list[str] | None, _flag("--OPTION=VALUE", "for sbatch. Repeats.")] = None

    def keys(self) -> dict[str, Any]:
        """The flags that the user gave, by their keys in ``cluster.slurm``."""
        found = {name: value for name, value in asdict(self).items() if value not in (None, [])}
        slurm, dry_run = found.pop("slurm"), found.pop("dry_run")
        if not slurm and (stray := [*found, *["dry-run"] * dry_run]):
            raise InputError(f"--{stray[0]} goes with --slurm", hint="add --slurm, or leave it out")
        return {"options" if name == "sbatch" else name: value for name, value in found.items()}


def submits(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command, in the place of its parameter ``flags``, every field of `SlurmFlags`."""
    shared = inspect.signature(SlurmFlags).parameters
    own = [p for p in inspect.signature(function).parameters.values() if p.name != "flags"]

    @functools.wraps(function)
    def run(*arguments: Any, **given: Any) -> None:
        flags = SlurmFlags(**{name: given.pop(name) for name in shared})
        function(*arguments, flags=flags, **given)

    run.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return run

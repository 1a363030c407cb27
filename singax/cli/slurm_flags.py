"""The Slurm options that ``singax launch`` and ``singax sweep`` share."""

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
    """The values of ``--slurm``, ``--dry-run`` and the flags that override ``cluster.slurm``."""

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
    time: Annotated[str | None, _flag("H:MM:SS", "the time limit, anew after each requeue.")] = None
    notice: Annotated[
        int | None, _flag("SECONDS", "save and requeue this long before the limit.")
    ] = None
    requeues: Annotated[int | None, _flag("N", "requeue at most this often.")] = None
    setup: Annotated[list[str] | None, _flag("LINE", "Bash to run first. Repeats.")] = None
    sbatch: Annotated[list[str] | None, _flag("--OPTION=VALUE", "for sbatch. Repeats.")] = None

    def overrides(self) -> dict[str, Any]:
        """The values of the flags that were given, by their keys in ``cluster.slurm``.

        Raises:
            InputError: One of them was given without ``--slurm``.
        """
        given = {name: value for name, value in asdict(self).items() if value not in (None, [])}
        del given["slurm"], given["dry_run"]
        if not self.slurm and (given or self.dry_run):
            flag = next(iter(given), "dry-run")
            raise InputError(f"--{flag} goes with --slurm", hint="add --slurm, or leave it out")
        return {"options" if name == "sbatch" else name: value for name, value in given.items()}


def with_slurm_flags(function: Callable[..., None]) -> Callable[..., None]:
    """Decorate a command so that Typer sees one option for each `SlurmFlags` field, not ``flags``."""
    shared = inspect.signature(SlurmFlags).parameters
    own = [p for p in inspect.signature(function).parameters.values() if p.name != "flags"]

    @functools.wraps(function)
    def run(*arguments: Any, **given: Any) -> None:
        flags = SlurmFlags(**{name: given.pop(name) for name in shared})
        function(*arguments, flags=flags, **given)

    run.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    return run

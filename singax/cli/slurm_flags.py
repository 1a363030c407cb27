"""The options of ``singax launch --slurm``. Each replaces a key of ``cluster.slurm``."""

from typing import Annotated, Any

from typer import Option

from singax.base.errors import InputError

Slurm = Annotated[bool, Option("--slurm", help="Submit a batch script to Slurm instead.")]
DryRun = Annotated[bool, Option("--dry-run", help="Slurm: print the script, and submit nothing.")]
Partition = Annotated[str | None, Option(metavar="NAME", help="Slurm: the queue.")]
Account = Annotated[str | None, Option(metavar="NAME", help="Slurm: the account to charge.")]
Nodes = Annotated[int | None, Option(metavar="N", help="Slurm: how many nodes.")]
Gpus = Annotated[str | None, Option(metavar="[TYPE:]N", help="Slurm: GPUs on each node.")]
Cpus = Annotated[int | None, Option(metavar="N", help="Slurm: cores for each process.")]
Memory = Annotated[str | None, Option(metavar="SIZE", help="Slurm: memory on each node.")]
Time = Annotated[str | None, Option(metavar="H:MM:SS", help="Slurm: the time limit of one turn.")]
Notice = Annotated[
    int | None, Option(metavar="SECONDS", help="Slurm: save and requeue this long before it.")
]
Requeues = Annotated[int | None, Option(metavar="N", help="Slurm: requeue at most this often.")]
Setup = Annotated[
    list[str] | None, Option(metavar="LINE", help="Slurm: a line of Bash to run first. Repeats.")
]
Sbatch = Annotated[
    list[str] | None,
    Option(metavar="--OPTION=VALUE", help="Slurm: a further option of sbatch. Repeats."),
]


def given(slurm: bool, dry_run: bool, **flags: Any) -> dict[str, Any]:
    """The flags that the user gave, by their keys in ``cluster.slurm``."""
    found = {name: value for name, value in flags.items() if value not in (None, [])}
    if not slurm and (stray := [*found, *["dry-run"] * dry_run]):
        raise InputError(f"--{stray[0]} goes with --slurm", hint="add --slurm, or leave it out")
    return {"options" if name == "sbatch" else name: value for name, value in found.items()}

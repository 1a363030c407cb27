"""``status.json``: how far a run has come and how it ended. Reading it needs no JAX."""

import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, TypeAlias

from singax.base.errors import InputError
from singax.base.locks import is_locked
from singax.base.stored import read_stored, write_stored

FORMAT = 1
FILE = "status.json"
MAX_DEPTH = 4
"""How many levels of folders `find_runs` goes down."""

State: TypeAlias = Literal[
    "running", "finished", "stopped", "diverged", "failed", "damaged", "converted"
]


@dataclass(frozen=True)
class Result:
    """The metrics on one data set at one step. One that is not finite is None."""

    set: str
    step: int
    metrics: dict[str, float | None]

    def shown(self, name: str) -> str:
        return "nan" if (value := self.metrics.get(name)) is None else f"{value:.4g}"


@dataclass(frozen=True)
class Status:
    """Where a run stands.

    Attributes:
        result: The best validation so far. Without validation data, the latest test, or else the
            latest record of training.
        monitor: The validation result that says which is the best.
        error: Why it has diverged, failed or is damaged, in one line.
    """

    state: State
    name: str | None = None
    step: int | None = None
    total_steps: int | None = None
    result: Result | None = None
    monitor: str | None = None
    error: str | None = None

    @property
    def progress(self) -> str:
        return "" if self.step is None else f"{self.step:,}/{self.total_steps or 0:,}"

    @property
    def outcome(self) -> str:
        """The result in words, with the monitored metric first."""
        if not (result := self.result):
            return ""
        names = sorted(result.metrics, key=lambda name: name != self.monitor)
        values = ", ".join(f"{name} {result.shown(name)}" for name in names)
        kind = "best validation" if result.set == "validation" else f"last {result.set}"
        return f"{kind}: {values} (step {result.step:,})"


def write_status(folder: Path, status: Status) -> None:
    write_stored(folder / FILE, asdict(status), FORMAT)


def read_status(folder: Path, *, local: bool = True) -> Status | None:
    """None where there is no run. Of a folder that is not ``local``, the lock cannot be seen."""
    if not _is_file(folder / "run.json"):
        if _is_file(folder / "model.json") and _is_file(folder / "job.yaml"):
            return Status("converted")
        return Status("damaged", error="it has no run.json") if _is_file(folder / FILE) else None
    # The lock comes first: a run writes how it has ended before it lets go.
    running = is_locked(folder)
    try:
        read_stored(folder / "run.json", dict, math.inf)
        stored = _is_file(folder / FILE)
        status = read_stored(folder / FILE, Status, FORMAT) if stored else Status("stopped")
    except InputError as error:
        return Status("damaged", error=str(error).partition("\n")[0])
    if running:
        return replace(status, state="running", error=None)
    if local and status.state == "running":
        return replace(status, state="stopped")
    if local and status.state == "finished" and not any(folder.glob("checkpoints/[0-9]*")):
        return replace(status, state="damaged", error="its checkpoints are gone")
    return status


def find_runs(folder: Path, depth: int = MAX_DEPTH) -> Iterator[tuple[Path, Status]]:
    """The folder itself if it is a run, or else the runs below it, by name."""
    if status := read_status(folder):
        yield folder, status
    elif depth:
        _, names, _ = next(os.walk(folder), ("", list[str](), ()))
        for name in sorted(names, key=_by_number):
            if not name.startswith("."):
                yield from find_runs(folder / name, depth - 1)


def _by_number(name: str) -> tuple[int, str]:
    number = name.partition("-")[0]
    return int(number) if number.isdecimal() else -1, name


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (it is false where Path raises)

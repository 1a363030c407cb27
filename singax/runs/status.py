"""``status.json``: how far a run has come and how it ended. Reading it needs no JAX."""

import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal, TypeAlias

from singax.base.errors import InputError
from singax.base.locks import is_locked
from singax.base.stored import read_stored, write_stored
from singax.runs.history import distinct_results

FORMAT = 1
FILE = "status.json"
MAX_DEPTH = 4
"""How many levels of subfolders `find_runs` searches."""

State: TypeAlias = Literal[
    "running", "finished", "stopped", "diverged", "failed", "damaged", "converted"
]


@dataclass(frozen=True)
class Result:
    """A run's metrics on one data set at one step. A value that is not finite is None."""

    set: str
    step: int
    metrics: dict[str, float | None]

    def shown(self, name: str) -> str:
        """Format one metric with four significant digits."""
        return "nan" if (value := self.metrics.get(name)) is None else f"{value:.4g}"


@dataclass(frozen=True)
class Status:
    """The content of ``status.json``: a run's state, progress and headline result.

    Attributes:
        name: The job's name.
        result: The best validation so far. Without validation data, the latest test, or else the
            latest training record.
        monitor: The validation metric that decides which checkpoint is the best.
        error: Why the run has diverged, failed or is damaged, in one line.
        losses: The names of the net's loss layers.
        tests: Once training has ended, each test set's metrics at the checkpoint that is used.
    """

    state: State
    name: str | None = None
    step: int | None = None
    total_steps: int | None = None
    result: Result | None = None
    monitor: str | None = None
    error: str | None = None
    losses: tuple[str, ...] = ()
    tests: dict[str, dict[str, float | None]] = field(default_factory=dict)

    @property
    def progress(self) -> str:
        """The steps done and planned as text, such as ``1,200/5,000``."""
        return "" if self.step is None else f"{self.step:,}/{self.total_steps or 0:,}"

    @property
    def outcome(self) -> str:
        """The headline result as a line of text, with the monitored metric first."""
        if not (result := self.result):
            return ""
        shown = distinct_results(result.metrics, self.losses)
        names = sorted(shown, key=lambda name: name != self.monitor)
        values = ", ".join(f"{name} {result.shown(name)}" for name in names)
        kind = "best validation" if result.set == "validation" else f"last {result.set}"
        return f"{kind}: {values} (step {result.step:,})"


def write_status(folder: Path, status: Status) -> None:
    write_stored(folder / FILE, asdict(status), FORMAT)


def read_status(folder: Path, *, local: bool = True) -> Status | None:
    """The status of the run or converted model in a folder, or None if it holds neither.

    The stored state is corrected by what the folder shows: a ``running`` run whose lock is free
    was killed, and so is ``stopped``.

    Args:
        local: False for the copy of a run in an object store, which has no lock or checkpoints.
    """
    if not _is_file(folder / "run.json"):
        if _is_file(folder / "model.json") and _is_file(folder / "job.yaml"):
            return Status("converted")
        return Status("damaged", error="it has no run.json") if _is_file(folder / FILE) else None
    # Check the lock before reading: a run writes its final status before it unlocks.
    running = is_locked(folder)
    try:
        read_stored(folder / "run.json", dict, math.inf)  # only to see that it is not damaged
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
    """Yield each run at or below a folder with its status, in numeric and then name order."""
    if status := read_status(folder):
        yield folder, status
    elif depth:
        _, names, _ = next(os.walk(folder), ("", list[str](), ()))
        for name in sorted(names, key=_numeric_order):
            if not name.startswith("."):
                yield from find_runs(folder / name, depth - 1)


def _numeric_order(name: str) -> tuple[int, str]:
    number = name.partition("-")[0]
    return int(number) if number.isdecimal() else -1, name


def _is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 (Path.is_file can raise)

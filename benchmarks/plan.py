"""The settings of one benchmark run, which every section receives."""

import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from benchmarks.description import Description
from benchmarks.tables import Row, Times, one_line
from benchmarks.workers import Contender, Pool, Worker, alternate
from benchmarks.workloads import Workload


@dataclass(frozen=True)
class Plan:
    """The command line's benchmark settings, the pool of worker processes and a scratch folder.

    ``seconds`` is how long each contender runs in each of the ``rounds``.
    """

    device: str
    nets: Sequence[Workload] | None
    batch: int | None
    rounds: int
    seconds: float
    compile: bool
    pool: Pool
    scratch: Path
    _descriptions: dict[str, Description] = field(default_factory=dict)

    def workloads(self, usual: Mapping[str, Workload], *, only: bool = False) -> Iterator[Workload]:
        """Yield the nets requested with ``--nets``, or else a section's ``usual`` ones.

        With ``only``, requested nets that are not among the usual ones are skipped.
        """
        for workload in self.nets or usual.values():
            if workload.name in usual or not only:
                print(f"  {time.strftime('%X')} {workload.name}", file=sys.stderr)
                yield self.sized(workload)

    def sized(self, workload: Workload) -> Workload:
        """The workload with its batch size filled in."""
        batch = self.batch or self.pool.worker("singax").call("batch_size", workload)
        return replace(workload, batch=batch)

    def describe(self, workload: Workload) -> Description:
        """The workload's layers, weights and data, from which the other frameworks build it."""
        if workload.name not in self._descriptions:
            folder = Path(tempfile.mkdtemp(dir=self.scratch))
            described = self.pool.worker("singax").call("description", workload, folder)
            self._descriptions[workload.name] = described
        return self._descriptions[workload.name]

    def start(self, contenders: Mapping[str, Contender]) -> dict[str, Worker]:
        return self.pool.start(contenders, self.device)

    def measure(self, contenders: Mapping[str, Contender]) -> Times:
        """Start the contenders, and time their steps in alternating rounds."""
        return alternate(self.start(contenders), self.rounds, self.seconds)


def shown(row: Row) -> Row:
    """Print a row at once, since its table can be minutes away."""
    print(f"    {one_line(row)}", file=sys.stderr)
    return row

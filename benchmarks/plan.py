"""The settings of one benchmark run, which every section receives."""

import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from benchmarks.workers import Contender, Pool, Worker, alternate
from benchmarks.workloads import WORKLOADS, Workload

Times = Mapping[str, Sequence[float]]
"""Each contender's seconds per step, with one value for each round."""


@dataclass(frozen=True)
class Plan:
    """The command line's benchmark settings, and the pool of worker processes.

    ``seconds`` is how long each contender runs in each of the ``rounds``.
    """

    device: str
    nets: Sequence[str] | None
    batch: int | None
    rounds: int
    seconds: float
    compile: bool
    pool: Pool

    def workloads(self, usual: Sequence[str], *, only: bool = False) -> Iterator[Workload]:
        """Yield the nets requested with ``--nets``, or else a section's ``usual`` ones.

        With ``only``, requested nets that are not among the usual ones are skipped.
        """
        for name in self.nets or usual:
            if name in usual or not only:
                print(f"  {time.strftime('%X')} {name}", file=sys.stderr)
                yield replace(WORKLOADS[name], batch=self.batch or WORKLOADS[name].batch)

    def start(self, contenders: Mapping[str, Contender]) -> dict[str, Worker]:
        return self.pool.start(contenders, self.device)

    def measure(self, contenders: Mapping[str, Contender]) -> Times:
        """Start the contenders, and time their steps in alternating rounds."""
        return alternate(self.start(contenders), self.rounds, self.seconds)

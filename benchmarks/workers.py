"""Contenders in processes of their own, and the rounds in which they take turns."""

import importlib
import itertools
import multiprocessing
import os
import resource
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from benchmarks.contenders import Run
from benchmarks.workloads import Workload

# Thread pools spin for a while after their work, on the cores that the next contender needs.
_PAUSE_SECONDS = 0.05


@dataclass(frozen=True)
class Contender:
    """The context manager ``mode`` of ``contenders/with_<framework>.py``, and what it is given.

    ``steps`` fixes the length of a turn, which otherwise goes by the clock.
    """

    framework: str
    mode: str
    workload: Workload
    options: Mapping[str, Any] = field(default_factory=dict)
    steps: int | None = None


class Worker:
    """A process with one framework in it, which keeps its compiled step from turn to turn."""

    def __init__(self, framework: str) -> None:
        self._framework = framework
        spawn = multiprocessing.get_context("spawn")
        # What a framework prints must not end up among the tables.
        self._process = ProcessPoolExecutor(1, spawn, initializer=os.dup2, initargs=(2, 1))

    def start(self, contender: Contender, device: str) -> Future[None]:
        """Begin to build and warm up a contender, in place of the one before."""
        return self._process.submit(_enter, contender, device)

    def turn(self, seconds: float) -> float:
        """Make steps for about that long; gives the seconds that one took."""
        time.sleep(_PAUSE_SECONDS)
        return self._process.submit(_turn, seconds).result()

    def call(self, function: str, *arguments: Any) -> Any:
        """The result of a function of the framework's module."""
        return self._process.submit(_call, self._framework, function, *arguments).result()

    def peak_memory(self) -> int:
        """The most bytes that the process has had resident."""
        return self._process.submit(_peak_memory).result()

    def close(self) -> None:
        with suppress(BrokenExecutor):
            self._process.submit(_leave).result()
        self._process.shutdown()


class Pool:
    """Workers, which go on to other contenders: importing a framework takes longer than a race."""

    def __init__(self) -> None:
        self._workers: dict[tuple[str, int], Worker] = {}

    def worker(self, framework: str, index: int = 0) -> Worker:
        if (framework, index) not in self._workers:
            self._workers[framework, index] = Worker(framework)
        return self._workers[framework, index]

    def start(self, contenders: Mapping[str, Contender], device: str) -> dict[str, Worker]:
        """A ready worker for each contender. A peer that cannot start is left out, with a notice."""
        places = defaultdict[str, Iterator[int]](itertools.count)
        workers = {
            k: self.worker(c.framework, next(places[c.framework])) for k, c in contenders.items()
        }
        starting = {name: workers[name].start(each, device) for name, each in contenders.items()}
        for name, start in starting.items():
            if (error := start.exception()) is None:
                continue
            if contenders[name].framework == "singax":
                raise error
            cause = str(error).strip().partition("\n")[0]
            print(f"skipping {name} on {contenders[name].workload.name}: {cause}", file=sys.stderr)
            del workers[name]
        return workers

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()


def alternate(workers: Mapping[str, Worker], rounds: int, seconds: float) -> dict[str, list[float]]:
    """Each worker's seconds per step in each round. The order reverses, so that drift cancels."""
    times: dict[str, list[float]] = {name: [] for name in workers}
    for index in range(rounds):
        for name in reversed(times) if index % 2 else times:
            times[name].append(workers[name].turn(seconds))
    return times


def fastest(workers: Mapping[str, Worker], seconds: float) -> str:
    """The winner of a short trial."""
    times = alternate(workers, 3, seconds)
    return min(times, key=lambda name: statistics.median(times[name]))


@dataclass
class _Entered:
    """What a worker process keeps between calls."""

    run: Run
    steps: int | None
    step_seconds: float


_entered: _Entered
_stack = ExitStack()


def _call(framework: str, function: str, *arguments: Any, **options: Any) -> Any:
    module = importlib.import_module(f"benchmarks.contenders.with_{framework}")
    return getattr(module, function)(*arguments, **options)


def _enter(contender: Contender, device: str) -> None:
    global _entered
    _leave()
    arguments = contender.workload, device
    run = _stack.enter_context(
        _call(contender.framework, contender.mode, *arguments, **contender.options)
    )
    run(1)  # compiles
    _entered = _Entered(run, contender.steps, 0 if contender.steps else run(1))


def _leave() -> None:
    _stack.close()


def _turn(seconds: float) -> float:
    if _entered.steps:
        return _entered.run(_entered.steps)
    steps = max(round(seconds / _entered.step_seconds), 1)
    if waking := steps // 5:  # the others have emptied the caches, and the threads sleep
        steps = max(round(seconds / _entered.run(waking)), 1)
    _entered.step_seconds = _entered.run(steps)
    return _entered.step_seconds


def _peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

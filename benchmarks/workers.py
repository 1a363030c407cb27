"""The worker processes that run the benchmarked frameworks, and their timing in rounds."""

import importlib
import itertools
import multiprocessing
import os
import resource
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.contenders import Run
from benchmarks.workloads import Workload

# Thread pools spin for a while after their work, on the cores that the next contender needs.
_PAUSE_SECONDS = 0.05
_TRIAL_ROUNDS = 3
_TRIAL_MARGIN = 1.25


@dataclass(frozen=True)
class Contender:
    """One thing to time: a framework running a workload in one mode, such as ``training``.

    ``mode`` names a context manager in ``contenders/with_<framework>.py``, which also receives
    ``options``. ``steps`` fixes the number of steps in a timed turn; by default a turn lasts a set
    time. ``environment`` holds variables that its process must start with.
    """

    framework: str
    mode: str
    workload: Workload
    options: Mapping[str, Any] = field(default_factory=dict)
    steps: int | None = None
    environment: Mapping[str, str] = field(default_factory=dict)


class Worker:
    """A subprocess that hosts one framework, and keeps its compiled step between timed turns."""

    def __init__(self, framework: str, environment: Mapping[str, str]) -> None:
        self._framework = framework
        spawn = multiprocessing.get_context("spawn")
        # What a framework prints must not end up among the tables.
        self._process = ProcessPoolExecutor(1, spawn, initializer=os.dup2, initargs=(2, 1))
        with mock.patch.dict(os.environ, environment):
            self._process.submit(int)  # The first task starts the process.

    def start(self, contender: Contender, device: str) -> Future[None]:
        """Start building and warming up a contender in the worker, replacing the previous one."""
        return self._process.submit(_enter, contender, device)

    def turn(self, seconds: float) -> float:
        """Run steps for about ``seconds``, and return the seconds per step."""
        time.sleep(_PAUSE_SECONDS)
        return self._process.submit(_turn, seconds).result()

    def call(self, function: str, *arguments: Any) -> Any:
        """Call a function of ``contenders/with_<framework>.py`` in the worker process."""
        return self._process.submit(_call, self._framework, function, *arguments).result()

    def peak_flops(self, device: str) -> float:
        """The FLOP/s of the framework's fastest float32 matrix product."""
        time.sleep(_PAUSE_SECONDS)
        return self.call("peak", device)

    def peak_memory(self) -> int:
        """The worker process's peak resident memory, in bytes."""
        return self._process.submit(_peak_memory).result()

    def close(self) -> None:
        with suppress(BrokenExecutor):
            self._process.submit(_leave).result()
        self._process.shutdown()


class Pool:
    """Reusable worker processes, since importing a framework takes longer than timing it."""

    def __init__(self) -> None:
        self._workers: dict[tuple[Any, ...], Worker] = {}
        self._started: list[Contender] = []

    def worker(
        self, framework: str, index: int = 0, environment: Mapping[str, str] | None = None
    ) -> Worker:
        key = framework, index, *(environment or {}).items()
        if key not in self._workers:
            self._workers[key] = Worker(framework, environment or {})
        return self._workers[key]

    def has_run(self, contender: Contender) -> bool:
        """Whether the contender has been started before, for turns of any length."""
        return any(replace(each, steps=contender.steps) == contender for each in self._started)

    def start(self, contenders: Mapping[str, Contender], device: str) -> dict[str, Worker]:
        """Warm up a worker for each contender. Another framework that fails to start is skipped."""
        self._started += contenders.values()
        places = defaultdict[str, Iterator[int]](itertools.count)
        workers = {
            name: self.worker(each.framework, next(places[each.framework]), each.environment)
            for name, each in contenders.items()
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
    """Time the workers in turn, and return each one's seconds per step in each round.

    The order reverses from round to round, so that drift in the machine's speed cancels.
    """
    times: dict[str, list[float]] = {name: [] for name in workers}
    for index in range(rounds):
        for name in reversed(times) if index % 2 else times:
            times[name].append(workers[name].turn(seconds))
    return times


def ranked(workers: Mapping[str, Worker], seconds: float) -> list[str]:
    """The workers' names, fastest first, by their best turn in a short trial.

    One that is far behind takes no more turns.
    """
    best, close = dict.fromkeys(workers, float("inf")), list(workers)
    for _ in range(_TRIAL_ROUNDS):
        if len(close) > 1:
            best |= {name: min(best[name], workers[name].turn(seconds)) for name in close}
            close = [name for name in close if best[name] < _TRIAL_MARGIN * min(best.values())]
    return sorted(best, key=best.__getitem__)


@dataclass
class _Entered:
    """The active contender's state, which a worker process keeps between calls."""

    run: Run
    steps: int | None
    step_seconds: float | None = None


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
    _entered = _Entered(run, contender.steps)


def _leave() -> None:
    _stack.close()


def _turn(seconds: float) -> float:
    if _entered.steps:
        return _entered.run(_entered.steps)
    if _entered.step_seconds is None:
        _entered.step_seconds = _entered.run(1)
        if _entered.step_seconds >= seconds:  # That step was a whole turn.
            return _entered.step_seconds
    steps = max(round(seconds / _entered.step_seconds), 1)
    if warmup_steps := steps // 5:  # CPU caches are cold and threads asleep by now
        steps = max(round(seconds / _entered.run(warmup_steps)), 1)
    _entered.step_seconds = _entered.run(steps)
    return _entered.step_seconds


def _peak_memory() -> int:
    with suppress(OSError):  # Linux's ru_maxrss can be that of the parent process.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

"""Timing whole training steps, as `singax train` runs them."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax

from singax.job import Setup
from singax.training.computing import computing
from singax.training.program import Program

_WARM_UP_SECONDS = 0.3
_ROUND_SECONDS = 0.05


@dataclass(frozen=True)
class Timing:
    """``step_ms`` is the median over rounds of consecutive steps; the quartiles give its spread."""

    step_ms: float
    quartiles_ms: tuple[float, float]
    samples_per_second: float
    first_step_seconds: float
    steps: int


@contextmanager
def stepper(setup: Setup) -> Iterator[Callable[[int], float]]:
    """A function that makes at least that many steps and gives the seconds that one took."""
    program = Program(setup)
    state, together = program.initial({}), program.steps_per_dispatch

    def run(steps: int) -> float:
        nonlocal state
        calls, started = -(-steps // together), time.perf_counter()
        for _ in range(calls):
            state = program.advance(state, [next(batches) for _ in range(together)])
        jax.block_until_ready(state)
        return (time.perf_counter() - started) / (calls * together)

    with program.feed(0) as batches:
        yield run


@computing()
def bench(setup: Setup, seconds: float) -> Timing:
    with stepper(setup) as run:
        first, estimate = run(1), run(1)
        estimate = run(max(int(_WARM_UP_SECONDS / estimate), 1))
        steps = max(int(_ROUND_SECONDS / estimate), 1)
        deadline, rounds = time.perf_counter() + seconds, list[float]()
        while len(rounds) < 5 or time.perf_counter() < deadline:
            rounds.append(1e3 * run(steps))
    low, median, high = statistics.quantiles(rounds)
    speed = 1e3 * setup.job.train.batch_size / median
    return Timing(median, (low, high), speed, first, steps * len(rounds))

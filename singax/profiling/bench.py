"""``singax bench``: timing whole training steps, as ``singax train`` runs them."""

import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax

from singax.compiler.runtime import managed_runtime
from singax.prepare import PreparedJob
from singax.training.compiled_step import CompiledStep, synchronous

_WARM_UP_SECONDS = 0.3
_ROUND_SECONDS = 0.05


@dataclass(frozen=True)
class Timing:
    """The measured time of a training step.

    Attributes:
        step_ms: The median over rounds of consecutive steps; ``quartiles_ms`` gives the spread.
        first_step_seconds: The first step alone, which includes compiling.
        steps: How many steps were timed.
    """

    step_ms: float
    quartiles_ms: tuple[float, float]
    samples_per_second: float
    first_step_seconds: float
    steps: int


@contextmanager
def stepper(prepared: PreparedJob) -> Iterator[Callable[[int], float]]:
    """Yield a function that trains for at least a given number of steps and returns seconds a step."""
    step = CompiledStep(prepared)

    def run(steps: int) -> float:
        made, started = 0, time.perf_counter()
        while made < steps:
            made += runner.advance(step.steps_per_dispatch)
        jax.block_until_ready(runner.state)
        return (time.perf_counter() - started) / made

    with synchronous(step, step.initialize({})) as runner:
        yield run


@managed_runtime()
def bench(prepared: PreparedJob, seconds: float) -> Timing:
    """Time the training step for about ``seconds``, after a warm-up. Nothing is saved."""
    with stepper(prepared) as run:
        first, estimate = run(1), run(1)
        estimate = run(max(int(_WARM_UP_SECONDS / estimate), 1))
        steps = max(int(_ROUND_SECONDS / estimate), 1)
        deadline, rounds = time.perf_counter() + seconds, list[float]()
        while len(rounds) < 5 or time.perf_counter() < deadline:
            rounds.append(1e3 * run(steps))
    low, median, high = statistics.quantiles(rounds)
    speed = 1e3 * prepared.job.train.batch_size / median
    return Timing(median, (low, high), speed, first, steps * len(rounds))

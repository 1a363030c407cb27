"""``singax bench``: timing whole training steps, as ``singax train`` runs them."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax
import numpy as np

from singax.compiler.runtime import managed_runtime
from singax.prepare import PreparedJob
from singax.training.compiled_step import CompiledStep, SynchronousRunner, synchronous
from singax.training.loader import Loader

_WARM_UP_SECONDS = 0.3
_ROUND_SECONDS = 0.05
_TYPICAL_BATCHES = 4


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


def typical_rows(prepared: PreparedJob, count: int = _TYPICAL_BATCHES) -> np.ndarray | None:
    """The rows of ``count`` batches whose lengths are evenly spaced quantiles of an epoch's.

    Returns None if all batches have one length.
    """
    if not prepared.buckets or len(prepared.buckets.lengths) == 1:
        return None
    rows = Loader(prepared).row_numbers(np.arange(prepared.steps_per_epoch))
    order = np.argsort(prepared.buckets.row_lengths[rows].sum(1), kind="stable")
    return np.asarray(rows[order[(2 * np.arange(count) + 1) * len(order) // (2 * count)]])


@contextmanager
def stepper(
    prepared: PreparedJob, rows: np.ndarray | None = None
) -> Iterator[Callable[[int], float]]:
    """Yield a function that trains for at least a given number of steps and returns seconds a step.

    Args:
        rows: The rows of some batches to go round and round, in place of the job's own.
    """
    step = CompiledStep(prepared)

    def run(steps: int) -> float:
        made, started = 0, time.perf_counter()
        while made < steps:
            made += runner.advance(step.steps_per_dispatch if rows is None else steps - made)
        jax.block_until_ready(runner.state)
        return (time.perf_counter() - started) / made

    if rows is None:
        with synchronous(step, step.initialize({})) as runner:
            yield run
    else:
        step.loader.data_on_device = False
        batches = itertools.cycle([step.loader.read(each) for each in rows])
        runner = SynchronousRunner(step, step.initialize({}), batches)
        yield run


@managed_runtime()
def bench(prepared: PreparedJob, seconds: float, typical: int = _TYPICAL_BATCHES) -> Timing:
    """Time the training step for about ``seconds``, after a warm-up. Nothing is saved.

    If batches differ in length, every round goes through the same ``typical`` number of them.
    """
    rows = typical_rows(prepared, typical)
    cycle = 1 if rows is None else typical
    with stepper(prepared, rows) as run:
        first, estimate = run(1), run(cycle)
        estimate = run(cycle * max(int(_WARM_UP_SECONDS / estimate / cycle), 1))
        steps = cycle * max(int(_ROUND_SECONDS / estimate / cycle), 1)
        deadline, rounds = time.perf_counter() + seconds, list[float]()
        while len(rounds) < 5 or time.perf_counter() < deadline:
            rounds.append(1e3 * run(steps))
    low, median, high = statistics.quantiles(rounds)
    speed = 1e3 * prepared.job.train.batch_size / median
    return Timing(median, (low, high), speed, first, steps * len(rounds))

"""The code that the benchmark times, with one module for each framework.

Each mode, such as ``training``, is a context manager that yields a `Run`. A `Worker` enters it in a
process of its own.
"""

import time
from collections.abc import Callable, Sequence

Run = Callable[[int], float]
"""A function that runs at least the given number of steps, waits for the device, and returns the
seconds per step.
"""


def timed(step: Callable[[], object], wait: Callable[[], object] = lambda: None) -> Run:
    """Make a `Run` from one ``step``, and a ``wait`` that blocks until the device has finished."""

    def run(steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        return (time.perf_counter() - started) / steps

    return run


def best_product(product: Callable[[int], Run], device: str) -> float:
    """The highest FLOP/s of one square matrix product, which ``product(size)`` runs."""
    runs = {size: product(size) for size in ((512, 1024) if device == "cpu" else (8192,))}
    return max(2 * size**3 / run(1) for size, run in runs.items() for _ in range(10))


def typical(sizes: Sequence[int], count: int) -> list[int]:
    """The numbers of ``count`` batches whose sizes are evenly spaced quantiles of an epoch's.

    The last is chosen to bring their mean size to the epoch's, so that contenders do equal work.
    """
    order = sorted(range(len(sizes)), key=sizes.__getitem__)
    chosen = [order[(2 * index + 1) * len(order) // (2 * count)] for index in range(count - 1)]
    rest = count * sum(sizes) / len(sizes) - sum(sizes[number] for number in chosen)
    return [*chosen, min(order, key=lambda number: abs(sizes[number] - rest))]

"""The code that is timed, one module to a framework.

A contender is a context manager that gives a `Run`. A `Worker` enters it in a process of its own.
"""

import time
from collections.abc import Callable

Run = Callable[[int], float]
"""Makes at least that many steps, waits for the device, and gives the seconds that one took."""


def timed(step: Callable[[], object], wait: Callable[[], object] = lambda: None) -> Run:
    def run(steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        return (time.perf_counter() - started) / steps

    return run

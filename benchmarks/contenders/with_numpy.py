"""Times the matrix product of NumPy's BLAS, which is the fastest of all on some processors."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from benchmarks.contenders import Run, best_product, timed
from benchmarks.workloads import Workload


@contextmanager
def products(workload: Workload, device: str, *, size: int) -> Iterator[Run]:
    """Run one square matrix product for each step, whatever the workload."""
    yield _product(size)


def peak(device: str) -> float:
    """The FLOP/s of NumPy's fastest large matrix product, which runs on the CPU."""
    return best_product(_product, "cpu")


def _product(size: int) -> Run:
    a, b, result = np.random.default_rng(0).random((3, size, size), np.float32)
    return timed(lambda: np.matmul(a, b, out=result))

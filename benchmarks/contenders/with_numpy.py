"""Times the matrix product of NumPy's BLAS, which is the fastest of all on some processors."""

import numpy as np

from benchmarks.contenders import Run, best_product, timed


def peak(device: str) -> float:
    """The FLOP/s of NumPy's fastest large matrix product, which runs on the CPU."""

    def product(size: int) -> Run:
        a, b, result = np.random.default_rng(0).random((3, size, size), np.float32)
        return timed(lambda: np.matmul(a, b, out=result))

    return best_product(product, "cpu")

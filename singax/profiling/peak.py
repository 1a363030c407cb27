"""Measuring a device's peak FLOP/s, which a profile compares each layer with."""

import functools
import time
from typing import Any, Literal

import jax
import numpy as np

from singax.kernels import Kernels

_CPU_SIZES = (512, 1024)
_ACCELERATOR_SIZES = (4096, 8192)
_TRIES = 10


def peak_flops(device: Any) -> float:
    """The FLOP/s of the fastest large float32 matrix product, by XLA or by our own kernels."""
    sizes = _CPU_SIZES if device.platform == "cpu" else _ACCELERATOR_SIZES
    return max(_speed(device, size, mode) for size in sizes for mode in ("reference", "auto"))


def _speed(device: Any, size: int, mode: Literal["reference", "auto"]) -> float:
    product = jax.jit(functools.partial(Kernels(mode, platform=device.platform).dense, bias=None))
    # Not constants: a GPU draws less power on those, and so clocks higher.
    matrix = jax.device_put(np.random.default_rng(0).random((size, size), np.float32), device)
    seconds = []
    for _ in range(_TRIES):
        started = time.perf_counter()
        product(matrix, matrix).block_until_ready()
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)

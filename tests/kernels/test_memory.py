import resource
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest

from singax.kernels import Kernels, native
from singax.kernels.memory import MemoryKeepingJit, buffer_sizes

pytestmark = [pytest.mark.optimized, pytest.mark.usefixtures("instruction_sets")]

ROWS = 1 << 17  # An activation then takes 8 MiB.


def forward(weights, x):
    for weight in weights:
        x = Kernels().dense(x, weight, None, activation="relu")
    return x[0].sum()


def sizes(function, *arguments):
    return buffer_sizes(jax.make_jaxpr(function)(*arguments).jaxpr)


@pytest.fixture
def arguments(normal):
    return jax.device_put((list(normal(6, 16, 16)), normal(ROWS, 16)))


def test_arrays_that_are_not_alive_together_share_a_buffer(arguments):
    assert sizes(forward, *arguments) == [8 << 20] * 2
    assert len(sizes(jax.grad(forward), *arguments)) in (6, 7)


def test_unused_work_and_small_functions_get_no_buffers(arguments):
    weights, x = arguments
    assert sizes(lambda *given: (forward(*given), x)[1], weights, x) == []
    assert sizes(jax.grad(forward), weights, x[:2048]) == []


def test_threads_that_call_at_once_get_plain_jits_bits(arguments):
    weights, x = arguments
    keeping = MemoryKeepingJit(jax.grad(forward), native.library())
    inputs = [x * scale for scale in (1.0, 2.0, 3.0, 4.0)]
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda x: keeping(weights, x), inputs))
    np.testing.assert_array_equal(found, [keeping.plain(weights, x) for x in inputs])


def test_later_calls_touch_no_new_memory_until_it_is_released(arguments):
    keeping = MemoryKeepingJit(jax.grad(forward), native.library())

    def faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        jax.block_until_ready(keeping(*arguments))
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    faults()
    # Even with huge pages, the 48 MiB of activations would take 24 faults.
    assert min(faults() for _ in range(5)) < 12
    held = len(jax.live_arrays())
    keeping.release()
    assert len(jax.live_arrays()) <= held - 6


def test_one_set_of_buffers_serves_arguments_of_every_size(arguments):
    weights, x = arguments
    keeping = MemoryKeepingJit(forward, native.library())
    keeping.size_for(weights, x)
    assert keeping(weights, x[:64]) == keeping(weights, x) == keeping.plain(weights, x)
    assert [[buffer.size for buffer in kept] for kept in keeping._spare] == [[8 << 20] * 2]

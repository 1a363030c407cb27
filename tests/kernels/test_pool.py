import numpy as np
import pytest

pytestmark = pytest.mark.optimized


def random_case(seed, normal):
    random = np.random.default_rng(seed)
    axes = 1 if seed == 0 else 2
    kernel, stride = tuple(random.integers(1, 5, axes)), tuple(random.integers(1, 4, axes))
    padding = tuple(tuple(random.integers(0, taps, 2)) for taps in kernel)
    sizes = [
        max(random.choice([1, 2, 7, 13, 23]), taps - sum(pad))
        for taps, pad in zip(kernel, padding, strict=True)
    ]
    x = normal(random.choice([1, 3, 11]), *sizes, [1, 3, 8, 13, 20, 37, 64, 83][seed])
    return x, {"kernel": kernel, "stride": stride, "padding": padding}


@pytest.mark.parametrize("seed", range(8))
def test_max_pool_agrees_even_on_ties(agree, normal, seed):
    x, window = random_case(seed, normal)
    agree(lambda kernels, x: kernels.max_pool(x, **window), [x.round()], ["native"], 1e-6)


@pytest.mark.parametrize("kernel", [(3,), (2, 2), (3, 2), (2, 1, 2)])
def test_tiled_max_pool_agrees_even_on_ties(agree, normal, kernel):
    window = {"kernel": kernel, "stride": kernel, "padding": ((0, 0),) * len(kernel)}
    x = normal(2, *(7, 4, 5)[: len(kernel)], 3).round()
    agree(lambda kernels, x: kernels.max_pool(x, **window), [x], ["tiled"], 0)


@pytest.mark.parametrize("seed", range(8))
def test_avg_pool_agrees(agree, normal, seed):
    x, window = random_case(seed, normal)
    counted = tuple(
        (low, min(low, high)) if seed % 2 else (0, 0) for low, high in window["padding"]
    )
    agree(lambda kernels, x: kernels.avg_pool(x, **window, counted=counted), [x], ["native"], 1e-6)


@pytest.mark.parametrize("name", ["native", "tiled", "reference"])
def test_nan_wins_a_window_from_any_place(forced, instruction_sets, name):
    x = np.where(np.eye(5, 4), np.nan, -np.inf).astype(np.float32).reshape(5, 2, 2, 1)
    window = {"kernel": (2, 2), "stride": (2, 2), "padding": ((0, 0), (0, 0))}
    for each in instruction_sets:
        y = forced(lambda kernels, x: kernels.max_pool(x, **window), name, each)(x)
        np.testing.assert_array_equal(y.ravel(), [np.nan] * 4 + [-np.inf])

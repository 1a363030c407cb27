import numpy as np
import pytest

pytestmark = pytest.mark.optimized

SHAPES = [
    (3, 5, 7, 21),
    pytest.param((1, 1, 1), marks=pytest.mark.slow),
    pytest.param((1, 47, 45, 19), marks=pytest.mark.slow),
    pytest.param((4, 3, 9, 11, 130), marks=pytest.mark.slow),
]


@pytest.mark.parametrize("shape", SHAPES)
def test_global_average_pooling_agrees(agree, normal, shape):
    agree(lambda kernels, x: kernels.global_avg_pool(x), (normal(*shape),), ["native"])


@pytest.mark.parametrize(
    ("by_example", "sigmoid"),
    [(False, False), pytest.param(True, False, marks=pytest.mark.slow), (True, True)],
)
@pytest.mark.parametrize("shape", SHAPES)
def test_scaling_agrees(agree, normal, shape, by_example, sigmoid):
    def call(kernels, x, factor):
        return kernels.scale(x, factor, sigmoid=sigmoid)

    factor = normal(shape[0], shape[-1]) if by_example else normal(shape[-1])
    factor[..., 1:2] = -200  # a shut gate, whose output says nothing of its input
    agree(call, (normal(*shape), factor), ["native"])


def test_nan_takes_one_channel_of_one_example(forced, normal):
    x = normal(2, 5, 3)
    x[1, 4, 2] = np.nan
    y = forced(lambda kernels, x: kernels.global_avg_pool(x), "native")(x)
    assert np.argwhere(np.isnan(y)).tolist() == [[1, 2]]


def test_shift_agrees(agree, normal):
    agree(lambda kernels, *x: kernels.shift(*x), (normal(67, 5, 7), normal(5, 7)), ["native"])

import numpy as np
import pytest

from singax.kernels import Kernels

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize(
    ("x", "units", "bias", "relu"),
    [
        ((2, 1), 1, True, False),
        ((7, 13), 23, False, True),
        ((3, 5, 64), 48, False, False),
        ((401, 263), 211, True, True),
        ((5, 3001), 11, True, True),
        ((2309, 17), 59, True, False),
    ],
)
def test_dense_agrees(agree, normal, x, units, bias, relu):
    operands = normal(*x), normal(x[-1], units), normal(units) if bias else None
    agree(
        lambda kernels, *operands: kernels.dense(*operands, activation="relu" if relu else None),
        operands,
        ["native"],
    )


def test_nan_passes_through_relu_and_stays_in_its_row(normal):
    x = normal(9, 5)
    x[4, 1] = np.nan
    y = Kernels().dense(x, normal(5, 3), normal(3), activation="relu")
    assert ((np.arange(9) == 4) == np.isnan(y).T).all()


def test_denormals_are_flushed_on_every_thread(forced):
    # If only some threads flushed them, results would depend on who took which task.
    tiny = np.full((2000, 64), 1e-21, np.float32)
    y = forced(lambda kernels, *x: kernels.dense(*x, None), "native")(tiny, tiny[:64])
    assert not np.asarray(y).view(np.int32).any()

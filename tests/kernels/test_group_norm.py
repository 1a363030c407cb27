import jax
import numpy as np
import pytest
from small_jobs import slow

from singax.kernels import Kernels

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize(
    ("shape", "groups", "residual", "activation"),
    [
        slow((1, 1), 1, False, None),
        ((3, 5, 7, 21), 3, False, "silu"),
        slow((1, 41, 43, 20), 20, True, "relu"),
        slow((4, 37, 31, 34), 2, True, "gelu"),
        slow((5, 12), 2, True, None),
        slow((2, 3, 4, 5, 64), 8, False, "relu"),
    ],
)
def test_group_norm_agrees(agree, normal, shape, groups, residual, activation):
    def call(kernels, x, scale, bias, residual):
        return kernels.group_norm(
            x, scale, bias, groups=groups, eps=1e-3, residual=residual, activation=activation
        )

    x, scale, bias = normal(*shape) + normal(shape[-1]), normal(shape[-1]), normal(shape[-1])
    agree(call, (x, scale, bias, normal(*shape) if residual else None), ["native"])


@pytest.mark.parametrize("mode", ["auto", pytest.param("reference", marks=pytest.mark.slow)])
def test_nan_takes_its_group_and_no_other(normal, mode):
    x, scale, expected = normal(2, 3, 6), normal(6), np.zeros((2, 3, 6), bool)
    x[1, 2, 3], expected[1, :, 2:4] = np.nan, True
    y = jax.jit(lambda x: Kernels(mode).group_norm(x, scale, scale, groups=3, eps=1e-5))(x)
    assert (np.isnan(y) == expected).all()


@pytest.mark.slow
def test_an_example_gets_the_same_bits_alone_and_in_a_batch(instruction_sets, normal):
    x, scale = normal(8, 50, 50, 14), normal(14)
    norm = jax.jit(lambda x: Kernels().group_norm(x, scale, scale, groups=2, eps=1e-5))
    np.testing.assert_array_equal(norm(x[:1]), norm(x)[:1])

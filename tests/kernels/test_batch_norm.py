import jax
import numpy as np
import pytest

from singax.kernels import Kernels

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize(
    ("shape", "residual", "relu"),
    [
        ((1, 1), False, False),
        ((13, 3), True, False),
        ((5, 7, 16), False, True),
        ((3, 11, 13, 37), True, True),
        ((7, 23, 29, 19), False, True),
        ((67, 2, 1, 1, 307), True, True),
    ],
)
def test_batch_norm_agrees(agree, normal, shape, residual, relu):
    def call(kernels, x, scale, bias, residual):
        return kernels.batch_norm(
            x, scale, bias, eps=1e-3, residual=residual, activation="relu" if relu else None
        )

    x, scale, bias = 1e4 + 1e-2 * normal(*shape), normal(shape[-1]), normal(shape[-1])
    agree(call, (x, scale, bias, normal(*shape) if residual else None), ["native"])


@pytest.mark.parametrize(
    ("activation", "residual"),
    [
        ("silu", False),
        pytest.param("gelu", True, marks=pytest.mark.slow),
        *(
            pytest.param(name, residual, marks=pytest.mark.slow)
            for name in ("relu6", "gelu_tanh", "sigmoid", "tanh")
            for residual in (False, True)
        ),
    ],
)
def test_batch_norm_takes_any_activation(agree, normal, activation, residual):
    def call(kernels, x, scale, bias, residual):
        return kernels.batch_norm(
            x, scale, bias, eps=1e-3, residual=residual, activation=activation
        )

    shape = (3, 5, 7, 21)
    operands = normal(*shape), 3 * normal(21), normal(21), normal(*shape) if residual else None
    agree(call, operands, ["native"])


@pytest.mark.parametrize("mode", ["reference", "auto"])
def test_nan_takes_its_channel_and_no_other(normal, mode):
    x = normal(9, 3)
    x[4, 1] = np.nan
    for result in Kernels(mode).batch_norm(x, normal(3), normal(3), eps=1e-5, activation="relu"):
        assert (np.isnan(result) == np.array([False, True, False])).all()


@pytest.mark.parametrize("mode", ["reference", "auto"])
def test_the_statistics_carry_no_gradient(normal, mode):
    def statistics(x):
        return sum(Kernels(mode).batch_norm(x, normal(3), normal(3), eps=1e-5)[1:]).sum()

    assert not jax.jit(jax.grad(statistics))(normal(9, 3)).any()

import jax
import numpy as np
import pytest
import yaml
from layers.calling import compiled

from singax.base.errors import InputError
from singax.layers import INITIALIZERS

FILTER = (3, 2, 50, 100)  # fan in 300, fan out 600


def draw(text, shape=FILTER):
    initializer = INITIALIZERS.parse(yaml.safe_load(f"{{type: {text}}}"))
    values = jax.jit(lambda: initializer(jax.random.key(0), shape))()
    assert (values.shape, values.dtype) == (shape, np.float32)
    return np.asarray(values)


@pytest.mark.parametrize(
    ("text", "mean", "variance", "kurtosis"),
    [
        ("uniform, low: 2, high: 5", 3.5, 9 / 12, 1.8),
        ("gaussian, mean: -1, std: 0.5", -1, 0.25, 3),
        ("xavier", 0, 1 / 300, 1.8),
        ("xavier, fan: average", 0, 1 / 450, 1.8),
        ("msra", 0, 2 / 300, 3),
        ("msra, fan: out", 0, 2 / 600, 3),
    ],
)
def test_random_values_have_the_moments_of_their_distribution(text, mean, variance, kurtosis):
    standard = (draw(text) - mean) / np.sqrt(variance)
    assert standard.mean() == pytest.approx(0, abs=0.02)
    assert (standard**2).mean() == pytest.approx(1, abs=0.03)
    assert (standard**4).mean() == pytest.approx(kurtosis, abs=0.2)


def test_constant_fills():
    assert (draw("constant, value: 0.5") == 0.5).all()


def test_a_sparse_gaussian_keeps_that_many_weights_for_each_input():
    assert np.count_nonzero(draw("gaussian, sparse: 15"), -1).mean() == pytest.approx(15, abs=1)


def test_positive_unit_ball_sums_to_one_for_each_output():
    weight = draw("positive_unit_ball")
    assert weight.min() > 0
    np.testing.assert_allclose(weight.sum((0, 1, 2)), 1, rtol=1e-5)


@pytest.mark.parametrize("shape", [(2, 3, 4), (3, 5)])
def test_orthogonal_has_all_singular_values_at_its_gain(shape):
    matrix = draw("orthogonal, gain: 2", shape).reshape(-1, shape[-1])
    np.testing.assert_allclose(np.linalg.svd(matrix, compute_uv=False), 2, rtol=1e-5)


@pytest.mark.parametrize(("factor", "kernel"), [(2, 4), (3, 5)])
def test_bilinear_makes_a_transposed_conv_interpolate(factor, kernel):
    x = np.float32(np.random.default_rng(0).normal(size=(1, 5, 4, 2)))
    layer = f"conv_transpose, filters: 2, groups: 2, bias: false, stride: {factor}"
    weight = draw("bilinear", (kernel, kernel, 1, 2))
    y = compiled(f"{layer}, kernel: {kernel}, padding: 1", x, params={"weight": weight})
    expected = compiled(f"upsample, scale: {factor}, mode: linear", x)
    np.testing.assert_allclose(y[:, 1:-1, 1:-1], expected[:, 1:-1, 1:-1], atol=1e-6)


@pytest.mark.parametrize("name", ["bilinear", "orthogonal", "positive_unit_ball"])
def test_a_rule_for_weights_refuses_a_bias(name):
    with pytest.raises(InputError, match=rf"the {name} initializer is for .*, not for \[4\]"):
        draw(name, (4,))


def test_uniform_refuses_an_empty_range():
    with pytest.raises(ValueError, match="low is above high"):
        draw("uniform, low: 2")

"""The reference forms, against NumPy loops that follow the definitions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from singax.kernels import Kernels

KERNELS = Kernels("reference")


@pytest.fixture(autouse=True)
def _full_precision():
    with jax.default_matmul_precision("highest"):
        yield


def windows(x, kernel, stride, padding, dilation, fill):
    """[batch, *outputs, *kernel, channels]"""
    padded = np.pad(x, [(0, 0), *padding, (0, 0)], constant_values=fill)
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    views = np.lib.stride_tricks.sliding_window_view(padded, spans, range(1, x.ndim - 1))
    steps = [slice(None, None, step) for step in (*stride, *dilation)]
    return np.moveaxis(views, x.ndim - 1, -1)[:, *steps]


@pytest.mark.parametrize("axes", [1, 2, 3])
def test_conv_sums_each_groups_window_times_its_filters(normal, axes):
    kernel, stride, dilation = (3, 2, 1)[:axes], (2, 1, 3)[:axes], (1, 2, 1)[:axes]
    padding = ((1, 2), (0, 1), (1, 0))[:axes]
    x, weight, bias = normal(2, *(7, 6, 5)[:axes], 4), normal(*kernel, 2, 6), normal(6)
    views = windows(x, kernel, stride, padding, dilation, 0)
    groups = zip(np.split(views, 2, -1), np.split(weight, 2, -1), strict=True)
    sums = np.concatenate([np.tensordot(*pair, axes + 1) for pair in groups], -1)
    residual = normal(*sums.shape)
    options = {"stride": stride, "padding": padding, "dilation": dilation, "groups": 2}
    y = KERNELS.conv(x, weight, bias, **options, residual=residual, activation="relu")
    np.testing.assert_allclose(y, np.maximum(sums + bias + residual, 0), atol=1e-5)


def test_max_pool_takes_each_windows_maximum(normal):
    x, window = (
        normal(2, 7, 6, 3),
        {"kernel": (3, 2), "stride": (2, 1), "padding": ((1, 2), (0, 1))},
    )
    expected = windows(x, **window, dilation=(1, 1), fill=-np.inf).max((3, 4))
    np.testing.assert_array_equal(KERNELS.max_pool(x, **window), expected)


def test_the_first_of_equal_maxima_gets_the_gradient():
    window = {"kernel": (2, 2), "stride": (2, 2), "padding": ((0, 0), (0, 0))}
    x = jnp.array([0.0, 1, 1, 1]).reshape(1, 2, 2, 1)
    gradient = jax.grad(lambda x: KERNELS.max_pool(x, **window).sum())(x)
    assert gradient.ravel().tolist() == [0, 1, 0, 0]


@pytest.mark.parametrize(
    ("padding", "counted", "shares"),
    [((0, 1), (0, 0), [1, 1]), ((1, 2), (1, 1), [2 / 3, 1, 1 / 2])],
)
def test_avg_pool_counts_declared_padding_but_not_the_overhang(padding, counted, shares):
    window = {"kernel": (3, 3), "stride": (2, 2), "padding": (padding,) * 2}
    y = KERNELS.avg_pool(jnp.ones((1, 4, 4, 1)), **window, counted=(counted,) * 2)
    np.testing.assert_allclose(y[0, ..., 0], np.outer(shares, shares), rtol=1e-6)


@pytest.mark.parametrize("mode", ["reference", "auto"])
def test_batch_norm_resolves_a_small_spread_around_a_large_mean(normal, mode):
    x, scale, bias = 1e4 + 1e-2 * normal(40, 9, 7, 5), normal(5), normal(5)
    exact, axes = x.astype(np.float64), (0, 1, 2)
    y, mean, variance = Kernels(mode).batch_norm(x, scale, bias, eps=1e-5)
    expected = (exact - exact.mean(axes)) / np.sqrt(exact.var(axes) + 1e-5) * scale + bias
    np.testing.assert_allclose(y, expected, atol=1e-4)
    np.testing.assert_allclose(mean, exact.mean(axes), rtol=1e-7)
    np.testing.assert_allclose(variance, exact.var(axes), rtol=1e-4)


def test_lstm_follows_its_equations_and_skips_masked_steps(normal):
    x, w, u, bias, carry = (
        normal(2, 4, 3),
        normal(3, 20),
        normal(5, 20),
        normal(20),
        normal(2, 2, 5),
    )
    mask = np.array([[1, 0, 1, 1], [1, 1, 0, 0]], bool)
    ys, last = KERNELS.lstm(x, w, u, bias, tuple(carry), mask=mask)
    for row in range(2):
        (h, c), expected = carry[:, row], np.zeros((4, 5))
        for t in np.flatnonzero(mask[row]):
            i, f, g, o = np.split(x[row, t] @ w + h @ u + bias, 4)
            c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
            h = expected[t] = np.tanh(c) / (1 + np.exp(-o))
        np.testing.assert_allclose(ys[row], expected, atol=1e-5)
        np.testing.assert_allclose(np.array(last)[:, row], [h, c], atol=1e-5)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_other_types_take_the_reference_and_are_kept(dtype):
    kernels, window = Kernels(), {"kernel": (2,), "stride": (1,), "padding": ((0, 1),)}

    def net(x, w, v):
        x = kernels.conv(x, w[None], v, stride=(1,), padding=((0, 0),), dilation=(1,), groups=1)
        x = kernels.avg_pool(kernels.max_pool(x, **window), **window, counted=((0, 0),))
        x, mean, _ = kernels.batch_norm(x, v, v, eps=1e-5)
        assert mean.dtype == jnp.promote_types(dtype, "float32")
        y, _ = kernels.lstm(kernels.dense(x, w, v), w, w[:1], v, (x[:, 0, :1],) * 2)
        return y.sum()

    with jax.enable_x64(), kernels.recording() as made:
        operands = [jax.ShapeDtypeStruct(shape, dtype) for shape in [(2, 3, 4), (4, 4), (4,)]]
        results = jax.eval_shape(jax.value_and_grad(net, (0, 1, 2)), *operands)
    assert {str(result.dtype) for result in jax.tree.leaves(results)} == {dtype}
    assert [choice.kernel for choice in made] == ["reference"] * 6

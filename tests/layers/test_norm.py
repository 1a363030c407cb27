import jax
import numpy as np
import pytest
from layers.calling import call, compiled, parse, run, variables

from singax.layers import Context

EPS = 1e-5


def plain(channels):
    return {"scale": np.ones(channels, "f"), "bias": np.zeros(channels, "f")}


@pytest.mark.parametrize(
    ("layer", "axes", "masks"),
    [
        ("batch_norm", (0, 1), ()),
        ("batch_norm", (0, 1), (np.ones((16, 50), bool),)),
        ("layer_norm", (2,), ()),
        ("group_norm, groups: 1", (1, 2), ()),
    ],
)
def test_a_small_spread_around_a_large_mean_keeps_its_digits(layer, axes, masks):
    x = np.float32(1e4 + 1e-2 * np.random.default_rng(0).normal(size=(16, 50, 8)))
    wide = np.float64(x)
    exact = (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + EPS)
    y = compiled(layer, x, params=plain(8), phase="train", masks=masks)
    np.testing.assert_allclose(y, exact, atol=1e-3)


def train_batch_norm(x, mask):
    layer = parse("batch_norm, momentum: 0.75")
    _, state = variables(layer, (x,))
    (y,), _, state = jax.jit(lambda x: call(layer, plain(2), state, (x,), "train", (mask,)))(x)
    return jax.device_get((y, state))


@pytest.mark.parametrize("lengths", [None, [2, 5, 1]])
def test_batch_norm_learns_from_the_real_positions(lengths):
    x = np.float32(np.random.default_rng(0).normal(3, 2, (3, 5, 2)))
    mask = np.arange(5) < np.array(lengths or [5, 5, 5])[:, None]
    y, state = train_batch_norm(x, mask if lengths else None)
    real = x[mask]
    np.testing.assert_allclose(
        y[mask], (real - real.mean(0)) / np.sqrt(real.var(0) + EPS), atol=1e-5
    )
    np.testing.assert_allclose(state["mean"], 0.25 * real.mean(0), rtol=1e-5)
    np.testing.assert_allclose(state["var"], 0.75 + 0.25 * real.var(0, ddof=1), rtol=1e-5)


def test_a_batch_of_nothing_but_padding_leaves_the_statistics_alone():
    y, state = train_batch_norm(np.ones((3, 5, 2), "f"), np.zeros((3, 5), bool))
    assert np.isfinite(y).all()
    assert (state["mean"].tolist(), state["var"].tolist()) == ([0, 0], [1, 1])


def test_a_frozen_batch_norm_uses_its_statistics_and_leaves_them_alone():
    layer, before = parse("batch_norm"), {"mean": np.float32([1]), "var": np.float32([4])}
    function = jax.jit(lambda x: layer(plain(1), before, (x,), Context("train", frozen=True)))
    (y,), after = function(np.float32([[3], [9]]))
    np.testing.assert_allclose(y, [[1], [4]], rtol=1e-5)
    assert after == before


def test_lrn_divides_by_the_whole_window_at_the_edges():
    y = compiled("lrn, size: 5, alpha: 1, beta: 1, k: 2", np.ones((1, 1, 1, 5), "f"))
    np.testing.assert_allclose(y.ravel(), [0.3846, 0.3571, 0.3333, 0.3571, 0.3846], atol=1e-4)


def test_mvn_of_a_blank_image_has_a_finite_gradient():
    gradient = jax.jit(jax.grad(lambda x: run("mvn", x).sum()))(np.ones((1, 3, 2, 1), "f"))
    assert np.isfinite(gradient).all()


def test_batch_statistics_in_evaluation_leave_out_the_rows_that_pad():
    layer = parse("batch_norm, batch_statistics: true, scale: false, bias: false")
    x = np.float32([[0], [10], [999]])
    (y,), _, _ = call(layer, *variables(layer, [x]), (x,), weights=np.float32([1, 1, 0]))
    np.testing.assert_allclose(y[:2], [[-1], [1]], 1e-5)

import jax
import numpy as np
import pytest
from layers.calling import compiled, parse, run

from singax.base.errors import InputError
from singax.layers import Context, StochasticDepth

X = np.arange(1, 9, dtype="f")[None]


def test_each_output_is_zero_or_doubled_and_so_is_its_gradient():
    def dropped(x):
        y = run("dropout, rate: 0.5", x, phase="train")
        return y.sum(), y

    gradient, y = jax.device_get(jax.jit(jax.grad(dropped, has_aux=True))(X))
    assert set((y / X).ravel()) == {0, 2}
    np.testing.assert_array_equal(gradient, y / X)


def test_rate_is_the_share_that_is_dropped():
    y = compiled("dropout, rate: 0.2", np.ones((2, 10_000), "f"), phase="train")
    assert (y == 0).mean() == pytest.approx(0.2, abs=0.01)
    assert y.mean() == pytest.approx(1, abs=0.02)
    assert (y[0] != y[1]).any()


def test_a_row_is_dropped_by_its_place_in_the_global_batch():
    @jax.jit
    def dropped(rows):
        context = Context("train", lambda: jax.random.key(0), rows=rows)
        return parse("dropout")({}, {}, (X.repeat(2, 0),), context)[0][0]

    np.testing.assert_array_equal(dropped(np.array([4, 5]))[1], dropped(np.array([5, 6]))[0])


def test_training_without_a_key_says_how_to_give_one():
    with pytest.raises(InputError, match="pass key="):
        parse("dropout")({}, {}, (X,), Context("train"))


def test_stochastic_depth_drops_whole_examples_and_scales_up_the_rest():
    x = 1 + np.random.default_rng(0).random((4000, 3, 2), np.float32)
    context = Context("train", key=lambda: jax.random.key(0))
    (y,), _ = jax.jit(lambda x: StochasticDepth(rate=0.25)({}, {}, (x,), context))(x)
    kept = np.asarray(y)[:, :1, :1] != 0
    np.testing.assert_allclose(y, kept * x / 0.75, rtol=1e-6)
    assert kept.mean() == pytest.approx(0.75, abs=0.02)

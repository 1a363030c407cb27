"""Our own gradient rules for maxima. test_random_nets.py has a net in which JAX's fail."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from singax.kernels import extrema

X = np.random.default_rng(0).normal(size=(4, 5, 4)).astype("f")


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (extrema.maximum, jnp.maximum),
        (extrema.minimum, jnp.minimum),
        (lambda a, b: extrema.clip(a, -1.0, 0.5), lambda a, b: jnp.clip(a, -1.0, 0.5)),
        (lambda a, b: extrema.amax(a, (-1, 1)), lambda a, b: a.max((-1, 1))),
    ],
)
def test_values_and_gradients_are_those_of_jax_run_one_operation_at_a_time(ours, theirs):
    def both(function):
        return jax.value_and_grad(lambda a, b: (function(a, b) ** 3).sum(), (0, 1))(X, X[:1])

    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, 1e-6), both(ours), both(theirs))
    assert ours(*[jnp.bfloat16(X)] * 2).dtype == jnp.bfloat16


def test_the_first_of_equal_maxima_gets_the_gradient():
    x = np.float32([[[0, 2], [2, 2]]])
    gradient = jax.grad(lambda x: extrema.amax(x, (1, 2)).sum())(x)
    np.testing.assert_array_equal(gradient, [[[0, 1], [0, 0]]])

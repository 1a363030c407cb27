import jax
import jax.numpy as jnp
import numpy as np
from layers.calling import parse, run, variables

X = np.float32(np.random.default_rng(0).normal(size=(2, 5, 4)))


def test_float16_comes_close_to_float32_in_its_gradient():
    layer = "attention, heads: 2, causal: true"
    params, _ = variables(parse(layer), (X,))

    def total(params, x):
        return run(layer, x, params=params).sum(dtype=jnp.float32)

    gradient = jax.jit(jax.grad(total, 1))
    narrow = gradient(*jax.tree.map(np.float16, (params, X)))
    assert narrow.dtype == np.float16
    np.testing.assert_allclose(narrow, gradient(params, X), atol=0.02)

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from singax.compiler.hoisting import Hoisted
from singax.compiler.partial_eval import PartialEvaluation

RANDOM = np.random.default_rng(0)


def random(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


class Doubling:
    """A pure function that counts how often a compiled program really runs it."""

    def __init__(self):
        self.calls = 0

    def __call__(self, x):
        return jax.pure_callback(self.on_host, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    def on_host(self, x):
        self.calls += 1
        return 2 * np.asarray(x)


def with_jvp(function):
    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(lambda x, dx: (function(*x), function(*dx)))
    return wrapped


def with_vjp(function):
    wrapped = jax.custom_vjp(function)
    wrapped.defvjp(lambda *x: (function(*x), x), lambda x, _: x)
    return wrapped


def hoisted(function):
    run = Hoisted(lambda _, weights, x: function(x, weights[0]["w"]), jax.devices()[0])
    return lambda params, x: np.asarray(run(None, (params, {}), x))


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.checkpoint, with_jvp, with_vjp])
def test_work_on_weights_runs_once_through_any_wrapper(wrap):
    double, w = Doubling(), random(3, 5)
    run, params = hoisted(wrap(lambda x, w: x @ double(w + 1))), {"w": jnp.asarray(w)}
    for x in random(2, 3), random(2, 3):
        np.testing.assert_allclose(run(params, x), x @ (2 * w + 2), 1e-5)
    assert double.calls == 1


def test_batch_sizes_share_equal_values_and_no_others():
    def function(x, w):
        return x @ jnp.exp(w) + (x @ (w * len(x)))

    run = Hoisted(lambda _, weights, x: function(x, weights[0]["w"]), jax.devices()[0])
    weights = {"w": jnp.asarray(w := random(3, 5))}, {}
    for x in random(2, 3), random(7, 3):
        np.testing.assert_allclose(run(None, weights, x), x @ (np.exp(w) + len(x) * w), 1e-4, 1e-5)
    (_, small), (_, large) = run._precomputed.ready.values()
    assert small[0] is large[0] and small[1] is not large[1]


def test_a_weight_that_is_replaced_or_changed_in_place_is_noticed():
    run, x = hoisted(lambda x, w: x * jnp.abs(w)), random(3)
    params = {"w": jnp.ones(3)}
    np.testing.assert_array_equal(run(params, x), x)
    params["w"] = jnp.full(3, 2.0)
    np.testing.assert_array_equal(run(params, x), 2 * x)
    params["w"] = np.full(3, 4.0)
    np.testing.assert_array_equal(run(params, x), 4 * x)
    params["w"] *= 2
    np.testing.assert_array_equal(run(params, x), 8 * x)


def test_side_effects_happen_on_every_call():
    seen = []

    def function(x, w):
        jax.debug.callback(seen.append, w.sum())
        return x + w

    run, params = hoisted(function), {"w": jnp.ones(3)}
    run(params, random(3)), run(params, random(3))
    jax.effects_barrier()
    assert seen == [3, 3]


def test_neither_views_nor_values_that_grow_with_the_batch_are_stored():
    def function(w, unused, x):
        repeated = jnp.broadcast_to(jnp.tanh(w), x.shape) + 1
        return x * repeated + x * w.reshape(1, -1), jnp.zeros(x.shape)

    spec = jax.ShapeDtypeStruct
    traced = jax.make_jaxpr(function)(*(spec(s, "f") for s in [(999,), (5,), (999, 999)]))
    parts = PartialEvaluation(traced, 2, {})
    assert [parts.types[number].shape for number in parts.stored] == [(999,), (999,)]
    assert parts.stored[1] == parts.weights[0]


def test_a_program_follows_the_precision_of_products_as_jit_does():
    traced = []
    run = hoisted(lambda x, w: traced.append(jax.config.jax_default_matmul_precision) or x @ w)
    params, x = {"w": jnp.ones((3, 5))}, random(2, 3)
    for precision in ("bfloat16", "highest", "bfloat16"):
        with jax.default_matmul_precision(precision):
            run(params, x)
    assert traced == ["bfloat16", "highest"]

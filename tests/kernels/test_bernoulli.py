import jax
import numpy as np
import pytest

from singax.kernels import Kernels


def expected(keys, p, size):
    return jax.jit(jax.vmap(lambda key: jax.random.bernoulli(key, np.float32(p), (size,))))(keys)


@pytest.mark.parametrize(("p", "size"), [pytest.param(0.5, 1, marks=pytest.mark.slow), (0.9, 8195)])
def test_the_native_kernel_draws_the_bits_of_jax(instruction_sets, forced, p, size):
    keys = jax.random.split(jax.random.key(7), 3)
    wanted = expected(keys, p, size)
    for name in instruction_sets:
        draw = forced(lambda kernels, keys: kernels.bernoulli(keys, p, size), "native", name)
        np.testing.assert_array_equal(jax.jit(draw)(keys), wanted)


@pytest.mark.slow
def test_a_number_equal_to_the_probability_is_dropped(instruction_sets):
    keys = jax.random.split(jax.random.key(7), 3)
    number = np.float32(jax.random.uniform(keys[0], (1,))[0])
    for p, kept in [(number, False), (np.nextafter(number, np.float32(1)), True)]:
        assert Kernels().bernoulli(keys, float(p), 1)[0, 0] == kept


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "timed", "reference"])
@pytest.mark.parametrize(
    ("make", "setting"),
    [
        (jax.random.PRNGKey, lambda: jax.threefry_partitionable(True)),
        (jax.random.key, lambda: jax.threefry_partitionable(False)),
        (jax.random.key, lambda: jax.enable_x64(True)),
        (jax.random.key, lambda: jax.default_prng_impl("rbg")),
        (jax.random.PRNGKey, lambda: jax.default_prng_impl("rbg")),
    ],
)
def test_other_keys_and_settings_give_the_bits_of_jax_too(mode, make, setting):
    with setting():
        keys = jax.random.split(make(7), 3)
        found = jax.jit(lambda keys: Kernels(mode).bernoulli(keys, 0.7, 99))(keys)
        np.testing.assert_array_equal(found, expected(keys, 0.7, 99))

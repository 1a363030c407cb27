import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers.calling import compiled, parse, run, variables
from layers.definitions import attention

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


@pytest.mark.parametrize(
    "scaling", ["{factor: 4}", "{factor: 8, original_length: 64, turns: [2, 5]}"]
)
def test_scaled_rotary_positions_match_their_definition(scaling):
    layer = f"attention, head_units: 12, rotary: 50, rotary_scaling: {scaling}"
    params, _ = variables(parse(layer), (X,))
    np.testing.assert_allclose(compiled(layer, X), attention(parse(layer), params, X), atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("rotary: 0.5", "greater than 1"),
        ("rotary_scaling: {factor: 2, turns: [1, 2]}", "turns needs original_length"),
        ("rotary_scaling: {factor: 2, original_length: 8, turns: [2, 2]}", "less than the second"),
    ],
)
def test_rotary_settings_without_a_meaning_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        parse(f"attention, {options}")


def test_padding_anywhere_changes_neither_rotary_positions_nor_what_a_query_sees():
    layer = "attention, heads: 2, kv_heads: 1, rotary: true, causal: true, bias: false"
    valid = np.array([False, True, False, True, True])
    padded = compiled(layer, X, masks=(np.stack([valid, valid]),))
    np.testing.assert_allclose(padded[:, valid], compiled(layer, X[:, valid]), atol=1e-6)
    assert not padded[:, 0].any()


def test_dropout_zeroes_independent_probabilities_and_scales_up_the_rest():
    # With one-hot inputs and these weights, the output is the matrix of probabilities itself.
    x, eye = np.tile(np.eye(128, dtype="f"), (2, 1, 1)), np.eye(128, dtype="f")
    params = {f"{name}_weight": eye for name in ("query", "key", "value", "output")}
    layer = "attention, bias: false, dropout: 0.25"
    whole, dropped = (compiled(layer, x, params=params, phase=p) for p in ("test", "train"))
    kept = dropped != 0
    np.testing.assert_allclose(dropped, kept * whole / 0.75, rtol=1e-5)
    assert kept.mean() == pytest.approx(0.75, abs=0.01)
    for axis in range(3):
        assert (kept & np.roll(kept, 1, axis)).mean() == pytest.approx(0.75**2, abs=0.015)

import jax
import numpy as np
import pytest
from small_jobs import slow

from singax.kernels import Kernels

pytestmark = pytest.mark.optimized


def operands_of(cell, normal, batch, features, units):
    """The operands that follow ``x``."""
    gates = {"lstm": 4, "gru": 3}[cell] * units
    weights = normal(features, gates), normal(units, gates) / units**0.5, normal(gates)
    h = normal(batch, units)
    return (*weights, (h, normal(batch, units))) if cell == "lstm" else (*weights, normal(units), h)


@pytest.mark.parametrize("cell", ["lstm", "gru"])
@pytest.mark.parametrize(
    ("batch", "steps", "features", "units", "masked"),
    [
        (1, 1, 1, 1, False),
        (2, 7, 5, 261, True),
        slow(11, 5, 3, 67, True),
        slow(101, 2, 17, 16, False),
    ],
)
def test_the_kernel_agrees(agree, normal, cell, batch, steps, features, units, masked):
    mask = normal(batch, steps) > -0.5 if masked else None
    operands = normal(batch, steps, features), *operands_of(cell, normal, batch, features, units)
    agree(lambda kernels, *x: getattr(kernels, cell)(*x, mask=mask), operands, ["native"])


@pytest.mark.parametrize(("cell", "vocab"), [("gru", 7), slow("lstm", 7), slow("lstm", 40)])
def test_the_kernel_agrees_on_tokens(agree, normal, cell, vocab):
    tokens, mask = np.random.default_rng(0).integers(vocab, size=(11, 5)), normal(11, 5) > -1

    def call(kernels, table, *operands):
        return getattr(kernels, cell)(tokens, *operands, mask=mask, table=table)

    agree(call, (normal(vocab, 3), *operands_of(cell, normal, 11, 3, 19)), ["native"])


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_an_unknown_token_gives_nan_from_there_on_with_fixed_weights(
    instruction_sets, normal, cell
):
    tokens, table = np.array([[0, 9, 1], [1, 2, -1], [8, 0, 3]]), normal(9, 3)
    operands = operands_of(cell, normal, 3, 3, 5)
    found, expected = (
        jax.jit(getattr(kernels, cell))(tokens, *operands, table=table)[0]
        for kernels in (Kernels().with_fixed_weights(), Kernels("reference"))
    )
    assert np.isnan(found).all(-1).tolist() == [[0, 1, 1], [0, 0, 1], [0, 0, 0]]
    np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_gates_are_accurate_from_tiny_inputs_to_infinite_ones(forced, instruction_sets):
    magnitudes = [*np.logspace(-8, 3, 100), np.inf]
    x = np.array([*magnitudes, *np.negative(magnitudes), np.nan], np.float32).reshape(-1, 1, 1)
    ones, zeros = np.ones((1, 4), np.float32), np.zeros((len(x), 1), np.float32)
    expected = np.tanh(x[:, 0]) * np.exp(-np.logaddexp(0, -np.nan_to_num(x[:, 0]).astype(float)))
    for name in instruction_sets:
        _, (_, c) = forced(Kernels.lstm, "native", name)(x, ones, ones, 0 * ones[0], (zeros, zeros))
        np.testing.assert_allclose(c, expected, rtol=1e-6, atol=1e-30)

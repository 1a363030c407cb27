import numpy as np
import pytest

from singax.kernels import Kernels

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize(
    ("batch", "steps", "features", "units", "masked"),
    [(1, 1, 1, 1, False), (2, 7, 5, 191, True), (11, 5, 3, 67, True), (101, 2, 17, 16, False)],
)
def test_lstm_agrees(agree, normal, batch, steps, features, units, masked):
    mask = normal(batch, steps) > -0.5 if masked else None
    weights = normal(features, 4 * units), normal(units, 4 * units) / units**0.5, normal(4 * units)
    operands = (
        normal(batch, steps, features),
        *weights,
        (normal(batch, units), normal(batch, units)),
    )
    agree(lambda kernels, *operands: kernels.lstm(*operands, mask=mask), operands, ["native"])


def test_the_gates_are_accurate_from_tiny_inputs_to_infinite_ones(forced, instruction_sets):
    magnitudes = [*np.logspace(-8, 3, 100), np.inf]
    x = np.array([*magnitudes, *np.negative(magnitudes), np.nan], np.float32).reshape(-1, 1, 1)
    ones, zeros = np.ones((1, 4), np.float32), np.zeros((len(x), 1), np.float32)
    expected = np.tanh(x[:, 0]) * np.exp(-np.logaddexp(0, -np.nan_to_num(x[:, 0]).astype(float)))
    for name in instruction_sets:
        _, (_, c) = forced(Kernels.lstm, "native", name)(x, ones, ones, 0 * ones[0], (zeros, zeros))
        np.testing.assert_allclose(c, expected, rtol=1e-6, atol=1e-30)

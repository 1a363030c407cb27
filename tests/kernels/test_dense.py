import numpy as np
import pytest

from singax.kernels import Kernels
from singax.kernels.operations.epilogue import ACTIVATIONS

pytestmark = pytest.mark.optimized


@pytest.mark.parametrize(
    ("x", "units", "bias", "relu"),
    [
        ((2, 1), 1, True, False),
        ((7, 13), 23, False, True),
        ((3, 5, 64), 48, False, False),
        ((401, 263), 211, True, True),
        ((5, 3001), 11, True, True),
        ((2309, 17), 59, True, False),
    ],
)
def test_dense_agrees(agree, normal, x, units, bias, relu):
    operands = normal(*x), normal(x[-1], units), normal(units) if bias else None
    agree(
        lambda kernels, *operands: kernels.dense(*operands, activation="relu" if relu else None),
        operands,
        ["native"],
    )


@pytest.mark.parametrize("activation", [name for name in ACTIVATIONS if name != "relu"])
def test_the_whole_epilogue_agrees(agree, normal, activation):
    def call(kernels, x, weight, bias, residual, gate):
        return kernels.dense(x, weight, bias, residual=residual, activation=activation, gate=gate)

    agree(call, (normal(19, 7), normal(7, 37), normal(37), *normal(2, 19, 37)), ["native"])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("rows", "depth", "units"), [(1, 300, 211), (21, 2100, 5)])
def test_packed_weights_give_the_same_product(
    instruction_sets, normal, rows, depth, units, transposed
):
    x, weight, bias = normal(rows, depth), normal(depth, units), normal(units)
    kernels, stored = Kernels().with_fixed_weights(), weight.T.copy() if transposed else weight
    with kernels.recording() as made:
        y = kernels.dense(x, stored, bias, activation="silu", transposed=transposed)
    z = x.astype(float) @ weight + bias
    assert made[0].kernel == "native"
    np.testing.assert_allclose(y, z / (1 + np.exp(-z)), atol=1e-3)


def test_a_transposed_weight_agrees(agree, normal):
    operands = normal(3, 11, 21), normal(53, 21), normal(53)
    agree(lambda kernels, *x: kernels.dense(*x, transposed=True), operands, ["native"])


def test_nan_passes_through_relu_and_stays_in_its_row(normal):
    x = normal(9, 5)
    x[4, 1] = np.nan
    y = Kernels().dense(x, normal(5, 3), normal(3), activation="relu")
    assert ((np.arange(9) == 4) == np.isnan(y).T).all()


def test_denormals_are_flushed_on_every_thread(forced):
    # If only some threads flushed them, results would depend on who took which task.
    tiny = np.full((2000, 64), 1e-21, np.float32)
    y = forced(lambda kernels, *x: kernels.dense(*x, None), "native")(tiny, tiny[:64])
    assert not np.asarray(y).view(np.int32).any()


@pytest.mark.parametrize("transposed", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_rows_that_are_not_needed_are_skipped(agree, forced, normal, transposed):
    mask = normal(7, 601) > -0.5
    operands = normal(7, 601, 9), normal(9, 9), normal(9), *normal(2, 7, 601, 9)

    def call(kernels, x, weight, bias, residual, gate):
        after = {"residual": residual, "activation": "gelu", "gate": gate}
        return kernels.skipping(mask).dense(x, weight, bias, transposed=transposed, **after)

    agree(lambda *given: call(*given) * mask[..., None], operands, ["native"])
    assert not forced(call, "native")(*operands)[~mask].any()


def test_relu_is_still_a_flag_of_the_operations_that_had_it(normal):
    kernels, x, ones = Kernels("reference"), normal(2, 3, 4), np.ones(4, np.float32)
    window = {"stride": (1,), "padding": ((0, 0),), "dilation": (1,), "groups": 1}
    for call in (
        lambda **flag: kernels.dense(x, x[0].T, None, **flag),
        lambda **flag: kernels.conv(x, x.mT, None, **window, **flag),
        lambda **flag: kernels.batch_norm(x, ones, 0 * ones, eps=1e-5, **flag)[0],
    ):
        np.testing.assert_array_equal(call(relu=True), np.maximum(call(), 0))

import itertools

import jax
import numpy as np
import pytest

from singax.kernels import Kernels

pytestmark = pytest.mark.optimized

PARTS = ("centred", "residual", "kept", "valid", "return_sum")


def check(agree, normal, shape, parts):
    kept = normal(*shape) > -0.5 if "kept" in parts else None
    valid = normal(*shape[:-1]) > -0.5 if "valid" in parts else None
    options = {name: name in parts for name in ("centred", "return_sum")}

    def call(kernels, x, scale, bias, residual):
        return kernels.layer_norm(
            x, scale, bias, eps=0.1, residual=residual, kept=kept, rate=0.3, valid=valid, **options
        )

    residual = normal(*shape) if "residual" in parts else None
    agree(call, (normal(*shape), normal(shape[-1]), normal(shape[-1]), residual), ["native"])


@pytest.mark.parametrize(
    ("shape", "parts"),
    [
        pytest.param((1, 1), ["centred"], marks=pytest.mark.slow),
        ((3, 101, 171), PARTS),
        pytest.param((2, 3, 5, 48), ["residual", "kept"], marks=pytest.mark.slow),
        pytest.param((5, 2051), ["return_sum"], marks=pytest.mark.slow),
    ],
)
def test_layer_norm_agrees(agree, normal, shape, parts):
    check(agree, normal, shape, parts)


@pytest.mark.slow
@pytest.mark.parametrize("count", range(1, len(PARTS)))
def test_layer_norm_agrees_with_any_parts_on_random_shapes(agree, normal, count):
    random = np.random.default_rng(count)
    for parts in itertools.combinations(PARTS, count):
        check(agree, normal, tuple(map(int, random.integers(1, (4, 70, 90)))), parts)


@pytest.mark.parametrize("mode", ["auto", pytest.param("reference", marks=pytest.mark.slow)])
def test_nan_takes_its_row_unless_it_is_dropped_or_padding(normal, mode):
    x, bias = normal(4, 19), normal(19)
    x[:3, 18] = np.nan
    kept, valid = np.ones(x.shape, bool), np.array([True, True, False, True])
    kept[1, 18] = False

    def total(x):
        y = Kernels(mode).layer_norm(x, bias, bias, eps=1e-5, kept=kept, rate=0.5, valid=valid)
        return y.sum(), y

    dx, y = jax.jit(jax.grad(total, has_aux=True))(x)
    for result in (y, dx):
        assert (np.isnan(result) == np.array([True, False, False, False])[:, None]).all()
    np.testing.assert_array_equal(y[2], bias)


@pytest.mark.slow
def test_masks_go_through_vmap_and_checkpoint(instruction_sets, normal):
    x, scale, kept = normal(2, 3, 5), normal(5), normal(2, 3, 5) > 0

    def gradient(mode):
        def norm(x, kept):
            return Kernels(mode).layer_norm(x, scale, scale, eps=0.1, kept=kept, rate=0.5)

        return jax.jit(jax.grad(lambda x, kept: jax.vmap(jax.checkpoint(norm))(x, kept).sum()))

    np.testing.assert_allclose(gradient("auto")(x, kept), gradient("reference")(x, kept), atol=1e-5)

import jax
import numpy as np
import pytest

from singax.base.errors import InputError
from singax.kernels import Kernels

pytestmark = pytest.mark.optimized


def by_definition(logits, labels, class_weights, smoothing):
    """Each row's cost, and its gradient."""
    classes = logits.shape[-1]
    target = ((labels[..., None] == np.arange(classes)) * (1 - smoothing) + smoothing / classes) * (
        class_weights
    )
    log_probs = logits - np.logaddexp.reduce(logits, -1, keepdims=True)
    gradient = np.exp(log_probs) * target.sum(-1, keepdims=True) - target
    return -(target * log_probs).sum(-1), gradient


@pytest.mark.parametrize(
    ("rows", "features", "classes", "transposed", "plain"),
    [
        ((1,), 1, 2, False, True),
        ((3, 131), 19, 421, True, False),
        ((401,), 37, 192, False, False),
        pytest.param((2, 17), 300, 6500, True, True, marks=pytest.mark.slow),
        pytest.param((34,), 300, 6500, False, True, marks=pytest.mark.slow),
    ],
)
def test_the_fused_loss_follows_its_definition(
    forced, instruction_sets, normal, rows, features, classes, transposed, plain
):
    x, weight = normal(*rows, features), normal(features, classes) / features**0.5
    bias, weights = None if plain else normal(classes), np.abs(normal(*rows))
    labels = np.random.default_rng(0).integers(classes, size=rows)
    class_weights, smoothing = None, 0.0
    if not plain:
        class_weights, smoothing = np.maximum(normal(classes) + 1, 0), 0.2
        labels.flat[::7], labels.flat[1], weights.flat[2] = -1, classes, 0

    def total(kernels, x, weight, bias, weights):
        options = {"class_weights": class_weights, "smoothing": smoothing, "transposed": transposed}
        stored = weight.T if transposed else weight
        return 3 * kernels.dense_softmax_loss(x, stored, bias, labels, weights, **options)[0]

    logits = x.astype(float) @ weight + (0 if plain else bias)
    costs, slopes = by_definition(logits, labels, 1 if plain else class_weights, smoothing)
    counts = 3 * (labels >= 0) * (weights > 0)
    slopes = (slopes * (counts * weights)[..., None]).reshape(-1, classes)
    expected = [(costs * counts * weights).sum(), (slopes @ weight.T).reshape(x.shape)]
    expected += [x.reshape(-1, features).T @ slopes, *[slopes.sum(0)][plain:], costs * counts]
    functions = [forced(total, "native", name) for name in instruction_sets]
    for function in [forced(total, "reference"), *functions]:
        found = jax.jit(jax.value_and_grad(function, (0, 1, 2, 3)))(x, weight, bias, weights)
        for got, want in zip(jax.tree.leaves(found), expected, strict=True):
            np.testing.assert_allclose(got, want, 0, 2e-5 * max(1, np.abs(want).max()))


def test_rankings_agree_on_ties_infinities_and_nan(forced, instruction_sets, normal):
    x, weight, bias = normal(21, 2).round(), normal(2, 300).round(), np.zeros(300, "f")
    x[3, 0], bias[:100] = np.nan, -np.inf
    labels = np.arange(21) * 10 + 100  # the last is no class
    labels[:2] = -1, 5

    def call(kernels, x):
        return kernels.dense_softmax_loss(x, weight, bias, labels, np.ones(21, "f"), ranked=True)

    total, expected = jax.jit(forced(call, "reference"))(x)
    assert np.isnan(total) and expected.tied_before.any() and expected.tied_after.any()
    for name in instruction_sets:
        total, found = jax.jit(forced(call, "native", name))(x)
        assert np.isnan(total)
        np.testing.assert_allclose(found, expected, rtol=1e-5)


@pytest.mark.parametrize("wanted", [0, 1])
@pytest.mark.parametrize("label", [-1, 150])
def test_either_gradient_comes_alone_even_if_no_row_counts(forced, normal, wanted, label):
    def total(kernels, x, weight):
        labels, weights = np.full(5, label), np.ones(5, "f")
        return kernels.dense_softmax_loss(x, weight, None, labels, weights)[0]

    operands = normal(5, 3), normal(3, 200)
    found, expected = (
        jax.jit(jax.grad(forced(total, kernel), wanted))(*operands)
        for kernel in ("native", "reference")
    )
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.slow
def test_it_runs_under_vmap_and_refuses_a_second_derivative(instruction_sets, normal):
    weight, xs = normal(3, 200), normal(2, 5, 3)

    def gradient(mode):
        operands = weight, None, np.arange(5), np.ones(5, "f")
        return jax.grad(lambda x: Kernels(mode).dense_softmax_loss(x, *operands)[0])

    found, expected = (jax.jit(jax.vmap(gradient(mode)))(xs) for mode in ("auto", "reference"))
    np.testing.assert_allclose(found, expected, atol=1e-5)
    with pytest.raises(InputError, match="second derivatives"):
        jax.eval_shape(jax.jacrev(gradient("auto")), xs[0])

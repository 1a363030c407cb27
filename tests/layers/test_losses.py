import jax
import jax.numpy as jnp
import numpy as np
import pytest
from layers.calling import measured, parse, run, specs

from singax.layers import Indices


def total_and_gradient(layer, prediction, *others, masks=()):
    def total(prediction):
        sums = run(layer, prediction, *map(np.asarray, others), masks=masks)
        return sums["total"], sums

    gradient, sums = jax.jit(jax.grad(total, has_aux=True))(np.float32(prediction))
    return parse(layer).value(sums), np.asarray(gradient)


@pytest.mark.parametrize(
    ("layer", "units"),
    [
        ("softmax_loss", 2),
        ("softmax_loss, class_weights: [1, 2], label_smoothing: 0.1", 2),
        ("infogain_loss, matrix: [[1, 0], [0.5, 1]]", 2),
        ("hinge_loss", 2),
        ("sigmoid_loss", 1),
    ],
)
def test_a_batch_of_ignored_labels_costs_nothing(layer, units):
    value, gradient = total_and_gradient(f"{layer}, ignore: -1", np.ones((3, units)), [-1, -1, -1])
    assert value == 0
    assert not gradient.any()


def test_every_row_weighs_the_same_whatever_the_batch():
    errors = np.sqrt(np.float32([10, 10, 1]))
    assert measured("mse_loss", errors, np.zeros(3, "f"), batch_size=2) == pytest.approx(7)


@pytest.mark.parametrize(
    ("layer", "logits", "value", "gradient"),
    [
        ("softmax_loss", [[1e4, 0, -np.inf]], 1e4, [[1, -1, 0]]),
        ("sigmoid_loss", [[-1e4]], 1e4, [[-1]]),
        ("sigmoid_loss", [[0]], np.log(2), [[-0.5]]),
    ],
)
def test_extreme_logits_give_exact_costs_and_gradients(layer, logits, value, gradient):
    found, slope = total_and_gradient(layer, logits, [1])
    assert found == pytest.approx(value)
    np.testing.assert_allclose(slope, gradient)


def test_equal_embeddings_of_a_dissimilar_pair_have_a_finite_gradient():
    same = np.ones((1, 2), "f")
    value, gradient = total_and_gradient("contrastive_loss, margin: 3", same, same, [0])
    assert value == 4.5
    assert np.isfinite(gradient).all()


def test_a_nan_target_in_the_padding_reaches_no_gradient():
    target, mask = np.float32([[1, np.nan]]), np.array([[True, False]])
    value, gradient = total_and_gradient("mse_loss", [[[3], [3]]], target, masks=(mask,))
    assert (value, gradient.ravel().tolist()) == (4, [4, 0])


@pytest.mark.parametrize(
    ("layer", "kind", "shown"),
    [
        ("softmax_loss", "probabilities", [0.25, 0.75]),
        ("sigmoid_loss", "probabilities", [0.5, 0.75]),
        ("hinge_loss", "scores", [0, np.log(3)]),
        ("huber_loss", "values", [0, np.log(3)]),
    ],
)
def test_a_loss_says_how_to_present_its_prediction(layer, kind, shown):
    assert parse(layer).predicts == kind
    readout = jax.jit(parse(layer).readout)
    np.testing.assert_allclose(readout(jnp.array([0, np.log(3)])), shown, rtol=1e-6)


@pytest.mark.parametrize(
    ("layer", "inputs", "indices"),
    [
        ("softmax_loss, ignore: 9", [np.ones((2, 3)), np.ones(2, int)], {1: Indices(3, 9)}),
        ("softmax_loss", [np.ones((2, 3)), np.ones((2, 3))], {}),
        ("sigmoid_loss", [np.ones((2, 1)), np.ones(2, int)], {1: Indices(2)}),
        ("sigmoid_loss", [np.ones((2, 1)), np.ones(2)], {}),
        ("accuracy", [np.ones((2, 1)), np.ones(2, int)], {1: Indices(2)}),
        ("contrastive_loss", [np.ones((2, 3)), np.ones((2, 3)), np.ones(2)], {2: Indices(2)}),
    ],
)
def test_labels_are_declared_so_that_the_data_can_be_checked(layer, inputs, indices):
    assert parse(layer).indices(*specs(inputs)) == indices

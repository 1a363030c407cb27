import math

import numpy as np
import pytest
from layers.calling import measured, parse
from sklearn import metrics


@pytest.mark.parametrize("batch_size", [1, 16, 128])
def test_r2_keeps_its_digits_when_the_targets_have_a_large_mean(batch_size):
    rng = np.random.default_rng(0)
    target = np.float32(1e4 + 1e-2 * rng.normal(size=103))
    prediction = np.float32(target + 5e-3 * rng.normal(size=103))
    exact = metrics.r2_score(np.float64(target), np.float64(prediction))
    value = measured("r2", prediction[:, None], target, batch_size=batch_size)
    assert value == pytest.approx(exact, abs=1e-6)


@pytest.mark.parametrize(("prediction", "score"), [(0.1, 1), (0.2, 0)])
def test_r2_of_a_constant_target_is_one_or_zero(prediction, score):
    assert measured("r2", np.full(7, prediction, "f"), np.full(7, 0.1, "f"), batch_size=3) == score


@pytest.mark.parametrize("units", [1, 2])
def test_auc_counts_ties_half_across_batches(units):
    rng = np.random.default_rng(0)
    labels = rng.integers(2, size=103)
    # Far enough out that the sigmoid of every logit would round to 1.
    logits = np.float32(100 + rng.integers(4, size=103) + labels)
    scores = np.stack([np.zeros_like(logits), logits], 1)[:, -units:]
    value = measured("auc", scores, labels, batch_size=16)
    assert value == pytest.approx(metrics.roc_auc_score(labels, logits))


@pytest.mark.parametrize(("scores", "labels"), [([1, 2], [1, 1]), ([np.nan, 2], [0, 1])])
def test_auc_is_nan_where_it_has_no_meaning(scores, labels):
    assert math.isnan(measured("auc", np.float32(scores), np.array(labels), batch_size=2))


@pytest.mark.parametrize("name", ["precision", "recall", "f1"])
def test_a_macro_average_is_over_the_classes_that_occur_or_are_predicted(name):
    labels, guesses = np.array([0, 0, 1, 1, 1, 3, 0]), np.array([0, 1, 1, 2, 1, 0, 0])
    exact = getattr(metrics, f"{name}_score")(labels, guesses, average="macro", zero_division=0)
    value = measured(name, np.eye(6, dtype="f")[guesses], labels, batch_size=3)
    assert value == pytest.approx(exact)


@pytest.mark.parametrize(
    ("scores", "label", "right"),
    [([1, 1, 1], 0, 1), ([1, 1, 1], 1, 0), ([np.nan, 0, 0], 0, 0), ([1, np.nan, 0], 0, 0)],
)
def test_ties_and_nan_earn_no_accuracy(scores, label, right):
    assert measured("accuracy", np.float32([scores]), np.array([label]), batch_size=1) == right


def test_perplexity_overflows_to_infinity():
    assert parse("perplexity").value({"total": 1e4, "count": 1}) == math.inf

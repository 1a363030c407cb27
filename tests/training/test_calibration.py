"""Temperature scaling and thresholds, on simulated logits whose true probabilities are known."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn import metrics

from singax.job.sections.predict import PredictSection
from singax.prepare.heads.calibration import calibration_for
from singax.training.calibration.fitting import fit_classes, fit_labels


def two_classes(rng, rows, distance, share=0.5):
    """The true logits of two normal classes, and the classes."""
    y = rng.random(rows) < share
    x = rng.normal(size=rows) + distance * (y - 0.5)
    return distance * x + np.log(share / (1 - share)), y


def fitted(z, y, positive=1, **keys):
    return calibration_for(PredictSection(**keys), fit_classes(z[:, None], y), positive, None)


def log_loss(z, y):
    return np.logaddexp(0, np.where(y, -z, z)).mean()


@pytest.mark.parametrize("distance", [1, 2.5, 4.5])  # at 4.5, most samples are perfectly separated
def test_thirty_rows_do_no_harm_to_probabilities_that_are_right(distance):
    rng = np.random.default_rng(0)
    z, y = two_classes(rng, 20_000, distance)
    rules = [fitted(*two_classes(rng, 30, distance), calibrate=True) for _ in range(20)]
    ratios = [log_loss(rule.scaled(z, 1), y) / log_loss(z, y) for rule in rules]
    assert np.mean(ratios) < 1.005 and max(ratios) < 1.03


def test_many_rows_undo_overconfidence_and_a_class_weight():
    z, y = two_classes(np.random.default_rng(0), 20_000, 2, 0.2)
    rule = fitted(3 * z + 6, y, calibrate=True)
    assert (*rule.temperature, *rule.bias) == pytest.approx((3, -2), rel=0.05)


def test_many_rows_find_the_temperature_of_several_classes():
    rng = np.random.default_rng(0)
    z = rng.normal(0, 2, (5000, 4))
    y = (softmax(z, 1).cumsum(1) < rng.random((5000, 1))).sum(1)
    assert fit_classes(0.4 * z, y).temperature == pytest.approx([0.4], rel=0.05)


@pytest.mark.parametrize("classes", [2, 3])
def test_separable_classes_become_certain_only_on_many_rows(classes):
    rng = np.random.default_rng(0)
    y = np.arange(2000) % classes
    z = 4 * np.eye(classes)[y] + rng.normal(0, 0.3, (2000, classes))

    def loss(rows):
        (temperature,) = fit_classes(z[:rows], y[:rows]).temperature
        return metrics.log_loss(y[1000:], softmax(z[1000:] / temperature, 1))

    assert loss(1000) < 2e-5 and loss(30) > 0.01


@pytest.mark.parametrize("calibrate", [True, False])
@pytest.mark.parametrize("positive", [0, 1])
def test_a_rare_class_gets_nearly_the_best_f1_from_150_rows(positive, calibrate):
    rng, sign = np.random.default_rng(0), 2 * positive - 1
    z, y = two_classes(rng, 20_000, 1.5, 0.05)

    def f1(predicted):
        return 2 * (predicted & y).sum() / (predicted.sum() + y.sum())

    found = []
    for _ in range(10):
        few, true = two_classes(rng, 150, 1.5, 0.05)
        rule = fitted(sign * few, true == positive, positive, calibrate=calibrate, threshold="f1")
        second = expit(rule.scaled(sign * z, 1) if calibrate else sign * z)
        found.append(f1(rule.classes(np.stack([1 - second, second], 1)) == positive))
    assert np.mean(found) > max(f1(z > cut) for cut in np.arange(-4, 0, 0.2)) - 0.02 > f1(z > 0)


def test_a_threshold_for_accuracy_stays_near_a_half_and_for_balanced_accuracy_near_the_share():
    rng = np.random.default_rng(0)
    for _ in range(10):
        rule = fitted(*two_classes(rng, 100, 1.5), calibrate=True, threshold="accuracy")
        assert rule.threshold == pytest.approx([0.5], abs=0.05)
    rule = fitted(*two_classes(rng, 20_000, 2, 0.1), threshold="balanced_accuracy")
    assert rule.threshold == pytest.approx([0.1], abs=0.03)


def test_each_label_is_fitted_on_its_own_known_rows_even_if_there_are_none():
    z, y = two_classes(np.random.default_rng(0), 400, 2, 0.2)
    known = np.stack([np.arange(400) < 300, ~y, np.zeros(400, bool)], 1)
    fit = fit_labels(np.stack([2 * z] * 3, 1), np.stack([y] * 3, 1), known)
    rule = calibration_for(PredictSection(calibrate=True, threshold="f1"), fit, 1, 3)
    alone = fitted(2 * z[:300], y[:300], calibrate=True, threshold="f1")
    assert rule.temperature[::2] == (*alone.temperature, 1)
    assert rule.threshold == (*alone.threshold, 0.5, 0.5)

"""Choosing a decision threshold for a metric, without following the noise of a few rows."""

import numpy as np
from scipy import special

from singax.job.sections.predict import THRESHOLD_METRICS

_ROWS_FOR_HALF_THE_WEIGHT = 300


def best_cuts(logits: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """For each metric, the calibrated logit above which to predict the positive class.

    It lies between two estimates. One is the cut that scores best on these rows, which is noisy.
    The other is the best cut if the probabilities are right. The more rows the rarer class has,
    the more the first one weighs.

    Args:
        logits: Calibrated logits ``[rows]``.
        true: Which of the rows are positive.
    """
    rarer = min(np.count_nonzero(true), np.count_nonzero(~true))
    if not rarer:
        return dict.fromkeys(THRESHOLD_METRICS, 0.0)
    order = np.argsort(-logits)
    logits, true = logits[order], true[order]
    observed, expected = _observed_cuts(logits, true), _expected_cuts(special.expit(logits))
    weight = rarer / (rarer + _ROWS_FOR_HALF_THE_WEIGHT)
    return {k: float(weight * observed[k] + (1 - weight) * expected[k]) for k in THRESHOLD_METRICS}


def _observed_cuts(logits: np.ndarray, true: np.ndarray) -> dict[str, float]:
    """The cuts that score best on rows in falling order, halfway between two different logits."""
    padded = np.r_[logits[0] + 1, logits, logits[-1] - 1]
    predicted = np.flatnonzero(np.diff(padded))
    hits, positives = np.r_[0, np.cumsum(true)][predicted], np.count_nonzero(true)
    false_alarms = predicted - hits
    values = {
        "f1": hits / (predicted + positives),
        "balanced_accuracy": hits / positives - false_alarms / (len(true) - positives),
        "accuracy": hits - false_alarms,
    }
    cuts = (padded[predicted] + padded[predicted + 1]) / 2
    return {name: float(np.median(cuts[each == each.max()])) for name, each in values.items()}


def _expected_cuts(chances: np.ndarray) -> dict[str, float]:
    """The best cuts for true probabilities in falling order.

    For F1, that is half of the best F1 (Lipton et al., 2014).
    """
    hits = np.cumsum(chances)
    best = {
        "f1": (hits / (np.arange(1, len(hits) + 1) + hits[-1])).max(),
        "balanced_accuracy": chances.mean(),
        "accuracy": 0.5,
    }
    return {name: float(special.logit(np.clip(p, 1e-6, 1 - 1e-6))) for name, p in best.items()}

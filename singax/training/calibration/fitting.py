"""Fitting a temperature, a bias and each metric's threshold on logits and their labels."""

import numpy as np

from singax.job.sections.predict import THRESHOLD_METRICS
from singax.prepare.heads import ValidationFit
from singax.training.calibration.temperature import fit_binary, fit_multiclass
from singax.training.calibration.threshold import best_cuts


def fit_classes(logits: np.ndarray, classes: np.ndarray) -> ValidationFit:
    """Fit on logits ``[rows, classes]``, or ``[rows, 1]`` for two classes, and class numbers."""
    if logits.shape[1] > 2:
        return ValidationFit(rows=len(logits), temperature=(fit_multiclass(logits, classes),))
    second = logits[:, -1] - (logits[:, 0] if logits.shape[1] == 2 else 0)
    temperature, bias = fit_binary(second, classes == 1)
    cuts = [
        _raw_cuts(-second, classes == 0, temperature, -bias),
        _raw_cuts(second, classes == 1, temperature, bias),
    ]
    return ValidationFit(
        rows=len(logits), temperature=(temperature,), bias=(bias,), cuts=_by_metric(cuts)
    )


def fit_labels(logits: np.ndarray, true: np.ndarray, counted: np.ndarray) -> ValidationFit:
    """Fit each label on its own, from arrays ``[rows, labels]``."""
    columns = [(z[kept], y[kept]) for z, y, kept in zip(logits.T, true.T, counted.T, strict=True)]
    fitted = [fit_binary(*column) for column in columns]
    cuts = [_raw_cuts(*column, *values) for column, values in zip(columns, fitted, strict=True)]
    temperature, bias = zip(*fitted, strict=True)
    return ValidationFit(
        rows=len(logits), temperature=temperature, bias=bias, cuts=_by_metric(cuts)
    )


def _raw_cuts(
    logits: np.ndarray, true: np.ndarray, temperature: float, bias: float
) -> dict[str, float]:
    cuts = best_cuts(logits / temperature + bias, true)
    return {metric: (cut - bias) * temperature for metric, cut in cuts.items()}


def _by_metric(cuts: list[dict[str, float]]) -> dict[str, tuple[float, ...]]:
    return {metric: tuple(each[metric] for each in cuts) for metric in THRESHOLD_METRICS}

"""Temperature scaling (Guo et al., 2017), with a prior that keeps it harmless on few rows.

The calibrated logits are ``logits / temperature + bias``. The values minimize the validation rows'
summed log loss plus a Student-t penalty on ``log(temperature)`` and on the bias. The penalty holds
them near 1 and 0 until the rows say otherwise, and its heavy tails then let them go far.
"""

from collections.abc import Callable

import numpy as np
from scipy import optimize, special

_PRIOR_SCALE = 0.15
_PRIOR_DEGREES = 3
_BOUNDS = (-5.0, 5.0)

_SEPARABLE_ROWS = 500
_SEPARABLE_GAP = 0.25
_SEPARABLE_LOSS = 0.01


def fit_binary(logits: np.ndarray, true: np.ndarray) -> tuple[float, float]:
    """The temperature and the bias for logits ``[rows]``, given booleans of that shape."""
    signs = np.where(true, 1.0, -1.0)

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        scaled = logits * np.exp(values[0])
        margins = signs * (scaled + values[1])
        slopes = -signs * special.expit(-margins)
        return -special.log_expit(margins).sum(), np.array([(slopes * scaled).sum(), slopes.sum()])

    log_scale, bias = _minimize(loss, 2)
    if true.any() and not true.all():
        log_scale = max(log_scale, _separable_log_scale(signs * logits))
    return float(np.exp(-log_scale)), float(bias)


def fit_multiclass(logits: np.ndarray, classes: np.ndarray) -> float:
    """The temperature for logits ``[rows, classes]``, given each row's class number."""
    rows = np.arange(len(logits))
    shifted = logits - logits.max(1, keepdims=True)  # so that no scale overflows
    own = shifted[rows, classes]

    def loss(values: np.ndarray) -> tuple[float, np.ndarray]:
        scale = np.exp(values[0])
        weights = np.exp(shifted * scale)
        totals = weights.sum(1)
        expected = np.einsum("ij,ij->i", weights, shifted) / totals
        return (np.log(totals) - own * scale).sum(), np.array([scale * (expected - own).sum()])

    (log_scale,) = _minimize(loss, 1)
    shifted[rows, classes] = -np.inf
    return float(np.exp(-max(log_scale, _separable_log_scale(own - shifted.max(1)))))


def _minimize(loss: Callable[[np.ndarray], tuple[float, np.ndarray]], size: int) -> np.ndarray:
    """The values that minimize a loss, which returns its gradient too, plus their penalty."""

    def penalized(values: np.ndarray) -> tuple[float, np.ndarray]:
        total, gradient = loss(values)
        width = _PRIOR_DEGREES * _PRIOR_SCALE**2
        penalty = (_PRIOR_DEGREES + 1) / 2 * np.log1p(values**2 / width).sum()
        return total + penalty, gradient + (_PRIOR_DEGREES + 1) * values / (width + values**2)

    # The default method wakes BLAS's threads, which then spin on the cores that training uses.
    bounds = [_BOUNDS] * size
    found = optimize.minimize(penalized, np.zeros(size), jac=True, method="TNC", bounds=bounds)
    return np.asarray(found.x)


def _separable_log_scale(margins: np.ndarray) -> float:
    """The least log scale for classes that many rows show to be far apart, or else minus infinity.

    The penalized fit stops at a summed loss of about 1, as if one more row might be wrong. That is
    right while some rows come near the boundary. If none does, the label follows from the inputs.

    Args:
        margins: By how much each row's own logit exceeds the next one.
    """
    if len(margins) < _SEPARABLE_ROWS or margins.min() <= _SEPARABLE_GAP * abs(np.median(margins)):
        return -np.inf

    def excess(log_scale: float) -> float:
        return float(-special.log_expit(margins * np.exp(log_scale)).sum() - _SEPARABLE_LOSS)

    if excess(0) <= 0:
        return -np.inf
    return _BOUNDS[1] if excess(_BOUNDS[1]) > 0 else float(optimize.brentq(excess, 0, _BOUNDS[1]))

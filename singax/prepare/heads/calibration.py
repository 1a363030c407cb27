"""A classifier's calibration and decision threshold: what a checkpoint stores, and what is applied."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from singax.base.options import Options
from singax.job.sections.predict import PredictSection

_LEAST_THRESHOLD = 1e-6  # float32 probabilities cannot tell much less from 1
_MAX_LABELS_LISTED = 4


class ValidationFit(Options):
    """All that a ``predict`` section can ask for, fitted for one checkpoint on the validation rows.

    It does not depend on the section, so that the section can change without the data.
    """

    rows: int
    temperature: tuple[float, ...]
    """One for a classifier, or one for each of several labels."""
    bias: tuple[float, ...] = ()
    """One for the second of two classes, or one for each label. More classes have none."""
    cuts: Mapping[str, tuple[float, ...]] = {}
    """By metric, the best threshold on the uncalibrated logit of each of two classes or each label."""


@dataclass(frozen=True)
class Calibration:
    """What a job's ``predict`` section comes to for one checkpoint. The default changes nothing.

    Attributes:
        temperature: Divides the logits, as in `ValidationFit`. Empty if they are not calibrated.
        bias: Is then added to them.
        threshold: The probability above which the positive class is predicted, or one such for
            each label. Empty for the likeliest class.
        metric: What the threshold was chosen for, if it was not given.
        positive: The number of the positive one of two classes.
        rows: On how many validation rows the values were fitted; 0 if none was.
    """

    temperature: tuple[float, ...] = ()
    bias: tuple[float, ...] = ()
    threshold: tuple[float, ...] = ()
    metric: str | None = None
    positive: int = 1
    rows: int = 0

    def scaled(self, logits: Any, width: int, trailing: int = 0) -> Any:
        """Calibrate NumPy or JAX logits, which have ``width`` classes and then ``trailing`` axes."""
        bias = (0.0,) * (width - len(self.bias)) + self.bias

        def along_classes(values: Sequence[float]) -> np.ndarray:
            shape = (-1, *(1,) * trailing) if len(values) > 1 else ()
            return np.array(values, np.float32).reshape(shape)

        logits = logits / along_classes(self.temperature)
        return logits + along_classes(bias) if self.bias else logits

    def classes(self, probabilities: np.ndarray) -> np.ndarray:
        """The number of the predicted class, from probabilities ``[..., classes]``."""
        if not self.threshold:
            return np.asarray(probabilities.argmax(-1))
        above = probabilities[..., self.positive] > np.float32(self.threshold[0])
        return np.where(above, self.positive, 1 - self.positive)

    def labels(self, probabilities: np.ndarray) -> np.ndarray:
        """Which labels are predicted to be true, from probabilities ``[..., labels]``."""
        return np.asarray(probabilities > np.array(self.threshold or 0.5, np.float32))

    def to_json(self, names: Sequence[str], *, multilabel: bool) -> dict[str, Any]:
        """The values that are set, as plain data; with several labels, each by the label's name."""
        values = {"temperature": self.temperature, "bias": self.bias, "threshold": self.threshold}
        found: dict[str, Any] = {
            key: dict(zip(names, each, strict=True)) if multilabel else each[0]
            for key, each in values.items()
            if each
        }
        if self.threshold and not multilabel:
            found["positive"] = names[self.positive]
        origin = {"threshold_metric": self.metric, "validation_rows": self.rows}
        return found | {key: value for key, value in origin.items() if value}


def calibration_for(
    section: PredictSection, fit: ValidationFit | None, positive: int, labels: int | None
) -> Calibration:
    """Pick what a ``predict`` section asks for out of a checkpoint's ``fit``.

    Args:
        fit: It may be None if the section has no ``fitted_keys``.
        labels: How many labels a multi-label classifier has; None for any other.
    """
    given = (section.threshold,) * (labels or 1) if isinstance(section.threshold, float) else ()
    if fit is None or not section.fitted_keys:
        return Calibration(threshold=given, positive=positive)
    temperature, bias = (fit.temperature, fit.bias) if section.calibrate else ((), ())
    if not isinstance(section.threshold, str):
        return Calibration(temperature, bias, given, None, positive, fit.rows)
    cuts, shift = np.array(fit.cuts[section.threshold]), np.array(bias or 0.0)
    if not labels:  # the first class's logit is the second's, negated
        cuts, shift = cuts[positive, None], shift if positive else -shift
    chances = (1 + np.tanh((cuts / (temperature or 1.0) + shift) / 2)) / 2
    chances = chances.clip(_LEAST_THRESHOLD, 1 - _LEAST_THRESHOLD)
    threshold = tuple(_rounded(chance) for chance in chances.tolist())
    return Calibration(temperature, bias, threshold, section.threshold, positive, fit.rows)


def _rounded(chance: float) -> float:
    """A probability to three digits of its distance from 0 or 1, so it can be printed in full."""
    return round(chance, 2 - int(np.floor(np.log10(min(chance, 1 - chance)))))


def describe_calibration(stated: Mapping[str, Any]) -> list[str]:
    """A sentence on the calibration and one on the threshold, from `Calibration.to_json`."""
    lines, rows = [], f"{stated.get('validation_rows', 0):,} validation rows"
    if "temperature" in stated:
        keys = [key for key in ("temperature", "bias") if key in stated]
        values = "; ".join(f"{key} {_shown(stated[key], '.3g')}" for key in keys)
        lines.append(f"Probabilities are calibrated on {rows}: {values}.")
    if "threshold" in stated:
        subject = f'"{stated["positive"]}"' if "positive" in stated else "A label"
        metric = stated.get("threshold_metric")
        origin = f"chosen for {metric} on {rows}" if metric else "set by predict.threshold"
        threshold = _shown(stated["threshold"], "")
        lines.append(f"{subject} is predicted above a probability of {threshold}, {origin}.")
    return lines


def _shown(values: float | dict[str, float], form: str) -> str:
    if not isinstance(values, dict):
        return format(values, form)
    least, most = (format(pick(values.values()), form) for pick in (min, max))
    if least == most:
        return least
    if len(values) > _MAX_LABELS_LISTED:
        return f"{least} to {most}"
    return ", ".join(f"{value:{form}} ({name})" for name, value in values.items())

"""Fitting a classifier's calibration and thresholds on its validation rows."""

import functools
import logging
from typing import Any

import numpy as np

from singax.compiler import Net
from singax.compiler.hoisting import Weights
from singax.data import Dataset, Schema
from singax.job import Job
from singax.job.sections.predict import PredictSection
from singax.prepare.heads import Supervised, ValidationFit, supervised_output
from singax.prepare.heads.settings import job_calibration, stated_calibration
from singax.training.evaluation import Evaluator
from singax.training.evaluation.batches import Observer

log = logging.getLogger("singax")

_MAX_ROWS = 50_000
_MAX_LOGITS = 1 << 22
_HURRIED_ROWS = 1000
_LARGEST_LOGIT = 1e4


class Calibrator:
    """Fits what a job's ``predict`` section needs, for any weights of its net.

    Args:
        evaluator: It must give the net's outputs without a calibration.
    """

    def __init__(self, job: Job, net: Net, schema: Schema, evaluator: Evaluator) -> None:
        self._job, self._net, self._schema, self._evaluator = job, net, schema, evaluator
        self._warned = False

    @functools.cached_property
    def _output(self) -> Supervised:
        output = supervised_output(self._net, self._schema)
        assert output  # `check_predict` has refused any other net
        return output

    def stated(self, fit: ValidationFit | None) -> dict[str, Any] | None:
        """The job's calibration and threshold under a fit, as plain data; None if it has neither."""
        if self._job.predict == PredictSection():
            return None
        calibration = job_calibration(self._job, self._output, fit)
        return stated_calibration(self._output, calibration) or None

    def fit(self, weights: Weights, validation: Dataset, *, hurried: bool = False) -> ValidationFit:
        """Run the net on the validation rows, or on an even spread of a large set, and fit."""
        from singax.training.calibration.fitting import fit_classes, fit_labels  # imports SciPy

        output, train, parts = self._output, self._job.train, []
        rows = min(_HURRIED_ROWS if hurried else _MAX_ROWS, _MAX_LOGITS // len(output.names))
        if train.eval_batches:
            rows = min(rows, train.eval_batches * (train.eval_batch_size or train.rows_per_part))

        def keep(_: np.ndarray, found: np.ndarray, targets: np.ndarray) -> None:
            parts.append(output.pair(output.head.arranged(output.logits(found)), targets))

        observer = Observer(output.layer, output.target, keep)
        self._evaluator.observe(weights, validation, observer, rows)
        logits, truth, counted = map(np.concatenate, zip(*parts, strict=True))
        logits = np.nan_to_num(logits.astype(np.float64)).clip(-_LARGEST_LOGIT, _LARGEST_LOGIT)
        if output.task != "multiclass" and not (self._warned or hurried):
            self._warn_of_one_value(truth, counted)
        if output.task == "multilabel":
            return fit_labels(logits, truth, counted)
        return fit_classes(logits[counted], truth[counted])

    def _warn_of_one_value(self, truth: np.ndarray, counted: np.ndarray) -> None:
        self._warned, names = True, self._output.names
        alike = np.atleast_1d(~((truth > 0) & counted).any(0) | ~((truth == 0) & counted).any(0))
        if not (alike.any() and isinstance(self._job.predict.threshold, str)):
            return
        subject = "one class"
        if truth.ndim > 1:
            first = names[alike.argmax()]
            subject = f'one value of {alike.sum():,} of the labels, such as "{first}"'
        message = "the validation rows have only %s, so no threshold can be chosen; 0.5 is used"
        log.warning(message, subject)

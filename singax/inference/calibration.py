"""Applying a job's ``predict`` section to a saved model, with stored values or new ones."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from singax.base.errors import InputError, Problems
from singax.base.notices import note
from singax.compiler.runtime import managed_runtime
from singax.inference.evaluation import reopen_split
from singax.inference.saved_model import SavedModel
from singax.job.build import check_indices
from singax.job.sections.predict import PredictSection
from singax.prepare.heads import ValidationFit
from singax.prepare.heads.settings import check_predict, job_calibration
from singax.training.calibration import Calibrator


def calibrated(model: SavedModel, stored: Mapping[str, Any] | None = None) -> SavedModel:
    """A model with the calibration and the threshold that its job asks for.

    Args:
        stored: What a checkpoint holds for these weights. Without it, the values are fitted now.
    """
    job, problems = model.job, Problems()
    if job.predict == PredictSection():
        return model
    check_predict(job, model.net, model.schema, problems)
    problems.check()
    output, fit = model.supervised, None
    assert output
    if job.predict.fitted_keys:
        fit = ValidationFit.model_validate(stored) if stored else _fit_now(model)
    calibration = job_calibration(job, output, fit)
    scale = partial(output.calibrated, calibration) if calibration.temperature else None
    evaluator = model.evaluator.calibrated_by(scale)
    return replace(model, calibration=calibration, evaluator=evaluator, _output_sets={})


@managed_runtime()
def _fit_now(model: SavedModel) -> ValidationFit:
    job = model.job
    try:
        validation = reopen_split(model, "validation")
    except InputError as error:
        raise InputError(
            f"{model.path} stores no calibration for these weights, and the validation rows "
            "cannot be read to fit one",
            job.at("predict", job.predict.fitted_keys[0]),
            detail=str(error),
            hint="restore the data, or do without: --set predict=null",
        ) from None
    check_indices(model.net, "validation", validation)
    note("these weights have no stored calibration, so it is fitted on the validation rows now")
    calibrator = Calibrator(job, model.net, model.schema, model.evaluator.calibrated_by(None))
    return calibrator.fit(model.weights, validation)

"""Checking a job's ``predict`` section against its net and data, and putting values to it."""

import logging
from typing import Any

from singax.base.errors import Problem, Problems
from singax.compiler import Net
from singax.data import Schema
from singax.job import Job
from singax.prepare.heads.calibration import Calibration, ValidationFit, calibration_for
from singax.prepare.heads.supervised import Supervised, supervised_output

log = logging.getLogger("singax")

_APPLIES_TO = {
    "calibrate": (("binary", "multiclass", "multilabel"), "a classifier of whole rows"),
    "threshold": (("binary", "multilabel"), "two classes, or several yes-or-no labels"),
    "positive": (("binary",), "two classes"),
}
_LARGE_SHARE = 0.75


def check_predict(job: Job, net: Net, schema: Schema, problems: Problems) -> None:
    """Refuse the keys of ``predict`` that do not suit the task, or that lack validation data."""
    if not (given := [key for key in _APPLIES_TO if getattr(job.predict, key)]):
        return
    output = supervised_output(net, schema)
    for key in given:
        (tasks, needed), at = _APPLIES_TO[key], job.at("predict", key)
        if output is None or output.task not in tasks:
            cause = f"predict.{key} is for {needed}, and this net {_described(output)}"
            problems.add(cause, at, hint="leave it out")
        elif key in job.predict.fitted_keys and job.data.validation is None:
            other = "give the threshold as a number" if key == "threshold" else "leave it out"
            hint = f"train with validation: 0.1 under data, or {other}"
            problems.add(f"predict.{key} needs validation data to be fitted on", at, hint=hint)
        elif key == "positive" and _positive(job, output) is None:
            hint = 'the classes are "{}" and "{}"'.format(*output.names)
            problems.add(f'there is no class "{job.predict.positive}"', at, hint=hint)


def warn_of_common_positive(job: Job, net: Net, schema: Schema) -> None:
    """Warn of a threshold for F1 whose positive class is, by default, much the commoner one."""
    if job.predict.threshold != "f1" or job.predict.positive:
        return
    output = supervised_output(net, schema)
    if output and output.task == "binary" and (summary := schema.summaries.get(output.target)):
        (first, second), share = output.names, summary.mean[-1]
        if share > _LARGE_SHARE:
            cause = f'the threshold is chosen for the F1 of "{second}", {share:.0%} of the rows'
            hint = f'to find the rarer class, set predict.positive to "{first}"'
            log.warning("%s", Problem(cause, job.at("predict", "threshold"), hint=hint))


def job_calibration(job: Job, output: Supervised, fit: ValidationFit | None) -> Calibration:
    """The values of a job's checked ``predict`` section, for the checkpoint that has this ``fit``."""
    labels = len(output.names) if output.task == "multilabel" else None
    return calibration_for(job.predict, fit, int(_positive(job, output) != 0), labels)


def stated_calibration(output: Supervised | None, calibration: Calibration) -> dict[str, Any]:
    """A calibration as ``--json`` and an export's metadata state it; empty if it changes nothing."""
    if output is None:
        return {}
    return calibration.to_json(output.names, multilabel=output.task == "multilabel")


def _positive(job: Job, output: Supervised) -> int | None:
    """The number of the positive class, or None if no class has its name."""
    if (wanted := job.predict.positive) is None:
        return 1
    if wanted in output.names:
        return output.names.index(wanted)
    return next((i for i, n in enumerate(output.names) if n.casefold() == wanted.casefold()), None)


def _described(output: Supervised | None) -> str:
    if output is None:
        return "predicts no class of a row"
    return {
        "regression": "estimates a quantity",
        "segmentation": "labels each pixel",
        "multilabel": f"has {len(output.names):,} labels",
    }.get(output.task, f"has {len(output.names):,} classes")

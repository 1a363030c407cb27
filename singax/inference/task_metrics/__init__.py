"""The usual metrics of a model's task, whichever its job lists, summed up batch by batch.

They describe what ``predict`` writes: calibrated probabilities, classes by the threshold, and
values in the label's units.
"""

from typing import Any, TypeAlias

import numpy as np

from singax.data import Dataset
from singax.inference.saved_model import SavedModel
from singax.inference.task_metrics.classification import ClassTally, LabelTally, MaskTally
from singax.inference.task_metrics.regression import ErrorTally
from singax.layers.layer import Phase
from singax.training.evaluation.batches import Observer

TaskMetrics: TypeAlias = dict[str, Any]
"""One data set's results as plain data, in the form that docs/predictions.md describes."""

_TALLIES = {
    "binary": ClassTally,
    "multiclass": ClassTally,
    "multilabel": LabelTally,
    "segmentation": MaskTally,
}


def task_metrics(model: SavedModel, dataset: Dataset) -> TaskMetrics | None:
    """The usual metrics on a data set, or None if the net has no task that has any."""
    return _measure(model, dataset, None)[1]


def all_metrics(
    model: SavedModel, dataset: Dataset, phase: Phase
) -> tuple[dict[str, float], TaskMetrics | None]:
    """The net's own metrics in a phase, and `task_metrics`, from one pass over the data."""
    return _measure(model, dataset, phase)


def _measure(
    model: SavedModel, dataset: Dataset, phase: Phase | None
) -> tuple[dict[str, float], TaskMetrics | None]:
    output, schema = model.supervised, model.schema
    if output is None or output.target not in dataset.encodings:
        return model.metrics(dataset, phase) if phase else {}, None
    head, own = model.head(output.layer), {}
    tally = (
        ErrorTally(output, schema, model.job.data.transforms)
        if output.task == "regression"
        else _TALLIES[output.task](output, schema, head.calibration, len(dataset))
    )

    def add(rows: np.ndarray, found: np.ndarray, targets: np.ndarray) -> None:
        with np.errstate(all="ignore"):  # outputs that are not finite give NaN
            tally.add(rows, head.postprocess(found), targets)

    observer = Observer(output.layer, output.target, add)
    if phase:
        own = model.evaluator.metrics(model.weights, dataset, phase, observer=observer)
    else:
        model.evaluator.observe(model.weights, dataset, observer)
    with np.errstate(all="ignore"):  # so does a metric that is undefined on these rows
        return own, {"task": output.task, "rows": len(dataset), **tally.results()}

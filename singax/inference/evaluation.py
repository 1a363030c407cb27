"""Evaluating a saved model on its job's data sets or on other data, beside trivial baselines."""

import logging
from typing import Any, TypeAlias

from singax.base.errors import InputError
from singax.compiler.runtime import managed_runtime
from singax.data import Dataset, Holdout, baseline, open_split
from singax.data.encodings.substitutions import warn_of_substitutions
from singax.inference.inputs import read_input
from singax.inference.saved_model import SavedModel
from singax.inference.task_metrics import TaskMetrics, all_metrics, task_metrics
from singax.job import Job
from singax.job.build import check_indices
from singax.layers.layer import Phase
from singax.prepare.heads import main_head

log = logging.getLogger("singax")

Results: TypeAlias = dict[str, dict[str, float]]
"""Values by the name of the data set, then by the name of the metric."""


@managed_runtime()
def evaluate(
    model: SavedModel, data: Any = None, split: str | None = None, encoding: str | None = None
) -> Results:
    """The net's losses and metrics on ``data``, on one ``split``, or on the job's test sets."""
    return _metrics(model, _open_datasets(model, data, split, encoding))


def baselines(
    model: SavedModel, data: Any = None, split: str | None = None, encoding: str | None = None
) -> Results:
    """The scores of always predicting the training set's majority class, or its mean."""
    return _baselines(model, _open_datasets(model, data, split, encoding))


@managed_runtime()
def evaluate_task(
    model: SavedModel, data: Any = None, split: str | None = None, encoding: str | None = None
) -> dict[str, TaskMetrics]:
    """The usual metrics of the model's task, by data set; empty if it has no such task."""
    datasets = _open_datasets(model, data, split, encoding)
    return {name: found for name, rows in datasets.items() if (found := task_metrics(model, rows))}


@managed_runtime()
def evaluate_fully(
    model: SavedModel, data: Any = None, split: str | None = None, encoding: str | None = None
) -> dict[str, Any]:
    """The results of `evaluate`, `baselines` and `evaluate_task`, with one pass of the net."""
    datasets = _open_datasets(model, data, split, encoding)
    found = {name: all_metrics(model, rows, phase_of(name)) for name, rows in datasets.items()}
    return {
        "metrics": {name: own for name, (own, _) in found.items()},
        "baselines": _baselines(model, datasets),
        "task_metrics": {name: usual for name, (_, usual) in found.items() if usual},
    }


def phase_of(split: str) -> Phase:
    """The phase of the net in which a data set of this name is evaluated."""
    return "validation" if split == "validation" else "test"


def reopen_split(model: SavedModel, name: str) -> Dataset:
    """Open one of the job's data sets, with a warning if it has changed since training.

    Raises:
        InputError: The set was held out of training data that has changed since.
    """
    section, trained = model.job.data, model.training_data
    dataset = open_split(section, name, seed=model.job.train.seed, schema=model.schema)
    if trained is None or dataset.fingerprint == trained.fingerprints.get(name):
        return dataset
    if isinstance(section.splits[name], Holdout):
        raise InputError(
            f"the {name} rows that were held out cannot be found again",
            model.job.at("data", name),
            detail="the training data or the split has changed, so these may have been trained on",
            hint="give other data with --data FILE",
        )
    if section.splits[name] == trained.section.splits.get(name):  # else the user overrode it
        log.warning("the %s data has changed since the run was trained", name)
    return dataset


def _open_datasets(
    model: SavedModel, data: Any, split: str | None, encoding: str | None
) -> dict[str, Dataset]:
    """The data sets to evaluate on, by name, with their labels checked against the net."""
    net = model.net
    if data is not None and split is not None:
        raise InputError("give other data or the name of a split, not both")
    if data is None and encoding is not None:
        raise InputError("an encoding is for other data", hint="give some with --data FILE")
    if not any(net.metrics(phase) for phase in net.phases):
        raise InputError(
            "the net has no loss or metric to evaluate", hint="`predict` gives its outputs"
        )
    if data is None:
        datasets = {name: reopen_split(model, name) for name in _split_names(model.job, split)}
        warn_of_substitutions({name: each.substitutions for name, each in datasets.items()})
    else:
        model.check_keys(data)
        fields = net.optimized_graph("test").fields
        datasets = {"test": read_input(data, model.schema, fields, encoding, model.job.data.train)}
    for name, dataset in datasets.items():
        check_indices(net, phase_of(name), dataset)
    return datasets


def _split_names(job: Job, split: str | None) -> list[str]:
    """The job's data sets to evaluate on: ``split``, else the test sets, else validation."""
    tests = [name for name in job.data.splits if name not in ("train", "validation")]
    if job.lacks_data or not (split or tests or job.data.validation):
        raise InputError("the job has no test data", hint="give some with --data FILE")
    if split:
        return [split]
    return tests or ["validation"]


def _metrics(model: SavedModel, datasets: dict[str, Dataset]) -> Results:
    return {name: model.metrics(dataset, phase_of(name)) for name, dataset in datasets.items()}


def _baselines(model: SavedModel, datasets: dict[str, Dataset]) -> Results:
    head = main_head(model.net)
    return {
        name: baseline(
            dataset,
            model.schema,
            head.target,
            head.output_kind,
            ignore=head.ignored_label,
            transforms=model.job.data.transforms,
        )
        for name, dataset in datasets.items()
        if head.target and head.target in dataset.encodings
    }

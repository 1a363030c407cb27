"""Running a saved model on new rows, for arrays by layer or for a table of predictions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from singax.compiler import Net
from singax.compiler.runtime import managed_runtime, raise_resource_error
from singax.data import Dataset, Schema
from singax.inference.inputs import encode_arrays, read_input
from singax.inference.prediction_table import id_column, prediction_table
from singax.inference.saved_model import OutputSet, SavedModel
from singax.inference.token_arrays import warn_of_left_padding, warn_of_unmasked_padding
from singax.inference.token_table import (
    check_width,
    predicts_tokens,
    token_table,
    without_sequences,
)
from singax.job.build import check_indices
from singax.prepare.heads import Head, head_of
from singax.training.evaluation import Window


def predict(
    model: SavedModel, data: Any, layers: Sequence[str] | None = None, encoding: str | None = None
) -> dict[str, np.ndarray]:
    """Outputs ``[rows, ...]`` by layer name, with a regression's in its target's original units."""
    wanted = model.output_set(layers)
    model.check_keys(data)
    outputs = None if encoding else _forward_arrays(model, data, wanted)
    outputs = outputs or _forward(model, data, wanted, encoding)
    return in_target_units(model, wanted, outputs)


def in_target_units(
    model: SavedModel, wanted: OutputSet, outputs: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    """Raw outputs as `predict` returns them."""
    return {k: _in_target_units(y, wanted.heads[k], model.schema) for k, y in outputs.items()}


@managed_runtime()
def predict_table(
    model: SavedModel, data: Any, layers: Sequence[str] | None = None, encoding: str | None = None
) -> dict[str, np.ndarray]:
    """Predictions as columns by heading: the rows' IDs, then classes and probabilities, or values.

    Layers that are asked for by name give their plain values, without a softmax.
    """
    wanted = table_outputs(model, layers)
    model.check_keys(data)
    return table_of(model, _read(model, data, wanted, encoding), wanted, plain=bool(layers))


def table_outputs(model: SavedModel, layers: Sequence[str] | None) -> OutputSet:
    """The outputs that a table of predictions is made from: ``layers``, if there are any."""
    return model.output_set(layers or without_sequences(model, _table_layers(model.net)))


def table_of(
    model: SavedModel,
    dataset: Dataset,
    wanted: OutputSet,
    window: Window | None = None,
    *,
    plain: bool,
) -> dict[str, np.ndarray]:
    """The table of predictions for encoded rows; if ``plain``, of the layers' own values."""
    if not plain and predicts_tokens(model, wanted.names):
        return id_column(dataset) | token_table(model, dataset, wanted.names[0])
    check_width(model, dataset, wanted.names)
    outputs, heads = model.outputs(dataset, wanted.names, window), wanted.heads
    if plain:
        heads = {name: head if head.kind == "values" else Head() for name, head in heads.items()}
    values = {name: heads[name].postprocess(output) for name, output in outputs.items()}
    return prediction_table(values, heads, model.schema, dataset)


def _forward_arrays(
    model: SavedModel, data: Any, wanted: OutputSet
) -> dict[str, np.ndarray] | None:
    """The raw outputs if ``data`` is plain, valid arrays, with the least work for each call."""
    if not model.evaluator.takes_arrays:
        return None
    try:  # `managed_runtime` would take as long as a small net
        arrays = encode_arrays(data, model.schema, wanted.fields, wanted.indices)
        return arrays and model.evaluator.outputs_of_arrays(model.weights, arrays, wanted.names)
    except Exception as error:
        raise_resource_error(error)
        raise


@managed_runtime()
def _forward(
    model: SavedModel, data: Any, wanted: OutputSet, encoding: str | None
) -> dict[str, np.ndarray]:
    """The raw outputs for any kind of ``data``."""
    return model.outputs(_read(model, data, wanted, encoding), wanted.names)


def _read(model: SavedModel, data: Any, wanted: OutputSet, encoding: str | None) -> Dataset:
    """Read the fields that the outputs need."""
    dataset = read_input(data, model.schema, wanted.fields, encoding, model.job.data.train)
    check_input(model, dataset)
    return dataset


def check_input(model: SavedModel, dataset: Dataset) -> None:
    """Refuse rows that the net cannot take, and warn of padding that it would misread."""
    check_indices(model.net, "test", dataset)
    warn_of_unmasked_padding(model, dataset)
    warn_of_left_padding(model, dataset)


def _in_target_units(output: np.ndarray, head: Head, schema: Schema) -> np.ndarray:
    """Undo the standardisation of a regression target. Any other output is returned as it is."""
    if head.kind != "values" or not head.target:
        return output
    restored = schema.restore(head.target, output.reshape(len(output), -1))
    if restored.dtype.kind != "f" or restored.size != output.size:
        return output
    return restored.reshape(output.shape)


def _table_layers(net: Net) -> list[str]:
    """The net's predictions, less any logits whose probabilities are a prediction too."""
    names, graph = net.predictions(), net.phases["test"]
    heads = {graph.resolve(name): head_of(net, name) for name in names}
    ready = (name for name, head in heads.items() if head.kind != "values" and not head.criterion)
    logits = {graph.by_name[name].inputs[0] for name in ready}
    return [name for name in names if graph.resolve(name) not in logits]

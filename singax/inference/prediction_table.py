"""Turning a net's outputs into a table of predictions, with class names and original units."""

from collections.abc import Mapping
from typing import Literal

import numpy as np

from singax.data.columns import all_rows
from singax.data.dataset import Dataset
from singax.data.encodings.base import Classes, Encoding, Numbers
from singax.data.encodings.features import Features
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.schema import Schema
from singax.data.table import as_text

OutputKind = Literal["probabilities", "values"]


def prediction_table(
    outputs: Mapping[str, np.ndarray],
    kinds: Mapping[str, tuple[OutputKind, str | None]],
    schema: Schema,
    dataset: Dataset,
) -> dict[str, np.ndarray]:
    """Make the table of predictions: columns by heading, with one row for each input row.

    The rows' IDs come first, if they have any. With several outputs, each heading starts with its
    layer's name.

    Args:
        outputs: The values of each output layer, ``[rows, ...]``.
        kinds: For each layer, what its values are, and the field that it was trained to predict.
    """
    table = {}
    if dataset.rows.ids:
        heading, ids = dataset.rows.ids
        table[heading] = as_text(all_rows(ids))
    for layer, values in outputs.items():
        kind, target = kinds[layer]
        encoding = schema.encoding(target) if target else Numbers(shape=(), dtype="float32")
        if schema.class_names and isinstance(encoding, Numbers):
            encoding = Classes(shape=(), names=schema.class_names)
        make = _class_columns if kind == "probabilities" else _value_columns
        for heading, column in make(np.asarray(values), encoding).items():
            clash = len(outputs) > 1 or heading in table
            table[f"{layer}.{heading}" if clash else heading] = column
    return table


def _class_columns(probabilities: np.ndarray, encoding: Encoding) -> dict[str, np.ndarray]:
    """The columns for a classifier: the predicted class and each class's probability, or text."""
    if probabilities.shape[1:] in ((), (1,)):
        second = probabilities.reshape(-1, 1)
        probabilities = np.concatenate([1 - second, second], axis=1)
    best = probabilities.argmax(axis=-1)
    if isinstance(encoding, Vocabulary):
        return {"text": np.array([encoding.decode_text(row) for row in best], object)}
    names = np.arange(probabilities.shape[-1])
    if encoding.field.classes:
        names = encoding.restore(names)
    if best.ndim > 1:
        return _numbered("class", names[best])
    each = {f"p_{name}": column for name, column in zip(names, probabilities.T, strict=True)}
    return {"class": names[best], **each}


def _value_columns(values: np.ndarray, encoding: Encoding) -> dict[str, np.ndarray]:
    """The columns for a regression, in the targets' original units if they came from a table."""
    values = values.reshape(len(values), -1)
    if isinstance(encoding, Features) and values.shape[1] == len(encoding.headings):
        restored = encoding.restore(values).astype(np.float32)
        return dict(zip(encoding.headings, restored.T, strict=True))
    return _numbered("value", values)


def _numbered(heading: str, values: np.ndarray) -> dict[str, np.ndarray]:
    columns = values.reshape(len(values), -1).T
    if len(columns) == 1:
        return {heading: columns[0]}
    return {f"{heading}_{i}": column for i, column in enumerate(columns)}

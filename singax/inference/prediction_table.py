"""Turning a net's outputs into a table of predictions, with class names and original units."""

import re
from collections.abc import Mapping

import numpy as np

from singax.base.notices import note
from singax.data.columns import all_rows
from singax.data.dataset import Dataset
from singax.data.encodings.base import Classes, Encoding, Numbers
from singax.data.encodings.features import Features
from singax.data.encodings.labels import Labels
from singax.data.encodings.vocabulary import Vocabulary
from singax.data.kinds.boolean import BooleanClasses
from singax.data.kinds.category import CategoryClasses
from singax.data.kinds.fields import table_fields
from singax.data.kinds.label_sets import LabelSets
from singax.data.kinds.number import NumberLabels
from singax.data.schema import Schema
from singax.data.table import as_text
from singax.prepare.heads import Calibration, Head, class_names, label_names


def prediction_table(
    outputs: Mapping[str, np.ndarray],
    heads: Mapping[str, Head],
    schema: Schema,
    dataset: Dataset,
) -> dict[str, np.ndarray]:
    """Make the table of predictions: columns by heading, with one row for each input row.

    The rows' IDs come first, if they have any. With several outputs, each heading starts with its
    layer's name.

    Args:
        outputs: The values of each output layer, ``[rows, ...]``.
        heads: What each layer predicts.
    """
    table = id_column(dataset)
    for layer, values in outputs.items():
        for heading, column in _columns(np.asarray(values), heads[layer], schema).items():
            clash = len(outputs) > 1 or heading in table
            table[f"{layer}.{heading}" if clash else heading] = column
    return table


def id_column(dataset: Dataset) -> dict[str, np.ndarray]:
    """The rows' IDs under their heading, if they have any."""
    if dataset.rows.ids is None:
        return {}
    heading, ids = dataset.rows.ids[0], all_rows(dataset.rows.ids[1])
    if ids.dtype.kind == "f" and table_fields(dataset.encodings):  # Other jobs write "nan".
        return {heading: np.where(np.isnan(ids), "", as_text(ids))}
    return {heading: as_text(ids)}


def _columns(values: np.ndarray, head: Head, schema: Schema) -> dict[str, np.ndarray]:
    kind, target = head.output_kind, head.target
    encoding = schema.encoding(target) if target else Numbers(shape=(), dtype="float32")
    if kind == "labels":
        names = label_names(schema, target, values.shape[-1])
        columns = _label_columns(values, head.calibration, names)
        if isinstance(encoding, LabelSets):
            heading = encoding.column or "labels"
            while heading in columns:
                heading += "_"
            return {heading: encoding.cells(head.calibration.labels(values))} | columns
        return columns
    if (
        kind == "probabilities"
        and isinstance(encoding, Numbers | Labels)
        and (names := class_names(schema, target))
    ):
        encoding = Classes(shape=(), names=names)
    if kind == "values":
        return _value_columns(values, encoding)
    return _class_columns(values, encoding, head.calibration)


def _label_columns(
    probabilities: np.ndarray, rule: Calibration, names: tuple[str, ...]
) -> dict[str, np.ndarray]:
    """The columns for several yes-or-no labels: each one's 1 or 0, then each one's probability."""
    columns: dict[str, np.ndarray] = {}
    for prefix, values in (
        ("", rule.labels(probabilities).astype(np.int32)),
        ("p_", probabilities),
    ):
        for name, column in zip(names, np.moveaxis(values, -1, 0), strict=True):
            heading = prefix + name
            while heading in columns:  # the labels are called "a" and "p_a"
                heading = f"p_{heading}"
            columns |= _numbered(heading, column)
    return columns


def _class_columns(
    probabilities: np.ndarray, encoding: Encoding, rule: Calibration
) -> dict[str, np.ndarray]:
    """The columns for a classifier: the predicted class and each class's probability, or text."""
    if probabilities.ndim == 1 or probabilities.shape[-1] == 1:
        second = probabilities if probabilities.ndim == 1 else probabilities[..., 0]
        probabilities = np.stack([1 - second, second], -1)
    best = rule.classes(probabilities)
    if isinstance(encoding, Vocabulary):
        return {"text": np.array([encoding.decode_text(row) for row in best], object)}
    names = np.arange(probabilities.shape[-1])
    if encoding.field.classes:
        names = encoding.restore(names)
    if isinstance(encoding, CategoryClasses | BooleanClasses):
        names = _as_values(names)
    if best.ndim > 1:
        return _numbered("class", names[best])
    each = {f"p_{name}": column for name, column in zip(names, probabilities.T, strict=True)}
    return {"class": names[best], **each}


def _as_values(names: np.ndarray) -> np.ndarray:
    """Class names as the booleans or integers that they spell, so that they equal a frame's labels."""
    if set(names) <= {"False", "True"}:
        return np.asarray(names == "True")
    whole = all(re.fullmatch(r"0|-?[1-9][0-9]{0,17}", name) for name in names)
    return names.astype(np.int64) if whole else names


def _value_columns(values: np.ndarray, encoding: Encoding) -> dict[str, np.ndarray]:
    """The columns for a regression, in the targets' original units if they came from a table."""
    values = values.reshape(len(values), -1)
    for name in encoding.percentages if isinstance(encoding, NumberLabels) else ():
        note(f'"{name}" is predicted as a fraction, so 0.12 is 12%')
    if isinstance(encoding, Features | Labels) and values.shape[1] == len(encoding.headings):
        restored = encoding.restore(values)
        return dict(zip(encoding.headings, restored.T, strict=True))
    return _numbered("value", values)


def _numbered(heading: str, values: np.ndarray) -> dict[str, np.ndarray]:
    columns = values.reshape(len(values), -1).T
    if len(columns) == 1:
        return {heading: columns[0]}
    return {f"{heading}_{i}": column for i, column in enumerate(columns)}

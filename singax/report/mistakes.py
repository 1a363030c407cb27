"""Error analysis in a report: confusion matrices, scatter plots and the worst-predicted rows."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import compress

import numpy as np

from singax.base.errors import InputError
from singax.compiler.runtime import managed_runtime
from singax.data import Schema
from singax.data.kinds.fields import table_fields
from singax.inference import SavedModel
from singax.prepare.heads import Head, class_names, label_names
from singax.report import row_display
from singax.report.charts import scatter_chart
from singax.report.confusion import confusion_matrix, label_scores
from singax.report.eval_subset import EvalSubset
from singax.report.markup import Content, Markup, note, number, section, shortened, table, tag

MAX_MISTAKES = 18


def supervised_outputs(model: SavedModel) -> dict[str, tuple[str, Head]]:
    """Map each target field to the last output of the net that predicts it, with its `Head`."""
    resolve = model.net.phases["test"].plain
    found = ((resolve(name), model.head(name)) for name in model.net.predictions())
    return {head.target: (edge, head) for edge, head in found if head.target}


@managed_runtime()
def mistakes(subset: EvalSubset, edge: str, head: Head, suffix: str) -> list[Markup]:
    """The report's sections on where a classifier or a regression is wrong.

    Args:
        edge: The output to examine, which ``head`` describes.
        suffix: Ends each heading, to tell several targets apart.
    """
    subset = subset.small_enough_for(edge)
    assert head.target
    outputs, truth = head.postprocess(subset.edge(edge)), subset.field(head.target)
    if head.target in subset.model.schema.transformed:  # the net predicts what the transforms leave
        truth = subset.edge(head.target)
    if head.kind == "values":
        return list(_regression_sections(subset, head.target, outputs, truth, suffix))
    if not np.isfinite(outputs).all():
        raise InputError("the net's outputs are not finite")
    sections = _multilabel_sections if head.task == "multilabel" else _classification_sections
    return list(sections(subset, head, outputs, truth, suffix))


def _multilabel_sections(
    subset: EvalSubset, head: Head, probabilities: np.ndarray, labels: np.ndarray, suffix: str
) -> Iterator[Markup]:
    """A multi-label classifier's results for each label, and the rows that it gets most wrong."""
    count = probabilities.shape[-1]
    names = label_names(subset.model.schema, head.target, count)
    if head.channels_first and labels.ndim > 2:
        labels = np.moveaxis(labels, 1, -1)
    labels = labels.reshape(probabilities.shape)
    counted = labels != head.ignored_label
    actual, predicted = (labels > 0.5) & counted, head.calibration.labels(probabilities) & counted
    wrong = (actual != predicted).reshape(len(labels), -1)
    remark = note(f"On {subset}: {wrong.any(1).sum():,} with a wrong label.")
    scores = label_scores(actual.reshape(-1, count), predicted.reshape(-1, count), names)
    yield section(f"Labels{suffix}", remark, scores)
    errors = (np.abs(probabilities - actual) * counted).reshape(len(labels), -1).sum(1)
    if not len(rows := _worst_rows(errors, wrong.any(1))):
        return
    if labels.ndim > 2:
        captions = {"wrong": [f"{wrong[row].mean():.0%} of labels" for row in rows]}
    else:
        captions = {
            heading: [
                shortened(", ".join(compress(names, each[row])) or "none", 60) for row in rows
            ]
            for heading, each in (("true", actual), ("predicted", predicted))
        }
    order = note("The rows whose probabilities are furthest from their labels.")
    yield section(f"Worst mistakes{suffix}", order, _rows_with_captions(subset, rows, captions))


def _classification_sections(
    subset: EvalSubset, head: Head, probabilities: np.ndarray, labels: np.ndarray, suffix: str
) -> Iterator[Markup]:
    """A classifier's confusion matrix, and the rows that it gets most wrong."""
    probabilities, labels = _as_single_label(probabilities, labels)
    names = _class_names(subset.model.schema, str(head.target), probabilities.shape[-1])
    counted = (labels >= 0) & (labels < len(names)) & (labels != head.ignored_label)
    predicted = head.calibration.classes(probabilities)
    wrong = counted & (predicted != labels)
    unit = "pixels of " if labels.ndim > 1 else ""
    remark = note(f"On {unit}{subset}: {wrong.sum():,} wrong.")
    matrix = confusion_matrix(labels[counted], predicted[counted], names)
    yield section(f"Confusion matrix{suffix}", remark, matrix)
    if not wrong.any():
        return
    if labels.ndim > 1:
        shares = wrong.reshape(len(wrong), -1).mean(1)
        rows = _worst_rows(shares, shares > 0)
        captions = {"wrong": [f"{shares[row]:.0%} of pixels" for row in rows]}
        order = "The rows with the most wrong pixels."
    else:
        given = probabilities[np.arange(len(labels)), np.where(counted, labels, 0)]
        rows = _worst_rows(-given, wrong)
        confidences = probabilities[rows, predicted[rows]]
        captions = {
            "true": [shortened(names[labels[row]], 40) for row in rows],
            "predicted": [
                f"{shortened(names[predicted[row]], 40)} ({confidence:.0%})"
                for row, confidence in zip(rows, confidences, strict=True)
            ],
        }
        order = "The rows whose true class got the least probability. Wrong labels often show here."
    shown = _rows_with_captions(subset, rows, captions)
    yield section(f"Worst mistakes{suffix}", note(order), shown)


def _as_single_label(
    probabilities: np.ndarray, labels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Bring a classifier's outputs to ``[..., classes]``, and its labels to integers ``[...]``.

    Raises:
        InputError: The net labels a sequence, or the labels do not match its outputs.
    """
    if probabilities.ndim == 1 or probabilities.shape[-1] == 1:
        second = probabilities if probabilities.ndim == 1 else probabilities[..., 0]
        probabilities, labels = np.stack([1 - second, second], -1), np.rint(labels)
    elif labels.size == probabilities.size:
        if labels.shape != probabilities.shape:
            raise InputError("the labels do not have the layout of the net's outputs")
        labels = labels.argmax(-1)
    if probabilities[0].size == probabilities.shape[-1]:
        probabilities = probabilities.reshape(len(probabilities), -1)
    if probabilities.ndim == 3 or labels.size != probabilities[..., 0].size:
        raise InputError("the net labels each position of a sequence")
    return probabilities, labels.reshape(probabilities.shape[:-1]).astype(np.int64)


def _class_names(schema: Schema, target: str, count: int) -> list[str]:
    names = class_names(schema, target)
    return [*names[:count], *map(str, range(len(names), count))]


def _regression_sections(
    subset: EvalSubset, target: str, estimates: np.ndarray, truth: np.ndarray, suffix: str
) -> Iterator[Markup]:
    """A regression's scatter plots against the true values, and its rows with the largest error."""
    schema = subset.model.schema
    if estimates.size != truth.size:
        raise InputError(f"the net's output is no estimate of {target}")
    estimates, truth = (schema.restore(target, v.reshape(len(v), -1)) for v in (estimates, truth))
    if truth.dtype.kind not in "fiu":
        raise InputError(f"{target} holds classes, and the net estimates it as a quantity")
    errors = np.nan_to_num(np.abs(estimates - truth).mean(1), nan=np.inf)
    names = schema.encoding(target).headings
    if len(names) != truth.shape[1]:
        names = (target,) if truth.shape[1] == 1 else tuple(f"{target}[{i}]" for i in range(6))
    triples = list(zip(names, truth.T, estimates.T, strict=False))[:6]
    charts = [scatter_chart(f"predicted {name}", *pair) for name, *pair in triples]
    remark = note(f"On {subset}: the mean absolute error is {number(errors.mean())}.")
    yield section(f"Predictions{suffix}", remark, tag("div", charts, class_="charts"))
    rows = _worst_rows(errors, errors > 0)
    if truth.shape[1] == 1:
        details = {"true": truth[:, 0], "predicted": estimates[:, 0]}
    else:
        details = {"mean error": errors}
    captions = {name: list(map(number, values[rows])) for name, values in details.items()}
    if len(rows):
        shown = _rows_with_captions(subset, rows, captions)
        yield section(f"Worst mistakes{suffix}", note("The rows with the largest error."), shown)


def _worst_rows(errors: np.ndarray, among: np.ndarray) -> np.ndarray:
    """The indices of the largest errors, worst first, within the boolean mask ``among``."""
    rows = np.flatnonzero(among)
    return rows[np.argsort(-errors[rows], kind="stable")[:MAX_MISTAKES]]


def _rows_with_captions(
    subset: EvalSubset, rows: np.ndarray, captions: Mapping[str, Sequence[str]]
) -> Content:
    """Show the inputs of some rows with their captions: a gallery of images, or else a table."""
    dataset = subset.dataset
    field = next(iter(table_fields(dataset.encodings)), subset.model.schema.input_name)
    labels = row_display.row_labels(dataset, rows)
    images = row_display.as_images(dataset.take(rows, [field])[field], dataset.encodings[field])
    if images is None:
        heading = dataset.rows.ids[0] if dataset.rows.ids else "row"
        columns = [
            (heading, labels),
            *captions.items(),
            *row_display.image_column(dataset, rows).items(),
            *row_display.field_columns(dataset, field, rows).items(),
        ]
        headings, cells = zip(*columns, strict=True)
        return table(headings, zip(*cells, strict=True))
    black, white = row_display.black_and_white(images)
    figures = []
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        lines = [tag("div", tag("small", k), " ", texts[index]) for k, texts in captions.items()]
        caption = [*lines, tag("small", label[-60:])]
        figures.append((row_display.image_tag(image, black, white, label), caption))
    return row_display.gallery(figures)

"""Where a classifier or a regression is wrong."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from singax.base.errors import InputError
from singax.compiler.runtime import managed_runtime
from singax.data import Schema
from singax.inference import Run
from singax.inference.readout import Readout, readout
from singax.report import rows as show
from singax.report.charts import scatter_chart
from singax.report.confusion import confusion
from singax.report.markup import Content, Markup, note, number, section, shortened, table, tag
from singax.report.predictions import Sample

MAX_MISTAKES = 18


def judged_outputs(run: Run) -> dict[str, tuple[str, Readout]]:
    """By target field, the output that estimates it. Of several heads, the last is the main one."""
    resolve = run.net.phases["test"].plain
    found = ((resolve(name), readout(run.net, name)) for name in run.net.predictions())
    return {meaning.target: (edge, meaning) for edge, meaning in found if meaning.target}


@managed_runtime()
def mistakes(sample: Sample, edge: str, meaning: Readout, suffix: str) -> list[Markup]:
    """``suffix`` ends each heading, to tell several targets apart."""
    sample = sample.sized_for(edge)
    assert meaning.target
    answers, truth = meaning.apply(sample.edge(edge)), sample.field(meaning.target)
    if meaning.kind == "values":
        return list(_of_values(sample, meaning.target, answers, truth, suffix))
    return list(_of_classes(sample, meaning, answers, truth, suffix))


def _of_classes(
    sample: Sample, meaning: Readout, chances: np.ndarray, labels: np.ndarray, suffix: str
) -> Iterator[Markup]:
    chances, labels = _one_label_each(chances, labels)
    names = _class_names(sample.run.schema, str(meaning.target), chances.shape[-1])
    ignored = getattr(meaning.judge.layer, "ignore", None) if meaning.judge else None
    counted = (labels >= 0) & (labels < len(names)) & (labels != ignored)
    guesses = chances.argmax(-1)
    wrong = counted & (guesses != labels)
    unit = "pixels of " if labels.ndim > 1 else ""
    told = note(f"On {unit}{sample}: {wrong.sum():,} wrong.")
    matrix = confusion(labels[counted], guesses[counted], names)
    yield section(f"Confusion matrix{suffix}", told, matrix)
    if not wrong.any():
        return
    if labels.ndim > 1:
        shares = wrong.reshape(len(wrong), -1).mean(1)
        rows = _worst(shares, shares > 0)
        verdicts = {"wrong": [f"{shares[row]:.0%} of pixels" for row in rows]}
        order = "The rows with the most wrong pixels."
    else:
        given = chances[np.arange(len(labels)), np.where(counted, labels, 0)]
        rows = _worst(-given, wrong)
        sure = chances[rows, guesses[rows]]
        verdicts = {
            "true": [shortened(names[labels[row]], 40) for row in rows],
            "predicted": [
                f"{shortened(names[guesses[row]], 40)} ({chance:.0%})"
                for row, chance in zip(rows, sure, strict=True)
            ],
        }
        order = "The rows whose true class got the least probability. Wrong labels often show here."
    yield section(f"Worst mistakes{suffix}", note(order), _shown(sample, rows, verdicts))


def _one_label_each(chances: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Probabilities ``[..., classes]``, and the number of each row's or pixel's class."""
    if not np.isfinite(chances).all():
        raise InputError("the net's outputs are not finite")
    if chances.ndim == 1 or chances.shape[-1] == 1:
        second = chances if chances.ndim == 1 else chances[..., 0]
        chances, labels = np.stack([1 - second, second], -1), np.rint(labels)
    elif labels.size == chances.size:
        if labels.shape != chances.shape or not np.allclose(chances.sum(-1), 1, atol=1e-2):
            raise InputError("a row may have several classes at once")
        labels = labels.argmax(-1)
    if chances[0].size == chances.shape[-1]:
        chances = chances.reshape(len(chances), -1)
    if chances.ndim == 3 or labels.size != chances[..., 0].size:
        raise InputError("the net labels each position of a sequence")
    return chances, labels.reshape(chances.shape[:-1]).astype(np.int64)


def _class_names(schema: Schema, target: str, count: int) -> list[str]:
    names = schema.raw[target].classes or schema.class_names
    return [*names[:count], *map(str, range(len(names), count))]


def _of_values(
    sample: Sample, target: str, estimates: np.ndarray, truth: np.ndarray, suffix: str
) -> Iterator[Markup]:
    schema = sample.run.schema
    if estimates.size != truth.size:
        raise InputError(f"the net's output is no estimate of {target}")
    if target in schema.transformed:  # the estimates are in the units that the transforms leave
        truth = sample.edge(target)
    estimates, truth = (schema.restore(target, v.reshape(len(v), -1)) for v in (estimates, truth))
    if truth.dtype.kind not in "fiu":
        raise InputError(f"{target} holds classes, and the net estimates it as a quantity")
    errors = np.nan_to_num(np.abs(estimates - truth).mean(1), nan=np.inf)
    names = schema.encoding(target).headings
    if len(names) != truth.shape[1]:
        names = (target,) if truth.shape[1] == 1 else tuple(f"{target}[{i}]" for i in range(6))
    triples = list(zip(names, truth.T, estimates.T, strict=False))[:6]
    charts = [scatter_chart(f"predicted {name}", *pair) for name, *pair in triples]
    told = note(f"On {sample}: the mean absolute error is {number(errors.mean())}.")
    yield section(f"Predictions{suffix}", told, tag("div", charts, class_="charts"))
    rows = _worst(errors, errors > 0)
    told_of = {"true": truth[:, 0], "predicted": estimates[:, 0]}
    told_of = told_of if truth.shape[1] == 1 else {"mean error": errors}
    verdicts = {name: list(map(number, values[rows])) for name, values in told_of.items()}
    if len(rows):
        shown = _shown(sample, rows, verdicts)
        yield section(f"Worst mistakes{suffix}", note("The rows with the largest error."), shown)


def _worst(badness: np.ndarray, among: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(among)
    return rows[np.argsort(-badness[rows], kind="stable")[:MAX_MISTAKES]]


def _shown(sample: Sample, rows: np.ndarray, verdicts: Mapping[str, Sequence[str]]) -> Content:
    dataset = sample.dataset
    field, places = sample.run.schema.input_name, show.places(dataset, rows)
    images = show.as_images(dataset.take(rows, [field])[field], dataset.encodings[field])
    if images is None:
        heading = dataset.rows.ids[0] if dataset.rows.ids else "row"
        columns = [
            (heading, places),
            *verdicts.items(),
            *show.columns(dataset, field, rows).items(),
        ]
        headings, cells = zip(*columns, strict=True)
        return table(headings, zip(*cells, strict=True))
    limits, items = show.grey_range(images), list[tuple[Content, Content]]()
    for index, (image, place) in enumerate(zip(images, places, strict=True)):
        lines = [
            tag("div", tag("small", name), " ", texts[index]) for name, texts in verdicts.items()
        ]
        items.append((show.picture(image, *limits, place), [lines, tag("small", place[-60:])]))
    return show.gallery(items)

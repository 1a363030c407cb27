"""Permutation importance: how much worse a table's model gets when one column is shuffled."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from singax.base.errors import InputError
from singax.compiler.runtime import managed_runtime
from singax.data import Dataset
from singax.data.encodings.features import Features
from singax.data.encodings.pixels import Pixels
from singax.data.kinds.fields import positions
from singax.data.shuffle import random_bits
from singax.inference import SavedModel
from singax.inference.evaluation import phase_of
from singax.layers import Loss, Mae, Rmse
from singax.prepare.heads import main_head
from singax.report.eval_subset import MAX_OUTPUT_VALUES, EvalSubset
from singax.report.markup import Markup, note, number, section, shortened, table, tag
from singax.report.style import COLOURS

MAX_SHOWN = 50
_REPEATS = (5, 3)
"""How often each column is shuffled: the first of these that leaves enough rows."""
_ENOUGH_ROWS, _FEWEST_ROWS = 500, 50
# The work is bounded by an estimate in FLOPs and not by a clock, so that every report is the same.
_BUDGET = 6e11
_PER_BATCH, _PER_VALUE = 6e6, 50

Places = Mapping[str, slice]
"""The positions that one column fills, in each field that it adds to."""


@dataclass(frozen=True)
class Importances:
    """The rise of a validation or test result under each shuffle of each column.

    Attributes:
        metric: The result's name.
        unshuffled: Its value on ``subset``.
        rises: For each column by heading, the rise in each repeat.
    """

    subset: EvalSubset
    metric: str
    unshuffled: float
    rises: dict[str, np.ndarray]


class _Shuffled(Dataset):
    """Rows that are encoded already, in which one column's positions come from other rows."""

    def __init__(
        self, dataset: Dataset, fields: Mapping[str, np.ndarray], places: Places, order: np.ndarray
    ) -> None:
        self.rows, self.encodings = dataset.rows, dataset.encodings
        self._fields, self._places, self._order = fields, places, order

    def _take(self, rows: np.ndarray, name: str) -> np.ndarray:
        values: np.ndarray = self._fields[name][rows]
        if where := self._places.get(name):
            values[:, where] = self._fields[name][self._order[rows], where]
        return values


def input_columns(model: SavedModel) -> dict[str, Places]:
    """The input columns of a model that predicts a label from a table. Empty for any other model."""
    encodings = model.schema.encodings
    found = positions(encodings)
    if isinstance(features := encodings.get("x"), Features) and "x2" not in encodings:
        start = 0
        for column in features.columns:
            found[column.name] = {"x": slice(start, start := start + column.width)}
    if found and isinstance(image := encodings.get("image"), Pixels):
        found[(*image.headings, "image")[0]] = {"image": slice(None)}
    return dict(found) if found and main_head(model.net).target == "y" else {}


def shuffle_order(rows: int, repeat: int) -> np.ndarray:
    """The permutation of one repeat. All columns share it, so that their rises compare closely."""
    return np.argsort(random_bits(np.arange(rows), "importance", repeat))


@managed_runtime()
def permutation_importance(subset: EvalSubset) -> Importances:
    """Shuffle each source column in turn, with all the features made of it, and evaluate again."""
    model, columns = subset.model, input_columns(subset.model)
    if subset.name == "train":
        raise InputError("the job has no held-out rows")
    rows, repeats = _plan(subset, len(columns))
    subset, phase = subset.at_most(rows), phase_of(subset.name)
    dataset, results = subset.dataset, subset.metrics()
    metric = _error_name(subset, results)
    fields = dataset.take(np.arange(len(dataset)))
    orders = [shuffle_order(len(dataset), repeat) for repeat in range(repeats)]
    rises = {}
    for heading, places in columns.items():
        shuffles = (_Shuffled(dataset, fields, places, order) for order in orders)
        errors = [model.metrics(shuffled, phase)[metric] for shuffled in shuffles]
        rises[heading] = np.array(errors) - results[metric]
    if not np.isfinite(list(rises.values())).all():
        raise InputError(f"the {metric} is not finite")
    return Importances(subset, metric, results[metric], rises)


def _plan(subset: EvalSubset, columns: int) -> tuple[int, int]:
    """The numbers of rows and of repeats that fit the budget."""
    model, available = subset.model, len(subset.dataset)
    net, train = model.net, model.job.train
    values = sum(math.prod(each.shape) for each in model.schema.encodings.values())
    flops = sum(signature.flops for signature in net.signatures["test"].values())
    batch_size = train.eval_batch_size or train.rows_per_part
    per_row = flops / net.fields["y"].shape[0] + _PER_VALUE * values + _PER_BATCH / batch_size
    for repeats in _REPEATS:
        # Each pass also pays for about four batches, in starting up and in padding the last.
        rows = int(_BUDGET / (columns * repeats * per_row) - 4 * _PER_BATCH / per_row)
        if rows >= min(_ENOUGH_ROWS, available):
            break
    if rows < min(_FEWEST_ROWS, available):
        raise InputError(f"shuffling each of {columns:,} columns would take too long with this net")
    return min(rows, MAX_OUTPUT_VALUES // values), repeats


def _error_name(subset: EvalSubset, results: Mapping[str, float]) -> str:
    """A regression's error in the label's units if the net has one, and otherwise its loss."""
    net, phase = subset.model.net, phase_of(subset.name)
    layers = net.metrics(phase)
    errors = [name for name, layer in layers.items() if isinstance(layer, Rmse | Mae)]
    losses = [name for name, layer in layers.items() if isinstance(layer, Loss)]
    in_units = [f"{name}_in_units" for name in errors + losses]
    if found := [
        name for name in (*in_units, *errors, net.objective_name(phase)) if name in results
    ]:
        return found[0]
    raise InputError("the net has no loss or error to evaluate")


def importance_section(subset: EvalSubset) -> Markup:
    """The report's table of the columns, with those that matter most first."""
    found = permutation_importance(subset)
    ranked = sorted(found.rises.items(), key=lambda pair: -pair[1].mean())
    largest, repeats = ranked[0][1].mean(), len(ranked[0][1])
    rows = [
        [
            tag("span", shortened(heading, 40), title=heading),
            _bar(rises.mean() / largest if rises.mean() > 0 else 0),
            number(rises.mean()),
            f"± {number(float(f'{rises.std(ddof=1):.2g}'))}",
        ]
        for heading, rises in ranked[:MAX_SHOWN]
    ]
    remark = (
        f"How far the {found.metric} rises from {number(found.unshuffled)} when one column is "
        f"shuffled, on {found.subset}: the mean and the standard deviation of {repeats} shuffles. "
        "It shows what this model relies on, not what causes the label, and columns that can stand "
        "in for each other may each look unimportant."
    )
    if len(rows) < len(ranked):
        remark += f" These are the first {len(rows)} of {len(ranked):,} columns."
    headings = ["column", "", f"rise in {found.metric}", "spread"]
    return section("Columns that matter", note(remark), table(headings, rows, (2, 3)))


def _bar(share: float) -> Markup:
    return tag("div", tag("span", style=f"width:{share:.1%};background:{COLOURS[0]}"), class_="bar")

"""Finding leaks: what makes held-out results better than those on new rows will be.

Each test is strict, since a warning that is often wrong is soon ignored.
"""

import shlex
from collections.abc import Sequence

import numpy as np

from singax.starter.config import quoted
from singax.starter.tables.column import Column, Guessed, ranks
from singax.starter.tables.headings import is_unnamed

_SAMPLED_ROWS = 3000
_FEWEST_ROWS = 40
_FEWEST_ERRORS = 10
"""The least number of rows that guessing by chance must get wrong, for a perfect score to count."""
_CLASS_ERROR, _RANK_ERROR = 0.01, 0.001
"""A column gives the label away if it leaves at most this share of the error of guessing."""
_MAX_TERMS = 12
_REPEATED_SHARE = 0.05
_ODD = np.uint64(0x9E3779B97F4A7C15)


def find_leaks(columns: Sequence[Guessed]) -> list[str]:
    """A warning for each leak that a table seems to have."""
    labels = [each for each in columns if each[1].role == "label"]
    inputs = [each for each in columns if each[1].role == "input"]
    ids = [
        c for c, guess in columns if guess.role == "id" and c.is_numeric and not is_unnamed(c.name)
    ]
    found = []
    for label, guess in labels:
        labelled = np.flatnonzero(~np.isnan(label.keys(np.arange(len(label.table)))))
        # Shuffled, so that rows which tie in a column are not in the file's order.
        rows = np.random.default_rng(0).permutation(labelled)[:_SAMPLED_ROWS]
        if len(rows) < _FEWEST_ROWS:
            continue
        quantity = guess.kind == "number"
        found += _telling_inputs(label, inputs, rows, quantity)
        if quantity:
            found += _summing_inputs(label, [c for c, g in inputs if g.kind == "number"], rows)
        found += [
            f'the label "{label.name}" is sorted with the ID "{each.name}". Keep that out of the '
            "inputs, and check that no input merely tells the order of the rows."
            for each in ids
            if _order_predicts(*_sorted_by(each.keys(rows), ranks(label.keys(rows))), quantity)
        ]
    return found + _repeated_rows([column for column, _ in [*labels, *inputs]])


def _how_to_drop(names: Sequence[str]) -> str:
    flags = " ".join(f"--drop {shlex.quote(name)}" for name in names)
    return f"have init write the job with {flags}"


def _telling_inputs(
    label: Column, inputs: Sequence[Guessed], rows: np.ndarray, quantity: bool
) -> list[str]:
    y = ranks(label.keys(rows))

    def tells(column: Column, kind: str | None) -> bool:
        x = column.keys(rows)
        gaps = np.isnan(x)
        if gaps.any() and _equal_predict(*_sorted_by(gaps, y), quantity):
            return True  # Such as a date of cancelling, which only those who left have.
        if kind not in ("number", "boolean", "category"):
            return False
        pairs = _sorted_by(x, y)
        ordered = kind != "category" and _order_predicts(*pairs, quantity)
        return ordered or _equal_predict(*pairs, quantity)

    names = [column.name for column, guess in inputs if tells(column, guess.kind)]
    if not 0 < len(names) < min(len(inputs), _MAX_TERMS):  # If all do, the task is easy.
        return []
    each = "alone gives" if len(names) == 1 else "each give"
    return [
        f'{quoted(names)} {each} the label "{label.name}" away. If that is not known when you '
        f"predict, {_how_to_drop(names)}"
    ]


def _sorted_by(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The ranks of ``x`` in order, and the labels ``y`` in that order."""
    order = np.argsort(x, kind="stable")
    return ranks(x[order]), y[order]


def _errors_by_chance(classes: np.ndarray) -> float:
    """How often neighbouring rows would differ in their class, if they were shuffled."""
    sizes = np.unique(classes, return_counts=True)[1]
    return float(len(classes) - (sizes**2).sum() / len(classes))


def _order_predicts(x: np.ndarray, y: np.ndarray, quantity: bool) -> bool:
    """Whether rows that are sorted by ``x`` have their labels sorted, or each class together."""
    borders = len(np.unique(y)) - 1
    if quantity and borders >= _FEWEST_ERRORS:
        return bool(x.std() and np.corrcoef(x, y)[0, 1] ** 2 >= 1 - _RANK_ERROR)
    chance, errors = _errors_by_chance(y) - borders, np.count_nonzero(np.diff(y)) - borders
    return bool(chance >= _FEWEST_ERRORS and errors <= _CLASS_ERROR * chance)


def _equal_predict(x: np.ndarray, y: np.ndarray, quantity: bool) -> bool:
    """Whether most of such rows have their neighbour's ``x``, and then its label too."""
    if (same := np.diff(x) == 0).mean() < 0.5:
        return False
    if (chance := _errors_by_chance(y[1:][same])) < _FEWEST_ERRORS:
        return False
    if quantity:
        return bool(np.mean(np.diff(y)[same] ** 2) < 2 * _RANK_ERROR * y[1:][same].var())
    return bool(np.count_nonzero(np.diff(y)[same]) <= _CLASS_ERROR * chance)


def _summing_inputs(label: Column, inputs: Sequence[Column], rows: np.ndarray) -> list[str]:
    """Look for a few inputs whose sum or difference is the label, by orthogonal matching pursuit."""
    if len(inputs) < 2:
        return []
    x = np.nan_to_num(np.stack([each.numbers[rows] for each in inputs], 1), posinf=0, neginf=0)
    y = np.nan_to_num(label.numbers[rows], posinf=0, neginf=0)
    # Whatever the chosen inputs explain is taken out of the label and of the other inputs.
    rest, left, chosen = x - x.mean(0), y - y.mean(), []
    smallest = 1e-6 * np.linalg.norm(rest, axis=0)
    for _ in range(min(_MAX_TERMS, len(inputs))):
        norms = np.linalg.norm(rest, axis=0)
        norms[norms <= smallest] = np.inf
        chosen.append(best := int(np.argmax(np.abs(left @ rest) / norms)))
        unit = rest[:, best] / norms[best]
        rest, left = rest - np.outer(unit, unit @ rest), left - unit * (unit @ left)
        signs = np.rint(np.linalg.lstsq(x[:, chosen], y)[0])
        close = np.abs(x[:, chosen] @ signs - y) <= 0.002 * np.median(np.abs(y - np.median(y)))
        if np.abs(signs).max() == 1 and np.count_nonzero(signs) > 1 and close.mean() >= 0.98:
            break
    else:
        return []
    terms = sorted((-sign, at) for at, sign in zip(chosen, signs, strict=True) if sign)
    formula = " ".join(f'{"+" if s < 0 else "-"} "{inputs[at].name}"' for s, at in terms)
    return [
        f'the label "{label.name}" is {formula.removeprefix("+ ")}. If those are not known when '
        f"you predict, {_how_to_drop([inputs[at].name for _, at in terms])}"
    ]


def _repeated_rows(columns: Sequence[Column]) -> list[str]:
    """Warn of rows that occur twice, unless rows with so few values would do so by chance.

    This reads every row, since a sample would seldom hold both of a pair.
    """
    count = len(columns[0].table)
    rng = np.random.default_rng(0)

    def repeats(shuffled: bool) -> int:
        hashed = np.zeros(count, np.uint64)
        for column in columns:
            bits = column.keys(np.arange(count)).view(np.uint64)
            hashed = (hashed ^ (rng.permutation(bits) if shuffled else bits)) * _ODD
            hashed ^= hashed >> np.uint64(32)
        return int(np.count_nonzero(np.diff(np.sort(hashed)) == 0))

    if any(column.distinct > (1 - _REPEATED_SHARE) * count for column in columns):
        return []
    found = repeats(shuffled=False)
    if found < max(_REPEATED_SHARE * count, _FEWEST_ERRORS) or repeats(shuffled=True) > found / 50:
        return []
    return [
        f"{found:,} of {count:,} rows repeat another in every input and the label, so held-out "
        "rows are trained on too, and results will look too good. If they are copies, remove them "
        "from the file."
    ]

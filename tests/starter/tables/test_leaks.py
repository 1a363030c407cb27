"""The leaks that ``init`` warns of, and the tables in which it must find none."""

import numpy as np
import pytest
from starter.tables.guessed import ROWS, guess, noise, rng, taken_for

A, B, C = (noise(seed=seed) for seed in (1, 2, 3))
Y = A + 2 * B + noise(seed=4)
SICK = Y > 1
PARTS = rng().integers(0, 500, (4, ROWS))


@pytest.mark.parametrize(
    ("leak", "label"),
    [
        (np.exp(Y).round(4), Y),
        (np.where(SICK, "treated", "sent home"), SICK),
        (np.where(SICK, C.astype(str), ""), SICK),
        (Y, SICK),
        (Y, np.digitize(Y, [-1, 1, 2])),
    ],
    ids=range(5),
)
def test_a_column_that_gives_the_label_away_is_named_and_kept(leak, label):
    config = guess({"a": A, "b": B, "the leak": leak, "y": label})
    (warning,) = config.warnings
    assert warning.startswith('"the leak" alone') and warning.endswith("--drop 'the leak'")
    assert taken_for(config)["the leak"] not in ("drop", "id")


def test_inputs_that_add_up_to_the_label_are_named():
    p, q, r, s = PARTS
    columns = {"p": p, "near": p + q + 40 * A, "q": q, "r": r, "s": s}
    (warning,) = guess(columns | {"y": p + q}).warnings
    assert 'is "p" + "q".' in warning and warning.endswith("--drop p --drop q")
    assert 'is "q" + "s" - "p".' in guess(columns | {"y": q + s - p}).warnings[0]


def test_a_label_that_is_sorted_with_the_id():
    (warning,) = guess({"Id": np.arange(ROWS), "a": A, "b": B, "y": np.sort(SICK)}).warnings
    assert 'sorted with the ID "Id"' in warning


def test_rows_that_are_copied():
    rows = np.r_[np.arange(ROWS), np.arange(60)]
    columns = {"id": np.arange(len(rows)), "a": A[rows], "b": B[rows], "y": Y[rows]}
    (warning,) = guess(columns).warnings
    assert warning.startswith("60 of 360 rows repeat")


@pytest.mark.parametrize("seed", range(4))
def test_strong_inputs_rare_classes_and_few_values_are_no_leaks(seed):
    draw = rng(seed)
    rows = int(draw.integers(40, 1500))
    x, few = draw.normal(size=(3, rows)), draw.integers(0, 3, (3, rows))
    inputs = {f"x{k}": x[k].round(3) for k in range(3)} | {
        "town": [f"t{n // 2}" for n in range(rows)]
    }
    score = x[0] + 0.2 * x[1] + 0.1 * draw.normal(size=rows)
    assert not guess(inputs | {"y": score}).warnings
    assert not guess(inputs | {"y": score > np.quantile(score, draw.choice([0.5, 0.97]))}).warnings
    assert not guess({"p": few[0], "q": few[1], "y": few[0] + few[2] > 1}).warnings

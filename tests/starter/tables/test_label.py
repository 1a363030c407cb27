"""The label that ``init`` chooses, the task that it guesses, and ``--task``."""

from pathlib import Path

import numpy as np
import pytest
from data.shorthand import refusal
from starter.tables.guessed import guess, noise, rng, save, taken_for

from singax.starter.config import Choices
from singax.starter.infer_config import infer_config

ROWS = 1200
N, X = np.arange(ROWS), noise(ROWS)
COUNTS = rng().poisson(np.exp(1 + 0.5 * X))
IDS = rng().integers(1, 31, ROWS)
RATINGS = rng().choice([3, 4, 5, 6, 7, 8], ROWS, p=[0.01, 0.03, 0.43, 0.4, 0.12, 0.01])
TAGS = [";".join(t for k, t in enumerate(("red", "large", "ripe")) if n >> k & 1) for n in N]


def pick(*values):
    return rng().choice(values, ROWS)


def task(heading, cells, **choices):
    config = guess({"a": X, heading: cells}, heading, **choices)
    return config.task, config.outputs


CASES = [
    ("y", COUNTS, ("regression", 1)),
    ("y", rng().poisson(1.3, ROWS), ("regression", 1)),
    ("y", rng().poisson(9, ROWS), ("regression", 1)),
    ("visits", N % 4, ("regression", 1)),
    ("y", rng().integers(18, 66, ROWS), ("regression", 1)),
    ("y", np.argsort(np.argsort(X)) // 12, ("regression", 1)),
    ("score", N % 30, ("regression", 1)),
    ("y", [f"${n % 87},250.00" for n in N + 1 if n % 87] + ["$5"] * 13, ("regression", 1)),
    ("y", pick("10%", "20%", "30%"), ("regression", 1)),
    ("y", IDS, ("classification", 30)),
    ("y", IDS.astype(float), ("classification", 30)),
    ("y", N % 100, ("classification", 100)),
    ("class", 100 * IDS + 7, ("classification", 30)),
    ("y", RATINGS, ("classification", 6)),
    ("quality", RATINGS, ("classification", 6)),
    ("y", rng().choice(4, ROWS, p=[0.9, 0.06, 0.03, 0.01]), ("classification", 4)),
    ("y", pick("+", "-"), ("classification", 2)),
    ("y", pick("None", "Mild"), ("classification", 2)),
    ("y", pick(-1, 1), ("classification", 2)),
    ("y", pick("0", "1", "2", "NA"), ("classification", 3)),
    ("y", pick("male", "female", "NA"), ("classification", 2)),
    ("y", pick("None", "Mild", "Severe"), ("classification", 3)),
    ("y", pick("Salem, OR", "Salem, MA", "Portland, OR", "Portland, MA"), ("classification", 4)),
    ("y", TAGS, ("multi_label", 3)),
    ("y", [tags.replace(";", ", ") for tags in TAGS], ("multi_label", 3)),
    ("y", [str(tags.split(";") if tags else []) for tags in TAGS], ("multi_label", 3)),
]


@pytest.mark.parametrize(("heading", "cells", "expected"), CASES, ids=range(len(CASES)))
def test_the_task_is_guessed_from_the_label(heading, cells, expected):
    assert task(heading, cells) == expected


def test_rare_class_numbers_are_told_from_counts_by_the_inputs():
    classes = rng().choice(20, ROWS, p=(shares := 1 / np.arange(1, 21) ** 1.5) / shares.sum())
    centres = 3 * rng(1).normal(size=(20, 4))
    inputs = {f"x{k}": centres[classes, k] + noise(ROWS, k) for k in range(4)}
    assert guess(inputs | {"y": classes}).task == "classification"


@pytest.mark.parametrize(
    ("cells", "asked", "outputs"),
    [
        (COUNTS, "classification", len(set(COUNTS))),
        (pick(0.5, 1.0, 1.5), "classification", 3),
        (TAGS, "classification", 7),
        (IDS, "regression", 1),
        (N % 2, "regression", 1),
        (pick("1", "2", "3", "unsure"), "regression", 1),
        ([tags.replace(";", " ") for tags in TAGS], "multi_label", 3),
    ],
    ids=range(7),
)
def test_the_task_flag_overrules_the_guess(cells, asked, outputs):
    assert task("y", cells, task=asked) == (asked, outputs)


@pytest.mark.parametrize(
    ("cells", "asked", "cause"),
    [
        (pick("low", "high"), "regression", "and not numbers"),
        (X + N, "classification", "too many for classes"),
        (IDS, "multi_label", "holds single values"),
        (IDS, "segmentation", "needs masks"),
        ([f"masks/{n}.png" for n in N], None, "to segment images"),
        ([f"n{n}" for n in N], None, '"y" has 1,200 different values'),
        (["a"] * ROWS, None, '"y" never changes'),
        (pick("a", "A"), None, '"y" never changes'),
        ([""] * ROWS, None, '"y" is empty'),
    ],
    ids=range(9),
)
def test_a_label_that_cannot_have_the_task_is_refused(cells, asked, cause):
    assert cause in refusal(task, "y", cells, task=asked)


def test_the_task_flag_overrules_the_guess_for_arrays():
    def task_of(y, asked):
        np.savez("a.npz", x=X[:, None], y=y)
        return infer_config(Path("a.npz"), Choices(task=asked)).task

    assert task_of(IDS, "regression") == "regression"
    assert task_of(N, "classification") == "classification"
    assert task_of(np.eye(3)[N % 3], "classification") == "classification"
    assert task_of(np.eye(3)[N % 3], "multi_label") == "multi_label"
    assert "does not suit" in refusal(task_of, X, "classification")


@pytest.mark.parametrize(
    ("headings", "label"),
    [
        ("a Target b", "Target"),
        ("x y kind", "kind"),
        ("a kind remark when id", "kind"),
        ("t a", "t"),
    ],
)
def test_the_default_label(headings, label):
    special = {
        "kind": pick("p", "q"),
        "remark": [f"this is remark number {n}" for n in N],
        "when": [f"2024-03-{n % 28 + 1:02}" for n in N],
        "id": N,
    }
    columns = {name: special.get(name, noise(ROWS, k)) for k, name in enumerate(headings.split())}
    config = infer_config(save(columns))
    assert config.data["train"]["label"] == label and any("--label" in g for g in config.guesses)


def test_rows_without_a_label_are_dropped_and_counted():
    config = guess({"a": X, "y": ["", "tbd", "NA", *X[3:]]})
    assert "Rows without a label are dropped: 3 of 1,200." in config.guesses
    assert taken_for(config)["y"] == {"type": "number", "unreadable": "missing"}
    assert "unlabelled" not in guess({"a": X, "y": TAGS}).data["train"]


def test_a_class_with_one_row_is_trained_on_and_reported():
    config = guess({"a": X, "y": ["lone", *pick("p", "q")[1:]]})
    trained = config.train.take(np.arange(config.rows))["y"]
    assert config.schema.fields["y"].classes[0] == "lone" and (trained == 0).sum() == 1
    assert any("one or two rows" in each and '"lone"' in each for each in config.guesses)


@pytest.mark.parametrize(
    "labels", ["aabb", "abcc", "abcdd", "1123", "0101010", "1112345", "aabbc" * 4]
)
def test_a_tiny_table_gets_a_job(labels):
    config = guess({"a": X[: len(labels)], "class": list(labels)}, task="classification")
    assert len(np.unique(config.train.take(np.arange(config.rows))["y"])) == len(set(labels))
    assert ("test" in config.data) == (len(labels) >= 20)


def test_rows_whose_sets_of_labels_all_differ_are_held_out_too():
    cells = [";".join(f"t{k}" for k in rng(n).choice(40, 4, replace=False)) for n in N]
    assert guess({"a": X, "y": cells}).rows == pytest.approx(0.8 * ROWS, abs=1)


def test_three_rows_are_too_few():
    assert "only 3 row(s)" in refusal(guess, {"a": X[:3], "y": X[3:6]})

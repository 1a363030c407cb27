"""`singax.fit` trains the job that `singax init` writes, for a table in memory or in a workbook."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from small_jobs import cli, cli_json, refusal

import singax
from singax.starter.from_python import starter_job

SHORT = {"train.steps": 4}


@pytest.fixture
def frame():
    rng = np.random.default_rng(0)
    size, town = rng.normal(size=120).round(3), rng.choice(["Bern", "Sion", "Chur"], 120)
    return pd.DataFrame({"size": size, "town": town, "sold": size + rng.normal(size=120) > 0})


def guessed(data, label, **given):
    options = {"task": None, "drop": (), "date_order": None} | given
    return singax.load_job(starter_job(data, label, **options))


def test_a_frame_gets_the_job_that_init_writes_for_its_file(frame):
    frame.to_csv("t.csv", index=False)
    cli_json("init", "start", "--data", "t.csv", "--label", "sold")
    expected = singax.load_job("start/job.yaml", {"name": "frame"}, data=frame).to_dict()
    inputs = frame.drop(columns="sold")
    for data, label in [
        (frame, "sold"),
        (frame.to_dict("records"), ["sold"]),
        (inputs, frame.sold),
        (pl.from_pandas(inputs), frame[["sold"]]),
    ]:
        assert guessed(data, label).to_dict() == expected


def test_the_guesses_can_be_overruled(frame):
    frame["sold"] = np.arange(120) % 3
    source = guessed(frame, "sold", task="regression", drop="town").data.train
    assert (source.drop, source.columns["sold"].type_name) == (("town",), "number")


def test_mistakes_in_the_arguments_are_explained(frame):
    assert 'did you mean "sold"?' in refusal(singax.fit, frame, "solt")
    assert 'did you mean "regression"?' in refusal(singax.fit, frame, "sold", task="regresion")
    assert '2 columns are called "sold"' in refusal(singax.fit, frame, frame.sold)
    assert "label has 119" in refusal(singax.fit, frame, np.zeros(119))
    assert "singax.fit(frame, label)" in refusal(singax.train, frame)
    assert "data.train.path" in refusal(singax.train, {}, data="other.csv")


@pytest.mark.slow
def test_a_matrix_and_its_labels_train_as_in_scikit_learn():
    x = np.random.default_rng(0).normal(size=(90, 3))
    y = np.array([10, 20, 30])[x.argmax(axis=1)]
    net = [{"type": "dense", "units": 3}, "softmax_loss"]
    run = singax.fit(x, y, "run", overrides=SHORT | {"net": net, "params": []}, progress=False)
    predicted = pd.DataFrame(run.predict_table(x))
    assert predicted["class"].dtype == np.int64
    best = predicted[["p_10", "p_20", "p_30"]].to_numpy().argmax(axis=1)
    np.testing.assert_array_equal(predicted["class"], 10 * (best + 1))
    assert "rows of 3 columns, and this has 4" in refusal(run.predict_table, np.c_[y, x])


@pytest.mark.slow
def test_the_commands_read_any_sheet_of_a_workbook_and_agree_with_the_library(frame):
    with pd.ExcelWriter("book.xlsx") as book:
        frame[:7].to_excel(book, sheet_name="new", index=False)
        frame.to_excel(book, sheet_name="past", index=False, startrow=2, startcol=1)
    cli_json("init", "start", "--data", "book.xlsx", "--sheet", "past", "--label", "sold")
    cli_json("train", "start/job.yaml", "--out", "run", "--set", "train.steps=4")
    cli_json("predict", "run", "book.xlsx", "--sheet", "new", "--output", "p.csv")
    run = singax.fit(frame, "sold", "same", overrides=SHORT, progress=False)
    expected = pd.DataFrame(run.predict_table(frame[:7]))
    pd.testing.assert_frame_equal(pd.read_csv("p.csv"), expected, check_dtype=False)
    assert expected["class"].dtype == bool
    found = cli_json("eval", "run", "--data", "book.xlsx", "--sheet", "new")["metrics"]
    assert found == run.evaluate(frame[:7])
    assert singax.draw("same").to_dict()["nodes"] == singax.draw("run").to_dict()["nodes"]
    assert "was a frame in a Python program" in cli("check", "same").output
    assert "--sheet is that of --data" in cli("eval", "run", "--sheet", "new").output

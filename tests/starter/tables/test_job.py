"""The job that ``init`` writes for a table, and what it prints."""

import csv
import logging
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import pytest
import yaml
from small_jobs import cli, cli_json
from starter.tables.guessed import ROWS, noise, rng, save

import singax
from singax.inference.prediction_table import prediction_table
from singax.prepare.heads import Head

N = np.arange(ROWS)
DAYS = [date(2023, 1, 1) + timedelta(int(n)) for n in rng().permutation(ROWS)]


def init(columns, *flags):
    cli_json("init", "job", "--data", save(columns), *flags)
    return Path("job/job.yaml")


def test_each_guess_has_its_reason_in_the_job_in_the_output_and_in_json():
    save({"id": N, "same": ["x"] * ROWS, "zip": 500 + N % 9, "y": noise()})
    found = cli_json("init", "job", "--data=t.csv")
    assert found["task"] == "regression"
    assert [(c["name"], c["role"], c["kind"]) for c in found["columns"]] == [
        *[("y", "label", "number"), ("id", "id", None)],
        *[("same", "drop", None), ("zip", "input", "category")],
    ]
    for text in (Path("job/job.yaml").read_text(), cli("init", "again", "--data=t.csv").stdout):
        for column in found["columns"]:
            assert any(
                column["name"] in t and t.endswith(column["reason"]) for t in text.split("\n")
            )


def test_a_wide_table_is_printed_on_one_screen():
    save({f"g{k}": noise(30, k) for k in range(60)} | {"zip": 500 + N[:30] % 3, "y": N[:30] % 2})
    shown = cli("init", "job", "--data=t.csv").stdout
    assert len(shown.splitlines()) < 20 and "(60 more)" in shown and "zip" in shown
    assert len(singax.load_job("job").data.train.columns) == 62


def test_headings_and_cells_stay_text_in_the_job():
    headings = ["yes", "1", "null", "a: b # c", "type", "$data.rows", "${1 + 1}", "é" * 600, "- x"]
    cells = rng().choice(["p\nname: other", "q\u2028r: 1"], ROWS)
    job = singax.load_job(init(dict.fromkeys(headings, cells) | {"[y]": N % 2}))
    assert list(job.data.train.columns) == ["[y]", *headings] and job.name == "t"


@pytest.mark.parametrize("form", ["%d/%m/%Y", "%b %d, %Y"])
def test_the_offered_lines_hold_out_the_latest_rows(form):
    age = np.array([day.toordinal() for day in DAYS]) - min(DAYS).toordinal()
    labels = np.where(age == age.max(), "new", np.where(N % 2, "p", "q"))
    path = init({"id": age, "when": [day.strftime(form) for day in DAYS], "y": labels})
    lines = [
        n for n in path.read_text().split("\n") if not n.startswith(("  validation", "  test"))
    ]
    path.write_text("\n".join(n.replace("# ", "") if "time: when" in n else n for n in lines))
    data = singax.job.job_data(singax.load_job(path))
    sets = (data.train, data.validation, data.tests["test"])
    ages = [sorted(map(int, each.rows.ids[1][np.arange(len(each))])) for each in sets]
    assert [age for each in ages for age in each] == list(N)


@pytest.mark.parametrize(
    ("labels", "expected"),
    [
        (N % 3, {"calibrate": True}),
        (N % 2, {"calibrate": True, "threshold": "accuracy"}),
        (
            np.where(N % 20, "ok", "fraud"),
            {"calibrate": True, "threshold": "f1", "positive": "fraud"},
        ),
        (np.where(N % 20, "no", "yes"), {"calibrate": True, "threshold": "f1", "positive": "yes"}),
        (
            np.where(N % 20, "a", np.where(N % 40, "a;b", "b")),
            {"calibrate": True, "threshold": "f1"},
        ),
        (noise(), None),
    ],
    ids=range(6),
)
def test_a_classifier_is_calibrated_and_a_rare_class_gets_a_threshold(labels, expected):
    path = init({"a": noise(seed=5), "y": labels})
    assert yaml.safe_load(path.read_text()).get("predict") == expected
    singax.load_job(path)


@pytest.mark.slow
def test_the_job_learns_from_dates_codes_amounts_and_text():
    rows, draw = 600, rng()
    days = [date(2023, 1, 1) + timedelta(int(n)) for n in draw.integers(0, 700, rows)]
    codes, effects = draw.integers(0, 12, rows), draw.normal(size=12)
    paid, glad = draw.uniform(0, 3000, rows), draw.integers(0, 2, rows)
    weekend = np.array([day.weekday() > 4 for day in days])
    y = 2 * weekend + effects[codes] + paid / 1000 + 2 * glad
    words = [[*draw.choice(list("abcdefgh"), 3), ("sad", "glad")[each]] for each in glad]
    columns = {
        "when": [day.strftime("%d %b %Y") for day in days],
        "where": [f"{501 + 37 * code:05}" for code in codes],
        "paid": [f"${each:,.2f}" for each in paid],
        "note": [" ".join(2 * word for word in each) for each in words],
        "y": [f"${1000 * each + 5000:,.2f}" for each in y],
    }
    cli_json("train", init(columns), "--out", "run", "--set", "train.epochs=40")
    cli_json("predict", "run", "t.csv", "--output", "p.csv")
    predicted = [float(row["y"]) for row in csv.DictReader(Path("p.csv").read_text().splitlines())]
    # Each column explains a quarter of the variance.
    assert np.mean(np.square((np.array(predicted) - 5000) / 1000 - y)) < 0.1 * y.var()


def test_a_label_in_percent_is_said_to_come_back_as_a_fraction(caplog):
    job = init({"a": noise(), "y": [f"{n / 4}%" for n in N]})
    assert "0.12 for 12%" in job.read_text()
    data = singax.job.job_data(singax.load_job(job))
    outputs, heads = {"value": np.zeros((len(data.train), 1))}, {"value": Head(target="y")}
    with caplog.at_level(logging.INFO, "singax"):
        table = prediction_table(outputs, heads, data.schema, data.train)
    assert table["y"] == pytest.approx(0.375, abs=0.03)
    assert '"y" is predicted as a fraction' in caplog.text

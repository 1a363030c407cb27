"""Jobs whose tables have ``columns``, from the manual's example."""

import re

import numpy as np
import pytest
from small_jobs import ROOT, cli, train, write

import singax
from singax.data.kinds import KINDS

MANUAL = (ROOT / "docs/tables.md").read_text()


@pytest.fixture
def job():
    rng = np.random.default_rng(0)
    lines = ["area;garden;postcode;sold;remarks;price"]
    for row in range(400):
        area, garden, code, ruin = rng.integers([30, 0, 0, 0], [200, 2, 12, 2])
        price = 100 * area + 4000 * garden + 3000 * (code % 3) - 8000 * ruin
        sold, remarks = f"{row % 28 + 1}.{row // 40 + 1}.2024", ["like new", "a ruin"][ruin]
        lines.append(f"{area};{'NY'[garden]};{code:05};{sold};{remarks};{price},00 €")
    write("sales.csv", "\n".join(lines))
    return write("sales.yaml", re.search(r"# sales.yaml\n(.*?)```", MANUAL, re.DOTALL)[1])


def check(job, *settings):
    return cli("check", job, *(word for setting in settings for word in ("--set", setting)))


@pytest.mark.parametrize("name", ["number", "boolean", "category", "date", "time", "text"])
def test_the_manual_names_a_kind_and_its_options(name):
    assert not [word for word in (name, *KINDS[name].model_fields) if f"`{word}" not in MANUAL]


@pytest.mark.slow
def test_a_model_learns_from_every_field_and_predicts_other_spellings(job):
    settings = {"train.epochs": 60, "train.validate_every": 1000, "updater.schedule": "cosine"}
    train(job, overrides=settings)
    rows = {
        "area": ["100", 100.0, 100],
        "garden": ["yes", "TRUE", "yes"],
        "postcode": ["00002", "2.0", "new"],
        "sold": ["13 Mar 2024", "2024-03-13", "2024-03-13"],
        "remarks": ["a ruin", "A RUIN!", "a ruin"],
    }
    first, second, unseen = singax.load("run").predict_table(rows)["price"]
    assert first == second == pytest.approx(12_000, abs=600)
    assert unseen == pytest.approx(9000, abs=1500)


def test_a_field_that_the_net_does_not_read_is_reported(job):
    output = check(job, "net.4.from=[x, embedded, text]").output
    assert 'no layer reads the field "flags", which has all or part of "garden", "sold"' in output


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("net.word_vectors.padding=null", "`padding: -1`"),
        ("net.vectors.vocab=3", "give the layer $data.categories"),
        ("data.transforms=[mixup]", "mixup"),
        ("data.transforms=[{type: scale, factor: 2, fields: [words]}]", "words holds indices"),
        ("data.train.columns.remarks=category", 'the data has no field "words"'),
    ],
)
def test_a_net_that_does_not_fit_the_fields_is_refused(job, setting, message):
    done = check(job, setting)
    assert (done.exit_code, message in done.output) == (2, True), done.output


def test_large_numbers_that_are_not_scaled_are_reported():
    write("big.csv", "t,y\n" + "".join(f"{1.7e12 + i},{i}\n" for i in range(40)))
    source = "{type: csv, path: big.csv, label: y, columns: {t: {type: number, scale: none}}}"
    big = write(
        "big.yaml", f"data: {{train: {source}}}\nnet: [{{type: dense, units: 1}}, mse_loss]"
    )
    assert (
        "float32 merges different values"
        in check(big, "train.steps=1", "train.batch_size=4").output
    )

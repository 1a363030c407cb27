import csv
from pathlib import Path

import numpy as np
import pytest
from report.test_page import AWKWARD, cells, report, sections, text
from sklearn.metrics import log_loss, root_mean_squared_error
from small_jobs import slow, train

from singax.report import importance
from singax.report.eval_subset import choose_subset
from singax.report.run_view import RunView

ROWS = 40


def write_table():
    random = np.random.default_rng(0)
    columns = {
        "size": np.where(random.random(ROWS) < 0.2, "", random.normal(size=ROWS).astype(str)),
        AWKWARD: random.choice(list("abc"), ROWS),
        "shop": np.char.add("s", (np.arange(ROWS) % 10).astype(str)),
        "price": random.normal(500, 100, ROWS),
        "sold": random.choice(["no", "yes"], ROWS),
    }
    with Path("t.csv").open("w", newline="") as file:
        csv.writer(file).writerows([columns, *zip(*columns.values(), strict=True)])
    return columns


def trained(net, **keys):
    source = {"type": "csv", "path": "t.csv", **keys}
    job = {"data": {"train": source, "test": source}, "net": net}
    return train(job | {"train": {"steps": 1, "batch_size": 16}})


def listed(*fields):
    embed = {"type": "embed", "from": "categories", "vocab": "$data.categories", "units": 2}
    joined = {"type": "concat", "from": [*fields, "flatten"]}
    return [embed, "flatten", joined, {"name": "out", "type": "dense", "units": 2}, "softmax_loss"]


@pytest.mark.parametrize("keys", ["columns", slow("released")])
def test_a_rise_is_that_of_predicting_with_the_raw_column_shuffled(keys):
    table, names = write_table(), ["size", AWKWARD, "shop"]
    if keys == "released":
        net = [{"name": "out", "type": "dense", "units": 1}, "mse_loss", "rmse"]
        run = trained(net, label="price", drop="sold", missing="median", standardise=["x", "y"])
    else:
        kinds = dict(zip(names, ["number", "category", "category"], strict=True))
        run = trained(listed("x", "flags"), label="sold", drop="price", columns=kinds)

    def error(inputs):
        outputs = run.predict(inputs)["out"]
        if keys == "released":
            return root_mean_squared_error(table["price"], outputs)
        return log_loss(table["sold"], np.exp(outputs) / np.exp(outputs).sum(1, keepdims=True))

    found = importance.permutation_importance(choose_subset(RunView("run"), ROWS))
    assert found.unshuffled == pytest.approx(error(table), rel=1e-4)
    orders = [importance.shuffle_order(ROWS, repeat) for repeat in range(5)]
    assert len({tuple(order) for order in orders}) == 5 and found.rises.keys() == set(names)
    for name in names:
        errors = [error(table | {name: table[name][order]}) for order in orders]
        assert np.ptp(errors) > 1e-3 * errors[0]
        np.testing.assert_allclose(found.rises[name] + found.unshuffled, errors, rtol=1e-5)


def test_the_page_of_a_table_without_x_ranks_its_columns_within_a_budget(monkeypatch):
    write_table()
    kinds = {AWKWARD: "category", "shop": "category"}
    trained(listed("flags"), label="sold", drop=["price", "size"], columns=kinds)
    page, left_out = report("run")
    found = sections(page)
    assert not left_out and cells(found["Worst mistakes"])[0][-2:] == list(kinds)
    rows = cells(found["Columns that matter"])[1:]
    assert {row[0] for row in rows} == set(kinds) and float(rows[0][2]) >= float(rows[1][2])
    assert "all 40 test rows" in text(found["Columns that matter"])

    subset = choose_subset(RunView("run"), ROWS)
    monkeypatch.setattr(importance, "_FEWEST_ROWS", 5)
    monkeypatch.setattr(importance, "_BUDGET", 2e8)
    cut = importance.permutation_importance(subset)
    assert 5 <= len(cut.subset.dataset) < ROWS and len(cut.rises["shop"]) == 3
    monkeypatch.setattr(importance, "_BUDGET", 1e6)
    assert "would take too long" in report("run")[1]

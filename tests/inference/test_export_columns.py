"""The export of a table with `columns`, fed by the manual's recipe from its metadata alone."""

import csv
import json
import re
from datetime import datetime, timedelta
from pathlib import Path

import jax
import numpy as np
import pytest
from exported import Exported, assert_agrees
from inference.test_export import model_of
from inference.test_image_recipe import prepare  # noqa: F401 (a fixture)
from PIL import Image
from small_jobs import ROOT

KINDS = {
    "note": "text",
    "price": "number",
    "shop": "category",
    "serial": "number",
    "day": "date",
    "member": "boolean",
    "share": {"type": "number", "scale": "standard"},
    "colour": "category",
    "stamp": "date",
    "weight": {"type": "number", "unreadable": "missing"},
    "opens": "time",
    "title": "text",
}
WORDS = ["cold", "Soup", "fast", "Größe", "भारत", "東京都", "no", "😀"]
ODD = {
    "note": ["", "unheard of", "N/A", "SOUP, soup; 京都"],
    "price": ["", "$1,000,000,000,000,000,000", "($30)", "?"],
    "shop": ["", "new", "0007.0", "NULL"],
    "serial": ["", "3e38", "inf", "-inf"],
    "day": ["", "1900-02-28", "2000-02-29", "2999-12-31 23:59:59"],
    "weight": ["heavy"],
    "member": ["", "TRUE", "n", "1"],
    "colour": ["", "mauve", " RED ", "Dark  green", "01.10", "1.100"],
    "stamp": ["", "2024-03-03T23:59:59.75Z", "2024-03-04 00:00", "1969-12-31T23:00-05:00"],
    "opens": ["", "00:00", "23:59:59", "01:30+02:00"],
}


def random_rows(count, seed):
    rng = np.random.default_rng(seed)
    for n in range(count):
        time = datetime(2023, 6, 1) + timedelta(seconds=int(rng.integers(3e7)))
        row = {
            "note": " ".join(rng.choice(WORDS, 3)),
            "price": f"${rng.lognormal(7):,.2f}",
            "shop": f"{n % 12:03}",
            "serial": str(1_700_000_000_000 + rng.integers(1000)),
            "day": f"{time - timedelta(days=7 * n):%d/%m/%Y}",
            "member": rng.choice(["yes", "no"]),
            "share": f"{rng.random():.1%}",
            "colour": rng.choice(["red", "Blue", "dark green", "1.1", "1.10"]),
            "stamp": f"{time.isoformat()}+05:30",
            "weight": f"{rng.normal():.3f}",
            "opens": f"{time:%H:%M:%S}",
            "title": " ".join(rng.choice(WORDS[:4], 2)),
        }
        gaps = ("price", "weight", "shop", "day", "member", "note")
        row |= {name: "" for name in gaps if rng.random() < 0.15}
        yield row | {"y": 1.7e12 + 1e4 * rng.normal()}


def save(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)


def fed(path, inputs):
    recipe = re.search(r"import csv\n.*?(?=```)", (ROOT / "docs/export.md").read_text(), re.DOTALL)
    assert "singax" not in recipe[0]
    exec(recipe[0], names := {"np": np})
    with Path(path).open(newline="", encoding="utf-8") as file:
        return names["feed"](list(csv.DictReader(file)), inputs)


def model(kinds, vectors, indices=(), first=()):
    net, parts = list(first), list(vectors)
    for field in indices:
        embed = {"type": "embed", "from": field, "vocab": f"$data.{field}", "units": 2}
        net += [embed | {"padding": -1}, {"name": f"{field}_flat", "type": "flatten"}]
        parts.append(f"{field}_flat")
    net.append({"name": "features", "type": "concat" if parts[1:] else "tanh", "from": parts})
    source = {"type": "csv", "path": "train.csv", "label": "y", "columns": kinds | {"y": "number"}}
    net += [{"name": "value", "type": "dense", "units": 1}, "mse_loss"]
    return model_of({"data": {"train": source}, "net": net, "train": {"steps": 1, "batch_size": 4}})


@pytest.fixture(autouse=True)
def _tables():
    save("train.csv", list(random_rows(60, 0)))
    rows = list(random_rows(30, 1))
    save("new.csv", rows + [rows[0] | {k: cell} for k, cells in ODD.items() for cell in cells])


@pytest.mark.slow
def test_every_kind_of_column_agrees_with_predict_in_both_formats():
    run = model(KINDS, ["x", "flags"], ["categories", "words"])
    expected = run.predict("new.csv", layers=["features", "value"])
    exported = Exported(run.export("model.onnx", ["features", "value"])[0])
    inputs = json.loads(exported.metadata["inputs"])
    assert [c["name"] for c in inputs["x"]["columns"]] == list(KINDS)[1:-1]
    batch = fed("new.csv", inputs)
    program, about = run.export("model.stablehlo", ["features", "value"])
    assert json.loads(about.read_text())["inputs"] == inputs
    with jax.enable_x64(True):
        in_jax = jax.device_get(jax.export.deserialize(bytearray(program.read_bytes())).call(batch))
    for found in (exported(batch), in_jax):
        assert_agrees(found["features"], expected["features"], 1e-6)
        np.testing.assert_allclose(found["value"], expected["value"], rtol=0, atol=0.1)


@pytest.mark.parametrize(
    ("name", "vectors", "indices"), [("colour", ["flags"], []), ("note", [], ["words"])]
)
def test_a_table_without_quantities_has_only_the_input_that_it_needs(name, vectors, indices):
    run = model({name: KINDS[name]}, vectors, indices)
    exported = Exported(run.export("model.onnx", ["features"])[0])
    batch = fed("new.csv", json.loads(exported.metadata["inputs"]))
    assert len(batch) == 1
    expected = run.predict("new.csv", layers=["features"])["features"]
    assert_agrees(exported(batch)["features"], expected)


@pytest.mark.slow
def test_an_image_column_is_an_input_of_its_own(prepare):  # noqa: F811
    rng = np.random.default_rng(0)
    rows = [{"photo": f"{n}.png" if n else "", "size": n, "y": n / 2} for n in range(5)]
    for row in rows[1:]:
        Image.fromarray(rng.integers(0, 256, (12, 9, 3), np.uint8)).save(row["photo"])
    save("train.csv", rows)
    kinds = {"photo": {"type": "image", "size": 8}, "size": "number"}
    run = model(
        kinds, ["x", "pixels"], first=[{"name": "pixels", "type": "flatten", "from": "image"}]
    )
    exported = Exported(run.export("model.onnx")[0])
    inputs = json.loads(exported.metadata["inputs"])
    about, shape = inputs["image"], (8, 8, 3)
    paths = [row[about["column"]] for row in rows]
    images = [prepare(p, about, shape) if p else np.full(shape, about["missing"]) for p in paths]
    batch = fed("train.csv", inputs) | {"image": np.float32(images)}
    assert_agrees(exported(batch)["value"], run.predict("train.csv")["value"])

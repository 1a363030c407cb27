import csv as stdlib_csv
from pathlib import Path

import numpy as np
import pytest
from data.shorthand import arrays, csv, everything, flat, opened, refusal, stored, write

from singax.data import write_csv
from singax.inference.inputs import read_input
from singax.inference.prediction_table import prediction_table
from singax.prepare.heads import Head

TABLE = "id,a,colour,price\nr1,1,red,100\nr2,2,blue,200\nr3,6,red,600\n"


def written(outputs, kinds, schema, dataset):
    heads = {name: Head(*kind) for name, kind in kinds.items()}
    write_csv(Path("out.csv"), prediction_table(outputs, heads, schema, dataset))
    with Path("out.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(stdlib_csv.reader(file))


@pytest.fixture
def table():
    return opened(csv(TABLE, label="price", id="id", standardise=["x", "y"]))


@pytest.fixture
def pixels():
    header = bytes([0, 0, 8, 3, 0, 0, 0, 1, 0, 0, 0, 2, 0, 0, 0, 3])
    return opened({"type": "idx", "path": write("i.idx", header + bytes(6))}).schema


@pytest.mark.parametrize(
    "given",
    [
        "Colour;note;A\nred;x;6\nblue;y;2\n",
        "price,a,colour\n,6,red\n,2,blue\n",
        {"colour": ["red", "blue"], "a": [6, 2]},
        np.array([[6, "red"], [2, "blue"]], object),
    ],
)
def test_new_rows_are_prepared_as_the_training_rows_were(table, given):
    given = write("new.csv", given) if isinstance(given, str) else given
    x = everything(read_input(given, stored(table.schema), ["x"]))["x"]
    np.testing.assert_array_equal(x, everything(table.train)["x"][[2, 1]])


def test_missing_columns_are_named(table):
    message = refusal(read_input, write("new.csv", "color,b\nred,1\n"), table.schema, ["x"])
    assert 'no column "a"' in message and 'did you mean "color"' in message
    path = write("new.csv", "colour,a\nred,1\n")
    assert 'no column "price"' in refusal(read_input, path, table.schema, ["x", "y"])


def test_values_come_in_the_original_units_after_their_ids(table):
    dataset = read_input("t.csv", table.schema, ["x", "y"])
    outputs = {"out": everything(dataset)["y"][:, None]}
    rows = written(outputs, {"out": ("values", "y")}, table.schema, dataset)
    assert [row[0] for row in rows] == ["id", "r1", "r2", "r3"] and rows[0][1] == "price"
    np.testing.assert_allclose([float(row[1]) for row in rows[1:]], [100, 200, 600], rtol=1e-6)


def test_classes_come_as_text_that_a_spreadsheet_will_not_run():
    data = opened(csv("id,a,y\n@A1,1,=1+1\n-7,2,thé\n", label="y", id="id"))
    outputs = {"p": np.float32([[0.75, 0.25], [0.1, 0.9]])}
    assert written(outputs, {"p": ("probabilities", "y")}, data.schema, data.train) == [
        ["id", "class", "p_=1+1", "p_thé"],
        ["'@A1", "'=1+1", "0.75", "0.25"],
        ["-7", "thé", "0.1", "0.9"],
    ]


def test_several_layers_are_told_apart_and_one_probability_means_two_classes():
    data = opened(arrays(x=np.zeros(1), y=[1]))
    outputs = {"p": np.float32([[0.75]]), "h": np.float32([[1, 2]])}
    kinds = {"p": ("probabilities", "y"), "h": ("values", None)}
    assert written(outputs, kinds, data.schema, data.train) == [
        ["p.class", "p.p_0", "p.p_1", "h.value_0", "h.value_1"],
        ["1", "0.25", "0.75", "1.0", "2.0"],
    ]


def test_a_file_that_cannot_be_written_is_an_error():
    assert "cannot write" in refusal(write_csv, Path("no/out.csv"), {"a": np.ones(1)})


def test_pixels_are_scaled_if_they_are_integers_and_not_if_they_are_floats(pixels):
    raw = np.full((1, 2, 3), 51, np.uint8)
    np.save("a.npy", raw)
    np.savez("a.npz", raw / 255)
    forms = [raw, raw / 255, raw.reshape(1, 6), {"x": raw[..., None], "other": 0}, "a.npy", "a.npz"]
    forms += [write("a.png", flat(51)), write("bare.csv", "51,51,51,51,51,51\n")]
    forms += [write("named.csv", "a,b,c,d,e,f\n51,51,51,51,51,51\n")]
    for given in forms:
        x = everything(read_input(given, pixels, ["x"]))["x"]
        np.testing.assert_array_equal(x, np.full((1, 2, 3, 1), 0.2, np.float32))


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (np.full((1, 2, 3), 51.0), "float pixels run from 0 to 1"),
        (np.full((1, 2, 3), 256), "holds the pixel 256"),
        (np.zeros((1, 3, 2)), "shape [3, 2], but [2, 3, 1]"),
        (np.zeros((0, 2, 3)), "no rows"),
        ([[1, 2], [3]], "not an array"),
        ({"images": np.zeros((1, 2, 3))}, 'no field "x"'),
        ("absent.npz", "does not exist"),
    ],
)
def test_input_that_does_not_fit_is_refused(pixels, given, expected):
    assert expected in refusal(read_input, given, pixels, ["x"])


def test_a_table_feeds_a_net_that_was_trained_on_arrays():
    schema = opened(arrays(x=np.zeros((1, 2)), y=[1])).schema
    rows = everything(read_input(write("n.csv", "label,a,b\n1,2.5,3\n"), schema, ["x", "y"]))
    assert (rows["x"].tolist(), rows["y"].tolist()) == ([[2.5, 3]], [1])


def test_a_spare_output_is_not_taken_for_the_class_that_is_called_by_its_number():
    data = opened(csv("a,y\n1,2\n2,7\n", label="y", categorical=["y"]))
    outputs = {"p": np.float32([[0.75, 0.25, 0], [0, 0.25, 0.75]])}
    assert written(outputs, {"p": ("probabilities", "y")}, data.schema, data.train) == [
        ["class", "p_2", "p_7", "p_unused_2"],
        ["2", "0.75", "0.25", "0.0"],
        ["unused_2", "0.0", "0.25", "0.75"],
    ]

from pathlib import Path

import numpy as np
from data.shorthand import flat, refusal, write

from singax.starter.infer_config import infer_config


def table(label):
    rows = (
        f"{i},{i % 7 or ''},{'NS'[i % 2]},x,note {i // 2 * 2 + i % 2 * (i > 1)},{label(i)}\n"
        for i in range(100)
    )
    return Path(write("t.csv", "CustomerID,age,region,same,remark,outcome\n" + "".join(rows)))


def test_a_table_of_classes():
    found = infer_config(table(lambda i: 3 + i % 3))
    assert found.data["train"] == {
        "type": "csv",
        "path": Path("t.csv").absolute(),
        "label": "outcome",
        "id": "CustomerID",
        "drop": ["same", "remark"],
        "categorical": ["outcome"],
        "missing": "median",
        "unseen": "zeros",
    }
    assert (found.task, found.input_shape, found.outputs, found.rows) == (
        "classification",
        (3,),
        3,
        70,
    )
    assert all(
        any(name in guess for guess in found.guesses) for name in ("outcome", "remark", "age")
    )


def test_a_table_of_quantities():
    found = infer_config(table(lambda i: 1000 + 37 * i), "Outcome")
    assert (found.task, found.outputs) == ("regression", 1)
    assert found.data["train"]["standardise"] == ["x", "y"]


def test_a_folder_of_images_with_its_own_test_set():
    for i in range(24):
        write(
            f"pets/{'test' if i < 4 else 'train'}/{'ab'[i % 2]}/{i}.png", flat(i, (80 + i, 90, 3))
        )
    found = infer_config(Path("pets"))
    assert (found.task, found.input_shape, found.outputs) == ("classification", (64, 64, 3), 2)
    assert found.data["test"]["path"].name == "test"


def test_an_archive_as_keras_writes_it():
    x, y = np.zeros((40, 4)), np.arange(40) % 5
    np.savez("k.npz", x_train=x, y_train=y, x_test=x, y_test=y)
    found = infer_config(Path("k.npz"))
    assert (found.task, found.outputs) == ("classification", 5)
    assert found.data["test"]["fields"] == {"x": "x_test", "y": "y_test"}


def test_a_text():
    found = infer_config(Path(write("t.txt", "abc " * 300)))
    assert (found.task, found.input_shape, found.outputs) == ("language_model", (64,), 5)


def test_what_cannot_be_guessed_is_refused():
    assert 'did you mean "outcome"' in refusal(infer_config, table(str), "outcom")
    assert "t.doc: cannot tell" in refusal(infer_config, Path(write("t.doc", "")))


def test_a_spreadsheets_row_numbers_and_dates_are_no_inputs():
    rows = (
        f"{i};{i % 9 + 1}.03.2024;2024-03-0{i % 3 + 1} 8:00;{i % 7},5;{i % 2}" for i in range(40)
    )
    found = infer_config(Path(write("t.csv", "\n".join(["Nr.;Datum;Zeit;Länge;Art", *rows]))))
    source = found.data["train"]
    assert (source["id"], source["drop"], found.input_shape) == ("Nr.", ["Datum", "Zeit"], (1,))


def test_one_missing_label_costs_one_row_and_gaps_are_still_filled():
    found = infer_config(table(lambda i: "ab"[i % 2] if i != 5 else ""))
    source = found.data["train"]
    assert (source["unlabelled"], source["missing"], found.rows) == ("drop", "median", 99 - 2 * 15)
    assert "Rows without a label are dropped: 1 of 100." in found.guesses

"""Other spellings of categories and classes, and the counts of what was not read as it stands."""

import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from data.shorthand import arrays, csv, everything, opened, refusal, stored, write
from small_jobs import cli_json

from singax.data import Schema
from singax.data.encodings import features
from singax.data.readers import numpy_files
from singax.inference.converted import save_model
from singax.inference.inputs import encode_arrays, read_input


def parquet(**columns):
    pq.write_table(pa.table(columns), "t.parquet")
    return "t.parquet"


def found_as(names, cells):
    """The training name that each cell is taken for as a category; None if it is unseen."""
    source = {"type": "parquet", "path": parquet(c=names), "categorical": "c", "unseen": "zeros"}
    schema = stored(opened(source).schema)
    (column,) = schema.encodings["x"].columns
    x = everything(read_input({"c": np.array(cells, object)}, schema, ["x"]))["x"]
    return [column.categories[row.argmax()] if row.any() else None for row in x]


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["True", "False"], {"TRUE": "True", "1": "True", "1.0": "True", "0": "False", "2": None}),
        (["0", "1"], {"True": "1", "false": "0", "1.0": "1", "yes": None}),
        (["0", "1", "2"], {"True": None, "2.0": "2", "2.5": None}),
        (["Zürich", "Bern "], {"ZÜRICH": "Zürich", " bern": "Bern ", "Zurich": None}),
        (["New York"], {"New\u00a0York": "New York", "new  york": "New York", "NewYork": None}),
        (["4.611686018427388e+18", "7"], {str(2**62): "4.611686018427388e+18", "8": None}),
        (["Zürich"], {unicodedata.normalize("NFD", "ZÜRICH"): "Zürich"}),
        (["3.0", "00501"], {"3": "3.0", "501": "00501", "3e9999999999999999999999": None}),
        (["1.1", "12345678"], {"1.10": None, "1.2345678e+07": "12345678"}),
        (["a", "A", "Rome", "ROME"], {"a": "a", "A": "A", " A": "A", "rome": None}),
        (["01", "1", "2"], {"01": "01", "1": "1", "1.0": None, "02": "2"}),
        ([str(2**62), str(2**62 + 1)], {f"{2**62 + 1}.0": str(2**62 + 1), str(2**62 + 2): None}),
    ],
)
def test_another_spelling_is_the_same_category_unless_it_could_be_two(names, expected):
    assert found_as(names, list(expected)) == list(expected.values())


def test_classes_are_found_in_other_spellings_too():
    schema = opened(csv("a,y\n1,TRUE\n2,false\n", label="y")).schema
    assert schema.fields["y"].classes == ("TRUE", "false")
    given = write("new.csv", "a,y\n1,True\n1,0.0\n1,1\n")
    assert everything(read_input(given, schema, ["y", "x"]))["y"].tolist() == [0, 1, 0]
    given = {"x": np.ones((2, 1)), "y": np.array([True, False])}
    assert everything(read_input(given, schema, ["y", "x"]))["y"].tolist() == [0, 1]


def test_numbers_are_not_taken_for_indices_of_classes_that_were_written_as_floats():
    schema = opened(csv("a,y\n1,1.0\n2,2.0\n3,3.0\n", label="y", categorical="y")).schema
    given = {"x": np.ones((2, 1)), "y": np.array([1, 2])}
    assert everything(read_input(given, schema, ["y", "x"]))["y"].tolist() == [0, 1]


@pytest.mark.parametrize("options", [{}, {"standardise": []}, {"categorical": ["flag", "y"]}])
@pytest.mark.parametrize("words", [("True", "False"), ("1.0", "0.0"), ("TRUE", "0")])
def test_booleans_read_alike_from_parquet_and_from_csv(options, words, caplog):
    flags = [True, False, True, True]
    path = parquet(flag=flags, y=flags)
    text = "flag,y\n" + "".join(f"{words[not flag]},{words[not flag]}\n" for flag in flags)
    pairs = [({"type": "parquet", "path": path}, write("new.csv", text)), (csv(text), path)]
    for source, other in pairs:
        data = opened(source | {"label": "y", **options})
        again = read_input(other, stored(data.schema), ["x", "y"])
        np.testing.assert_equal(everything(again), everything(data.train))
    assert not caplog.messages


def test_true_is_no_value_of_a_real_quantity():
    schema = opened(csv("age\n0\n1\n30\n")).schema
    assert '"True" is not a number' in refusal(read_input, {"age": ["True"]}, schema, ["x"])


def test_unseen_and_empty_cells_are_counted_once_over_all_splits(caplog):
    train = csv("n,c,d\n1,p,u\n,q,u\n3,,v\n", missing="median", unseen="zeros")
    validation = csv("n,c,d\nNA,new,u\n1,P,odd\n", "v.csv")
    data = opened(train, validation=validation, test=csv("n,c,d\n1,other,u\n", "o.csv"))
    everything(data.train), everything(data.validation)
    (message,) = caplog.messages
    sets, unseen, missing = message.splitlines()
    assert "train, validation and test data" in sets
    assert unseen.endswith('zeros: 2 in "c" (such as "new"), 1 in "d" (such as "odd")')
    assert missing.endswith('category: 2 in "n", 1 in "c"')


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"missing": "drop"}, '2 of 4 rows are dropped for an empty cell: 2 in "a", 1 in "y"'),
        (
            {"unlabelled": "drop", "drop": "a"},
            '1 of 4 rows are dropped for an empty cell: 1 in "y"',
        ),
    ],
)
def test_dropped_rows_are_counted(options, expected, caplog):
    opened(csv("a,b,y\n1,1,0\n,2,1\n?,3,\n4,4,1\n", label="y", **options))
    (message,) = caplog.messages
    assert f"t.csv: {expected}" in message


def test_predict_and_eval_list_the_counts_in_their_json():
    source = csv("c,y\nTrue,1\nZürich,2\n", label="y", unseen="zeros")
    job = {
        "data": {"train": source, "test": csv("c,y\n1,1\nZÜRICH,2\nBern,0\n", "new.csv")},
        "net": [{"name": "out", "type": "dense", "units": 1}, "mse_loss"],
        "train": {"steps": 1, "batch_size": 2},
    }
    weights = {"out.weight": np.float32([[1], [2]]), "out.bias": np.float32([0])}
    save_model(Path("model"), job, weights)
    for command in (["predict", "model", "new.csv", "--output", "out.csv"], ["eval", "model"]):
        result = cli_json(*command)
        (warning,) = result["warnings"]
        assert warning.endswith('1 in "c" (such as "Bern")')
    assert Path("out.csv").read_text().split() == ["y", "1.0", "2.0", "0.0"]
    assert result["metrics"]["test"]["loss"] == 0


def test_the_words_that_vocab_leaves_out_get_a_note_and_no_warning(caplog):
    caplog.set_level("INFO", "singax")
    path = write("t.txt", "a a rare a a")
    opened({"type": "text", "path": path, "unit": "word", "length": 2, "vocab": 2})
    (record,) = caplog.records
    assert record.levelname == "INFO" and '1 in "x" (such as "rare")' in record.listed


def test_unknown_words_are_counted_in_files_arrays_and_prompts(caplog):
    source = {"type": "text", "unit": "word", "length": 2}
    schema = opened(source | {"path": write("t.txt", "a café <unk> a b")}).schema
    schema.vocabulary.encode_text(unicodedata.normalize("NFD", "a café <unk>"))
    assert not caplog.messages
    read_input(write("new.txt", "a dog cat <unk> b"), schema, ["x", "y"])
    words = np.array([["a", "cow"]])
    assert encode_arrays(words, schema, ("x",), []) is None
    read_input(words, schema, ["x"])
    schema.vocabulary.encode_text("a hen")
    assert [message.partition("<unk>: ")[2] for message in caplog.messages] == [
        '2 in "x" (such as "dog")',
        '1 in "x" (such as "cow")',
        '1 in "prompt" (such as "hen")',
    ]


def test_a_streamed_array_is_counted_whole(caplog, monkeypatch):
    schema = opened(csv("n,c\n1,5\n2,6\n", categorical="c", unseen="zeros")).schema
    monkeypatch.setattr(numpy_files, "IN_MEMORY_BYTES", 0)
    np.save("new.npy", np.tile([[1, 5], [1, 7]], (9000, 1)))
    read_input("new.npy", schema, ["x"])
    (message,) = caplog.messages
    assert '9,000 in "c" (such as "7")' in message


def test_an_imported_nets_class_names_are_found_in_other_spellings():
    encodings = opened(arrays(data=np.ones((2, 1)), label=np.arange(2))).schema.encodings
    schema = Schema(encodings=encodings, class_names=("Bern", "Zürich"))
    given = {"data": np.ones((2, 1)), "label": np.array(["ZU\u0308RICH", "0"])}
    assert everything(read_input(given, schema, ["data", "label"]))["label"].tolist() == [1, 0]


def test_a_complete_table_gets_no_warning_whatever_its_rules(caplog):
    for rule in ("drop", "mean"):
        opened(csv("a,c,y\n1,u,0\n2,v,1\n", label="y", missing=rule, unseen="zeros"))
    assert not caplog.messages


def test_many_categories_are_one_hot_encoded_only_for_the_rows_that_are_taken():
    count = 50_000
    text = "code,n\n" + "".join(f"{i},{i % 7}\n" for i in range(count))
    data = opened(csv(text, categorical="code", standardise=[]))
    tracemalloc.start()
    x = read_input({"code": np.arange(2000), "n": np.ones(2000)}, data.schema, ["x"]).take([5])["x"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50e6 and np.flatnonzero(x).tolist() == [5, count]
    x = data.train.take(np.array([49_999, 3]))["x"]
    assert np.argwhere(x[:, :count]).tolist() == [[0, 49_999], [1, 3]]
    assert x[:, count].tolist() == [49_999 % 7, 3]


def test_rows_are_the_same_whether_they_are_expanded_at_once_or_when_taken(monkeypatch):
    source = csv("a,c,b,d\n1,u,5,p\n2,,6,q\n3,v,7,\n", missing="mean", standardise=[])
    expected = [[1, 1, 0, 5, 1, 0], [2, 0, 0, 6, 0, 1], [3, 0, 1, 7, 0, 0]]
    assert everything(opened(source).train)["x"].tolist() == expected
    monkeypatch.setattr(features, "_EXPANDED_AT_ONCE", 0)
    assert everything(opened(source).train)["x"].tolist() == expected


def test_text_classes_of_an_array_stay_apart_by_case():
    data = opened(arrays(x=np.zeros(3), y=np.array(["a", "A", "b"])))
    assert everything(data.train)["y"].tolist() == [1, 0, 2]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"label": ["ok", "city"]}, 'column "city" holds classes, so it cannot be one of several'),
        ({"label": ["ok", "size"]}, 'column "ok" holds yes and no, but "size" holds other numbers'),
        ({"label": "ok", "standardise": ["y"]}, '"ok" holds classes, which cannot be standardised'),
    ],
)
def test_labels_that_do_not_go_together_are_refused_with_the_column_at_fault(options, cause):
    assert cause in refusal(opened, csv("a,ok,city,size\n1,yes,Bern,5\n2,no,Rome,7\n", **options))
